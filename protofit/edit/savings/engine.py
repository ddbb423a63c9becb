"""The engine, either way. cuDNN's layers take handles and workspace, and Caffe's take buffers."""

from __future__ import annotations

from functools import cached_property
from typing import Iterator, Sequence

from protofit.edit.savings.saving import Saving, Step
from protofit.layers import Rule, savings
from protofit.machine import Target
from protofit.machine.fields import has_field
from protofit.memory.samples import guessed
from protofit.model.schema import fields_of
from protofit.notices import Notice, counted
from protofit.text import Edit, Node, Remove

_ONLY_ROUNDING = Notice(
    "squeezed_engine", "Results change only by rounding, and the speed may go up or down"
)


class OffCudnn(Saving):
    name = "engine"

    def free_steps(self, target: Target) -> list[Step]:
        if not (target.uses_profile and "cudnn" in target.engines):
            return []
        lacking = {
            block
            for block, field in fields_of("LayerParameter").items()
            if has_field(target.caffe, field.message, "engine") is False
        }
        barred = {layer.name for layer, rule in self.rules.items() if rule.engine_block in lacking}
        return [step for step in self.steps() if step.layer not in barred]

    def steps(self) -> list[Step]:
        return [
            Step(self.name, layer, max(map(savings.engine_rank, rules)))
            for layer, rules in self._on_cudnn.items()
        ]

    def edits(self, steps: Sequence[Step]) -> list[Edit]:
        rules = (rule for step in steps for rule in self._on_cudnn[step.layer])
        return [edit for rule in rules for edit in savings.engine_edits(rule)]

    def summary(self, steps: Sequence[Step]) -> str:
        return f"engine: CAFFE in {counted(len(steps), 'layer')}"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        yield _ONLY_ROUNDING

    @cached_property
    def _on_cudnn(self) -> dict[str, list[Rule]]:
        found: dict[str, list[Rule]] = {}
        graphs = (guessed(self.model, it) for it in self.graphs)  # A wrong guess does no harm here.
        for rule in (rule for graph in graphs for rule in graph.rules):
            if rule.handles:
                found.setdefault(rule.layer.name, []).append(rule)
        return {name: it for name, it in found.items() if all(map(savings.may_leave_cudnn, it))}


class OnCudnn(Saving):
    name = "cudnn"

    def free_steps(self, target: Target) -> list[Step]:
        return self.steps() if target.uses_profile and target.engine == "cudnn" else []

    def steps(self) -> list[Step]:
        return [Step(self.name, name) for name, nodes in self._written.items() if all(nodes)]

    def edits(self, steps: Sequence[Step]) -> list[Edit]:
        return [Remove(node) for step in steps for node in self._written[step.layer] if node]

    def summary(self, steps: Sequence[Step]) -> str:
        return f"{counted(len(steps), 'layer')} back on cuDNN"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        yield _ONLY_ROUNDING

    @cached_property
    def _written(self) -> dict[str, list[Node | None]]:
        """A name is a step only if it is so in every net. Else it may be a step off cuDNN."""
        found: dict[str, list[Node | None]] = {}
        for layer, rule in self.rules.items():
            found.setdefault(layer.name, []).append(savings.needless_engine(rule))
        return found
