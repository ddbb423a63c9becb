"""Layers that read samples from the disk."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import ClassVar, Sequence

from protofit.errors import FileError
from protofit.files import DataMissing, DataUnread
from protofit.files.data_files import ImageSizes
from protofit.layers.blob import FLOAT, Buffer, show, touch
from protofit.layers.data_rule import DataRule
from protofit.layers.dependence import Dependence
from protofit.layers.rule import MANY, Slot, rule
from protofit.model import Shape

_CROP = "transform_param.crop_size"
_MEAN = "transform_param.mean_file"
_USUAL_CHANNELS = 3


class Batched(DataRule):
    """A data layer whose `batch_size` and other settings are in `block`."""

    bottom_range = (0, 0)
    top_range = (1, MANY)

    block: ClassVar[str]
    default_batch: ClassVar[int] = 0

    @property
    def batch(self) -> int:
        batch = self.layer.integer(f"{self.block}.batch_size", self.default_batch)
        self.require(batch > 0, f"needs a batch_size above zero in its {self.block}")
        return batch

    @property
    def source(self) -> str:
        return self.layer.text(f"{self.block}.source")

    def first_line(self) -> str:
        """Of a source that is a list."""
        try:
            with self.context.data.path(self.source).open(errors="surrogateescape") as lines:
                return lines.readline().strip()
        except OSError:
            return ""  # Caffe will say what is wrong with it.

    def batch_slots(self) -> list[Slot]:
        return [Slot(self.batch, partial(self.layer.assign, f"{self.block}.batch_size"))]


class Prefetching(Batched):
    """Keeps several batches on the card. One of them is the top."""

    prefetches = True
    # In a Caffe from before `data_param.prefetch`. Its top is a copy, which is counted among them.
    batches_on_card: ClassVar[int] = 0

    @property
    def prefetch(self) -> int:
        """It is in `data_param`, whichever block holds the other settings."""
        return self.batches_on_card or int(self.param.data_param.prefetch)

    def prefetch_slot(self) -> Slot | None:
        write = partial(self.layer.assign, "data_param.prefetch", after="batch_size")
        is_fixed = self.batches_on_card or self.layer.dialect == "V0"
        return None if is_fixed else Slot(self.prefetch, write)

    def forward(self) -> None:
        touch(*(top.data for top in self.top))
        sizes = [top.data.size for top in self.top]
        self.buffers += (
            Buffer("prefetch", size * max(self.prefetch - 1, 0), touched=True) for size in sizes
        )
        self.host_bytes += self.prefetch * sum(sizes)


class Images(Prefetching):
    """Images with a label each, which may be resized and then cropped."""

    top_range = (1, 2)
    reads_images = True

    def set_up(self) -> Sequence[Shape | None]:
        sample = self.sample()
        return [(self.batch, *sample) if sample else None, (self.batch,)][: len(self.top)]

    def read_sample(self) -> Shape:
        """C, H and W of a stored sample. Raises FileError."""
        raise NotImplementedError

    def read_sizes(self) -> ImageSizes:
        """Raises FileError."""
        return ImageSizes()

    def stored_sizes(self) -> ImageSizes:
        try:
            return self.read_sizes()
        except (DataMissing, DataUnread):
            return ImageSizes()

    def counted_size(self, first: Shape) -> Shape:
        """Caffe's buffers grow to the largest image, unless the layer gives all a size."""
        if self.crop() or self.written_size(self.resize_sides):
            return first
        sizes = self.stored_sizes()
        largest = sizes.largest or first
        if sizes.mixed is not False:
            self.say_size_varies(
                "does not give all images one size",
                f": the figures are for the largest that was seen, of {show(largest)}",
            )
        return largest

    def mixes_sizes(self) -> bool | None:
        return False if self.crop() or self.resized() else self.stored_sizes().mixed

    def smallest_image(self) -> Shape | None:
        if self.resized() or self.enlarges_to_crop() or self.layer.tops[0] in self.context.given:
            return None
        least = self.stored_sizes().least
        return self.resize(least) if least else None

    @property
    def resize_sides(self) -> tuple[str, ...]:
        return f"{self.block}.new_height", f"{self.block}.new_width"

    def resized(self) -> Shape | None:
        """The size that every image is given, if there is one."""
        return self.written_size(self.resize_sides)

    def resize(self, size: Shape) -> Shape:
        return self.resized() or size

    def enlarges_to_crop(self) -> bool:
        """Whether an image that is too small for the crop is padded or scaled up."""
        return False

    def written_size(self, sides: Sequence[str]) -> Shape | None:
        size = tuple(map(self.layer.integer, sides))
        return size if min(size, default=0) > 0 else None

    def channels(self) -> int | None:
        """The number of channels, if the settings decide it."""
        means = len(self.param.transform_param.mean_value)
        return means if means > 1 else None

    def sample(self) -> Shape | None:
        """C, H and W as the net gets them."""
        crop, given = self.crop(), self.context.given.get(self.layer.tops[0])
        if given is not None and len(given) != 3:
            self.reject(f"reads images, so its --data-shape must be C,H,W and not {show(given)}")
        try:
            shape = given or self.read_sample()
        except (DataMissing, DataUnread) as error:
            return self._assumed_sample(error, crop)
        image = self.stored = (shape[0], *self.resize(shape[1:]))
        sample = self.cropped(image, crop)
        if not given or self.resized():  # A size that the user gave may be only a question.
            self._check_mean(image, sample)
        return sample

    def _assumed_sample(self, why: FileError, crop: Shape | None) -> Shape | None:
        name, resized = self.layer.tops[0], self.resized()
        mean, clue = self.mean_shape(), self.context.clues.get(name)
        channels = self.channels() or (clue.shape[0] if clue else _USUAL_CHANNELS)
        if mean:
            self.stored, origin = (mean[0], *(resized or mean[1:])), "its mean file"
        elif resized:
            self.stored, origin = (channels, *resized), f"its new size, with {channels} channels"
        elif crop:
            origin = f"its crop, with {channels} channels"
        elif clue and clue.pins_size and len(clue.shape) == 3:
            self.stored, origin = clue.shape, clue.origin
        else:
            self.ask_for_shape(name, why.message)
            return None
        image = self.stored or (channels, *(crop or ()))
        sample = self.cropped(image, crop)
        if resized:
            self._check_mean(image, sample)
        self.say_shape_is_assumed(sample, origin, why)
        return sample

    def mean_shape(self) -> Shape | None:
        try:
            return self.context.data.mean(self.layer.text(_MEAN))
        except FileError:
            return None

    def mean_needed(self, mean: Shape, image: Shape, sample: Shape) -> Shape:
        """The shape that the mean file must have. Stock Caffe subtracts it before the crop."""
        return image

    def _check_mean(self, image: Shape, sample: Shape) -> None:
        mean = self.mean_shape()
        if mean and mean != (needed := self.mean_needed(mean, image, sample)):
            self.reject(
                f"needs a mean of {show(needed)}, but {self.layer.text(_MEAN)} is {show(mean)}, "
                f"so Caffe would stop. Make a mean file of {show(needed)}, or write mean_value in "
                "place of mean_file"
            )

    def cropped(self, shape: Shape, crop: Shape | None) -> Shape:
        if not crop:
            return shape
        if self.enlarges_to_crop():
            self.stored = None  # It puts no limit on the crop.
        elif crop[0] > shape[1] or crop[1] > shape[2]:
            size = crop[0] if crop[0] == crop[1] else show(crop)
            self.reject(f"cannot cut a crop of {size} out of {show(shape)} images")
        return (shape[0], *crop)

    @property
    def crops(self) -> bool:
        return bool(self.crop()) or not self.written_size(self.resize_sides)

    def size_slots(self) -> list[Slot]:
        if not self.crops:
            return [self.slot(self.layer.find_all(side)[0]) for side in self.resize_sides]
        size = min(self.stored[1:]) if self.stored else 0
        return self.crop_slots() or [Slot(size, partial(self.layer.assign, _CROP), written=False)]


@rule("Data")
class Database(Images):
    block = "data_param"
    annotated: ClassVar[bool] = False
    encoded: bool | None = None  # Known once a record has been read.

    def read_sample(self) -> Shape:
        shape, encoded = self.context.data.record(self.source, self.annotated)
        self.encoded = encoded
        forced = self._forced_channels() if encoded else None
        may_vary = encoded or self.batch == 1  # Raw records of several sizes come one at a time.
        return (forced or shape[0], *(self.counted_size(shape[1:]) if may_vary else shape[1:]))

    def read_sizes(self) -> ImageSizes:
        return self.context.data.image_sizes(self.source, annotated=self.annotated)

    def count_source(self) -> int:
        return self.context.data.count_records(self.source)

    def channels(self) -> int | None:
        return self._forced_channels() or super().channels()

    def _forced_channels(self) -> int | None:
        transform = self.param.transform_param
        return 3 if transform.force_color else 1 if transform.force_gray else None


@rule("ImageData")
class ImageList(Images):
    block = "image_data_param"
    default_batch = 1
    takes_new_size = True
    paired: ClassVar[bool] = False  # Whether each line of the list names a label map too.

    @property
    def folder(self) -> str:
        return self.layer.text(f"{self.block}.root_folder")

    def read_sample(self) -> Shape:
        try:
            size = self.context.data.listed_image(self.source, self.folder, self.paired)[1:]
        except (DataMissing, DataUnread):
            size = self.resized() or ()
            if not size:
                raise
        return (self.channels(), *self.counted_size(size))

    def first_listed_files(self) -> list[str]:
        line = self.first_line()
        image = line.split()[:1] if self.paired else line.rsplit(None, 1)[:1]
        return [self.folder + path for path in image]

    def read_sizes(self) -> ImageSizes:
        return self.context.data.image_sizes(self.source, self.folder, self.paired)

    def count_source(self) -> int:
        return self.context.data.count_lines(self.source)

    def channels(self) -> int:
        return 3 if self.layer.flag(f"{self.block}.is_color", True) else 1


@rule("WindowData")
class Windows(Images):
    """Warps each window to the crop's size, whatever the image's."""

    block = "window_data_param"
    read_from = "BVLC Caffe"

    def sample(self) -> Shape:
        crop = self.layer.integer(_CROP)
        self.require(crop, "needs a crop_size in its transform_param")
        try:
            given = self.context.given.get(self.layer.tops[0])
            channels = given[0] if given else self.context.data.window_channels(self.source)
        except (DataMissing, DataUnread) as error:
            channels = self.channels() or _USUAL_CHANNELS
            self.say_shape_is_assumed((channels, crop, crop), "its crop", error)
        return channels, crop, crop

    def dependence(self) -> Dependence:
        reason = (
            "fills each batch with a share of foreground windows, rounded down to a whole number"
        )
        return Dependence("approximate", "mixes_samples", reason)


@rule("HDF5Data")
class Hdf5(Batched):
    block = "hdf5_data_param"

    def set_up(self) -> Sequence[Shape | None]:
        names, why = self.layer.tops, None
        samples = {name: clue.shape for name, clue in self.context.clues.items() if clue.pins_size}
        try:
            file = self.context.data.largest_hdf5(self.source, names)
        except (DataMissing, DataUnread) as error:
            why = error
        else:
            samples = {name: shape[1:] for name, shape in file.shapes.items()}
            self.host_bytes = FLOAT * sum(map(prod, file.shapes.values()))
            self.whole_file = file.path
        samples.update(self.context.given)
        for name in names:
            if why and name not in samples:
                self.ask_for_shape(name, why.message)
            elif why and name not in self.context.given:
                self.say_shape_is_assumed(samples[name], self.context.clues[name].origin, why)
        return [(self.batch, *samples[name]) if name in samples else None for name in names]

    def stored_samples(self) -> dict[str, Shape]:
        tops = zip(self.layer.tops, self.top) if self.whole_file else ()
        return {name: top.shape[1:] for name, top in tops}

    def first_listed_files(self) -> list[str]:
        return self.first_line().split()

    def count_source(self) -> int:
        return self.context.data.count_hdf5_rows(self.source, self.layer.tops[0])
