"""SSD's data layers, and `VideoData`, a name that four forks gave to four different layers."""

from __future__ import annotations

from typing import Sequence

from protofit.files import DataUnread
from protofit.layers.data import Database, ImageList, Images
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.kernels import C3D
from protofit.layers.forks.ssd import SSD
from protofit.layers.rule import Rule, rule, variant
from protofit.model import Shape
from protofit.model.forks import NVCAFFE, TSN

_RESIZE = "transform_param.resize_param"
_BOX = 8  # The image, the class, the instance, four corners, and whether it is difficult.
_BOXES_PER_IMAGE = 100  # An assumption. A box takes 32 bytes, so little hangs on it.


class Resizing(ForkRule, Images):
    """Its size is in `resize_param`."""

    read_from = SSD
    block = "data_param"
    batches_on_card = 4

    @property
    def resize_sides(self) -> tuple[str, ...]:
        return f"{_RESIZE}.height", f"{_RESIZE}.width"

    @property
    def keeps_aspect(self) -> bool:
        return self.layer.text(f"{_RESIZE}.resize_mode") == "FIT_SMALL_SIZE"

    def set_up(self) -> Sequence[Shape | None]:
        self.require(
            self.written_size(self.resize_sides) or not self.layer.find(_RESIZE),
            "needs a height and a width above zero in its resize_param",
        )
        if self.keeps_aspect:
            self.say_size_varies(
                "keeps each image's proportions",
                ": the figures are for the first image. Give the longest and narrowest one with "
                "--data-shape",
            )
        return super().set_up()

    def resized(self) -> Shape | None:
        return None if self.keeps_aspect else super().resized()

    def resize(self, size: Shape) -> Shape:
        least = self.written_size(self.resize_sides)
        if not least or not self.keeps_aspect:
            return least or size
        height, width = size
        return max(least[0], least[1] * height // width), max(least[1], least[0] * width // height)

    def mixes_sizes(self) -> bool | None:
        mixes = super().mixes_sizes()
        # Images of other sizes may still have the same proportions.
        return None if mixes and self.keeps_aspect else mixes

    def mean_needed(self, mean: Shape, image: Shape, sample: Shape) -> Shape:
        return sample


def _has_resize_param(rule: Rule) -> bool:
    """NVCaffe has the field too, but its Data and ImageData take no notice of it."""
    return bool(rule.layer.find(_RESIZE)) and rule.context.fork != NVCAFFE


@variant(Database, when=_has_resize_param)
class ResizedDatabase(Resizing, Database):
    def read_sample(self) -> Shape:
        shape = super().read_sample()
        if not self.encoded and not self.crop() and self.resize(shape[1:]) != shape[1:]:
            self.warn(
                "needs_fork",
                "has a resize_param, but its images are not encoded. SSD's Caffe resizes only "
                "encoded images, and stops at these",
            )
        return shape


@variant(ImageList, when=_has_resize_param)
class ResizedImageList(Resizing, ImageList):
    """It takes `new_height` and `new_width` first, as it reads the file."""

    block = ImageList.block

    def resize(self, size: Shape) -> Shape:
        first = self.written_size((self.path("new_height"), self.path("new_width")))
        return super().resize(first or size)


@rule("AnnotatedData")
class AnnotatedData(Resizing, Database):
    """Its label has a row for each box in the batch. Its shape is given as for a single box."""

    annotated = True
    stand_in_values = (0, -1)  # SSD's mark for a batch without boxes.

    def set_up(self) -> Sequence[Shape | None]:
        self.require(self.batch == 1 or not self.keeps_aspect, "takes FIT_SMALL_SIZE at batch 1")
        if len(self.top) > 1:
            self.warn("assumed_bound", f"is counted with {_BOXES_PER_IMAGE} boxes in each image")
        return [super().set_up()[0], (1, 1, 1, _BOX)]

    def mean_needed(self, mean: Shape, image: Shape, sample: Shape) -> Shape:
        return image if self.encoded is False else sample

    def forward(self) -> None:
        for label in self.top[1:2]:
            label.data.size *= self.batch * _BOXES_PER_IMAGE
        super().forward()


@rule("VideoData")
class Clips(ForkRule, Images):
    """C3D 1.1's and video-caffe's. `sample` is one frame of a clip, and so is its --data-shape."""

    read_from = C3D
    block = "video_data_param"
    default_batch = 1

    def set_up(self) -> Sequence[Shape | None]:
        frame = self.sample()
        return [(self.batch, *self.clip(frame)) if frame else None, (self.batch, *self.label())]

    def clip(self, frame: Shape) -> Shape:
        return (frame[0], self.positive("new_length", 1), *frame[1:])

    def label(self) -> Shape:
        return (self.positive("num_of_labels"),) if self.flag("use_multiple_label") else ()

    def channels(self) -> int:
        return 3 if self.flag("is_color", True) else 1

    def read_sample(self) -> Shape:
        size = self.resized() or self.crop()
        if size is None:
            raise DataUnread("protofit opens no videos")
        return (self.channels(), *size)

    def sample(self) -> Shape | None:
        frame = super().sample()
        if not self.resized() and self.layer.tops[0] not in self.context.given:
            self.stored = None  # Only the crop is known.
        return frame

    def count_source(self) -> int:
        return self.context.data.count_lines(self.source)

    def mean_shape(self) -> None:
        return None  # A clip's mean has five axes.


@variant(Clips, when=lambda rule: rule.layer.find("image_data_param"))
class FirstClips(Clips):
    """C3D 1.0."""

    block = "image_data_param"
    batches_on_card = 1

    def label(self) -> Shape:
        return 1, 1, 1, 1


def _has_segments(rule: Rule) -> bool:
    own = any(rule.layer.find(f"video_data_param.{name}") for name in ("num_segments", "modality"))
    return own or rule.context.fork == TSN


@variant(Clips, when=_has_segments)
class Segments(Clips):
    """TSN stacks all the frames of all the segments along the channels."""

    read_from = ""  # It was measured.
    top_range = (2, 2)
    batches_on_card = 1

    def channels(self) -> int:
        if self.choice("modality", ("RGB", "FLOW"), default=1) == "FLOW":
            return 2
        return 1 if self.flag("grayscale") else 3

    def clip(self, frame: Shape) -> Shape:
        frames = self.positive("new_length", 1) * self.positive("num_segments", 1)
        return (self.channels() * frames, *frame[1:])

    def label(self) -> Shape:
        return 1, 1, 1


@variant(Clips, when=lambda rule: rule.layer.find("data_param.batch_size"))
class Camera(Resizing):
    """SSD's VideoData: single frames from a webcam or a film."""

    def read_sample(self) -> Shape:
        size = self.resized()
        if size is None:
            raise DataUnread("protofit opens no cameras or videos")
        return (3, *size)
