"""Intel's Caffe: its pooling, in 3D too, and its layers for YOLO version 2."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Window
from protofit.layers.forks.base import ForkRule
from protofit.layers.losses import Loss
from protofit.layers.pooling import Pooling
from protofit.layers.rule import OnHost, Rule, Sizes, rule, variant
from protofit.model import Shape
from protofit.model.forks import INTEL
from protofit.text import Edit

_DEFAULTS = {"kernel_size": 0, "stride": 1, "pad": 0}


def _pools_a_volume(rule: Rule) -> bool:
    return len(rule.bottom) == 1 and len(rule.shape) == 5


@variant(Pooling, when=_pools_a_volume)
class VolumePooling(ForkRule, Pooling):
    """Intel's adds `_3d` to the fields' names. The OpenCL branch repeats the stock fields."""

    fork = INTEL
    block = "pooling_param"

    def read_windows(self) -> list[Window]:
        if not self.has("kernel_size_3d"):
            self.warn("needs_fork", "pools in 3D, which stock Caffe cannot")
        if self.flag("global_pooling"):
            return [Window(size, 1, 0) for size in self.shape[2:]]
        return list(map(Window, *(self._per_axis(name) for name in _DEFAULTS)))

    def _per_axis(self, name: str) -> list[int]:
        values = self.layer.integers(self.path(f"{name}_3d"))
        values = values or self.layer.integers(self.path(name)) or [_DEFAULTS[name]]
        self.require(len(values) in (1, 3), f"has {len(values)} values of {name} for 3 axes")
        self.require(min(values) >= 0, f"has a negative {name}")
        return values if len(values) == 3 else values * 3

    def runs_on_cudnn(self) -> bool:
        return False


@variant(Pooling, when=lambda rule: rule.context.fork == INTEL)
class IntelPooling(ForkRule, Pooling):
    fork = INTEL
    block = "pooling_param"

    def drops_empty_window(self) -> bool:
        return any(window.pad or window.kernel == 1 for window in self.windows)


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
