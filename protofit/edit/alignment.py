"""Whether the maps of two inputs must line up, so that they cannot be cropped apart."""

from __future__ import annotations

from math import prod

from protofit.layers import Blob
from protofit.memory import Graph


def must_line_up(graph: Graph, one: Blob, other: Blob) -> bool:
    """Whether two inputs meet while both are maps, or one is the target of a loss on the other."""
    ones, others = _reached(graph, one), _reached(graph, other)
    for rule in graph.steps:
        left = [blob for blob in rule.bottom if blob in ones and blob not in others]
        right = [blob for blob in rule.bottom if blob in others and blob not in ones]
        if not (left and right and rule.top) or rule.stacks_samples():
            continue
        is_target = not all(ones[blob] for blob in left) or not all(others[blob] for blob in right)
        if (rule.layer.is_loss and is_target) or all(map(_may_be_a_map, left + right)):
            return True
    return False


def _reached(graph: Graph, start: Blob) -> dict[Blob, bool]:
    """The blobs computed from this one, and whether weights lie on the way to each."""
    learned = {start: False}
    for rule in graph.steps:
        ways = [learned[blob] for blob in rule.bottom if blob in learned]
        if ways:
            learned.update(dict.fromkeys(rule.top, any(ways) or bool(rule.weights)))
    return learned


def _may_be_a_map(blob: Blob) -> bool:
    return not blob.known or prod(blob.shape[2:]) > 1
