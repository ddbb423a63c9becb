"""Layers that join, part or drop blobs."""

from __future__ import annotations

from typing import Sequence

from protofit.layers.blob import FLOAT, touch
from protofit.layers.dependence import MIXES_SAMPLES, MOST_RUNS, NO_RULE, Dependence, Samples
from protofit.layers.rule import MANY, Context, Flow, Rule, rule
from protofit.model import Layer, Shape


@rule("Split")
class Fanout(Rule):
    top_range = (1, MANY)
    in_place_allowed = False
    is_view = True

    def set_up(self) -> list[Shape]:
        return [self.shape] * len(self.top)

    def forward(self) -> None:
        for top in self.top:
            top.data = self.bottom[0].data

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        return Flow([bottoms[0]] * len(self.top))


class AlongAxis(Rule):
    """Concat and Slice, which share their bottom's buffers when there is nothing to move."""

    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        self.is_view = len(layer.bottoms) == len(layer.tops) == 1

    def written_axis(self) -> int:
        kind = self.layer.type.lower()
        return self.layer.integer(
            f"{kind}_param.{kind}_dim", self.layer.integer(f"{kind}_param.axis", 1)
        )

    def forward(self) -> None:
        if self.is_view:
            self.top[0].data, self.top[0].diff = self.bottom[0].data, self.bottom[0].diff
        else:
            super().forward()

    def backward(self) -> None:
        if not self.is_view:
            super().backward()

    def rereads_top(self) -> bool:
        return self.is_view


@rule("Concat")
class Concat(AlongAxis):
    bottom_range = (1, MANY)

    def stacks_samples(self) -> bool:
        return self.known_axis(self.written_axis()) == 0 and not self.is_view

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        held = [samples for samples in bottoms if samples]
        lead, axis = held[0], self.known_axis(self.written_axis())
        if axis is None:
            return Flow([lead], NO_RULE)
        if axis != lead.axis:
            return Flow([lead], MIXES_SAMPLES if len(set(held)) > 1 else None)
        runs = tuple(run for samples in held for run in samples.runs)
        stacked = all(samples and samples.axis == axis for samples in bottoms)
        if stacked and len(runs) <= MOST_RUNS:
            return Flow([Samples(axis, runs)])
        rows = self.top[0].shape[axis] if self.top[0].known else sum(runs)
        return Flow([Samples(axis, (rows,))], MIXES_SAMPLES)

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

    def may_cut_samples(self) -> bool:
        return self.known_axis(self.written_axis()) is None and not self.is_view

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        samples, axis, parts = bottoms[0], self.known_axis(self.written_axis()), len(self.top)
        if axis is None or self.layer.placeholders:
            return Flow([samples] * parts, NO_RULE if axis in (None, 0) else None)
        if not samples or axis != samples.axis:
            return Flow([samples] * parts)
        slots = [self.slot(node) for node in self.layer.find_all("slice_param.slice_point")]
        points = [slot.value for slot in slots]
        points = points or [samples.length * part // parts for part in range(1, parts)]
        if pieces := samples.cut(points):
            return Flow(pieces, None, slots)
        ends = zip([0, *points], [*points, samples.length])
        guess = [Samples(axis, (max(end - start, 1),)) for start, end in ends]
        return Flow(guess, MIXES_SAMPLES, slots)


@rule("Eltwise")
class Eltwise(Rule):
    bottom_range = (2, MANY)
    elementwise = sound_in_place = True
    _PROD, _MAX = 0, 2

    def set_up(self) -> list[Shape]:
        self.require(len({blob.shape for blob in self.bottom}) == 1, "needs bottoms of one shape")
        coefficients = len(self.param.eltwise_param.coeff)
        self.require(
            coefficients in (0, len(self.bottom)), "needs one coeff for each bottom, or none"
        )
        return [self.shape]

    def forward(self) -> None:
        super().forward()
        if self.param.eltwise_param.operation == self._MAX:
            self.scratch(self.count)  # Which bottom won.

    def spoils_gradient(self) -> bool:
        return self.in_place and self.param.eltwise_param.operation == self._PROD

    def rereads_top(self) -> bool:
        return bool(self.param.eltwise_param.operation == self._PROD)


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
    read_from = "BVLC Caffe"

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
    read_from = "BVLC Caffe"

    def set_up(self) -> list[Shape]:
        self.host_bytes = FLOAT * sum(blob.count for blob in self.bottom)
        return []

    def backward(self) -> None:
        pass

    def dependence(self) -> Dependence:
        reason = "saves one batch, and Caffe stops at a second pass"
        return Dependence("changed", "file_per_batch", reason)
