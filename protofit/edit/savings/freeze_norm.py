"""`--freeze-norm`: BatchNorm keeps the statistics that it has, so that any batch will do."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Iterator, Sequence

from protofit.edit.savings.saving import Offer, Saving, Step
from protofit.errors import EditError, OptionError
from protofit.files.weights import weight_shapes
from protofit.layers import Rule, savings
from protofit.notices import Notice, counted
from protofit.options import Options
from protofit.text import Edit, distinct


class FreezeNorm(Saving):
    name = "freeze_norm"
    needs_weights = True

    @classmethod
    def is_asked(cls, options: Options) -> bool:
        return options.freeze_norm

    def steps(self) -> list[Step]:
        live = [rule for rule in self._norms if self.is_live(rule)]
        if self.model.mode != "train" and not live:
            raise OptionError("--freeze-norm is about training, but the mode is inference")
        for rule in live:
            if not savings.statistics_switch(rule):
                message = f"in its fork, {rule.layer} has no setting that freezes its statistics"
                raise EditError(message, rule.layer.location)
        if not any(map(savings.statistics_switch, self._norms)):
            raise EditError("--freeze-norm has no use here: the net has no BatchNorm layer")
        if self.model.weights:
            self._require_statistics(live, set(weight_shapes(self.model.weights)))
        return [Step(self.name, name) for name in dict.fromkeys(it.layer.name for it in live)]

    def edits(self, steps: Sequence[Step]) -> list[Edit]:
        switches = ((rule.layer, savings.statistics_switch(rule)) for rule in self._norms)
        return distinct(edit for layer, it in switches if it for edit in layer.assign(it, True))

    def summary(self, steps: Sequence[Step]) -> str:
        return "frozen statistics"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        if steps:
            layers = counted(len(steps), "BatchNorm layer")
            message = f"the statistics of {layers} now stay as the weights have them"
            yield Notice("frozen", message, "changed")

    def offer(self) -> Offer | None:
        rules = self.graphs[0].rules
        if self.model.mode != "train" or not any(map(self.is_live, rules)):
            return None
        cost = "This is for fine-tuning: BatchNorm keeps the statistics that it has."
        offer = self.offering(cost, replace(self.options, freeze_norm=True))
        return offer._replace(saves_memory=any(map(savings.needs_less_if_frozen, rules)))

    @cached_property
    def _norms(self) -> list[Rule]:
        return [
            it for rules in self.every_net.values() for it in rules if savings.is_norm(it.layer)
        ]

    def _require_statistics(self, live: Sequence[Rule], stored: set[str]) -> None:
        """Frozen at zero, they would multiply each value by some hundreds."""
        shared = {s.name for it in self._norms if it.layer.name in stored for s in it.layer.specs}
        for layer in (rule.layer for rule in live if rule.layer.name not in stored):
            if not any(spec.name and spec.name in shared for spec in layer.specs):
                raise EditError(
                    f"{layer} is not in {self.model.weights}, so it has no statistics to keep; "
                    "give --weights a file that has it, or freeze only the others with --freeze-to",
                    layer.location,
                )
