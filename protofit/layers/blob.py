"""Caffe's blobs, whose two buffers cost nothing until the GPU first touches them."""

from __future__ import annotations

from typing import Literal

from protofit.errors import ParseError
from protofit.model import Layer, Net, Section, Shape, Solver

Kind = Literal["weights", "gradients", "history", "activations", "scratch", "prefetch"]

FLOAT = 4
INT_MAX = 2**31 - 1
TYPE_FIELDS = ("forward_type", "backward_type", "forward_math", "backward_math")

_WIDTHS = {"DOUBLE": 8, "FLOAT": FLOAT, "FLOAT16": 2}


class Buffer:
    __slots__ = ("kind", "size", "touched")

    def __init__(self, kind: Kind, size: int = 0, touched: bool = False) -> None:
        self.kind = kind
        self.size = size
        self.touched = touched


class Blob:
    """To share a buffer, as Split and Reshape do, is to assign another blob's `data` or `diff`.

    A blob whose shape is not `known` has the shape () and empty buffers.
    """

    __slots__ = ("count", "data", "diff", "known", "shape")

    def __init__(self, data: Buffer, diff: Buffer) -> None:
        self.data = data
        self.diff = diff
        self.known = False
        self.shape: Shape = ()
        self.count = 0


def touch(*buffers: Buffer) -> None:
    for buffer in buffers:
        buffer.touched = True


def show(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def layer_widths(layer: Layer, net: Net) -> tuple[int, int]:
    """The bytes of one value, and of one gradient. Only NVCaffe lets a file choose them."""
    data, diff = (
        _width(layer, name) or _width(net.definition, f"default_{name}") or FLOAT
        for name in TYPE_FIELDS[:2]  # The `math` types store nothing.
    )
    return data, diff


def solver_width(solver: Solver | None) -> int:
    """Of the history, and of the weights as the solver updates them."""
    return (_width(solver, "solver_data_type") if solver else None) or FLOAT


def _width(section: Section, name: str) -> int | None:
    node = next((node for node in section.foreign if node.name == name), None)
    if node is None:
        return None
    width = _WIDTHS.get(str(section.read(node)))
    if width is None:
        raise ParseError(f"{name} takes one of {', '.join(_WIDTHS)}", node.location)
    return width
