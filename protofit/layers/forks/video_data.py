"""`VideoData`, a name that four forks gave to four different layers."""

from __future__ import annotations

from typing import Sequence

from protofit.files import DataUnread
from protofit.layers.data import Images
from protofit.layers.forks.base import ForkRule
from protofit.layers.forks.kernels import C3D
from protofit.layers.forks.ssd_data import Camera
from protofit.layers.rule import Rule, rule, variant
from protofit.model import Shape
from protofit.model.forks import TSN


class Frames(ForkRule, Images):
    """Several frames to a sample. `sample` is one frame, and so is its --data-shape."""

    block = "video_data_param"

    def set_up(self) -> Sequence[Shape | None]:
        frame = self.sample()
        return [(self.batch, *self.clip(frame)) if frame else None, (self.batch, *self.label())]

    def clip(self, frame: Shape) -> Shape:
        return (frame[0], self.positive("new_length", 1), *frame[1:])

    def label(self) -> Shape:
        return ()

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


@rule("VideoData")
class Clips(Frames):
    """C3D 1.1 and video-caffe, which prefetch as stock Caffe does."""

    read_from = C3D
    default_batch = 1

    def label(self) -> Shape:
        return (self.positive("num_of_labels"),) if self.flag("use_multiple_label") else ()


@variant(Clips, when=lambda rule: rule.layer.find("image_data_param"))
class FirstClips(Frames):
    """C3D 1.0."""

    read_from = C3D
    block = "image_data_param"
    batches_on_card = 1

    def label(self) -> Shape:
        return 1, 1, 1, 1


def _has_segments(rule: Rule) -> bool:
    own = any(rule.layer.find(f"video_data_param.{name}") for name in ("num_segments", "modality"))
    return own or rule.context.fork == TSN


@variant(Clips, when=_has_segments)
class Segments(Frames):
    """TSN stacks all the frames of all the segments along the channels."""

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


variant(Clips, when=lambda rule: rule.layer.find("data_param.batch_size"))(Camera)
