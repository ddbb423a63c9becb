"""SegNet. Its BN is with the other forks'."""

from __future__ import annotations

from typing import Sequence

from protofit.layers.blob import show, touch
from protofit.layers.data import ImageList
from protofit.layers.forks.base import BuiltInPrefetch, ForkRule, WithLabelMap, has_field
from protofit.layers.losses import SoftmaxWithLoss
from protofit.layers.neurons import Dropout
from protofit.layers.rule import Sizes, Slot, rule, variant
from protofit.model import Shape
from protofit.text import Edit

SEGNET = "alexgkendall/caffe-segnet"


@rule("DenseImageData")
class DenseImageData(ForkRule, BuiltInPrefetch, WithLabelMap, ImageList):
    fork = SEGNET
    measured = True
    block = "dense_image_data_param"
    top_range = (2, 2)
    default_batch = 0
    batches_on_card = 1
    crop_sides = (f"{block}.crop_height", f"{block}.crop_width")
    paired = True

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
        return [edit for side in self.crop_sides for edit in self.layer.assign(side, size)]


@rule("Upsample")
class Unpooling(ForkRule):
    """Puts each value back where a max pool's mask, the second bottom, says that it was."""

    fork = SEGNET
    measured = True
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

    fork = SEGNET
    block = "loss_param"
    fork_fields = ("weight_by_label_freqs", "class_weighting")

    def forward(self) -> None:
        super().forward()
        if self.flag("weight_by_label_freqs"):
            self.scratch(len(self.numbers("class_weighting")))


@variant(Dropout, when=has_field("sample_weights_test"))
class BayesianDropout(ForkRule):
    fork = SEGNET
    block = "dropout_param"
    sound_in_place = True

    def forward(self) -> None:
        super().forward()
        if self.training or self.flag("sample_weights_test"):
            self.scratch(self.count)  # The mask.
