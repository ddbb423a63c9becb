"""Faster R-CNN and R-FCN. After their pooling, the first axis counts regions and not images."""

from __future__ import annotations

from typing import ClassVar

from protofit.layers.dependence import Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.faster_rcnn import REGION, counts_regions
from protofit.layers.losses import EuclideanLoss, NormalizedLoss, SoftmaxWithLoss
from protofit.layers.rule import OnHost, rule
from protofit.model import Shape

_FASTER_RCNN = "rbgirshick/caffe-fast-rcnn"
_RFCN = "Microsoft/caffe"


@rule("ROIPooling")
class RoiPooling(ForkRule):
    read_from = _FASTER_RCNN
    block = "roi_pooling_param"
    needs: ClassVar[tuple[str, ...]] = ("pooled_h", "pooled_w")
    bottom_range = (2, 2)

    def pooled_shape(self, channels: int) -> Shape:
        return channels, self.positive("pooled_h"), self.positive("pooled_w")

    def set_up(self) -> list[Shape]:
        # Going by the count lets --data-shape, which knows only samples, say how many there are.
        regions, rest = divmod(self.bottom[1].count, REGION)
        self.require(not rest, f"needs {REGION} values for each region in its second bottom")
        name = self.layer.bottoms[1]
        if not counts_regions(self.context):
            self.warn(
                "varying_size",
                f"is counted with {regions} region(s), though their number is set as the net runs",
                f". --data-shape {name}=REGIONS,{REGION} gives another",
            )
        return [(regions, *self.pooled_shape(self.nchw(self.bottom[0])[1]))]

    def forward(self) -> None:
        super().forward()
        self.scratch(self.top[0].count)  # Where each value came from.

    def dependence(self) -> Dependence:
        reason = "gives a varying number of regions, and the loss is averaged over each batch's own"
        return Dependence("approximate", "mixes_samples", reason)


@rule("PSROIPooling")
class PositionSensitivePooling(RoiPooling):
    read_from = "daijifeng001/caffe-rfcn"
    block = "psroi_pooling_param"
    needs = ()

    def pooled_shape(self, channels: int) -> Shape:
        outputs, side = self.positive("output_dim"), self.positive("group_size")
        self.require(
            channels == outputs * side * side,
            f"needs {outputs * side * side} channels, output_dim for each of {side}×{side} bins",
        )
        return outputs, side, side


@rule("SmoothL1Loss")
class SmoothL1Loss(ForkRule, EuclideanLoss):
    """Any bottoms after the second are weights, one for each value."""

    read_from = _FASTER_RCNN
    block = "smooth_l1_loss_param"
    bottom_range = (2, 4)
    fork_fields: ClassVar[tuple[str, ...]] = (block,)

    def set_up(self) -> list[Shape]:
        self.require(
            all(blob.count == self.count for blob in self.bottom), "needs bottoms of one size"
        )
        return super().set_up()

    def forward(self) -> None:
        super().forward()
        self.scratch(self.count)  # The differences' errors.


@rule("SmoothL1LossOHEM")
class SmoothL1LossOhem(SmoothL1Loss, NormalizedLoss):
    """Its second top is each region's own loss."""

    read_from = _RFCN
    bottom_range = (2, 3)
    top_range = (1, 2)
    fork_fields = ("normalization", "pre_fixed_normalizer")

    def set_up(self) -> list[Shape]:
        regions, _, *sides = self.nchw(self.bottom[0])
        return [*super().set_up(), (regions, 1, *sides)]

    def normalization(self) -> str:
        # A fixed divisor does not shrink with the batch, any more than none does.
        fixed = self.layer.text("loss_param.normalization") == "PRE_FIXED"
        return "NONE" if fixed else super().normalization()


@rule("SoftmaxWithLossOHEM")
class SoftmaxWithLossOhem(ForkRule, SoftmaxWithLoss):
    """Its third top is each region's own loss."""

    read_from = _RFCN
    top_range = (1, 3)

    def set_up(self) -> list[Shape]:
        return [*super().set_up(), self.bottom[1].shape]


@rule("BoxAnnotatorOHEM")
class BoxAnnotatorOhem(ForkRule, OnHost):
    """From regions, losses, labels and box weights: the last two, with easy regions struck out."""

    read_from = "daijifeng001/caffe-rfcn"
    block = "box_annotator_ohem_param"
    bottom_range = (4, 4)
    top_range = (2, 2)

    def set_up(self) -> list[Shape]:
        return [self.nchw(blob) for blob in self.bottom[2:]]

    def dependence(self) -> Dependence:
        reason = "keeps the hardest of the regions that come together, and ignores the rest"
        return Dependence("approximate", "mixes_samples", reason)
