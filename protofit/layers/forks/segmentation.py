"""Segmentation and edges: DeepLab, PSPNet, SegNet and HED. Their BN is with the other forks'."""

from __future__ import annotations

from typing import Sequence

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Convolution, Window
from protofit.layers.data import ImageList
from protofit.layers.dependence import Dependence, Total
from protofit.layers.forks.base import ForkRule, has_field
from protofit.layers.losses import SoftmaxWithLoss
from protofit.layers.neurons import Dropout
from protofit.layers.rule import MANY, OnHost, Sizes, Slot, rule, variant
from protofit.model import Shape
from protofit.text import Edit

DEEPLAB = "TheLegendAli/DeepLab-Context"
SEGNET = "alexgkendall/caffe-segnet"


class WithLabelMap(ForkRule, ImageList):
    """Its second top has a label for each pixel, and is resized and cropped with the image."""

    block = ImageList.block
    top_range = (2, 2)
    paired = True

    def set_up(self) -> Sequence[Shape | None]:
        sample = self.sample()
        if sample is None:
            return [None, None]
        return [(self.batch, *sample), (self.batch, 1, *sample[1:])]

    def mean_needed(self, mean: Shape, image: Shape, sample: Shape) -> Shape:
        return sample if mean == sample else image  # Some of these forks crop first.


@rule("ImageSegData")
class ImageSegData(WithLabelMap):
    """PSPNet's. It always makes a third top, named or not: each image's size before padding."""

    top_range = (1, 3)
    batches_on_card = 6

    def enlarges_to_crop(self) -> bool:
        return True

    def set_up(self) -> Sequence[Shape | None]:
        shapes = [*super().set_up(), (self.batch, 1, 1, 2)]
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

    read_from = DEEPLAB
    batches_on_card = 1


@variant(Convolution, when=has_field("hole", "hole_h"))
class Atrous(ForkRule, Convolution):
    """`hole` is what stock Caffe came to call `dilation`."""

    read_from = DEEPLAB
    block = "convolution_param"

    def read_windows(self) -> list[Window]:
        self.require(len(self.map) == 2, "can have a hole only on a 2D map")
        return [
            window._replace(dilation=self.positive(f"hole_{side}", self.positive("hole", 1)))
            for window, side in zip(super().read_windows(), "hw")
        ]


@rule("Padding")
class Padding(ForkRule):
    """Adds `pad_beg` and `pad_end` to each side of its map, or cuts them off."""

    read_from = DEEPLAB
    block = "padding_param"

    def set_up(self) -> list[Shape]:
        shape, border = self.nchw(self.bottom[0]), self.integer("pad_beg") + self.integer("pad_end")
        padded = tuple(side + border for side in shape[2:])
        self.require(min(padded) > 0, f"would be left with a map of {show(padded)}")
        return [shape[:2] + padded]


@rule("Interp")
class Interp(Padding):
    """PSPNet's."""

    read_from = ""  # It was measured.
    block = "interp_param"
    needs = ("height", "width", "zoom_factor", "shrink_factor")

    @property
    def has_literal_size(self) -> bool:
        """A factor comes before a size, but a size comes before two factors."""
        by_one_factor = self.has("shrink_factor") != self.has("zoom_factor")
        return (self.has("height") or self.has("width")) and not by_one_factor

    def set_up(self) -> list[Shape]:
        (cut,) = super().set_up()
        if self.has_literal_size:
            return [(*cut[:2], self.positive("height"), self.positive("width"))]
        shrink, zoom = self.positive("shrink_factor", 1), self.positive("zoom_factor", 1)
        return [(*cut[:2], *((side - 1) // shrink * zoom + 1 for side in cut[2:]))]

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        return self.follow_literal("height", "width", sizes) if self.has_literal_size else []


@variant(SoftmaxWithLoss, when=has_field("softmaxloss_param"))
class WeightedSoftmaxLoss(ForkRule, SoftmaxWithLoss):
    """Only its softmax runs on the GPU."""

    read_from = DEEPLAB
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
    read_from = DEEPLAB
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

    def total(self) -> Total:
        return Total.MEAN


@rule("MatWrite")
class MatWrite(ForkRule, OnHost):
    read_from = DEEPLAB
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
class ImageLabelmapData(WithLabelMap):
    """HED's Crop needs no rule: it works out its own offsets, but gives the stock shape."""

    read_from = "s9xie/hed"
    batches_on_card = 4


@rule("DenseImageData")
class DenseImageData(WithLabelMap):
    """SegNet's."""

    block = "dense_image_data_param"
    default_batch = 0
    batches_on_card = 1

    def set_up(self) -> Sequence[Shape | None]:
        self.require(
            not self.param.transform_param.crop_size,
            "takes no crop_size, because the labels would no longer match the image. Use "
            "crop_height and crop_width",
        )
        images, labels = super().set_up()
        factor = self.positive("label_divide_factor", 1)  # In TimoSaemann/caffe-enet.
        return [images, labels and (*labels[:2], *(side // factor for side in labels[2:]))]

    def size_slots(self) -> list[Slot]:
        slots = super().size_slots()
        return slots if slots[0].written else [slots[0]._replace(write=self._add_crop)]

    def _add_crop(self, size: int) -> list[Edit]:
        sides = map(self.path, ("crop_height", "crop_width"))
        return [edit for side in sides for edit in self.layer.assign(side, size)]


@rule("Upsample")
class Unpooling(ForkRule):
    """SegNet's. Puts each value back where its second bottom, a max pool's mask, says it was."""

    block = "upsample_param"
    bottom_range = (2, 2)

    def set_up(self) -> list[Shape]:
        self.require(
            len(self.shape) == 4 and self.bottom[1].shape == self.shape,
            f"needs four axes, and a mask of {show(self.shape)} too",
        )
        if self.has("upsample_h") and self.has("upsample_w"):
            return [(*self.shape[:2], self.positive("upsample_h"), self.positive("upsample_w"))]
        sides = (
            size * self.positive(f"scale_{side}", self.positive("scale", 2))
            - self.flag(f"pad_out_{side}")
            for size, side in zip(self.shape[2:], "hw")
        )
        return [(*self.shape[:2], *sides)]

    def backward(self) -> None:
        if self.propagates[0]:
            touch(self.top[0].diff, self.bottom[0].diff)

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        """It must give back the map that was pooled, which a scale cannot if that is now odd."""
        if self.has("upsample_h") and self.has("upsample_w"):
            return self.follow_literal("upsample_h", "upsample_w", sizes)
        old = self.top[0].shape[2:]
        by_scale = tuple(
            side + (now - was) * self.integer(f"scale_{name}", self.integer("scale", 2))
            for side, was, now, name in zip(old, self.shape[2:], bottom[2:], "hw")
        )
        wanted = sizes.get(old, by_scale)
        self.require(
            wanted == by_scale or self.layer.find(self.block),
            f"would need an upsample_param to give back a map of {show(wanted)}",
        )
        return [
            edit
            for name, side in zip("hw", wanted if wanted != by_scale else ())
            for edit in self.layer.assign(self.path(f"upsample_{name}"), side)
        ]


@variant(SoftmaxWithLoss, when=has_field("weight_by_label_freqs", "class_weighting"))
class ClassWeightedLoss(ForkRule, SoftmaxWithLoss):
    """The weights scale each label's loss, and leave the divisor as it is."""

    read_from = SEGNET
    block = "loss_param"
    fork_fields = ("weight_by_label_freqs", "class_weighting")


@variant(Dropout, when=has_field("sample_weights_test"))
class BayesianDropout(ForkRule):
    read_from = SEGNET
    block = "dropout_param"
    sound_in_place = True

    def forward(self) -> None:
        super().forward()
        if self.training or self.flag("sample_weights_test"):
            self.scratch(self.count)  # The mask.
