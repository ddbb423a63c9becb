"""The layers of MobileNet, ShuffleNet, SENet and MobileNet-YOLO."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import touch
from protofit.layers.convolution import Convolution, Windowed
from protofit.layers.forks.base import ForkRule, has_field
from protofit.layers.forks.segnet import Unpooling
from protofit.layers.pooling import Pooling
from protofit.layers.rule import Rule, rule, variant
from protofit.model import Shape


@rule("DepthwiseConvolution")
class DepthwiseConvolution(ForkRule, Convolution):
    """Set up as a grouped Convolution, but its kernels need neither columns nor cuDNN."""

    fork = "yonghenglh6/DepthwiseConvolution"
    block = "convolution_param"

    def runs_on_cudnn(self) -> bool:
        return False

    def forward(self) -> None:
        Rule.forward(self)

    def backward(self) -> None:
        touch(*(blob.diff for blob in (*self.top, *self.bottom)))


@rule("ConvolutionDepthwise")
class ConvolutionDepthwise(ForkRule, Windowed):
    """One filter for each channel, whatever `num_output` and `group` say."""

    fork = "BVLC/caffe pull request 5665"
    block = "convolution_param"
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) == 4, "needs four axes")
        self.set_up_windows()
        self.add_weights((self.channels, 1, *self.kernel))
        if self.param.convolution_param.bias_term:
            self.add_weights((self.channels,))
        # Each weight's gradient at every place of the whole batch, before it is summed.
        self.places = self.shape[0] * prod(self.output_map)
        self.products = [self.internal(blob.count * self.places) for blob in self.weights]
        return [self.shape[:2] + self.output_map]

    def backward(self) -> None:
        super().backward()
        for products, learns in zip(self.products, self.learns):
            if learns:
                touch(products.data)
                self.scratch(self.places)  # Ones, to sum with.


@rule("ShuffleChannel")
class ShuffleChannel(ForkRule):
    fork = "farmingyard/ShuffleNet"
    block = "shuffle_channel_param"

    def set_up(self) -> list[Shape]:
        shape, group = self.nchw(self.bottom[0]), self.positive("group", 1)
        self.require(
            shape[1] % group == 0, f"has a group of {group}, which must divide its channels"
        )
        return [shape]


@rule("Axpy")
class Axpy(ForkRule):
    """The second bottom, scaled channel by channel by the first, plus the third."""

    fork = "hujie-frank/SENet"
    bottom_range = (3, 3)

    def set_up(self) -> list[Shape]:
        scales, scaled, added = (blob.shape for blob in self.bottom)
        self.require(
            scales[:2] == scaled[:2] and prod(scales[2:]) == 1 and scaled == added,
            "needs one scale for each channel of each sample, and two bottoms of one shape",
        )
        return [scaled]


@rule("ReLU6")
class Relu6(ForkRule):
    fork = "eric612/MobileNet-YOLO"
    block = "relu6_param"
    sound_in_place = True


@variant(Pooling, when=has_field("ceil_mode"))
class CeilModePooling(ForkRule, Pooling):
    fork = "BVLC/caffe pull request 3057"
    block = "pooling_param"

    def rounds_up(self) -> bool:
        return self.flag("ceil_mode")


@variant(Unpooling, when=lambda rule: len(rule.layer.bottoms) == 1)
class NearestUpsample(ForkRule):
    """An Upsample without SegNet's mask repeats each value."""

    fork = "eric612/MobileNet-YOLO"
    block = "upsample_param"
    needs = ("scale",)
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) == 4, "needs four axes")
        return [(*self.shape[:2], *(side * self.positive("scale") for side in self.shape[2:]))]
