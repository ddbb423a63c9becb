"""Where a model's batches are written, and which nets must change theirs together."""

from __future__ import annotations

from fractions import Fraction
from typing import Collection, Iterator, Sequence

from protofit.errors import EditError, NetError
from protofit.layers import Blob, Rule, Slot
from protofit.memory import Graph, build_nets
from protofit.model import Layer, Model
from protofit.text import Edit


class NetBatch:
    """One net's batch, the numbers that are in proportion to it, and the blobs that carry it."""

    def __init__(
        self, graph: Graph, multiples_follow: bool, constants: Collection[Layer] = ()
    ) -> None:
        self.graph = graph
        self.size = graph.batch_size
        self.slots: dict[Layer, list[Slot]] = {}
        self.carriers: set[Blob] = set()
        self._multiples_follow = multiples_follow
        self._read = {
            slot.value
            for rule in graph.data_rules
            if not rule.is_written_out
            for slot in rule.batch_slots()
        }
        for rule in graph.steps:
            if rule.layer in constants:
                continue
            fed = not self.carriers.isdisjoint(rule.bottom)
            slots = self._slots_of(rule) if fed or not rule.bottom else []
            if slots:
                self.slots[rule.layer] = slots
            if fed or slots or (rule in graph.data_rules and not rule.is_written_out):
                self.carriers.update(rule.top)

    @property
    def doubtful(self) -> list[Layer]:
        """The layers with a written-out dim that is only taken for the batch."""
        return [
            rule.layer
            for place, rule in enumerate(self.graph.data_rules)
            if rule.is_written_out
            and any(place or slot.value != self.size for slot in self.slots.get(rule.layer, ()))
        ]

    def edits(self, size: int | None) -> Iterator[Edit]:
        if size is None or self.size is None or size == self.size:
            return
        for layer, slots in self.slots.items():
            for slot in slots:
                value = Fraction(slot.value * size, self.size)
                if value.denominator != 1:
                    raise NetError(
                        f"{layer} has {slot.value} where the batch is {self.size}, and at a batch "
                        f"of {size} that is no whole number",
                        layer.location,
                    )
                yield from slot.write(int(value))

    def _slots_of(self, rule: Rule) -> list[Slot]:
        if not self.size or (rule.bottom and rule.layer.placeholders):
            return []
        slots = rule.batch_slots()
        if not rule.is_written_out:
            return slots
        multiples = self._multiples_follow and self.size > 1
        return [
            slot
            for slot in slots
            if slot.value in (self.size, *self._read) or (multiples and slot.value % self.size == 0)
        ]


def find_batches(model: Model, graphs: Sequence[Graph]) -> list[NetBatch]:
    """A constant's first dim may be the batch, or a multiple, by chance: then doubling fails."""
    batches = [NetBatch(graph, multiples_follow=True) for graph in graphs]
    doubtful = list(dict.fromkeys(layer for batch in batches for layer in batch.doubtful))
    if not doubtful or _can_double(model, batches):
        return batches
    for constants in ([], *([layer] for layer in doubtful), doubtful):
        batches = [NetBatch(graph, multiples_follow=False, constants=constants) for graph in graphs]
        if _can_double(model, batches):
            return batches
    return [NetBatch(graph, multiples_follow=False) for graph in graphs]


def _can_double(model: Model, batches: Sequence[NetBatch]) -> bool:
    try:
        doubling = [edit for batch in batches for edit in batch.edits(2 * (batch.size or 0))]
        build_nets(model.previewed(doubling))
    except (NetError, EditError):
        return False
    return True


def linked_groups(batches: Sequence[NetBatch]) -> list[list[int]]:
    """The nets' indices, in order, grouped where they share a layer that holds the batch."""
    groups: list[list[int]] = []
    for index, batch in enumerate(batches):
        linked = [
            group
            for group in groups
            if any(batch.slots.keys() & batches[other].slots.keys() for other in group)
        ]
        groups = [group for group in groups if group not in linked]
        groups.append(sorted([index, *(other for group in linked for other in group)]))
    return sorted(groups)
