"""What splitting the batch does to training, and the edits that make up for it."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Iterable, Iterator, Mapping, NamedTuple

from protofit.edit.batches import NetBatch
from protofit.layers import LIVE_STATISTICS, MIXES_SAMPLES, Blob, Dependence, Rule, Training
from protofit.memory import Graph, NetEstimate
from protofit.model import Layer, Section
from protofit.text import Edit, Node, Word

_WORST_FIRST: tuple[Training, ...] = ("changed", "unknown", "approximate", "identical")
STEADY_STATISTICS = 16
_ACROSS_SAMPLES = (LIVE_STATISTICS.code, MIXES_SAMPLES.code)
_UNSCALABLE = Dependence(
    "approximate",
    "unscalable_loss",
    "gives a summed loss in a blob that another layer uses too, so no loss_weight makes up for "
    "the batch exactly",
)
_FEEDS_ON = Dependence(
    "approximate",
    "mixes_samples",
    "reduces the whole batch to one figure, which further layers turn into a loss",
)


class Effect(NamedTuple):
    """What to warn of, and the best that can be said of training in its light."""

    training: Training
    code: str
    facts: Mapping[str, object]


def effect(training: Training, code: str, **facts: object) -> Effect:
    return Effect(training, code, facts)


def worst(verdicts: Iterable[Training]) -> Training:
    return min(verdicts, key=_WORST_FIRST.index, default="identical")


class Learning:
    """How the layers on the way to a loss (all, in a net that doesn't train) meet the batch.

    `summed` has the losses that are sums over the batch, as a rule and the place of its top.
    """

    def __init__(self, batch: NetBatch, trains: bool) -> None:
        self.batch = batch
        self.dependences: list[tuple[Rule, Dependence]] = []
        self.summed: list[tuple[Rule, int]] = []
        steps = _on_the_way_to_a_loss(batch.graph) if trains else batch.graph.rules
        read = {blob for rule in steps for blob in rule.bottom}
        self.rules = [rule for rule in steps if not rule.is_implicit]
        for rule in self.rules:
            carries = not batch.carriers.isdisjoint(rule.top)
            feeds_on = carries and rule.top[0] in read and rule.collapses_batch()
            dependence = rule.dependence() or (_FEEDS_ON if feeds_on else None)
            if dependence:
                self.dependences.append((rule, dependence))
            understood = dependence is None or dependence.training != "unknown"
            if carries and understood and not rule.averages_over_batch():
                weights = rule.layer.loss_weights or rule.loss_weights
                self.summed += ((rule, place) for place, weight in enumerate(weights) if weight)
        # Caffe keeps a loss's weight in its top's gradient, where the other layer may overwrite it.
        used = batch.graph.read_blobs
        self.dependences += (
            (rule, _UNSCALABLE)
            for rule, place in self.summed
            if rule.in_place or (rule.top[place] in used and not rule.layer.loss_weights)
        )

    @property
    def least_batch(self) -> int:
        return max((dependence.least_batch for _, dependence in self.dependences), default=1)

    @property
    def has_live_statistics(self) -> bool:
        return any(each.code == LIVE_STATISTICS.code for _, each in self.dependences)

    @property
    def fixed_by(self) -> list[tuple[Rule, Dependence]]:
        """The layers for whose sake the batch is best left alone."""
        return [(rule, each) for rule, each in self.dependences if each.training == "changed"]

    def loss_edits(self, new_batch: int) -> Iterator[Edit]:
        """A loss that sums over the batch shrinks with it, so its weight must grow."""
        factor = Fraction(self.batch.size or new_batch, new_batch)
        if factor == 1:
            return
        for rule, place in self.summed:
            if written := rule.loss_weight_field(place):
                yield from scaled(rule.layer, written, factor)
            else:
                yield from rule.add_loss_weight(float(factor))

    def effects(
        self, before: NetEstimate, after: NetEstimate, more_passes: bool
    ) -> Iterator[Effect]:
        """`before` and `after` differ in the batch alone."""
        old, new = before.batch_size or 1, after.batch_size or 1
        found: dict[Dependence, list[Rule]] = {}
        for rule, each in dict.fromkeys([*self.dependences, *self._misshapen(before, after)]):
            touched = old != new or (more_passes and each.per_pass)
            harmless = each.only_below_least and min(old, new) >= each.least_batch
            if touched and not harmless:
                found.setdefault(each, []).append(rule)
        for each, rules in found.items():
            yield effect(each.training, each.code, layers=_layers(rules), reason=each.reason)
            if each.code == LIVE_STATISTICS.code and new < min(old, STEADY_STATISTICS):
                yield effect(each.training, "small_batch_norm", batch=new)
        if self.summed and old != new:
            layers = _layers(rule for rule, _ in self.summed)
            yield effect("identical", "loss_weight", layers=layers)

    def effects_on_results(self) -> Iterator[Effect]:
        """What another batch does to a net that doesn't train, which leaves training as it is."""
        for rule, each in self.fixed_by:
            yield effect("identical", each.code, layers=[rule.layer], reason=each.reason)
        mixing = [rule for rule, each in self.dependences if each.code in _ACROSS_SAMPLES]
        if mixing:
            yield effect("identical", "results_depend_on_batch", layers=_layers(mixing))

    def _misshapen(self, before: NetEstimate, after: NetEstimate) -> list[tuple[Rule, Dependence]]:
        """A check on the rules: the batch must stay on every blob's first axis, and only there."""
        factor = Fraction(after.batch_size or 1, before.batch_size or 1)
        slots = (self.batch.slots.get(rule.layer, ()) for rule in self.batch.graph.data_rules)
        fewest = min((slot.value for each in slots for slot in each), default=0)
        stacked = False
        for rule in self.rules:
            if stacked and rule.merges_samples():
                return [(rule, MIXES_SAMPLES)]
            stacked = stacked or rule.stacks_samples()
            for name in rule.layer.tops:
                old, new = before.blobs.get(name, ()), after.blobs.get(name, ())
                if old != new and (new != (old[0] * factor, *old[1:]) or old[0] < fewest):
                    return [(rule, rule.dependence() or MIXES_SAMPLES)]
        return []


def scaled(section: Section, node: Node, factor: Fraction) -> list[Edit]:
    value = section.read(node)
    if isinstance(value, Word):
        section.read_integer(node)  # Raises, saying how to fill the placeholder.
    if not math.isfinite(float(value)):
        return []
    return section.replace(node, float(Fraction(str(value)) * factor))


def _on_the_way_to_a_loss(graph: Graph) -> list[Rule]:
    wanted: set[Blob] = set()
    rules = []
    for rule in reversed(graph.steps):
        if any(rule.loss_weights) or not wanted.isdisjoint(rule.top) or rule.may_be_a_loss():
            wanted.update(rule.bottom)
            rules.append(rule)
    return rules[::-1]


def _layers(rules: Iterable[Rule]) -> list[Layer]:
    return [rule.layer for rule in rules]
