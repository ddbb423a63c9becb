"""YOLO's layers: version 2 as Intel's Caffe has it, and version 3's Upsample."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import show, touch
from protofit.layers.forks.base import ForkRule, OnHost
from protofit.layers.forks.segnet import Unpooling
from protofit.layers.losses import Loss
from protofit.layers.rule import Sizes, rule, variant
from protofit.model import Shape
from protofit.model.forks import INTEL
from protofit.text import Edit


@rule("Reorg")
class Reorg(ForkRule):
    """Folds each square of `stride` pixels into the channels, or in `reverse`, unfolds them."""

    fork = INTEL
    block = "reorg_param"
    in_place_allowed = False

    def set_up(self) -> list[Shape]:
        (batch, channels, *sides), stride = self.nchw(self.bottom[0]), self.positive("stride")
        if self.flag("reverse"):
            shape = (batch, channels // stride**2, *(side * stride for side in sides))
        else:
            shape = (batch, channels * stride**2, *(side // stride for side in sides))
        self.require(
            prod(shape) == self.count, f"would lose values in giving {show(shape)} at its stride"
        )
        return [shape]

    def backward(self) -> None:
        if self.propagates[0]:
            touch(self.bottom[0].diff)
            self.scratch(self.count)


class Grid(ForkRule, OnHost):
    """Reads boxes from a square map, whose `side` it is told."""

    fork = INTEL

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        if bottom[2:] == self.shape[2:]:
            return []
        self.require(len(bottom) == 4 and bottom[2] == bottom[3], "needs a square map")
        return self.layer.assign(self.path("side"), bottom[2])


@rule("RegionLoss")
class RegionLoss(Grid, Loss):
    """Its second bottom lists the boxes of the whole batch."""

    block = "region_loss_param"
    fork_fields = (block,)

    def set_up(self) -> list[Shape]:
        return [()]


@rule("EvalDetection")
class EvalDetection(Grid):
    block = "eval_detection_param"
    bottom_range = (2, 3)

    def set_up(self) -> list[Shape]:
        classes = self.positive("num_class", 20)
        boxes = self.positive("side", 7) ** 2 * self.positive("num_object", 2)
        values = boxes * (classes + 5)  # Four corners and a confidence.
        self.require(prod(self.shape[1:]) == values, f"needs {values} values for each image")
        return [(self.shape[0], classes + 4 * boxes)]


@variant(Unpooling, when=lambda rule: len(rule.layer.bottoms) == 1)
class NearestUpsample(ForkRule):
    """An Upsample without SegNet's mask repeats each value."""

    fork = "eric612/MobileNet-YOLO"
    block = "upsample_param"
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) == 4, "needs four axes")
        return [(*self.shape[:2], *(side * self.positive("scale") for side in self.shape[2:]))]
