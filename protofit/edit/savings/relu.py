"""A ReLU that works in place needs no blob of its own. The blob before it takes its top's name."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Iterator, Mapping, Sequence

from protofit.edit.savings.saving import Saving, Step
from protofit.layers import Rule, savings
from protofit.machine import Target
from protofit.model import Layer
from protofit.notices import Notice, counted
from protofit.text import Edit


class ReluInPlace(Saving):
    name = "relu"

    def free_steps(self, target: Target) -> list[Step]:
        return self.steps()

    def steps(self) -> list[Step]:
        return [Step(self.name, name, -1) for name in dict.fromkeys(it.name for it in self._users)]

    def edits(self, steps: Sequence[Step]) -> Iterator[Edit]:
        for relu in self._relus(steps):
            for layer in self._users[relu]:
                for node in (*layer.find_all("bottom"), *layer.find_all("top")):
                    if layer.read(node) == relu.bottoms[0]:
                        yield from layer.replace(node, relu.tops[0])

    def summary(self, steps: Sequence[Step]) -> str:
        return f"{counted(len(steps), 'ReLU layer')} in place"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        gone = ", ".join(dict.fromkeys(f"'{relu.bottoms[0]}'" for relu in self._relus(steps)))
        yield Notice("blobs_gone", f"These blobs are gone, so a script cannot read them: {gone}")

    def _relus(self, steps: Sequence[Step]) -> list[Layer]:
        names = {step.layer for step in steps}
        return [relu for relu in self._users if relu.name in names]

    @cached_property
    def _users(self) -> dict[Layer, list[Layer]]:
        """For each ReLU that may work in place, the layers of any phase that name its bottom."""
        found, rules = {}, self.rules
        for definition in dict.fromkeys(net.definition for net in self.model.nets):
            users = defaultdict(list)
            for layer in definition.layers:
                for blob in {*layer.bottoms, *layer.tops}:
                    users[blob].append(layer)
            spoiled = _spoiled(definition.layers, rules)
            for relu in filter(savings.may_work_in_place, definition.layers):
                if relu in rules and relu.tops[0] not in spoiled:
                    *writers, last = own = users[relu.bottoms[0]]
                    if last is relu and all(_may_give_way(rules.get(it), relu) for it in writers):
                        found[relu] = own
        return found


def _spoiled(layers: Sequence[Layer], rules: Mapping[Layer, Rule]) -> set[str]:
    """The blobs that a layer writes over, or whose gradient holds a loss weight, by any name."""
    spoiled: set[str] = set()
    for layer in reversed(layers):
        if layer.loss_weights:
            spoiled.update(layer.tops)
        if not savings.keeps_signs(layer):
            spoiled.update(set(layer.tops) & set(layer.bottoms))
        may_be_a_view = layer not in rules or rules[layer].is_view
        if may_be_a_view and not spoiled.isdisjoint(layer.tops):
            spoiled.update(layer.bottoms)
    return spoiled


def _may_give_way(rule: Rule | None, relu: Layer) -> bool:
    """Whether this layer writes the ReLU's bottom, never runs without it, and is done with it."""
    if rule is None or rule.rereads_top() or rule.derived_from():
        return False
    layer, choice = rule.layer, (relu.includes, relu.excludes)
    is_with_it = choice in (((), ()), (layer.includes, layer.excludes))
    return is_with_it and layer.tops == relu.bottoms and not (layer.loss_weights or layer.foreign)
