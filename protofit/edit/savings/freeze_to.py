"""`--freeze-to`: layers that do not learn need no gradients for their blobs."""

from __future__ import annotations

from dataclasses import replace
from difflib import get_close_matches
from typing import Iterator, Sequence

from protofit.edit.savings.saving import Offer, Saving, Step
from protofit.errors import EditError, NetError, OptionError
from protofit.layers import savings
from protofit.notices import Notice
from protofit.options import Options
from protofit.text import Edit

_MOST_OFFERED = 2 / 3  # Of the layers that learn. With more frozen, little is left to train.


class FreezeTo(Saving):
    name = "freeze_to"

    @classmethod
    def is_asked(cls, options: Options) -> bool:
        return options.freeze_to is not None

    def steps(self) -> list[Step]:
        last, names = self.options.freeze_to, [rule.layer.name for rule in self.graphs[0].rules]
        if last not in names:
            alike = get_close_matches(last or "", names, 1)
            meant = f"; did you mean '{alike[0]}'?" if alike else ""
            raise OptionError(f"--freeze-to names '{last}', but no layer has that name{meant}")
        return [Step(self.name, name) for name in names[: len(names) - names[::-1].index(last)]]

    def edits(self, steps: Sequence[Step]) -> Iterator[Edit]:
        graph, last = self.graphs[0], steps[-1].layer
        trunk, head = graph.rules[: len(steps)], graph.rules[len(steps) :]
        learning = {spec.name for rule in head for spec in rule.layer.specs if spec.name}
        for rule in trunk:
            if rule.bottom and rule not in graph.ready:
                raise NetError(
                    f"the weights of {rule.layer} are not known, so it cannot be frozen; give the "
                    "input's size with --data-shape",
                    rule.layer.location,
                )
            for name in learning.intersection(spec.name for spec in rule.layer.specs):
                raise EditError(
                    f"{rule.layer} shares the weights '{name}' with a layer after '{last}'; give "
                    "--freeze-to a layer after both",
                    rule.layer.location,
                )
            yield from savings.freezing_edits(rule)
        if all(rule in graph.ready and not rule.weights for rule in head):
            raise EditError(f"no layer after '{last}' has weights, so nothing would learn")
        # The other nets must use the same statistics, and a test net must not go on changing them.
        names, done = {step.layer for step in steps}, {rule.layer for rule in trunk}
        others = (it for rules in self.every_net.values() for it in rules if it.layer not in done)
        live = {it.layer: it for it in others if it.layer.name in names and self.is_live(it)}
        for layer, rule in live.items():
            if switch := savings.statistics_switch(rule):
                yield from layer.assign(switch, True)

    def summary(self, steps: Sequence[Step]) -> str:
        return f"frozen up to '{steps[-1].layer}'"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        message = f"the layers up to '{steps[-1].layer}' no longer learn"
        if not self.model.weights:
            message += ". They need trained weights, so train with --weights FILE"
        yield Notice("frozen", message, "changed")

    def offer(self) -> Offer | None:
        if self.model.mode != "train" or not self.graphs[0].complete:
            return None
        ends: list[str] = []  # A layer goes together with those that work in place after it.
        for rule in self.graphs[0].rules:
            if rule.weights:
                ends[len(ends) - rule.in_place :] = [rule.layer.name]
        return Offer(
            [replace(self.options, freeze_to=it) for it in ends[: int(len(ends) * _MOST_OFFERED)]],
            "This is for fine-tuning: the layers up to there do not learn.",
            last_resort=True,
        )
