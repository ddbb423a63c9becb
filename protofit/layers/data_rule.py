"""The base of the rules for data layers: those that have tops and no bottoms."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import ClassVar, Sequence

from protofit.errors import FileError
from protofit.files import DataMissing, DataUnread, exists
from protofit.layers.blob import FLOAT, show
from protofit.layers.rule import Rule, Slot
from protofit.model import Shape
from protofit.text import Node

_CROP_SIDES = (("crop_height", "crop_width"), ("crop_h", "crop_w"), ("crop_size_y", "crop_size_x"))
_DATA_FIELDS = ("source", "mean_file")


class DataRule(Rule):
    """Where a net's samples come from: a source on the disk, a script or a filler."""

    is_written_out: ClassVar[bool] = False  # Its shapes are in the net, and it reads no file.
    fed_by_script: ClassVar[bool] = False
    needs_script: ClassVar[bool] = False  # Caffe stops if no script has fed it.
    reads_images: ClassVar[bool] = False
    takes_new_size: ClassVar[bool] = False  # It has `new_height` and `new_width`.
    stand_in_values: ClassVar[tuple[int, ...]] = ()  # By top, where zeros would not do as data.

    # Found in set-up.
    stored: Shape | None = None  # An image before the crop, if more is known than the crop.
    whole_file: Path | None = None  # The largest of the files that it loads whole, one at a time.
    size_may_vary = False
    shape_is_assumed = False
    has_stand_in_size = False  # A program puts the real size in its place.
    batch_elsewhere: str | None = None  # If its batch is not in the files, what to tell the user.

    # What it reads.

    def stored_samples(self) -> dict[str, Shape]:
        """By top, a sample's shape on the disk, where that is known."""
        return {self.layer.tops[0]: self.stored} if self.stored else {}

    def first_listed_files(self) -> list[str]:
        """If its source is a list of files, those that the first line names."""
        return []

    def data_files(self) -> list[str]:
        """The paths that it reads, as written. Of those in a list, only the first line's."""
        nodes = (node for node in self.layer.view.walk() if node.name in _DATA_FIELDS)
        named = (self.layer.read(node) for node in nodes if not node.is_block)
        return [*(str(path) for path in named if path), *self.first_listed_files()]

    def missing_data(self) -> str | None:
        """Why it cannot read its data here, if it cannot."""
        if self.needs_script:
            return f"{self.layer} is fed by a script"
        for path in self.data_files():
            if not exists(self.context.data.path(path)):
                return f"{path} is not here"
        return None

    # These look through the whole source, so ask only when it matters. They need no set-up.

    def smallest_image(self) -> Shape | None:
        """Before the crop, if its images differ in size."""
        return None

    def mixes_sizes(self) -> bool | None:
        """Whether a batch would hold several sizes, at which Caffe stops. None if not known."""
        return False

    def count_samples(self) -> int | None:
        """How many one round through the source gives. None if that is not cheap to tell."""
        try:
            return self.count_source()
        except (DataMissing, DataUnread):
            return None

    def count_source(self) -> int | None:
        """Raises FileError."""
        return None

    # Where its numbers are written.

    @property
    def crops(self) -> bool:
        """Whether its size slot cuts a window, and doesn't resize."""
        return bool(self.crop_slots())

    def crop_slots(self) -> list[Slot]:
        """Stock Caffe's `crop_size`, or else a fork's fields for the height and the width."""
        fields = {node.name: node for node in self.layer.view.walk()}
        pairs = ([fields[name] for name in names if name in fields] for names in _CROP_SIDES)
        for nodes in (
            self.layer.find_all("transform_param.crop_size"),
            *(it for it in pairs if it[1:]),
        ):
            if nodes and all(self.layer.read_integer(node) > 0 for node in nodes):
                return [self.slot(node) for node in nodes]
        return []

    def crop(self) -> Shape | None:
        slots = self.crop_slots()
        return (slots[0].value, slots[-1].value) if slots else None

    def unknown_fields(self) -> Sequence[Node]:
        return [it for it in super().unknown_fields() if it.name not in chain(*_CROP_SIDES)]

    def written_shapes(self) -> list[list[Node]]:
        """The dims of each top, or of all at once, where the net has them all."""
        return []

    def size_slots(self) -> list[Slot]:
        """Its crop, or its height and width. There are none that `--data-shape` overrides."""
        if any(name in self.context.given for name in self.layer.tops[:1]):
            return []
        maps = [dims[-2:] for dims in self.written_shapes() if len(dims) >= 4]
        sizes = [list(map(self.layer.read, sides)) for sides in maps]
        alike = (sides for sides, size in zip(maps, sizes) if size == sizes[0])
        return [self.slot(node) for node in chain(*alike)]

    def prefetch_slot(self) -> Slot | None:
        """The number of batches kept waiting. None where it is built in, or cannot be written."""
        return None

    # Tools for rules.

    def fill_on_host(self) -> None:
        self.host_bytes = FLOAT * sum(top.count for top in self.top)

    def say_size_varies(self, point: str, details: str) -> None:
        self.size_may_vary = True
        self.warn("varying_size", point, details)

    def say_shape_is_assumed(self, sample: Shape, origin: str, why: FileError) -> None:
        """Of data that is elsewhere, the files are all there is. Data that is here could tell."""
        self.shape_is_assumed, what = True, f"{show(sample)} samples"
        if isinstance(why, DataUnread):
            lack, hint = why.message, f"--data-shape {self.layer.tops[0]}=C,H,W"
            if why.extra:
                lack, hint = "its data is not read", f'`pip install "protofit[{why.extra}]"`'
            self.say_guess("unknown_shape", f"{self.layer} giving {what} ({lack})", hint)
        else:
            self.warn(
                "assumed_shape", f"is assumed to give {what}", f", based on {origin}: {why.message}"
            )

    def say_batch_is_elsewhere(self, point: str, details: str) -> None:
        self.warn("batch_elsewhere", point, details)
        self.batch_elsewhere = self.warnings[-1].message


def source_fields(rule: Rule) -> list[Node]:
    """The fields that may name a database."""
    nodes = rule.layer.view.walk()
    return [node for node in nodes if node.is_string and node.name.endswith("source")]
