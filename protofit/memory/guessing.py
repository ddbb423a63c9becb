"""Builds a net on guessed shapes, and changes those that a later layer refuses."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from math import prod
from typing import Iterator, Mapping, Sequence

from protofit.errors import NetError
from protofit.layers import Blob, Context, Rule, forks, guess, rule_for, show, unknown
from protofit.memory.graph import Graph
from protofit.model import Layer, Shape

_MOST_TRIES = 200
_MOST_GROWTH = 4  # Times the largest blob so far.
_ANY_STRIDE = 64
_NEAREST = 4  # Of the guesses before a layer that refuses its bottoms, so many are doubted.


def with_guesses(facts: Graph, trained: guess.Trained) -> Graph:
    """The net with a shape for every blob, or `facts` if no guess suits all its layers."""
    best = _Attempt(facts.context, trained, {})
    others = best.others()
    for _ in range(_MOST_TRIES):
        if best.graph or not (other := next(others, None)):
            break
        if other.graph or len(other.bottoms) > len(best.bottoms):
            best, others = other, other.others()
    if not (best.graph and best.graph.is_whole):
        return facts
    for fact, rule in zip(facts.rules, best.graph.rules):
        rule.is_certain = fact.complete and fact in facts.ready
    return best.graph


def without_python_data_rules(context: Context, refusal: NetError) -> Graph:
    """The net, if it is refused only at the sizes that the rule of a Python data layer assumes.

    Each fork edits that layer's code. A loss that refuses has more likely a wrong `num_output`.
    """
    net = context.net
    doubted = frozenset(
        it for it in net.data_layers if isinstance(rule_for(it, context), forks.faster_rcnn.RoiData)
    )
    inner = [layer.location for layer in net.layers if layer.bottoms and not layer.is_loss]
    if doubted and not context.config and refusal.location in inner:
        with suppress(NetError):
            graph = Graph(replace(context, ruleless=doubted))
            if with_guesses(graph, {}).is_whole:
                return graph
    raise refusal


class _Attempt:
    """One build, in which `mended` shapes go before the first guess. It may end at a refusal."""

    def __init__(
        self, context: Context, trained: guess.Trained, mended: Mapping[str, Shape]
    ) -> None:
        self.context, self.trained, self.mended = context, trained, mended
        self.layers = context.net.layers
        self.bottoms: list[list[Blob]] = []  # Of each layer that was reached.
        self.guessed: dict[str, tuple[Rule, Shape]] = {}
        self.graph: Graph | None = None
        with suppress(NetError):
            self.graph = Graph(context, self._reach, self._guess)

    def _reach(self, index: int, layer: Layer, bottoms: list[Blob]) -> Layer:
        self.bottoms.append(bottoms)
        return layer

    def _guess(self, rule: Rule, known: Sequence[Shape | None]) -> Sequence[Shape | None]:
        layer, later = rule.layer, self.layers[len(self.bottoms) :]
        if isinstance(rule, unknown.Unknown) and rule.seen and None in known:
            return known  # Caffe has shown that no proportion holds.
        usual = guess.first_guess(rule, next(iter(known), None), later, self.trained)
        if usual is None:
            return known
        shapes = [*known, *[None] * len(usual)][: len(usual)]
        batch = rule.batch() if isinstance(rule, unknown.Unknown) else usual[0][:1] if usual else ()
        what, hint = f"what {layer} holds", ""
        for place, name in reversed(list(enumerate(layer.tops))):
            if shapes[place] is None:
                shapes[place] = shape = self.mended.get(name, usual[place])
                self.guessed[name] = rule, shape
                if len(shape) > 1 and shape[:1] == batch:  # --data-shape gives only a sample.
                    dims = "C,H,W" if len(shape) > 2 else "N"
                    what, hint = f"{layer} giving {show(shape)}", f"--data-shape {name}={dims}"
        rule.warnings = [it for it in rule.warnings if not it.code.startswith("unknown_")]
        rule.say_guess("unknown_layer", what, hint)
        return shapes

    def others(self) -> Iterator[_Attempt]:
        """Those in which the last layer that was reached may take its bottoms."""
        layer = self.layers[len(self.bottoms) - 1]
        rule = rule_for(layer, self.context, self.bottoms[-1])
        is_forks = isinstance(rule, forks.base.ForkRule)
        is_read = any(top in each.bottoms for each in self.layers for top in layer.tops)
        if rule.is_loss or is_read or not is_forks:
            for mend in self._mends(rule):
                yield _Attempt(self.context, self.trained, {**self.mended, **mend})
        if is_forks:  # It may want a layout that no guess has.
            context = replace(self.context, ruleless=self.context.ruleless | {layer})
            yield _Attempt(context, self.trained, self.mended)

    def _mends(self, refusing: Rule) -> Iterator[dict[str, Shape]]:
        layer, shapes = refusing.layer, [blob.shape for blob in refusing.bottom]
        label = None
        with suppress(NetError):
            label = refusing.label_shape() if shapes else None
        if label and (labels := self.guessed.keys() & layer.bottoms[1:]):
            yield dict.fromkeys(labels, label)
        most = _MOST_GROWTH * max((blob.count for each in self.bottoms for blob in each), default=0)
        found = [
            (name, new)
            for bottom, has in zip(layer.bottoms, shapes)
            for name in islice(self._sources(bottom), _NEAREST)
            for new in self._shapes(name, has, [label or has, *shapes])
            if prod(new) <= most
        ]

        def doubt(mend: tuple[str, Shape]) -> tuple[bool, bool]:
            """Labels give way first. Then a blob grows rather than another shrinks."""
            rule, old = self.guessed[mend[0]]
            return bool(rule.bottom) or mend[0] == rule.layer.tops[0], prod(mend[1]) < prod(old)

        yield from ({name: new} for name, new in sorted(dict.fromkeys(found), key=doubt))
        if self.guessed.keys() >= set(layer.bottoms):  # Nothing that is known speaks for a size.
            yield dict.fromkeys(layer.bottoms, min(shapes, key=prod, default=()))

    def _sources(self, bottom: str) -> Iterator[str]:
        """The guessed blobs that lead to it, nearest first."""
        wanted = {bottom}
        for layer in reversed(self.layers[: len(self.bottoms) - 1]):
            if tops := wanted.intersection(layer.tops):
                yield from sorted(tops.intersection(self.guessed).difference(layer.bottoms))
                wanted.update(layer.bottoms)

    def _shapes(self, name: str, has: Shape, wanted: Sequence[Shape]) -> Iterator[Shape]:
        """For a guessed blob that leads to a bottom which `has` a shape unlike those `wanted`."""
        rule, old = self.guessed[name]
        if (
            isinstance(rule, unknown.UnknownData)
            and name == rule.layer.tops[0]
            and rule.size_slots()
        ):
            return  # Its crop is written.
        for shape in (each for each in wanted if each != has):
            if len(shape) == len(has) == len(old) and all(has):
                scaled = tuple(max(dim * to // now, 1) for dim, to, now in zip(old, shape, has))
                yield from (old[:2] + scaled[2:], scaled)
            elif has == old:
                yield from (shape, shape[:2])
        if rule.bottom:
            yield from (old[:2] + blob.shape[2:] for blob in rule.bottom[1:] if blob.shape[2:])
            yield (*old[:2], 1, 1)
        elif name != rule.layer.tops[0]:
            first = rule.top[0].shape
            yield from (first, (*first[:1], 1, *first[2:]))
        else:  # It may pad its images.
            yield (*old[:2], *(side + -side % _ANY_STRIDE for side in old[2:]))
