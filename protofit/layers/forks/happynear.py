"""The Normalize of face recognition, known by its second top."""

from __future__ import annotations

from protofit.layers.blob import touch
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.ssd import Normalize
from protofit.layers.rule import variant
from protofit.model import Shape


@variant(Normalize, when=lambda rule: len(rule.layer.tops) == 2 and len(rule.layer.bottoms) == 1)
class NormalizeWithNorms(ForkRule):
    """Unlike SSD's, it has no weights. Its second top is the norm at each place of the map."""

    fork = "happynear/caffe-windows"
    block = "normalize_param"
    top_range = (2, 2)

    def set_up(self) -> list[Shape]:
        batch, _, *sides = shape = self.nchw(self.bottom[0])
        return [shape, (batch, 1, *sides)]

    def forward(self) -> None:
        super().forward()
        self.scratch(self.count)  # The squares.

    def backward(self) -> None:
        touch(self.top[0].diff, self.bottom[0].diff)
        self.scratch(self.top[1].count)
        if self.flag("bp_norm"):
            touch(self.top[1].diff)
