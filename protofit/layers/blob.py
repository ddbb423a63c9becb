"""Caffe's blobs, whose two buffers cost nothing until the GPU first touches them."""

from __future__ import annotations

from math import prod
from typing import Literal

from protofit.model import Shape

Kind = Literal["weights", "gradients", "history", "activations", "scratch", "prefetch"]

FLOAT = 4
INT_MAX = 2**31 - 1


class Buffer:
    padding = 0

    def __init__(self, kind: Kind, size: int = 0, touched: bool = False) -> None:
        self.kind = kind
        self.size = size
        self.touched = touched


class Blob:
    """To share a buffer, as Split and Reshape do, is to assign another blob's `data` or `diff`.

    A blob whose shape is not `known` has the shape () and empty buffers.
    """

    def __init__(self, data: Buffer, diff: Buffer) -> None:
        self.data = data
        self.diff = diff
        self.known = False
        self.shape: Shape = ()
        self.count = 0

    def reshape(self, shape: Shape, data_bytes: int = FLOAT, diff_bytes: int = FLOAT) -> None:
        """As in Caffe, the buffers only ever grow."""
        self.known, self.shape = True, shape
        self.count = count = prod(shape)
        if count * data_bytes > self.data.size:
            self.data.size, self.diff.size = count * data_bytes, count * diff_bytes


def touch(*buffers: Buffer) -> None:
    for buffer in buffers:
        buffer.touched = True


def show(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "a scalar"
