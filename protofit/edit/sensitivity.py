"""What splitting the batch does to training, and the edits that make up for it."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cached_property
from typing import Collection, Iterable, Iterator, NamedTuple, Sequence

from protofit.edit.batches import NetBatch
from protofit.edit.tracking import ShapeChange, Tracking
from protofit.errors import EditError
from protofit.layers import (
    LIVE_STATISTICS,
    MIXES_SAMPLES,
    NO_RULE,
    TYPE_FIELDS,
    Blob,
    DataRule,
    Dependence,
    Rule,
    Samples,
    Total,
)
from protofit.memory import Graph
from protofit.model import Layer, Section
from protofit.notices import Code, Notice, listed
from protofit.text import Edit, Node, Word

STEADY_STATISTICS = 16
_LARGEST_FLOAT = 3.4e38  # Caffe reads any more as infinite.
_NEUTRAL_FIELDS = (*TYPE_FIELDS, "engine")
_UNSCALABLE = Dependence(
    "approximate",
    "unscalable_loss",
    "gives a summed loss in a blob that another layer uses too, so no loss_weight makes up for the "
    "batch exactly",
    per_pass=True,
)
_SPOILS = Dependence(
    "approximate",
    "overwritten_gradient",
    "writes values of its own over a gradient (a bug in Caffe), and they add up over the batch",
)
_WEARS_OUT = Dependence(
    "approximate",
    "counts_passes",
    "works in place on a constant that Caffe fills only once, so each pass changes it further",
    per_pass=True,
)
_IN_PLACE = NO_RULE._replace(
    reason="works in place, where Caffe may give it wrong results that depend on the batch. Give "
    "its top a name of its own"
)


class Floor(NamedTuple):
    """The least batch that `fit` takes unasked. `reason` is a sentence that names the layers."""

    batch: int
    code: Code
    reason: str


class Sensitivity:
    """How the layers on the way to a loss (all, in a net that doesn't train) meet the batch."""

    def __init__(self, batch: NetBatch | Tracking, trains: bool) -> None:
        self.batch = batch
        self.trains = trains
        self._graph = batch.graph
        self._trackings = (
            [batch]
            if isinstance(batch, Tracking)
            else [batch.tracking, *(twin for _, twin in batch.at_level_0)]
        )
        self._tracking = {rule: each for each in self._trackings for rule in each.graph.steps}

    @cached_property
    def rules(self) -> list[Rule]:
        if not self.trains:
            return self._graph.rules
        return [rule for each in self._trackings for rule in _that_shape_weights(each.graph)]

    @cached_property
    def dependences(self) -> list[tuple[Rule, Dependence]]:
        found = [(rule, each) for rule in self.rules for each in self._dependences_of(rule)]
        if self.trains:
            for tracking in self._trackings:
                found += _misused_gradients(tracking.graph, set(self.rules), self.summed)
            return found
        # A fault in a gradient changes no output, and an unknown data layer only feeds the net.
        return [
            (rule, each)
            for rule, each in found
            if not each.per_pass
            or each is _WEARS_OUT
            or (each.training == "unknown" and rule.bottom)
        ]

    @cached_property
    def summed(self) -> list[tuple[Rule, int]]:
        """The losses that are sums over the batch, each as a rule and the place of its top."""
        return [
            (rule, place)
            for rule in self.rules
            for place, weight in enumerate(_written_loss_weights(rule))
            if weight and self._tracking[rule].top(rule, place) not in (None, Total.MEAN)
            if not ((own := rule.dependence()) and own.training == "unknown")
        ]

    @property
    def scores_depend_on_batch(self) -> bool:
        """Of a net that doesn't train: whether another batch may give other scores or outputs."""
        return not self.trains and bool(self._reasons_for_other_scores)

    @cached_property
    def floor(self) -> Floor | None:
        """None where any batch will do."""
        floors = [(self._least(rule, each), rule, each) for rule, each in self.dependences]
        batch = max((least for least, _, _ in floors), default=1)
        if batch == 1:
            return None
        cause = next(each for least, _, each in floors if least == batch)
        rules = (rule for _, rule, each in floors if each == cause)
        return Floor(batch, cause.code, _about(rules, cause.reason))

    @property
    def is_changed_by_a_split(self) -> bool:
        return not all(each.only_below_least for _, each in self.dependences)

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
            if written := rule.layer.find_all("loss_weight"):
                yield from scaled(rule.layer, written[place], factor)
                continue
            tops = set(rule.layer.tops)
            for layer in rule.context.net.definition.layers:
                if tops.intersection(layer.tops).intersection(layer.bottoms):
                    raise EditError(
                        f"{rule.layer} needs a loss_weight at another batch, which Caffe rejects "
                        f"while {layer} works in place on its top",
                        layer.location,
                    )
            yield from rule.layer.assign("loss_weight", float(factor), after="top")

    def pass_edits(self, factor: Fraction) -> list[Edit]:
        """For this many times the passes in an update."""
        rules = self.rules if self.trains and factor != 1 else ()
        return [edit for rule in rules for edit in rule.follow_passes(float(factor))]

    def notices(self, change: ShapeChange, more_passes: bool) -> Iterator[Notice]:
        old, new = change.old_batch or 1, change.new_batch or 1
        found: dict[Dependence, list[Rule]] = {}
        for rule, each in dict.fromkeys([*self.dependences, *self._misshapen(change)]):
            touched = old != new or (more_passes and each.per_pass)
            enough = min(old, new) >= self._least(rule, each)
            harmless = each.only_below_least and enough and self._tracking[rule].rows(rule)
            if touched and not harmless:
                found.setdefault(each, []).append(rule)
        for each, rules in found.items():
            message = _about(rules, each.reason)
            if each.code == LIVE_STATISTICS.code and new < min(old, STEADY_STATISTICS):
                message += f". At a batch of {new}, those figures are noisy"
            yield Notice(each.code, message, each.training)
        if self.summed and old != new:
            reason = "gives a loss that is a sum over the batch, so its loss_weight is scaled"
            yield Notice("loss_weight", _about((rule for rule, _ in self.summed), reason))

    def notices_of_loss_edits(self, tested: Collection[Layer]) -> Iterator[Notice]:
        """On the test nets, whose layers are `tested`."""
        if rules := [rule for rule, _ in self.summed if rule.layer in tested]:
            yield _other_scores(
                rules,
                "is in a test net too, so its scaled loss_weight changes the loss that a test "
                "prints",
            )

    def notices_on_results(self, change: ShapeChange) -> Iterator[Notice]:
        """What another batch does to a net that doesn't train, which leaves training as it is."""
        for rule, each in self.fixed_by:
            yield Notice(each.code, _about([rule], each.reason))
        misshapen = [(rule, each.reason) for rule, each in self._misshapen(change)]
        found: dict[str, list[Rule]] = {}
        for rule, reason in [*self._reasons_for_other_scores, *misshapen]:
            found.setdefault(reason, []).append(rule)
        for reason, rules in found.items():
            yield _other_scores(rules, reason)

    def notices_on(self, training: Sensitivity) -> Iterator[Notice]:
        """Of another batch in a test net, which writes its live statistics into shared weights."""
        live = [rule for rule, each in self.dependences if each.code == LIVE_STATISTICS.code]
        shared = {rule.layer.name for rule in training.rules}
        if rules := [rule for rule in live if rule.layer.name in shared]:
            reason = "takes its mean and variance from each test batch, and Caffe may save them"
            yield Notice(LIVE_STATISTICS.code, _about(rules, reason), "approximate")

    def _dependences_of(self, rule: Rule) -> Iterator[Dependence]:
        own, lost = rule.dependence(), self._tracking[rule].lost_in(rule)
        if lost and lost.training == "changed":
            yield lost
            return
        if own and own.only_below_least and self._tracking[rule].groups_samples(rule):
            reason = f"sees whole groups of samples as its batch, and {own.reason}"
            yield own._replace(code=MIXES_SAMPLES.code, reason=reason)
        elif own:
            yield own
        if lost and (not own or (own.training == "approximate" and own.code != lost.code)):
            yield lost
        if rule.in_place and rule.bottom[0] in self._filled_once:
            yield _WEARS_OUT
        if own is not NO_RULE and rule.bottom:
            yield from _not_known(rule)

    @cached_property
    def _filled_once(self) -> set[Blob]:
        blobs: set[Blob] = set()
        for rule in self._tracking:
            is_filler = (
                isinstance(rule, DataRule) and rule.is_written_out and not rule.fed_by_script
            )
            is_weights = rule.weights and not rule.bottom
            if is_filler or is_weights or (rule.is_view and rule.bottom[0] in blobs):
                blobs.update(rule.top)
        return blobs

    @cached_property
    def _reasons_for_other_scores(self) -> list[tuple[Rule, str]]:
        found = [(rule, each.reason) for rule, each in self.dependences]
        sums = "gives a sum over the batch, which shrinks and grows with it"
        lists = (
            "gives a value for each place in the batch, and a test prints the mean of each place"
        )
        found += ((rule, sums) for rule, _ in self.summed)
        is_averaged = self._graph.net.test_iter is not None
        for rule, place in _outputs(self._graph):
            layout = self._tracking[rule].top(rule, place)
            if layout is Total.SUM:
                found.append((rule, sums))
            elif is_averaged and isinstance(layout, Samples) and rule.top[place].known:
                found.append((rule, lists))
        return found

    def _least(self, rule: Rule, dependence: Dependence) -> int:
        """The net's batch at which this layer gets the rows that it needs."""
        least, size = dependence.least_batch, self.batch.size or 1
        if least is None:
            return size
        rows = self._tracking[rule].rows(rule)
        if least == 1 or rows is None:
            return least
        return max(least, math.ceil(least * size / rows))

    def _misshapen(self, change: ShapeChange) -> list[tuple[Rule, Dependence]]:
        """A check on the rules, by the shapes that the edited net really has."""
        own = self._trackings[0]
        rule = own.first_misshapen(change, filter(own.bottoms.__contains__, self.rules))
        return [(rule, MIXES_SAMPLES)] if rule and not self.is_changed_by_a_split else []


def scaled(section: Section, node: Node, factor: Fraction) -> list[Edit]:
    value = section.read(node)
    if isinstance(value, Word):
        section.read_integer(node)  # Raises, saying how to fill the placeholder.
    if isinstance(value, str) or not abs(value) < _LARGEST_FLOAT:
        return []
    return section.replace(node, float(Fraction(str(value)) * factor))


def _not_known(rule: Rule) -> Iterator[Dependence]:
    """What the layer's rule makes no promise about."""
    shared = [top == bottom for top, bottom in zip(rule.layer.tops, rule.layer.bottoms)]
    if any(shared[1:] if rule.sound_in_place else shared):
        yield _IN_PLACE
    if fields := [node.name for node in rule.unknown_fields() if node.name not in _NEUTRAL_FIELDS]:
        reason = f"has a setting that protofit has no rule for ({listed(fields)})"
        yield NO_RULE._replace(reason=f"{reason}, so it may depend on the batch")


def _written_loss_weights(rule: Rule) -> Sequence[float]:
    """Without the loss that a deploy net is counted with, which must never be written."""
    is_loss = rule.is_loss or rule.layer.is_loss
    return rule.layer.loss_weights or (rule.loss_weights if is_loss else ())


def _that_shape_weights(graph: Graph) -> list[Rule]:
    """The layers on the way to a loss, to saved statistics, or to weights of unknown shape."""
    views = {top for rule in graph.steps if rule.is_view for top in rule.top}
    wanted: set[Blob] = set()
    rules = []
    for rule in reversed(graph.steps):
        is_unseen = rule not in graph.ready
        own = rule.dependence() if rule.weights or is_unseen else None
        if (
            any(rule.loss_weights)
            or not wanted.isdisjoint(rule.top)
            or rule.may_be_a_loss()
            or (is_unseen and (rule.has_weights or rule.filler_block))
            or (own and own.code == LIVE_STATISTICS.code)
            or (own is NO_RULE and rule.weights)  # They may be statistics too.
            or (rule.in_place and rule.bottom[0] in views)  # It changes what other layers read.
        ):
            wanted.update(rule.bottom)
            rules.append(rule)
    return [rule for rule in reversed(rules) if not rule.is_implicit]


def _misused_gradients(
    graph: Graph, wanted: Collection[Rule], summed: Collection[tuple[Rule, int]]
) -> Iterator[tuple[Rule, Dependence]]:
    """Caffe keeps a loss's weight in its top's gradient, where another layer may overwrite it."""
    overwritten: set[Blob] = set()
    learned: set[Blob] = set()
    for rule in graph.steps:
        if rule.weights or not learned.isdisjoint(rule.bottom):
            learned.update(rule.top)
        shares = rule.is_view and len(rule.top) == 1 and rule.bottom[0] in overwritten
        if rule.in_place or shares:
            overwritten.add(rule.top[0])
            if any(rule.layer.loss_weights) and not rule.is_implicit:
                yield rule, _UNSCALABLE
        runs = rule in wanted or not rule.in_place or graph.net.definition.param.force_backward
        if rule.spoils_gradient() and runs and not learned.isdisjoint(rule.top):
            yield rule, _SPOILS
    for rule, place in summed:
        if rule.top[place] in graph.read_blobs and not rule.layer.loss_weights:
            yield rule, _UNSCALABLE


def _outputs(graph: Graph) -> list[tuple[Rule, int]]:
    """The tops that no layer reads, apart from a data layer's own."""
    unread: dict[str, tuple[Rule, int]] = {}
    for rule in graph.rules:
        for name in rule.layer.bottoms:
            unread.pop(name, None)
        if rule.bottom:
            unread.update((name, (rule, place)) for place, name in enumerate(rule.layer.tops))
    return list(unread.values())


def named(layers: Sequence[Layer]) -> str:
    """As the subject of a sentence, in the singular."""
    if len(layers) == 1:
        return str(layers[0])
    names = listed(f"'{layer.name}'" for layer in layers)
    return f"each of the {listed(layer.type for layer in layers)} layers {names}"


def _about(rules: Iterable[Rule], reason: str) -> str:
    return f"{named(list(dict.fromkeys(rule.layer for rule in rules)))} {reason}"


def _other_scores(rules: Iterable[Rule], reason: str) -> Notice:
    message = f"scores and outputs change with the batch: {_about(rules, reason)}"
    return Notice("results_depend_on_batch", message)
