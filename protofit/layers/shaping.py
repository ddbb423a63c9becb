"""Layers that give values another shape, or pick from them."""

from __future__ import annotations

from math import prod
from typing import Sequence

from protofit.layers.blob import show, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Samples, Total
from protofit.layers.rule import Flow, OnHost, Rule, Sizes, rule
from protofit.model import Shape
from protofit.text import Edit

_DIMS = "reshape_param.shape.dim"


class View(Rule):
    """Gives its bottom's values another shape, in the same order."""

    in_place_allowed = False
    is_view = True

    def lost(self) -> Flow:
        """The samples are scattered over several axes."""
        return Flow([Samples(0, (max(prod(self.top[0].shape[:1]), 1),))], MIXES_SAMPLES)


@rule("Reshape")
class Reshape(View):
    def set_up(self) -> list[Shape]:
        settings, rank = self.param.reshape_param, len(self.shape)
        first, last = self._replaced_axes()
        self.require(0 <= first <= last <= rank, "has an axis or num_axes out of range")
        written = tuple(settings.shape.dim)
        self.require(0 not in written[rank - first :], "has a dim of 0 with no axis to copy")
        dims = [dim or self.shape[first + index] for index, dim in enumerate(written)]
        shape = [*self.shape[:first], *dims, *self.shape[last:]]
        if shape.count(-1) == 1 and 0 not in shape:
            shape[shape.index(-1)] = self.count // prod(dim for dim in shape if dim != -1)
        self.require(
            prod(shape) == self.count and min(shape, default=0) >= 0,
            f"cannot give its bottom the dims {show(written)}",
        )
        return [tuple(shape)]

    def forward(self) -> None:
        self.top[0].data, self.top[0].diff = self.bottom[0].data, self.bottom[0].diff

    def backward(self) -> None:
        pass

    def _replaced_axes(self) -> tuple[int, int]:
        settings, rank = self.param.reshape_param, len(self.shape)
        first = settings.axis if settings.axis >= 0 else rank + settings.axis + 1
        return first, rank if settings.num_axes == -1 else first + settings.num_axes

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        (samples,) = filter(None, bottoms)
        if not self.top[0].known:
            return self._follow_blindly(samples)
        first, last = self._replaced_axes()
        slots = dict(enumerate(map(self.slot, self.layer.find_all(_DIMS)), first))
        found = {each.axis: each for each in samples.reshaped(self.shape, self.top[0].shape)}
        kept = samples.axis + first + len(slots) - last if samples.axis >= last else samples.axis
        is_copied = kept in slots and slots[kept].value == 0
        if is_copied or not first <= samples.axis < last:
            return Flow([found[kept]]) if kept in found else self.lost()
        axes = [axis for axis in found if axis in slots and slots[axis].value]
        if not axes:
            return self.lost()
        # Dims of 1 may come first. They are the batch only if that is 1 too.
        axis = axes[0 if samples.parts == 1 else -1]
        return Flow([found[axis]], None, [slots[axis]] if slots[axis].value > 0 else [])

    def may_cut_samples(self) -> bool:
        """With every dim written and a first of 1, another must hold the batch."""
        settings = self.param.reshape_param
        dims = settings.shape.dim
        is_rigid = settings.num_axes == -1 and dims[:1] == [1] and min(dims) > 0
        return is_rigid and not settings.axis and not self.top[0].known

    def _follow_blindly(self, samples: Samples) -> Flow:
        """Without shapes, only samples that stay where they are can be followed."""
        axis, dims = self.param.reshape_param.axis, self.layer.find_all(_DIMS)
        if samples.axis < axis:
            return Flow([samples])
        lead = self.layer.read(dims[0]) if dims and axis == samples.axis == 0 else None
        if lead == -1 and self.param.reshape_param.num_axes == 1 and not self.layer.placeholders:
            # The other dims come out of the batch alone, so they make groups.
            group = prod(self.param.reshape_param.shape.dim[1:])
            if group > 0 and samples.parts % group == 0:
                return Flow([Samples(0, tuple(run // group for run in samples.runs))])
            return Flow([samples], NO_RULE)
        if lead == 0 or (lead == -1 and len(samples.runs) == 1):
            return Flow([samples])
        if not isinstance(lead, int) or lead < 0 or self.layer.placeholders:
            return Flow([samples], NO_RULE)
        if lead == 1:
            return Flow([samples], MIXES_SAMPLES)
        dependence = NO_RULE if len(samples.runs) > 1 else None
        return Flow([Samples(0, (lead,))], dependence, [self.slot(dims[0])])

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        slots = [self.slot(node) for node in self.layer.find_all(_DIMS)]
        new_map = sizes.get(tuple(slot.value for slot in slots[-2:]))
        if new_map and len(slots) > 2:
            return slots[-2].write(new_map[0]) + slots[-1].write(new_map[1])
        # Otherwise the map is folded into a dim, which grows with its area.
        old, new = (prod(shape[2:] or shape[1:]) for shape in (self.shape, bottom))
        folded = [
            slot for slot in slots[1:] if slot.value > 0 and old > 1 and slot.value % old == 0
        ]
        return folded[-1].write(folded[-1].value // old * new) if folded else []


@rule("Flatten")
class Flatten(View):
    def set_up(self) -> list[Shape]:
        first = self.axis(self.param.flatten_param.axis)
        last = self.axis(self.param.flatten_param.end_axis) + 1
        self.require(first <= last, "has an end_axis before its axis")
        return [(*self.shape[:first], prod(self.shape[first:last]), *self.shape[last:])]

    def forward(self) -> None:
        self.top[0].data = self.bottom[0].data

    def backward(self) -> None:
        self.bottom[0].diff = self.top[0].diff

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        (samples,) = filter(None, bottoms)
        first = self.known_axis(self.param.flatten_param.axis)
        if first is not None and samples.axis < first:
            return Flow([samples])
        if first is None or not self.top[0].known:
            return Flow([samples], NO_RULE)
        axis = max(first, samples.axis + len(self.top[0].shape) - len(self.shape))
        found = samples.reshaped(self.shape, self.top[0].shape)
        return next((Flow([each]) for each in found if each.axis == axis), self.lost())


@rule("Tile")
class Tile(Rule):
    def set_up(self) -> list[Shape]:
        axis, tiles = self.axis(self.param.tile_param.axis), self.param.tile_param.tiles
        self.require(tiles > 0, "needs a number of tiles")
        return [(*self.shape[:axis], self.shape[axis] * tiles, *self.shape[axis + 1 :])]

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        (samples,) = filter(None, bottoms)
        axis, tiles = self.known_axis(self.param.tile_param.axis), self.param.tile_param.tiles
        if axis is None or (axis == samples.axis and tiles < 1):
            return Flow([samples], NO_RULE)
        tiled = samples.repeated(tiles) if axis == samples.axis else samples
        return Flow([tiled]) if tiled else Flow([Samples(axis, (samples.length * tiles,))], NO_RULE)


@rule("Crop")
class Crop(Rule):
    bottom_range = (2, 2)

    def set_up(self) -> list[Shape]:
        first, reference = self.axis(self.param.crop_param.axis), self.bottom[1].shape
        cut = reference[first : len(self.shape)]
        offsets = list(self.param.crop_param.offset) or [0]
        self.require(first + len(cut) == len(self.shape), "needs a second bottom with as many axes")
        self.require(
            len(offsets) in (1, len(cut)), "needs one offset, or one for each axis that it cuts"
        )
        self.require(
            all(
                size - offset >= wanted
                for size, offset, wanted in zip(self.shape[first:], offsets * len(cut), cut)
            ),
            f"cannot cut {show(cut)} out of its first bottom at offset {offsets[0]}",
        )
        return [self.shape[:first] + cut]

    def forward(self) -> None:
        touch(self.bottom[0].data, self.top[0].data)  # The second bottom only lends its shape.
        self.scratch(*[len(self.shape)] * 3)  # Offsets and two sets of strides.

    def backward(self) -> None:
        touch(self.top[0].diff, self.bottom[0].diff)

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        (samples, reference), first = bottoms, self.known_axis(self.param.crop_param.axis)
        if first is None:
            return Flow([samples], NO_RULE)
        cut, lent = (each if each and each.axis >= first else None for each in bottoms)
        if not (cut or lent):
            return Flow([samples])
        keeps_all = cut and lent and (cut.axis, cut.length) == (lent.axis, lent.length)
        return Flow([samples]) if keeps_all else Flow([reference or samples], MIXES_SAMPLES)


@rule("ArgMax")
class ArgMax(OnHost):
    axis_field = "argmax_param.axis"

    def set_up(self) -> list[Shape]:
        settings = self.param.argmax_param
        if settings.HasField("axis"):
            axis = self.axis(settings.axis)
            self.require(
                0 < settings.top_k <= self.shape[axis], f"cannot pick the top {settings.top_k}"
            )
            return [(*self.shape[:axis], settings.top_k, *self.shape[axis + 1 :])]
        self.require(
            self.shape and 0 < settings.top_k <= prod(self.shape[1:]),
            f"cannot pick the top {settings.top_k}",
        )
        columns = 2 if settings.out_max_val else 1
        return [(self.shape[0], columns, settings.top_k, *[1] * (len(self.shape) - 3))]


@rule("Reduction")
class Reduction(Rule):
    _SUM, _MEAN = 1, 4

    def set_up(self) -> list[Shape]:
        return [self.shape[: self.axis(self.param.reduction_param.axis)]]

    def forward(self) -> None:
        settings = self.param.reduction_param
        reduced = prod(self.shape[len(self.top[0].shape) :])
        touch(self.bottom[0].data)
        if settings.operation in (self._SUM, self._MEAN):
            self.scratch(reduced)  # Ones, to sum with.
        if settings.coeff != (reduced if settings.operation == self._MEAN else 1):
            touch(self.top[0].data)  # The sums go to the host, and come back only to be scaled.

    def backward(self) -> None:
        if self.propagates[0]:
            touch(self.bottom[0].diff)

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        (samples,) = filter(None, bottoms)
        settings = self.param.reduction_param
        first = self.known_axis(settings.axis)
        if first is None or samples.axis < first:
            return Flow([samples], NO_RULE if first is None else None)
        return Flow([Total.MEAN if settings.operation == self._MEAN else Total.SUM])
