"""Builds a net as Caffe does: blobs by name, implicit splits, shapes and shared weights."""

from __future__ import annotations

from functools import cached_property
from math import prod
from typing import Any, Callable, Iterator, Sequence

from protofit.errors import NetError, PlaceholderError
from protofit.layers import INT_MAX, Blob, Context, DataRule, Rule, routing, rule_for, show
from protofit.model import Layer, Shape

Adapt = Callable[[int, Layer, "list[Blob]"], Layer]
"""Gets each layer's index, the layer and its bottoms just before set-up, and may swap the layer."""
Guesser = Callable[[Rule, "Sequence[Shape | None]"], "Sequence[Shape | None]"]
"""Gets each rule that is not complete, with the shapes that it gave, and fills in the others."""

MAX_AXES = 32
MAX_COUNT = 2**56


class Graph:
    """`rules` has one rule for each of the net's layers; `steps` has the implicit splits too."""

    def __init__(
        self, context: Context, adapt: Adapt | None = None, guess: Guesser | None = None
    ) -> None:
        self._guess = guess
        self.net = context.net
        self.context = context
        self.rules: list[Rule] = []
        self.steps: list[Rule] = []
        self.ready: set[Rule] = set()
        self.blobs: dict[str, Blob] = {}
        self._borrowed: set[Blob] = set()  # Weights that an earlier layer owns.
        self._shared: dict[str, Blob] = {}
        self._multipliers: dict[tuple[str, str], float] = {}
        split_tops: dict[str, list[Blob]] = {}  # Those that are still to be read.
        readers = _count_readers(self.net.layers)
        for index, layer in enumerate(self.net.layers):
            bottoms = [
                split_tops[name].pop() if split_tops.get(name) else self.blobs[name]
                for name in layer.bottoms
            ]
            rule = self._add(adapt(index, layer, bottoms) if adapt else layer, bottoms)
            for place, name in enumerate(layer.tops):
                split_tops[name] = self._split(rule, place, readers[index, place])
        self.complete = all(rule.complete for rule in self.rules)

    @property
    def is_whole(self) -> bool:
        """Whether every layer has its shapes, known or guessed."""
        return all(rule in self.ready and (rule.complete or rule.guess) for rule in self.rules)

    @cached_property
    def data_rules(self) -> list[DataRule]:
        """The data layers, with the one that most likely gives the images first."""
        firsts = {name for layer in self.net.layers for name in layer.bottoms[:1]}

        def rank(rule: DataRule) -> tuple[bool, ...]:
            if not (rule.is_written_out or rule.written_shapes()):
                return ()
            is_label = firsts.isdisjoint(rule.layer.tops)
            return _is_written_vector(rule), is_label, not rule.fed_by_script

        return sorted((it for it in self.rules if isinstance(it, DataRule) and it.top), key=rank)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the blobs whose shape is known."""
        return {name: blob.shape for name, blob in self.blobs.items() if blob.known}

    @cached_property
    def read_blobs(self) -> set[Blob]:
        return {blob for rule in self.steps for blob in rule.bottom}

    @property
    def batch_size(self) -> int | None:
        """None if the batch is not in the files."""
        slots = [rule.batch_slots() for rule in self.data_rules if not rule.is_written_out]
        slots = slots or [rule.batch_slots() for rule in self.data_rules]
        return next((each[0].value for each in slots if each), None)

    def learnable(self) -> Iterator[tuple[Rule, int]]:
        """The weights that the solver updates, each as its owner and its place there."""
        for rule in self.rules:
            for index, blob in enumerate(rule.weights):
                if blob not in self._borrowed:
                    yield rule, index

    def weight_shapes(self) -> dict[str, list[Shape]]:
        """Those that rest on a guess are there, but empty."""
        return {
            rule.layer.name: [blob.shape for blob in rule.weights if rule.is_certain]
            for rule in self.rules
            if rule.weights
        }

    def _add(self, layer: Layer, bottoms: list[Blob]) -> Rule:
        rule = rule_for(layer, self.context, bottoms)
        self._add_tops(rule)
        _check_count(rule, "bottom", len(rule.bottom), rule.bottom_range)
        _check_count(rule, "top", len(rule.top), rule.top_range)
        if not rule.in_place_allowed and rule.in_place:
            rule.reject("cannot work in place")
        self.rules.append(rule)
        self._set_up(rule)
        if not (layer.foreign or self.context.fork) and rule in self.ready and rule.complete:
            _check_lists(rule)
        self._share_weights(rule)
        return rule

    def _add_tops(self, rule: Rule) -> None:
        layer = rule.layer
        for place, name in enumerate(layer.tops):
            blob = self.blobs.get(name)
            if blob is None:
                blob = self.blobs[name] = rule.new_top()
            elif place >= len(layer.bottoms) or layer.bottoms[place] != name:
                rule.reject(f"writes '{name}', which an earlier layer writes too")
            elif rule.bottom[place] is not blob:
                rule.reject(f"works in place on '{name}', which another layer has already read")
            rule.top.append(blob)
        if rule.is_loss and not layer.tops:
            rule.top.append(rule.new_top())
        rule.loss_weights = [0.0] * len(rule.top)
        if layer.loss_weights:
            rule.loss_weights = [*layer.loss_weights, *rule.loss_weights][: len(rule.top)]
        elif rule.top and (rule.is_loss or (not rule.complete and layer.is_loss)):
            rule.loss_weights[0] = 1.0

    def _set_up(self, rule: Rule) -> None:
        self.steps.append(rule)
        try:
            rule.layer.require_numbers()
            if not all(bottom.known for bottom in rule.bottom):
                return
            shapes = rule.set_up()
        except PlaceholderError as error:
            rule.give_up("placeholder", f"cannot be counted: {error.message}")
            return
        if self._guess and not (rule.complete or rule.guess):
            shapes = self._guess(rule, shapes)
        self.ready.add(rule)
        for top, shape in zip(rule.top, shapes):
            if shape is not None and not (top.known and shape == top.shape):
                self._reshape_top(rule, top, shape)

    def _reshape_top(self, rule: Rule, top: Blob, shape: Shape) -> None:
        if len(shape) > MAX_AXES or max(shape or (0,)) > INT_MAX or prod(shape) > MAX_COUNT:
            rule.reject(
                f"has a top beyond the limits: {MAX_AXES} axes, dims of {INT_MAX:,} and 2^56 values"
            )
        if top.known:  # Reshaped in place. The earlier layers go on seeing the old shape.
            place = rule.top.index(top)
            top = rule.top[place] = self.blobs[rule.layer.tops[place]] = Blob(top.data, top.diff)
        rule.reshape(top, shape)

    def _split(self, rule: Rule, place: int, readers: int) -> list[Blob]:
        """A Split's tops, last reader first, if the top has several readers. A loss is one."""
        weight = rule.loss_weights[place] if rule.layer.loss_weights else 0
        if weight:
            readers += 1
        if readers < 2:
            return []
        split = routing.Fanout(rule.layer, self.context)
        split.is_implicit, split.bottom = True, [rule.top[place]]
        split.top = [rule.new_top() for _ in range(readers)]  # They count as the layer's.
        split.loss_weights = [weight, *[0.0] * (len(split.top) - 1)]
        rule.loss_weights[place] = float(rule.is_loss and place == 0)
        self.steps.append(split)
        if split.bottom[0].known:
            self.ready.add(split)
            for top in split.top:
                rule.reshape(top, split.shape)
        return split.top[::-1]

    def _share_weights(self, rule: Rule) -> None:
        for blob, spec in zip(rule.weights, rule.layer.specs):
            if not spec.name:
                continue
            self._check_multipliers(rule, spec)
            owner = self._shared.setdefault(spec.name, blob)
            if owner.shape != blob.shape and not (spec.share_mode and owner.count == blob.count):
                rule.reject(
                    f"shares the weights '{spec.name}', but needs {show(blob.shape)} where they "
                    f"are {show(owner.shape)}"
                )
            if owner is not blob:
                self._borrowed.add(blob)
                blob.data, blob.diff = owner.data, owner.diff

    def _check_multipliers(self, rule: Rule, spec: Any) -> None:
        """Layers that share weights may leave one out, but must not differ in it."""
        for field in filter(spec.HasField, ("lr_mult", "decay_mult")):
            own = getattr(spec, field)
            first = self._multipliers.setdefault((spec.name, field), own)
            if own != first:
                rule.reject(
                    f"shares the weights '{spec.name}', but has {field} {own:g} where an earlier "
                    f"layer has {first:g}"
                )


def _is_written_vector(rule: DataRule) -> bool:
    return rule.is_written_out and all(len(top.shape) == 1 for top in rule.top)


def _check_count(rule: Rule, what: str, count: int, allowed: tuple[int, int]) -> None:
    least, most = allowed
    if count < least:
        rule.reject(f"takes at least {least} {what}(s), not {count}")
    if count > most:
        rule.reject(f"takes at most {most} {what}(s), not {count}")


def _check_lists(rule: Rule) -> None:
    specs, weights = len(rule.layer.specs), len(rule.weights)
    if weights and specs > weights:
        rule.reject(f"has param settings for {specs} blobs of weights, but only {weights} of them")
    if specs and not (weights or rule.derived_from() or rule.python_module):
        rule.reject("has param settings, but no weights")
    if len(rule.layer.loss_weights) not in (0, len(rule.top)):
        rule.reject("needs one loss_weight for each top, or none")


def _count_readers(layers: Sequence[Layer]) -> dict[tuple[int, int], int]:
    """Of each top, by its layer's index and its place there."""
    writers: dict[str, tuple[int, int]] = {}
    readers: dict[tuple[int, int], int] = {}
    for index, layer in enumerate(layers):
        for name in layer.bottoms:
            if name not in writers:
                known = ", ".join(f"'{each}'" for each in list(writers)[-5:]) or "none"
                raise NetError(
                    f"{layer} reads the unknown bottom '{name}' (the last tops before it: {known})",
                    layer.location,
                )
            readers[writers[name]] += 1
        for place, name in enumerate(layer.tops):
            writers[name] = index, place
            readers[index, place] = 0
    return readers
