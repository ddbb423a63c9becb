"""Builds a net as Caffe does: blobs by name, implicit splits, shapes and shared weights."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from math import prod
from operator import attrgetter
from typing import Callable, Iterator

from protofit.errors import NetError, PlaceholderError
from protofit.layers import (
    INT_MAX,
    Blob,
    Context,
    Rule,
    fork_reading,
    implicit_split,
    rule_for,
    show,
)
from protofit.model import Layer, Shape

Adapt = Callable[[int, Layer, "list[Blob]"], Layer]
"""Gets each layer's index, the layer and its bottoms just before set-up, and may swap the layer."""

MAX_AXES = 32
MAX_COUNT = 2**56

_is_known = attrgetter("known")


class Graph:
    """`rules` has one rule for each of the net's layers; `steps` has the implicit splits too."""

    def __init__(self, context: Context, adapt: Adapt | None = None) -> None:
        self.net = context.net
        self.context = context
        self.rules: list[Rule] = []
        self.steps: list[Rule] = []
        self.ready: set[Rule] = set()
        self.blobs: dict[str, Blob] = {}
        self.learnable: list[tuple[Rule, int]] = []
        self._available: dict[str, list[Blob]] = {}
        self._shared: dict[str, Blob] = {}
        readers = _count_readers(self.net.layers)
        for index, layer in enumerate(self.net.layers):
            bottoms = [self._available[name].pop() for name in layer.bottoms]
            rule = self._add(adapt(index, layer, bottoms) if adapt else layer, bottoms)
            for place, name in enumerate(layer.tops):
                self._available[name] = self._for_readers(rule, place, readers[index, place])

    @property
    def complete(self) -> bool:
        return all(rule.complete for rule in self.rules)

    @cached_property
    def data_rules(self) -> list[Rule]:
        """The data layers: those that read data, then written-out shapes, and mere vectors last."""
        layers = set(self.net.data_layers)
        return sorted(
            (rule for rule in self.rules if rule.layer in layers),
            key=lambda rule: (rule.is_written_out, _is_written_vector(rule)),
        )

    @cached_property
    def read_blobs(self) -> set[Blob]:
        return {blob for rule in self.steps for blob in rule.bottom}

    @property
    def batch_size(self) -> int | None:
        """None if the batch is not in the files."""
        slots = [rule.batch_slots() for rule in self.data_rules if not rule.is_written_out]
        slots = slots or [rule.batch_slots() for rule in self.data_rules]
        return next((each[0].value for each in slots if each), None)

    def weight_shapes(self) -> dict[str, list[Shape]]:
        return {
            rule.layer.name: [blob.shape for blob in rule.weights]
            for rule in self.rules
            if rule.weights
        }

    def _add(self, layer: Layer, bottoms: list[Blob]) -> Rule:
        rule = rule_for(layer, self.context, bottoms)
        rule = fork_reading(rule) or rule
        rule.top = list(self._tops(rule))
        rule.loss_weights = _loss_weights(rule)
        _check_count(rule, "bottom", len(bottoms), rule.bottom_range)
        _check_count(rule, "top", len(rule.top), rule.top_range)
        if not rule.in_place_allowed and rule.in_place:
            rule.reject("cannot work in place")
        self.rules.append(rule)
        self._set_up(rule)
        has_lists = layer.specs or layer.loss_weights
        is_stock = not (layer.foreign or self.context.fork)
        if has_lists and is_stock and rule in self.ready and rule.complete:
            _check_lists(rule)
        if rule.weights:
            self._share_weights(rule)
        return rule

    def _tops(self, rule: Rule) -> Iterator[Blob]:
        layer = rule.layer
        for place, name in enumerate(layer.tops):
            if name not in self.blobs:
                self.blobs[name] = rule.new_blob()
            elif layer.bottoms[place : place + 1] != (name,):
                rule.reject(f"writes '{name}', which an earlier layer writes too")
            elif rule.bottom[place] is not self.blobs[name]:
                rule.reject(f"works in place on '{name}', which another layer has already read")
            yield self.blobs[name]
        if rule.is_loss and not layer.tops:
            yield rule.new_blob()

    def _set_up(self, rule: Rule) -> None:
        self.steps.append(rule)
        try:
            rule.layer.require_numbers()
            shapes = rule.set_up() if all(map(_is_known, rule.bottom)) else None
        except PlaceholderError as error:
            rule.give_up("placeholder", f"cannot be counted: {error.message}")
            return
        if shapes is None:
            return
        self.ready.add(rule)
        for place, (top, shape) in enumerate(zip(rule.top, shapes)):
            if shape is None or (top.known and shape == top.shape):
                continue
            if len(shape) > MAX_AXES or max(shape, default=0) > INT_MAX or prod(shape) > MAX_COUNT:
                rule.reject(
                    f"has a top beyond the limits: {MAX_AXES} axes, dims of {INT_MAX:,} and 2^56 "
                    "values"
                )
            if top.known:  # Reshaped in place. The earlier layers go on seeing the old shape.
                rule.top[place] = self.blobs[rule.layer.tops[place]] = Blob(top.data, top.diff)
            rule.reshape(rule.top[place], shape)

    def _for_readers(self, rule: Rule, place: int, readers: int) -> list[Blob]:
        """The blobs that a top's readers get, last reader first. Several get a Split's tops."""
        weight = rule.loss_weights[place] if rule.layer.loss_weights else 0
        if readers + bool(weight) < 2:
            return [rule.top[place]]
        split = implicit_split(rule, rule.top[place], readers + bool(weight))
        split.loss_weights = [weight, *[0.0] * (len(split.top) - 1)]
        rule.loss_weights[place] = float(rule.is_loss and place == 0)
        self.steps.append(split)
        if split.bottom[0].known:
            self.ready.add(split)
            for top in split.top:
                rule.reshape(top, split.shape)
        return split.top[::-1]

    def _share_weights(self, rule: Rule) -> None:
        specs = rule.layer.specs
        for index, blob in enumerate(rule.weights):
            name = specs[index].name if index < len(specs) else ""
            owner = self._shared.setdefault(name, blob) if name else blob
            if owner is blob:
                self.learnable.append((rule, index))
                continue
            permitted = specs[index].share_mode and owner.count == blob.count
            if owner.shape != blob.shape and not permitted:
                rule.reject(
                    f"shares the weights '{name}', but needs {show(blob.shape)} where they are "
                    f"{show(owner.shape)}"
                )
            blob.data, blob.diff = owner.data, owner.diff


def _is_written_vector(rule: Rule) -> bool:
    return rule.is_written_out and all(len(top.shape) == 1 for top in rule.top)


def _loss_weights(rule: Rule) -> list[float]:
    weights = list(rule.layer.loss_weights)
    if not weights and (rule.is_loss or (not rule.complete and rule.layer.is_loss)):
        weights = [1.0]
    return (weights + [0.0] * len(rule.top))[: len(rule.top)]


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
    if len(rule.layer.loss_weights) not in (0, len(rule.top)):
        rule.reject("needs one loss_weight for each top, or none")


def _count_readers(layers: tuple[Layer, ...]) -> dict[tuple[int, int], int]:
    """How many bottoms read each top, by the layer's index and the top's place."""
    writers: dict[str, tuple[int, int]] = {}
    readers: dict[tuple[int, int], int] = defaultdict(int)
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
    return readers
