"""Whether Caffe alone can run a model at the size that it has in use."""

from __future__ import annotations

from typing import Iterator, Sequence

from protofit.layers import DataRule, forks
from protofit.memory import Graph
from protofit.text import Edit, Node


def why_no_run_would_prove_it(graphs: Sequence[Graph]) -> str | None:
    """Such a model would pass a test-run at a size that it never has in use."""
    if any(forks.faster_rcnn.is_configured(graph.rules) for graph in graphs):
        return "only its own script can run this model"
    if has_a_stand_in(graphs):
        return "the input's size is only a stand-in"
    if any(_given_dims(rule) is None for graph in graphs for rule in graph.data_rules):
        return "--data-shape does not match the shapes that the input has in the file"
    return None


def has_a_stand_in(graphs: Sequence[Graph]) -> bool:
    return any(rule.has_stand_in_size for graph in graphs for rule in graph.data_rules)


def given_size_edits(graph: Graph) -> Iterator[Edit]:
    """Write the sizes of `--data-shape` into the inputs, as their script would set them."""
    for rule in graph.data_rules:
        for node, dim in _given_dims(rule) or ():
            yield from rule.layer.replace(node, dim)


def _given_dims(rule: DataRule) -> list[tuple[Node, int]] | None:
    """Each written dim with the value that it is counted at. None if no values would do."""
    given = [name in rule.context.given for name in rule.layer.tops]
    if not (any(given) and rule.is_written_out):
        return []
    written = rule.written_shapes()
    shapes = [top.shape for top in rule.top]
    if len(written) == 1 and len(set(shapes)) == 1:  # One shape stands for all the tops.
        shapes, given = shapes[:1], [True]
    pairs = [(dims, shape) for dims, shape, is_given in zip(written, shapes, given) if is_given]
    if len(written) != len(shapes) or any(len(dims) != len(shape) for dims, shape in pairs):
        return None
    found = [each for dims, shape in pairs for each in zip(dims, shape)]
    if rule.fed_by_script:
        return found
    return [] if all(rule.layer.read_integer(node) == dim for node, dim in found) else None
