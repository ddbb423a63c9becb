"""The layers that NVCaffe adds or has rewritten. `memory.passes` has what concerns a whole net."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import touch
from protofit.layers.data import Database, ImageList, Images
from protofit.layers.dependence import LIVE_STATISTICS, Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.data import AnnotatedData
from protofit.layers.losses import EuclideanLoss
from protofit.layers.normalization import BatchNorm
from protofit.layers.routing import Eltwise
from protofit.layers.rule import Rule, Sizes, rule, variant
from protofit.model import Shape
from protofit.model.forks import NVCAFFE
from protofit.text import Edit

_AUTOMATIC_QUEUES = 8  # The most that it picks for itself.
_SHARING = "eltwise_mem_sharing"
_UPSCALE = "transform_param.allow_upscale"


def _in_nvcaffe(rule: Rule) -> bool:
    return rule.context.fork == NVCAFFE


def _is_early(rule: Rule) -> bool:
    return rule.context.caffe == f"{NVCAFFE} 0.15"


class Queued(Images):
    """The card has the top, the next batch, and the one after that on its way in.

    Where images are transformed on the card, each queue has a batch on its way.
    """

    read_from = NVCAFFE
    batches_on_card = 3

    @property
    def resizes_at_random(self) -> bool:
        marks = ("rand_resize", "_stretch_")
        return any(mark in node.name for node in self.layer.foreign for mark in marks)

    @property
    def prefetch(self) -> int:
        on_card = self.layer.flag("transform_param.use_gpu_transform")
        return super().prefetch + (self.queues - 1 if on_card and not self.resizes_at_random else 0)

    @property
    def queues(self) -> int:
        counts = [f"{self.block}.{name}" for name in ("threads", "parser_threads")]
        if not any(map(self.layer.find, counts)):
            return _AUTOMATIC_QUEUES
        return prod(max(self.layer.integer(name), 1) for name in counts) if self.training else 1

    def enlarges_to_crop(self) -> bool:
        return self.resizes_at_random and (self.layer.flag(_UPSCALE) or self._is_too_small())

    def _is_too_small(self) -> bool:
        return any(side > has for side, has in zip(self.crop() or (), (self.stored or ())[1:]))

    def cropped(self, shape: Shape, crop: Shape | None) -> Shape:
        if self.resizes_at_random and self._is_too_small() and not self.layer.flag(_UPSCALE):
            self.warn(
                "needs_fork",
                "has images smaller than its crop. NVCaffe 0.17 enlarges them only with "
                "`allow_upscale: true` in the transform_param, and stops without it",
            )
        return super().cropped(shape, crop)

    def mean_needed(self, mean: Shape, image: Shape, sample: Shape) -> Shape:
        """It cuts the middle out of a mean that is larger than the crop."""
        covers = mean[0] == sample[0] and mean[1] >= sample[1] and mean[2] >= sample[2]
        return mean if covers else sample

    def forward(self) -> None:
        super().forward()
        if self.training and self.layer.flag(f"{self.block}.cache"):
            self.warn(
                "cached_data", "keeps its whole data set in host memory, which is not counted"
            )


@variant(Database, when=_in_nvcaffe)
class QueuedDatabase(Queued, Database):
    def mean_needed(self, mean: Shape, image: Shape, sample: Shape) -> Shape:
        as_in_stock = self.encoded is False and not self.resizes_at_random
        return image if as_in_stock else super().mean_needed(mean, image, sample)


@variant(ImageList, when=_in_nvcaffe)
class QueuedImageList(Queued, ImageList):
    """`short_side` keeps an image's proportions, and comes before `new_height` and `new_width`."""

    @property
    def short_side(self) -> int:
        return self.layer.integer(f"{self.block}.short_side")

    def resized(self) -> Shape | None:
        return None if self.short_side > 0 else super().resized()

    def resize(self, size: Shape) -> Shape:
        if self.short_side <= 0:
            return super().resize(size)
        return tuple(side * self.short_side // min(size) for side in size)


@variant(AnnotatedData, when=_in_nvcaffe)
class QueuedAnnotatedData(Queued, AnnotatedData):
    pass


@variant(BatchNorm, when=_in_nvcaffe)
class ScaledBatchNorm(ForkRule):
    """May have a scale and a bias of its own. It is live in training, whatever the file says.

    Up to 0.15 it always has them, before its statistics. Only there does `lr_mult` count.
    """

    read_from = NVCAFFE
    block = "batch_norm_param"
    engine_block = block
    backward_ignores_propagate = has_weights = sound_in_place = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) >= 2, "needs at least two axes")
        self.handles = int(self.choice("engine", ("DEFAULT", "CAFFE", "CUDNN")) != "CAFFE")
        pair = [self.shape[1:2]] * 2
        scales = pair if self.scales else []
        self.add_weights(*([*scales, *pair, (1,)] if _is_early(self) else [*pair, (1,), *scales]))
        return [self.shape]

    @property
    def scales(self) -> bool:
        has_filler = self.has("scale_filler") or self.has("bias_filler")
        return _is_early(self) or has_filler or self.flag("scale_bias")

    @property
    def always_learns(self) -> bool:
        return self.scales and not _is_early(self)

    def multipliers(self, index: int) -> tuple[float, float]:
        if _is_early(self):
            return super().multipliers(index)
        return (0, 0) if index < 3 else (1, 1)

    def forward(self) -> None:
        super().forward()
        self.scratch_on("caffe", *[self.count] * (2 if self.training else 1))
        if self.in_place:  # cuDNN cannot, so it gets a copy of the input and of the output.
            self.scratch_on("cudnn", self.count, self.count)

    def backward(self) -> None:
        super().backward()
        self.scratch_on("caffe", self.count, self.count)
        if self.in_place:
            self.scratch_on("cudnn", self.count)

    def dependence(self) -> Dependence | None:
        return LIVE_STATISTICS if self.training else None


def _is_shared_sum(rule: Rule) -> bool:
    settings = rule.param.eltwise_param
    return (
        _in_nvcaffe(rule)
        and not _is_early(rule)
        and settings.operation == settings.SUM
        and all(coefficient == 1 for coefficient in settings.coeff)
        and rule.context.net.definition.flag(_SHARING, True)
    )


@variant(Eltwise, when=_is_shared_sum)
class SharedSum(ForkRule, Eltwise):
    """0.17 adds into its first bottom, and hands all of them the top's own gradient.

    0.16 hands it only to the first. That is counted unless a field of 0.17 asks for the rest.
    """

    read_from = NVCAFFE

    def forward(self) -> None:
        shares_all = self.context.net.definition.flag(_SHARING)
        if shares_all:
            self.top[0].data = self.bottom[0].data
        for bottom in self.bottom if shares_all else self.bottom[:1]:
            bottom.diff = self.top[0].diff
        super().forward()


@rule("L1Loss")
class L1Loss(ForkRule, EuclideanLoss):
    read_from = NVCAFFE

    def forward(self) -> None:
        super().forward()
        self.scratch(self.count)  # The differences' signs.


@rule("DetectNetTransformation")
class DetectNetTransformation(ForkRule):
    """Augments the images to a size of its own, and turns their boxes into a grid on the host."""

    read_from = NVCAFFE
    block = "detectnet_groundtruth_param"
    bottom_range = top_range = (2, 2)

    _PER_CELL = 8  # Apart from each class's coverage.

    def set_up(self) -> list[Shape]:
        batch, channels = self.nchw(self.bottom[0])[:2]
        sides = self.positive("image_size_y", 384), self.positive("image_size_x", 1248)
        grid = (round(side / self.positive("stride", 4)) for side in sides)
        classes = 1 + max([0, *self.layer.integers(self.path("object_class.dst"))])
        return [(batch, channels, *sides), (batch, self._PER_CELL + classes, *grid)]

    def forward(self) -> None:
        touch(self.bottom[0].data, self.top[0].data)
        self.scratch(self.count)  # The images between two steps.

    def backward(self) -> None:
        pass

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        self.require(
            bottom == self.shape,
            "needs whole images, which its boxes refer to; the net's size is its image_size_x and "
            "image_size_y",
        )
        return []
