"""Works out a Python layer's tops from what a real Caffe gave it for a few other inputs."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple, Sequence

from protofit.model import Layer, Model, Net, Shape


class Seen(NamedTuple):
    """`inputs` has a data layer's batch, or else the dims of all the bottoms in a row."""

    inputs: tuple[int, ...]
    tops: tuple[Shape, ...]


def net_key(model: Model, net: Net) -> str:
    """Its phase. The test nets after the first get their number too."""
    place = model.nets.index(net)
    return f"{net.phase}{place}" if place > 1 else net.phase


def layer_key(layer: Layer) -> str:
    """Caffe lets two layers have one name."""
    return " ".join((layer.name, *layer.tops))


def packed(seen: Sequence[Seen]) -> tuple[Shape, ...]:
    """As `Model.learned` holds it: each run's inputs, then its tops."""
    return tuple(shape for each in seen for shape in (each.inputs, *each.tops))


def unpacked(shapes: Sequence[Shape], tops: int) -> list[Seen]:
    starts = range(0, len(shapes), tops + 1)
    return [Seen(shapes[at], tuple(shapes[at + 1 : at + 1 + tops])) for at in starts]


def tops_for(inputs: Shape, seen: Sequence[Seen]) -> list[Shape] | None:
    """None unless each dim was seen to stay as it is, or to keep its ratio to one input."""
    first = seen[0]
    ranks = {(len(each.inputs), *map(len, each.tops)) for each in seen}
    if len(ranks) > 1 or len(inputs) != len(first.inputs):
        return None
    histories = list(zip(*(each.inputs for each in seen)))
    if any(len(set(history)) == 1 and now != history[0] for now, history in zip(inputs, histories)):
        return None
    tops = []
    for shapes in zip(*(each.tops for each in seen)):
        dims = [_dim_for(inputs, histories, history) for history in zip(*shapes)]
        if None in dims:
            return None
        tops.append(tuple(dim or 0 for dim in dims))
    return tops


def _dim_for(inputs: Shape, histories: Sequence[Shape], history: Shape) -> int | None:
    if len(set(history)) == 1:
        return history[0]
    for now, cause in zip(inputs, histories):
        ratios = set(map(Fraction, history, cause)) if all(cause) else set()
        if len(ratios) == 1:
            return -(-now * history[0] // cause[0])
    return None
