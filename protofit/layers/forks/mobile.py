"""The layers of MobileNet, ShuffleNet, SENet, face recognition and YOLO."""

from __future__ import annotations

from itertools import compress
from math import prod

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Convolution, Windowed
from protofit.layers.dependence import Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.segmentation import Unpooling
from protofit.layers.forks.ssd import Normalize
from protofit.layers.losses import Loss
from protofit.layers.rule import OnHost, Rule, Sizes, rule, variant
from protofit.model import Shape
from protofit.model.forks import INTEL
from protofit.text import Edit

# The cosines, their powers and their signs, each as large as the top.
_TABLES = {"SINGLE": 2, "DOUBLE": 3, "TRIPLE": 6, "QUADRUPLE": 7}


@rule("DepthwiseConvolution")
class DepthwiseConvolution(ForkRule, Convolution):
    """Set up as a grouped Convolution, but its kernels need neither columns nor cuDNN."""

    read_from = "yonghenglh6/DepthwiseConvolution"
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

    read_from = "BVLC/caffe pull request 5665"
    block = "convolution_param"
    backward_ignores_propagate = has_weights = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) == 4, "needs four axes")
        self.set_up_windows()
        self.add_weights((self.channels, 1, *self.kernel))
        if self.param.convolution_param.bias_term:
            self.add_weights((self.channels,))
        # Each weight's gradient at every place of the whole batch, before it is summed.
        places = self.shape[0] * prod(self.output_map)
        self.products = [self.internal(blob.count * places) for blob in self.weights]
        return [self.shape[:2] + self.output_map]

    def backward(self) -> None:
        super().backward()
        touch(*(products.data for products in compress(self.products, self.learns)))


@rule("ShuffleChannel")
class ShuffleChannel(ForkRule):
    read_from = "farmingyard/ShuffleNet"
    block = "shuffle_channel_param"

    def set_up(self) -> list[Shape]:
        return [self.nchw(self.bottom[0])]


@rule("Axpy")
class Axpy(ForkRule):
    """The second bottom, scaled channel by channel by the first, plus the third."""

    read_from = "hujie-frank/SENet"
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
    read_from = "eric612/MobileNet-YOLO"
    block = "relu6_param"
    sound_in_place = True


@variant(Unpooling, when=lambda rule: len(rule.layer.bottoms) == 1)
class NearestUpsample(ForkRule):
    """An Upsample without SegNet's mask repeats each value."""

    read_from = "eric612/MobileNet-YOLO"
    block = "upsample_param"
    needs = ("scale",)
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) == 4, "needs four axes")
        return [(*self.shape[:2], *(side * self.positive("scale") for side in self.shape[2:]))]


@rule("MarginInnerProduct")
class MarginInnerProduct(ForkRule):
    """Its second top is the `lambda` that eases the margin in."""

    read_from = "wy1iu/sphereface"
    block = "margin_inner_product_param"
    bottom_range = (2, 2)
    top_range = (1, 2)
    label_bottom = 1
    has_weights = True
    axis_field = f"{block}.axis"

    def set_up(self) -> list[Shape]:
        axis, outputs = self.axis(self.integer("axis", 1)), self.positive("num_output")
        self.require(self.shape[:1] == self.bottom[1].shape[:1], "needs bottoms of one batch")
        self.add_weights((outputs, prod(self.shape[axis:])))
        self.tables = _TABLES[self.choice("type", list(_TABLES))]
        return [(*self.shape[:axis], outputs), (1,)]

    def label_shape(self) -> Shape:
        return self.shape[:1]

    def forward(self) -> None:
        super().forward()
        self.scratch(*[self.top[0].count] * self.tables)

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

    read_from = "happynear/caffe-windows"
    block = "normalize_param"
    top_range = (2, 2)
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        batch, _, *sides = shape = self.nchw(self.bottom[0])
        return [shape, (batch, 1, *sides)]

    def forward(self) -> None:
        super().forward()
        self.scratch(self.count)  # The squares.


@rule("Reorg")
class Reorg(ForkRule):
    """Folds each square of `stride` pixels into the channels, or in `reverse`, unfolds them."""

    read_from = INTEL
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

    read_from = INTEL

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
