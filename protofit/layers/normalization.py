"""Layers that normalise their input."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import touch
from protofit.layers.dependence import LIVE_STATISTICS, Dependence
from protofit.layers.rule import Rule, rule
from protofit.model import Shape

_CUDNN_LRN_MAX_N = 16


@rule("BatchNorm")
class BatchNorm(Rule):
    has_weights = sound_in_place = True
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        shape = self.shape
        self.require(len(shape) >= 2, "needs at least two axes")
        self.add_weights(shape[1:2], shape[1:2], (1,))
        return [shape]

    def multipliers(self, index: int) -> tuple[float, float]:
        # Caffe zeroes all three on loading. With fewer given, it runs backward as if they learned.
        return (0, 0) if len(self.layer.specs) == 3 else super().multipliers(index)

    def forward(self) -> None:
        (batch, channels, *sides), count = self.shape, self.count
        touch(self.bottom[0].data, self.top[0].data, self.weights[0].data, self.weights[1].data)
        self.scratch(count, count)  # The deviation spread out, and a copy of the output.
        self.scratch(channels, channels, batch * channels, batch, prod(sides))

    def backward(self) -> None:
        super().backward()
        if self.in_place:
            self.scratch(self.count)  # A copy of the top's gradient.

    def rereads_top(self) -> bool:
        return False

    def dependence(self) -> Dependence | None:
        frozen = self.layer.flag("batch_norm_param.use_global_stats", not self.training)
        return None if frozen else LIVE_STATISTICS


@rule("LRN")
class LocalResponse(Rule):
    engine_block = "lrn_param"

    def set_up(self) -> list[Shape]:
        settings = self.param.lrn_param
        self.require(len(self.shape) == 4, "needs four axes")
        self.require(settings.local_size % 2, "needs an odd local_size")
        self.within_channel = bool(settings.norm_region)
        cudnn_can = self.within_channel or settings.local_size <= _CUDNN_LRN_MAX_N
        self.handles = int(self.uses_cudnn() and cudnn_can)
        return [self.shape]

    def forward(self) -> None:
        super().forward()
        if self.within_channel:  # cuDNN's temporaries, or two of Caffe's square, pool and power.
            self.scratch(self.count, self.count)
        self.scratch_on("caffe", self.count)

    def backward(self) -> None:
        gradients = self.top[0].diff, self.bottom[0].diff
        if self.propagates[0] or not self.within_channel:
            touch(*gradients)
        self.touch_on("cudnn", *gradients)
        if self.propagates[0] and self.within_channel:
            self.scratch_on("caffe", *[self.count] * 5)  # Of those three, and of a split's tops.


@rule("MVN")
class MeanVariance(Rule):
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        return [self.nchw(self.bottom[0])]

    def forward(self) -> None:
        super().forward()
        settings, shape = self.param.mvn_param, self.top[0].shape
        self.scratch(self.count, prod(shape[1 if settings.across_channels else 2 :]))
        self.scratch(*[prod(shape[:2])] * (2 if settings.normalize_variance else 1))


@rule("Softmax")
class Softmax(Rule):
    axis_field = "softmax_param.axis"
    engine_block = "softmax_param"
    sound_in_place = True

    def set_up(self) -> list[Shape]:
        set_up_softmax(self, self.param.softmax_param.axis)
        return [self.shape]

    def backward(self) -> None:
        super().backward()
        self.touch_on("caffe", self.top[0].diff, self.bottom[0].diff)

    def crosses(self, axis: int) -> Dependence | None:
        own = self.known_axis(self.param.softmax_param.axis)
        return super().crosses(axis) if own in (None, axis) else None


def set_up_softmax(owner: Rule, axis: int) -> None:
    """What a softmax over the first bottom takes, as a layer or inside a loss."""
    axis = owner.axis(axis)
    owner.handles = int(owner.uses_cudnn())
    maxima = prod(owner.shape[:axis] + owner.shape[axis + 1 :])
    owner.scratch_on("caffe", maxima)
