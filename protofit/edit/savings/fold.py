"""`--fold`: a run of layers that only scale and shift each channel becomes its first layer.

Nets take each other's weights by the layers' names, so a run must be the same in every net.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Iterator, Mapping, Sequence

from protofit.edit.savings.saving import Offer, Saving, Step
from protofit.errors import EditError
from protofit.files.folded_weights import Affine, FoldedWeights
from protofit.layers import Rule, savings
from protofit.memory.pretrained import require_loadable
from protofit.model import Layer, Net
from protofit.notices import Notice, counted, listed
from protofit.options import Options
from protofit.text import Edit, Remove


class Fold(Saving):
    name = "fold"
    needs_weights = True

    @classmethod
    def is_asked(cls, options: Options) -> bool:
        return options.fold

    def steps(self) -> list[Step]:
        if not self._runs:
            reasons = "; ".join(self._left_alone()) or "the net has no BatchNorm layer"
            raise EditError(f"there is nothing to fold: {reasons}")
        if self.model.weights:
            require_loadable(self.graphs[0], self.model.weights)
            for _ in self.weights()(self.model.weights):  # Its faults show before any search.
                pass
        return [
            Step(self.name, part.name) for run in self._runs for part in run if not part.is_filter
        ]

    def edits(self, steps: Sequence[Step]) -> Iterator[Edit]:
        runs = list(self._runs_of_rules())
        for first, last in {run[0].layer: (run[0], run[-1]) for run in runs}.values():
            yield from savings.absorbing_edits(first)
            yield from first.layer.assign("top", last.layer.tops[0])
        yield from {it.layer: Remove(it.layer.node) for run in runs for it in run[1:]}.values()

    def weights(self) -> FoldedWeights:
        shares = {
            (layer.name, index): spec.name
            for layer in self.model.nets[0].layers
            for index, spec in enumerate(layer.specs)
            if spec.name
        }
        return FoldedWeights(tuple(self._runs), shares)

    def summary(self, steps: Sequence[Step]) -> str:
        return f"{counted(len(steps), 'layer')} folded"

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        message = "the folded net needs its new weights. The old ones may load, and be wrong"
        if self.model.mode != "train":
            message += ". It is for inference, and would not train as the old net does"
        yield Notice("folded", message)
        gone = dict.fromkeys(
            f"'{rule.layer.tops[0]}'"
            for run in self._runs_of_rules()
            for rule in run
            if rule.layer.tops != run[-1].layer.tops
        )
        if gone:
            yield Notice("blobs_gone", f"folding removes these blobs: {listed(gone)}")
        yield from (Notice("not_folded", reason) for reason in self._left_alone())
        solver, first = self.model.solver, self.model.nets[0]
        is_clipped = self.may_train(first) and solver and solver.param.clip_gradients >= 0
        if is_clipped and first.definition.param.force_backward:
            message = "under force_backward, clip_gradients counts the folded layers' gradients too"
            yield Notice("folded", message, "approximate")

    def offer(self) -> Offer | None:
        rules = [rule for rule in self.graphs[0].rules if savings.is_norm(rule.layer)]
        folded = replace(self.options, fold=True)
        choices = [folded] if rules else []
        cost = "That merges frozen BatchNorm into other layers, and writes new weights to -o DIR."
        if self.model.mode == "train" and any(map(self.is_live, rules)):
            choices.append(replace(folded, freeze_norm=True))
            cost += " Freezing it is for fine-tuning."
        return self.offering(cost, *choices) if choices else None

    @cached_property
    def _runs(self) -> list[tuple[Affine, ...]]:
        parts, links = self._parts(), self._links()
        sharers = defaultdict(set)
        for layer in (layer for net in self.every_net for layer in net.layers):
            for spec in layer.specs:
                sharers[spec.name or layer].add(layer.name)
        groups = [names for names in sharers.values() if len(names) > 1]
        while True:
            runs = list(self._chained(parts, links))
            # Those that share weights must all give them up, and a filter cannot.
            merged = {part.name for run in runs for part in run if not part.is_filter}
            bound = {name for names in groups if not names <= merged for name in names}
            if not any(part.name in bound for run in runs for part in run):
                return runs
            parts = {name: part for name, part in parts.items() if name not in bound}

    def _parts(self) -> dict[str, Affine]:
        """The layers that compute the same in each net that has them, and never change."""
        found: dict[str, set[Affine | None]] = defaultdict(set)
        tops: dict[object, tuple[str, ...]] = {}
        for net, rules in self.every_net.items():
            names, trains = Counter(layer.name for layer in net.layers), self.may_train(net)
            for rule in rules:
                name, part = rule.layer.name, savings.as_affine(rule)
                first_tops = tops.setdefault((net.definition, name), rule.layer.tops)
                is_clear = names[name] == 1 and first_tops == rule.layer.tops
                changes = self.is_live(rule) or (trains and part and _learns(rule, part))
                found[name].add(part if is_clear and not changes else None)
        return {name: part for name, (part, *others) in found.items() if part and not others}

    def _links(self) -> dict[str, str]:
        """The layer that alone reads each layer's top, where no net has one without the other."""
        seen = Counter(layer.name for net in self.every_net for layer in net.layers)
        pairs: Counter[tuple[str, str]] = Counter()
        # If a layer writes over one of these, that changes a gradient, and must go on doing so.
        rules = (rule for net in self.model.nets for rule in self.every_net[net])
        reread = {top for rule in rules if rule.rereads_top() for top in rule.layer.tops}
        for net in self.every_net:
            for layer, (reader, *others) in _readers(net).items():
                if not others and (reader.tops == layer.tops or reread.isdisjoint(layer.tops)):
                    pairs[layer.name, reader.name] += 1
        return {a: b for (a, b), count in pairs.items() if count == seen[a] == seen[b]}

    def _chained(
        self, parts: Mapping[str, Affine], links: Mapping[str, str]
    ) -> Iterator[tuple[Affine, ...]]:
        def joins(one: Affine, other: Affine) -> bool:
            # A Scale by itself is often a new constant, which the weights to start from lack.
            is_stored = one.is_norm or other.is_norm or self.model.mode != "train"
            return is_stored and not other.is_filter

        pairs = ((parts[a], parts[b]) for a, b in links.items() if a in parts and b in parts)
        after = {one: other for one, other in pairs if joins(one, other)}
        followers = set(after.values())
        for run in ([part] for part in parts.values() if part not in followers):
            while run[-1] in after:
                run.append(after[run[-1]])
            if len(run) > 1 or run[0].is_norm:
                yield tuple(run)

    def _runs_of_rules(self) -> Iterator[list[Rule]]:
        for rules in self.every_net.values():
            named = {rule.layer.name: rule for rule in rules}
            yield from (
                [named[it.name] for it in run] for run in self._runs if run[0].name in named
            )

    def _left_alone(self) -> Iterator[str]:
        folded = {part.name for run in self._runs for part in run}
        rules = [
            it for each in self.every_net.values() for it in each if it.layer.name not in folded
        ]
        norms = [rule for rule in rules if savings.is_norm(rule.layer)]
        reasons = {
            "a fork's layer may compute in another way": filter(savings.is_a_forks, rules),
            "live statistics are folded only with --freeze-norm": filter(self.is_live, norms),
            "the nets differ there, or a setting is unusual": iter(norms),
        }
        told: set[str] = set()
        for reason, found in reasons.items():
            if names := [rule.layer.name for rule in found if rule.layer.name not in told]:
                told.update(names)
                yield f"{reason}, so --fold leaves {listed(map(repr, names))}"


def _learns(rule: Rule, part: Affine) -> bool:
    return not part.is_norm and any(rule.multipliers(index)[0] for index in range(part.blobs))


def _readers(net: Net) -> dict[Layer, list[Layer]]:
    writers: dict[str, Layer] = {}
    readers = defaultdict(list)
    for layer in net.layers:
        for writer in filter(None, map(writers.get, layer.bottoms)):
            readers[writer].append(layer)
        writers.update(dict.fromkeys(layer.tops, layer))
    return readers
