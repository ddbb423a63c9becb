"""`engine: CAFFE` takes a layer off cuDNN, so that it makes no handle and takes no workspace."""

from __future__ import annotations

from functools import cached_property
from typing import Iterator, Sequence

from protofit.edit.savings.saving import Saving, Step
from protofit.layers import EngineSlot
from protofit.machine import Target
from protofit.memory import build_nets
from protofit.notices import Notice, counted
from protofit.text import Edit


class OffCudnn(Saving):
    name = "engine"
    needs_cudnn = True

    @classmethod
    def is_free(cls, target: Target) -> bool:
        return target.uses_profile and "cudnn" in target.engines

    def steps(self) -> list[Step]:
        return [
            Step(self.name, layer, max(slot.rank for slot in slots))
            for layer, slots in self._slots.items()
        ]

    def edits(self, steps: Sequence[Step]) -> list[Edit]:
        return [edit for step in steps for slot in self._slots[step.layer] for edit in slot.write()]

    def summary(self, steps: Sequence[Step]) -> str:
        return f"engine: CAFFE in {counted(len(steps), 'layer')}"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        yield Notice(
            "squeezed_engine", "Results change only by rounding, and the speed may go up or down"
        )

    @cached_property
    def _slots(self) -> dict[str, list[EngineSlot]]:
        slots: dict[str, list[EngineSlot]] = {}
        for rule in (rule for graph in build_nets(self.model, cudnn=True) for rule in graph.rules):
            if slot := rule.engine_slot():
                slots.setdefault(rule.layer.name, []).append(slot)
        return slots
