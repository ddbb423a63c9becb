"""Plausible shapes where no rule gives any: from a layer's own fields, then from those after it."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice
from math import prod
from typing import Iterator, Mapping, Sequence

from protofit.errors import FileError, NetError
from protofit.layers import Blob, DataRule, Rule, rule_for, show
from protofit.layers.unknown import Unknown, numbers_in, regions_read_by
from protofit.memory.graph import Graph
from protofit.model import Layer, Shape

_MOST_TRIES = 200
_NEAREST = 4  # Of the guesses before a layer that refuses its bottoms, so many are doubted.
_CLASSES = 1000
_REGIONS = {"train": 128, "test": 300}  # For one image. These three are Faster R-CNN's.
_IMAGE_FOR_REGIONS, _REGION_SIDES = (600, 1000), (7, 7)


def with_guesses(facts: Graph, weights: Mapping[str, Sequence[Shape]]) -> Graph:
    """The net with a shape for every blob, or `facts` if no guess suits all its layers."""
    best = _Attempt(facts, weights, {})
    mends = best.mends()
    for _ in range(_MOST_TRIES):
        if best.graph or not (mend := next(mends, None)):
            break
        other = _Attempt(facts, weights, {**best.mended, **mend})
        if other.graph or len(other.bottoms) > len(best.bottoms):
            best, mends = other, other.mends()
    if not (best.graph and best.graph.is_whole):
        return facts
    for fact, rule in zip(facts.rules, best.graph.rules):
        rule.is_certain = fact.complete and fact in facts.ready
    return best.graph


class _Attempt:
    """One build, in which `mended` shapes go before the first guess. It may end at a refusal."""

    def __init__(
        self, facts: Graph, weights: Mapping[str, Sequence[Shape]], mended: Mapping[str, Shape]
    ) -> None:
        self.facts, self.weights, self.mended = facts, weights, mended
        self.layers = facts.net.layers
        self.bottoms: list[list[Blob]] = []  # Of each layer that was reached.
        self.guessed: dict[str, tuple[Rule, Shape]] = {}
        self.graph: Graph | None = None
        with suppress(NetError):
            self.graph = Graph(facts.context, self._reach, self._guess)

    def _reach(self, index: int, layer: Layer, bottoms: list[Blob]) -> Layer:
        self.bottoms.append(bottoms)
        return layer

    def _guess(self, rule: Rule, known: Sequence[Shape | None]) -> Sequence[Shape | None]:
        layer, later = rule.layer, self.layers[len(self.bottoms) :]
        shapes = [*known, *[None] * len(rule.top)][: len(rule.top)]
        if isinstance(rule, DataRule):
            first = shapes[0] or _images(rule)
            if not first:
                return known
            usual = [first, *[first[:1]] * (len(shapes) - 1)]  # Most further tops are labels.
        elif isinstance(rule, Unknown) and rule.seen and None in shapes:
            return known  # Caffe has shown that no proportion holds.
        else:
            usual = self._outputs(rule, later)
        regions = (self.facts.batch_size or 1) * _REGIONS[rule.context.net.phase]
        for place, name in enumerate(layer.tops):
            if shapes[place] is None:
                is_regions = any(regions_read_by(each) == name for each in later)
                shape = self.mended.get(name, (regions, 5) if is_regions else usual[place])
                shapes[place], self.guessed[name] = shape, (rule, shape)
        own = [name for name in layer.tops if name in self.guessed and name not in layer.bottoms]
        rule.warnings = [it for it in rule.warnings if not it.code.startswith("unknown_")]
        if own and (shape := self.guessed[own[0]][1]):
            what = f"{layer} giving {show(shape)}"
            rule.say_guess("unknown_layer", what, f"--data-shape {own[0]}=C,H,W")
        else:
            rule.say_guess("unknown_layer", f"what {layer} holds")
        return shapes

    def _outputs(self, rule: Rule, later: Sequence[Layer]) -> list[Shape]:
        """Of a layer with bottoms. It gets its weights too."""
        layer = rule.layer
        readers = [each for each in later if not set(layer.tops).isdisjoint(each.bottoms)]
        if not readers and (layer.is_loss or len(rule.bottom) > 1):
            if rule.may_be_a_loss() and rule.training and not layer.loss_weights:
                rule.top = rule.top or [rule.new_top()]
                rule.loss_weights = [1.0] * len(rule.top)
            return [()] * len(rule.top)
        shape = rule.shape
        if isinstance(rule, Unknown) and rule.top:
            shape = _output(rule, self.weights.get(layer.name, ()))
            for reader in (each for each in readers if each.bottoms == layer.tops[:1]):
                shape = _as_trained(shape, reader, self.weights.get(reader.name, ()))
        return [shape, *(blob.shape for blob in rule.bottom[1:]), *[shape] * len(rule.top)]

    def mends(self) -> Iterator[dict[str, Shape]]:
        """Other guesses, at which the last layer that was reached may take its bottoms."""
        layer, blobs = self.layers[len(self.bottoms) - 1], self.bottoms[-1]
        shapes = [blob.shape for blob in blobs]
        label = None
        with suppress(NetError):
            label = rule_for(layer, self.facts.context, blobs).label_shape()
        if label and (labels := self.guessed.keys() & layer.bottoms[1:]):
            yield dict.fromkeys(labels, label)
        found = [
            (name, new)
            for bottom, has in zip(layer.bottoms, shapes)
            for name in islice(self._sources(bottom), _NEAREST)
            for new in self._others(name, has, [label or has, *shapes])
        ]

        def doubt(mend: tuple[str, Shape]) -> tuple[bool, bool]:
            """Labels give way first. Then a blob grows rather than another shrinks."""
            rule, old = self.guessed[mend[0]]
            return bool(rule.bottom) or mend[0] == rule.layer.tops[0], prod(mend[1]) < prod(old)

        yield from ({name: new} for name, new in sorted(dict.fromkeys(found), key=doubt))

    def _sources(self, bottom: str) -> Iterator[str]:
        """The guessed blobs that lead to it, nearest first."""
        wanted = {bottom}
        for layer in reversed(self.layers[: len(self.bottoms) - 1]):
            if tops := wanted.intersection(layer.tops):
                yield from sorted(tops.intersection(self.guessed).difference(layer.bottoms))
                wanted.update(layer.bottoms)

    def _others(self, name: str, has: Shape, wanted: Sequence[Shape]) -> Iterator[Shape]:
        """For a guessed blob that leads to a bottom which `has` a shape unlike those `wanted`."""
        rule, old = self.guessed[name]
        for shape in (each for each in wanted if each != has):
            if len(shape) == len(has) == len(old) and all(has):
                scaled = tuple(max(dim * to // now, 1) for dim, to, now in zip(old, shape, has))
                yield from (old[:2] + scaled[2:], scaled)
            elif has == old:
                yield shape
        if rule.bottom:
            yield from (old[:2] + blob.shape[2:] for blob in rule.bottom[1:] if blob.shape[2:])
            yield (*old[:2], 1, 1)
        elif name != rule.layer.tops[0]:
            first = rule.top[0].shape
            yield from (first, (*first[:1], 1, *first[2:]))


class _Fields:
    """A layer's numbers, found by patterns for what forks call them."""

    def __init__(self, layer: Layer) -> None:
        self._numbers = numbers_in(layer)

    def all(self, pattern: str) -> Shape:
        found = (values for name, values in self._numbers.items() if re.search(pattern, name))
        return next(found, ())

    def first(self, pattern: str, default: int = 0) -> int:
        return next(filter(None, self.all(pattern)), default)

    def sides(self, stem: str, square: str) -> Shape:
        """A height and a width whose names match `stem`, or else what matches `square`."""
        ends = "(height|(^|_)(h|y|rows))$", "(width|(^|_)(w|x|cols))$"
        pair = tuple(self.first(f"(?=.*{end}){stem}") for end in ends)
        sides = pair if all(pair) else tuple(filter(None, self.all(square)))
        is_last = len(sides) == 3 and sides[2] <= 4  # The channels, as in 224, 224, 3.
        return (sides[:2] if is_last else sides * 2)[-2:]


def _images(rule: DataRule) -> Shape | None:
    fields, clue = _Fields(rule.layer), rule.context.clues.get(rule.layer.tops[0])
    stored = clue.shape if clue else ()
    with suppress(FileError):
        stored = rule.context.data.mean(rule.layer.text("transform_param.mean_file")) or stored
    size = (
        fields.sides(".*(crop|patch)", "(crop|patch)_?(size|dim|shape|sz)?s?$")
        or fields.sides(
            "", "^((im|img|image|in|input|new|out|output|target|data|re)_?)?(size|shape|dim)$"
        )
        or stored[1:]
        or (_IMAGE_FOR_REGIONS if any(map(regions_read_by, rule.context.net.layers)) else ())
    )
    means, is_gray = len(fields.all("mean")), fields.all("is_color") == (0,)
    channels = fields.first("channels$", means if means > 1 else 1 if is_gray else (*stored, 3)[0])
    frames = fields.first("(new|clip)_length|frames$", 1) * fields.first("segments$", 1)
    batch = next((slot.value for slot in rule.batch_slots()), fields.first("batch", 1))
    return (batch, channels * frames, *size) if size else None


def _output(rule: Rule, trained: Sequence[Shape]) -> Shape:
    """The first bottom's shape, unless its fields or its `trained` weights say otherwise."""
    fields, shape = _Fields(rule.layer), rule.shape
    for other in (blob.shape for blob in rule.bottom[1:]):
        if len(other) == len(shape) and other[:2] == shape[:2] and prod(shape[2:]) == 1:
            shape = other  # The first is one factor for each channel.
    order = fields.all("order")
    if len(shape) < 2 or sorted(order) == list(range(len(shape))):
        return tuple(shape[axis] for axis in order) if len(shape) > 1 else shape
    rows, channels, sides = shape[0], shape[1], shape[2:]
    outputs = fields.first("num_output|output_dim|out_channels")
    if not outputs and rule.layer.type == "InnerProduct":
        outputs = trained[0][0] if trained else _CLASSES  # DIGITS fills it in.
    kernel, stride = fields.first("kernel"), fields.first("^stride", 1)
    weights: Sequence[Shape] = [(channels,)] * len(rule.layer.specs)
    if regions_read_by(rule.layer):
        rows, sides = rule.bottom[1].count // 5, fields.sides("pooled", "_size$") or _REGION_SIDES
    elif kernel:
        room = 2 * fields.first("^pad") - fields.first("dilation|hole", 1) * (kernel - 1) - 1
        sides = tuple(max((side + room) // stride + 1, 1) for side in sides)
        filters = (outputs, channels // fields.first("^group$", 1), *[kernel] * len(sides))
        weights = [filters] if outputs else weights
    elif outputs:
        weights, sides = [(outputs, prod(shape[1:]))], ()
    elif len(sides) == 2:
        bare = fields.first("^(scale|factor)$")  # A large one multiplies values, and not sides.
        up = fields.first(
            "zoom|up_?(sampl|scale)\\w*(?<!_[hw])$|scale_factor", bare if bare < 9 else 1
        )
        down = fields.first("shrink|down", stride)
        scaled = tuple(-(-side * max(up, 1) // down) for side in sides)
        channels, sides = channels * stride**2, fields.sides("^(?!pad|stride|step)", "^$") or scaled
    rule.add_weights(*(trained or weights))
    return (rows, outputs or channels, *sides)


def _as_trained(shape: Shape, reader: Layer, trained: Sequence[Shape]) -> Shape:
    """With as many channels or values as the reader's `trained` weights take."""
    if trained and reader.type == "Convolution" and len(trained[0]) == len(shape):
        return (shape[0], trained[0][1] * reader.param.convolution_param.group, *shape[2:])
    if trained and reader.type == "InnerProduct" and prod(shape[1:]) != trained[0][-1]:
        return (*shape[:1], trained[0][-1])
    return shape
