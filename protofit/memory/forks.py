"""What a fork does to the memory of a whole net, after the layers have had their passes."""

from __future__ import annotations

from collections import Counter

from protofit.layers import Buffer
from protofit.memory.graph import Graph
from protofit.model.forks import NVCAFFE, TSN

_REUSE = "mem_param.optimize_train"


def adjust(graph: Graph, trains: bool) -> None:
    if graph.context.fork == NVCAFFE:
        _convert_types(graph)
    elif graph.context.fork == TSN and trains and graph.net.definition.flag(_REUSE, True):
        _reuse_gradients(graph)


def _convert_types(graph: Graph) -> None:
    """A blob that is read in another type than it was written in is kept in both."""
    held: set[tuple[Buffer, int]] = set()
    for rule in graph.steps:
        if rule.is_implicit or rule not in graph.ready:
            held.update((top.diff, rule.widths[1]) for top in rule.top)
            continue
        forward, backward = rule.widths
        for top in rule.top:
            if top not in rule.bottom:
                held.update([(top.data, forward), (top.diff, backward)])
        reads = [(blob, blob.data, forward) for blob in rule.bottom]
        if any(rule.propagates) or any(rule.learns):
            reads += [
                (blob, each, backward) for blob in rule.bottom for each in (blob.data, blob.diff)
            ]
        for blob, buffer, width in reads:
            if buffer.touched and (buffer, width) not in held:
                held.add((buffer, width))
                rule.buffers.append(Buffer("activations", blob.count * width, touched=True))


def _reuse_gradients(graph: Graph) -> None:
    """In TSN's fork, a gradient moves into the first buffer that the backward pass is done with."""
    excluded = graph.net.definition.values("mem_param.exclude_blob")
    kept = {blob.diff for name, blob in graph.blobs.items() if name in excluded}
    kept.update(top.diff for rule in graph.data_rules for top in rule.top)
    readers_left = Counter(top.diff for rule in graph.steps for top in rule.top)
    homes: dict[Buffer, Buffer] = {}
    occupied: dict[Buffer, bool] = {}
    for rule in reversed(graph.steps):
        for gradient in (blob.diff for blob in rule.bottom):
            if gradient.touched and gradient not in homes and gradient not in kept:
                home = next((each for each, taken in occupied.items() if not taken), gradient)
                homes[gradient], occupied[home] = home, True
                home.size = max(home.size, gradient.size)
                gradient.touched = home is gradient
        for gradient in (top.diff for top in rule.top):
            readers_left[gradient] -= 1
            if not readers_left[gradient] and gradient in homes:
                occupied[homes[gradient]] = False
