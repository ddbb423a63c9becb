"""The layers of face recognition: SphereFace's angular margin, and a Normalize with two tops."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import touch
from protofit.layers.dependence import Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.ssd import Normalize
from protofit.layers.rule import rule, variant
from protofit.model import Shape
from protofit.text import Edit

# The cosines, their powers and their signs, each as large as the top.
_TABLES = {"SINGLE": 2, "DOUBLE": 3, "TRIPLE": 6, "QUADRUPLE": 7}


@rule("MarginInnerProduct")
class MarginInnerProduct(ForkRule):
    """Its second top, which stays on the host, is the `lambda` that eases the margin in."""

    fork = "wy1iu/sphereface"
    block = "margin_inner_product_param"
    bottom_range = (2, 2)
    top_range = (1, 2)
    label_bottom = 1
    axis_field = f"{block}.axis"

    def set_up(self) -> list[Shape]:
        axis, outputs = self.axis(self.integer("axis", 1)), self.positive("num_output")
        self.require(self.shape[:1] == self.bottom[1].shape[:1], "needs bottoms of one batch")
        self.add_weights((outputs, prod(self.shape[axis:])))
        self.rows = prod(self.shape[:axis])
        self.tables = _TABLES[self.choice("type", list(_TABLES), "SINGLE")]
        return [(*self.shape[:axis], outputs), (1,)]

    def label_shape(self) -> Shape:
        return self.shape[:1]

    def forward(self) -> None:
        touch(*(blob.data for blob in (*self.bottom, self.top[0], *self.weights)))
        self.scratch(self.rows, *[self.top[0].count] * self.tables)

    def backward(self) -> None:
        touch(self.top[0].diff)
        if self.propagates[0]:
            touch(self.bottom[0].diff)

    def dependence(self) -> Dependence | None:
        if not any(self.numbers("gamma")):
            return super().dependence()
        reason = (
            "eases its margin in a little at each pass. Its gamma is scaled to keep the pace, but "
            "the passes of one update do not get quite the same margin"
        )
        return Dependence("approximate", "counts_passes", reason, per_pass=True)

    def follow_passes(self, factor: float) -> list[Edit]:
        edits = []
        if gamma := self.layer.find(self.path("gamma")):
            edits += self.layer.replace(gamma, self.number(gamma) / factor)
        if start := self.layer.find(self.path("iteration")):
            edits += self.layer.replace(start, round(self.number(start) * factor))
        return edits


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
