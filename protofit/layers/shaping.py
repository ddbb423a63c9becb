"""Layers that give values another shape, or pick from them."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import show, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Dependence
from protofit.layers.rule import Rule, Sizes, Slot, rule
from protofit.model import Shape
from protofit.text import Edit, Node

_DIMS = "reshape_param.shape.dim"


@rule("Reshape")
class Reshape(Rule):
    in_place_allowed = False

    def merges_samples(self) -> bool:
        return self.top[0].shape[:1] < self.shape[:1]

    def set_up(self) -> list[Shape]:
        settings, rank = self.param.reshape_param, len(self.shape)
        first = settings.axis if settings.axis >= 0 else rank + settings.axis + 1
        last = rank if settings.num_axes == -1 else first + settings.num_axes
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

    def batch_slots(self) -> list[Slot]:
        slots = [self.slot(node) for node in self._leading_dims()]
        if not slots or slots[0].value <= 0:
            return []
        if not self.bottom[0].known:
            return slots[:1] if slots[0].value > 1 else []
        holding = [
            slot
            for slot in slots
            if slot.value > 0 and slot.value % max(prod(self.shape[:1]), 1) == 0
        ]
        if all(slot.value != -1 for slot in slots):
            return holding[:1] or slots[:1]
        return slots[:1] if slots[0] in holding else []

    def dependence(self) -> Dependence | None:
        written = self._leading_dims()
        folds_batch = written and self.layer.read(written[0]) == 1 and self.shape[:1] != (1,)
        return MIXES_SAMPLES if folds_batch else None

    def _leading_dims(self) -> list[Node]:
        return self.layer.find_all(_DIMS) if self.param.reshape_param.axis == 0 else []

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
class Flatten(Rule):
    in_place_allowed = False
    axis_field = "flatten_param.axis"

    def set_up(self) -> list[Shape]:
        first = self.axis(self.param.flatten_param.axis)
        last = self.axis(self.param.flatten_param.end_axis) + 1
        self.require(first <= last, "has an end_axis before its axis")
        return [(*self.shape[:first], prod(self.shape[first:last]), *self.shape[last:])]

    def forward(self) -> None:
        self.top[0].data = self.bottom[0].data

    def backward(self) -> None:
        self.bottom[0].diff = self.top[0].diff


@rule("Tile")
class Tile(Rule):
    axis_field = "tile_param.axis"

    def set_up(self) -> list[Shape]:
        axis, tiles = self.axis(self.param.tile_param.axis), self.param.tile_param.tiles
        self.require(tiles > 0, "needs a number of tiles")
        return [(*self.shape[:axis], self.shape[axis] * tiles, *self.shape[axis + 1 :])]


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

    def dependence(self) -> Dependence | None:
        settings = self.param.crop_param
        return MIXES_SAMPLES if settings.axis == 0 and any(settings.offset[:1]) else None


@rule("ArgMax")
class ArgMax(Rule):
    """Runs on the host."""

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
        return [
            (self.shape[0], 1 + settings.out_max_val, settings.top_k, *[1] * (len(self.shape) - 3))
        ]

    def forward(self) -> None:
        pass

    def backward(self) -> None:
        pass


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

    def collapses_batch(self) -> bool:
        return self.param.reduction_param.axis in (0, -len(self.shape))

    def averages_over_batch(self) -> bool:
        return self.collapses_batch() and self.param.reduction_param.operation == self._MEAN

    def dependence(self) -> Dependence | None:
        return NO_RULE if self.param.reduction_param.axis < 0 and not self.bottom[0].known else None
