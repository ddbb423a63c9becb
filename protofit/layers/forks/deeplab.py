"""Segmentation and edges: DeepLab, PSPNet, which took over its layers, and HED."""

from __future__ import annotations

from typing import Sequence

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Convolution, Window
from protofit.layers.data import ImageList
from protofit.layers.dependence import Dependence
from protofit.layers.forks.base import BuiltInPrefetch, ForkRule, WithLabelMap, has_field
from protofit.layers.losses import SoftmaxWithLoss
from protofit.layers.rule import MANY, OnHost, Sizes, rule, variant
from protofit.model import Shape
from protofit.text import Edit

DEEPLAB = "TheLegendAli/DeepLab-Context"
PSPNET = "hszhao/PSPNet"


@rule("ImageSegData")
class ImageSegData(ForkRule, BuiltInPrefetch, WithLabelMap, ImageList):
    """Its third top is each image's size before padding. It makes all three, named or not."""

    fork = PSPNET
    measured = True
    block = "image_data_param"
    top_range = (1, 3)
    batches_on_card = 6
    paired = True

    def enlarges_to_crop(self) -> bool:
        return True

    def set_up(self) -> Sequence[Shape | None]:
        shapes = [*super().set_up()[:2], (self.batch, 1, 1, 2)]
        self.unnamed = [shape for shape in shapes[len(self.top) :] if shape]
        return shapes

    def forward(self) -> None:
        super().forward()
        for shape in self.unnamed:
            for _ in range(self.prefetch):
                touch(self.own_blob(shape, "prefetch", "activations").data)


@variant(ImageSegData, when=lambda rule: rule.layer.dialect == "V1")
class FirstImageSegData(ImageSegData):
    """DeepLab v1 prefetches on the host alone."""

    fork = DEEPLAB
    measured = False
    batches_on_card = 1


@variant(Convolution, when=has_field("hole", "hole_h"))
class Atrous(ForkRule, Convolution):
    """`hole` is what stock Caffe came to call `dilation`."""

    fork = DEEPLAB
    block = "convolution_param"

    def read_windows(self) -> list[Window]:
        self.require(len(self.map) == 2, "can have a hole only on a 2D map")
        return [
            window._replace(dilation=self.positive(f"hole_{side}", self.positive("hole", 1)))
            for window, side in zip(super().read_windows(), "hw")
        ]


class Bordered(ForkRule):
    """A layer that adds `pad_beg` and `pad_end` to each side of its map, or cuts them off."""

    def padded_map(self) -> Shape:
        border = self.integer("pad_beg") + self.integer("pad_end")
        padded = tuple(side + border for side in self.nchw(self.bottom[0])[2:])
        self.require(min(padded) > 0, f"would be left with a map of {show(padded)}")
        return padded


@rule("Interp")
class Interp(Bordered):
    fork = PSPNET
    measured = True
    block = "interp_param"
    needs = ("height", "width", "zoom_factor", "shrink_factor")

    @property
    def has_literal_size(self) -> bool:
        """A factor comes before a size, but a size comes before two factors."""
        by_one_factor = self.has("shrink_factor") != self.has("zoom_factor")
        return self.has("height") and self.has("width") and not by_one_factor

    def set_up(self) -> list[Shape]:
        self.require(
            max(self.integer("pad_beg"), self.integer("pad_end")) <= 0,
            "can only cut, so its pads must be zero or less",
        )
        sides = self.padded_map()
        if self.has_literal_size:
            sides = (self.positive("height"), self.positive("width"))
        else:
            self.require(
                self.has("shrink_factor") or self.has("zoom_factor"),
                "needs a zoom_factor, a shrink_factor, or a height and a width",
            )
            shrink, zoom = self.positive("shrink_factor", 1), self.positive("zoom_factor", 1)
            sides = tuple((side - 1) // shrink * zoom + 1 for side in sides)
        return [self.nchw(self.bottom[0])[:2] + sides]

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        return self.follow_literal("height", "width", sizes) if self.has_literal_size else []


@rule("Padding")
class Padding(Bordered):
    fork = DEEPLAB
    block = "padding_param"

    def set_up(self) -> list[Shape]:
        self.require(
            self.integer("pad_beg") * self.integer("pad_end") >= 0,
            "cannot pad one end and cut the other",
        )
        return [self.nchw(self.bottom[0])[:2] + self.padded_map()]


@variant(SoftmaxWithLoss, when=has_field("softmaxloss_param"))
class WeightedSoftmaxLoss(ForkRule, SoftmaxWithLoss):
    """Only its softmax runs on the GPU."""

    fork = DEEPLAB
    block = "softmaxloss_param"
    fork_fields = (block,)

    def forward(self) -> None:
        touch(self.bottom[0].data, self.probabilities.data)
        for top in self.top[1:2]:
            top.data = self.probabilities.data

    def backward(self) -> None:
        pass

    def dependence(self) -> Dependence | None:
        if not self.has("ignore_label") and not self.has("weight_source"):
            return super().dependence()
        reason = "divides by the weight of the labels that count, which differs from batch to batch"
        return Dependence("approximate", "ignore_label", reason)


@rule("SegAccuracy")
class SegAccuracy(ForkRule, OnHost):
    fork = DEEPLAB
    block = "seg_accuracy_param"
    bottom_range = (2, 2)
    label_bottom = 1

    def set_up(self) -> list[Shape]:
        wanted = self.label_shape()
        self.require(self.nchw(self.bottom[1]) == wanted, f"needs labels of {show(wanted)}")
        return [(1, 1, 1, 3)]

    def label_shape(self) -> Shape:
        batch, _, *sides = self.nchw(self.bottom[0])
        return (batch, 1, *sides)

    def collapses_batch(self) -> bool:
        return True

    def averages_over_batch(self) -> bool:
        return True


@rule("MatWrite")
class MatWrite(ForkRule, OnHost):
    fork = DEEPLAB
    block = "mat_write_param"
    output_field = f"{block}.prefix"
    bottom_range = (1, MANY)
    top_range = (0, 0)

    def set_up(self) -> list[Shape]:
        return []

    def dependence(self) -> Dependence:
        reason = "writes one file for each batch, so another batch gives other files"
        return Dependence("changed", "file_per_batch", reason)


@rule("ImageLabelmapData")
class ImageLabelmapData(ForkRule, BuiltInPrefetch, WithLabelMap, ImageList):
    """HED's Crop needs no rule: it works out its own offsets, but gives the stock shape."""

    fork = "s9xie/hed"
    block = "image_data_param"
    top_range = (2, 2)
    batches_on_card = 4
    paired = True
