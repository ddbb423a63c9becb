"""Layers that join, part or drop blobs."""

from __future__ import annotations

from protofit.layers.blob import FLOAT, Blob, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Dependence
from protofit.layers.rule import MANY, Rule, Slot, rule
from protofit.model import Shape


@rule("Split")
class Fanout(Rule):
    top_range = (1, MANY)
    in_place_allowed = False

    def set_up(self) -> list[Shape]:
        return [self.shape] * len(self.top)

    def forward(self) -> None:
        for top in self.top:
            top.data = self.bottom[0].data


class ImplicitSplit(Fanout):
    is_implicit = True


def implicit_split(writer: Rule, blob: Blob, readers: int) -> Rule:
    """What Caffe puts after a top with several readers."""
    split = ImplicitSplit(writer.layer, writer.context)
    split.bottom = [blob]
    split.top = [split.new_blob() for _ in range(readers)]
    return split


class AlongAxis(Rule):
    """Concat and Slice, which share their bottom's buffers when there is nothing to move."""

    def written_axis(self) -> int:
        kind = self.layer.type.lower()
        return self.layer.integer(
            f"{kind}_param.{kind}_dim", self.layer.integer(f"{kind}_param.axis", 1)
        )

    @property
    def along_batch(self) -> bool:
        return self.written_axis() in (0, -len(self.shape)) and not self.passes_through

    @property
    def passes_through(self) -> bool:
        return len(self.bottom) == len(self.top) == 1

    def forward(self) -> None:
        if self.passes_through:
            self.top[0].data, self.top[0].diff = self.bottom[0].data, self.bottom[0].diff
        else:
            super().forward()

    def backward(self) -> None:
        if not self.passes_through:
            super().backward()


@rule("Concat")
class Concat(AlongAxis):
    bottom_range = (1, MANY)

    def stacks_samples(self) -> bool:
        return self.along_batch

    def set_up(self) -> list[Shape]:
        axis = self.axis(self.written_axis())
        rests = {
            (len(blob.shape), blob.shape[:axis], blob.shape[axis + 1 :]) for blob in self.bottom
        }
        self.require(len(rests) == 1, f"needs bottoms that differ only along axis {axis}")
        return [
            (
                *self.shape[:axis],
                sum(blob.shape[axis] for blob in self.bottom),
                *self.shape[axis + 1 :],
            )
        ]


@rule("Slice")
class Slice(AlongAxis):
    top_range = (1, MANY)

    def set_up(self) -> list[Shape]:
        axis, parts = self.axis(self.written_axis()), len(self.top)
        length, points = self.shape[axis], list(self.param.slice_param.slice_point)
        if points:
            lengths = [end - start for start, end in zip([0, *points], [*points, length])]
            self.require(
                len(lengths) == parts and min(lengths) > 0,
                f"cannot cut {length} into {parts} parts at {points}",
            )
        else:
            self.require(length % parts == 0, f"cannot cut {length} into {parts} equal parts")
            lengths = [length // parts] * parts
        return [(*self.shape[:axis], each, *self.shape[axis + 1 :]) for each in lengths]

    def batch_slots(self) -> list[Slot]:
        points = self.layer.find_all("slice_param.slice_point")
        return [self.slot(node) for node in points] if self.along_batch else []

    def dependence(self) -> Dependence | None:
        if self.written_axis() < 0 and not self.bottom[0].known:
            return NO_RULE
        return MIXES_SAMPLES if self.along_batch else None


@rule("Eltwise")
class Eltwise(Rule):
    bottom_range = (2, MANY)
    _MAX = 2

    def set_up(self) -> list[Shape]:
        self.require(
            all(blob.shape == self.shape for blob in self.bottom), "needs bottoms of one shape"
        )
        coefficients = len(self.param.eltwise_param.coeff)
        self.require(
            coefficients in (0, len(self.bottom)), "needs one coeff for each bottom, or none"
        )
        return [self.shape]

    def forward(self) -> None:
        super().forward()
        if self.param.eltwise_param.operation == self._MAX:
            self.scratch(self.count)  # Which bottom won.


@rule("BatchReindex")
class BatchReindex(Rule):
    bottom_range = (2, 2)

    def set_up(self) -> list[Shape]:
        self.require(len(self.bottom[1].shape) == 1, "needs indices with one axis")
        return [self.bottom[1].shape + self.shape[1:]]

    def backward(self) -> None:
        super().backward()
        if self.propagates[0]:
            self.scratch(self.bottom[1].count, *self.shape[:1] * 2)  # The mapping, turned round.

    def dependence(self) -> Dependence:
        return MIXES_SAMPLES


@rule("Filter")
class Filter(Rule):
    """Counted as if every sample passed, which is the size that Caffe gives the tops at set-up."""

    bottom_range = (2, MANY)
    top_range = (1, MANY)

    def set_up(self) -> list[Shape]:
        self.require(
            len(self.top) == len(self.bottom) - 1, "needs one top for each bottom but the selector"
        )
        self.require(
            all(blob.shape[:1] == self.shape[:1] for blob in self.bottom),
            "needs bottoms of one batch",
        )
        return [blob.shape for blob in self.bottom[:-1]]

    def forward(self) -> None:
        touch(*(blob.data for blob in (*self.bottom[:-1], *self.top)))

    def dependence(self) -> Dependence:
        reason = (
            "passes on a varying number of samples, and the loss is averaged over each batch's own"
        )
        return Dependence("approximate", "mixes_samples", reason)

    def derived_from(self) -> str:
        return "BVLC Caffe"


@rule("Silence")
class Silence(Rule):
    bottom_range = (1, MANY)
    top_range = (0, 0)

    def set_up(self) -> list[Shape]:
        return []

    def forward(self) -> None:
        pass


@rule("HDF5Output")
class Hdf5Output(Rule):
    bottom_range = (2, 2)
    top_range = (0, 0)
    output_field = "hdf5_output_param.file_name"

    def set_up(self) -> list[Shape]:
        self.host_bytes = FLOAT * sum(blob.count for blob in self.bottom)
        return []

    def backward(self) -> None:
        pass

    def derived_from(self) -> str:
        return "BVLC Caffe"
