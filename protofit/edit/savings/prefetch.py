"""A lower `prefetch` lets a data layer keep fewer batches waiting on the card."""

from __future__ import annotations

from functools import cached_property
from typing import Iterator, Sequence

from protofit.edit.savings.saving import Saving, Step
from protofit.layers import Slot
from protofit.machine import Target
from protofit.machine.fields import has_field
from protofit.notices import Notice
from protofit.text import Edit

# Two batches keep the card busy, so going down to one comes after every other saving.
_BATCHES_BY_RANK = {-4: 8, -3: 4, -2: 3, -1: 2, 9: 1}


class Prefetch(Saving):
    name = "prefetch"

    def free_steps(self, target: Target) -> list[Step]:
        # Older Caffes have the field and ignore it. One change gave it effect, and added this one.
        is_honoured = has_field(target.caffe, "SolverParameter", "layer_wise_reduce")
        is_refused = has_field(target.caffe, "DataParameter", "prefetch") is False
        return self.steps() if (is_honoured or target.options.squeeze) and not is_refused else []

    @classmethod
    def batches(cls, steps: Sequence[Step]) -> int | None:
        """The most that a data layer keeps after these steps."""
        own = (step for step in steps if step.saving == cls.name)
        return min((_BATCHES_BY_RANK[step.rank] for step in own), default=None)

    def steps(self) -> list[Step]:
        most = max((slot.value for slot in self._slots), default=0)
        return [Step(self.name, rank=rank) for rank, it in _BATCHES_BY_RANK.items() if it < most]

    def edits(self, steps: Sequence[Step]) -> Iterator[Edit]:
        batches = self.batches(steps)
        for slot in self._slots:
            if batches and slot.value > batches:
                yield from slot.write(batches)

    def summary(self, steps: Sequence[Step]) -> str:
        return f"prefetch {self.batches(steps)}"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        costs = ["It needs a Caffe from 2017 or later"] if self.options.squeeze else []
        if self.batches(steps) == 1:
            costs.append("Loading no longer overlaps with computing")
        if costs:
            yield Notice("squeezed_prefetch", ". ".join(costs))

    @cached_property
    def _slots(self) -> list[Slot]:
        rules = {rule.layer: rule for graph in self.graphs for rule in graph.data_rules}
        return list(filter(None, (rule.prefetch_slot() for rule in rules.values())))
