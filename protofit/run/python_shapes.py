"""Learns from a real Caffe the tops of the Python layers that have no rule."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Callable, Iterator, Sequence

from protofit.errors import CaffeError, ProtofitError
from protofit.layers import Rule, blob, learned, python_rules, unknown
from protofit.machine import Caffe, Target
from protofit.memory import Graph, build_nets
from protofit.model import Layer, Model, Shape
from protofit.notices import Notice
from protofit.run.probing import probe
from protofit.sizes import GIB, MIB
from protofit.wording import runs

DEFAULT_TIMEOUT = 60.0

_PLENTY_OF_ZEROS, _MOST_ZEROS = 64 * MIB, GIB
_OTHER_SIDES = (32, 64)  # Added to a map's height and width: unequal, and a multiple of any stride.


def with_learned_shapes(
    model: Model,
    target: Target,
    timeout: float | None = None,
    progress: Callable[[str], None] = lambda _text: None,
) -> Model:
    """The model with what could be learned, and a warning for each layer that was tried."""
    if target.caffe is None or not any(map(_is_python_without_rule, python_rules(model))):
        return model
    tried: set[tuple[str, str]] = set()
    warnings: list[Notice] = []
    while found := next((each for each in _unlearned(model) if each[0] not in tried), None):
        key, graph, rule = found
        tried.add(key)
        progress(runs.asking_for_shapes(rule.layer))
        lesson = _Lesson(model, target.caffe, graph, rule, timeout or DEFAULT_TIMEOUT)
        try:
            seen = lesson.with_bottoms() if rule.bottom else lesson.of_data()
            taught = replace(model, learned={**model.learned, key: learned.packed(seen)})
            build_nets(taught)
        except (ProtofitError, OSError, ValueError) as error:
            why = error.message if isinstance(error, ProtofitError) else error
            warnings.append(runs.shapes_not_learned(rule.layer, why))
        else:
            model = taught
            warnings.append(lesson.notice(seen[0]))
    return replace(model, warnings=(*model.warnings, *dict.fromkeys(warnings)))


def _is_python_without_rule(rule: Rule) -> bool:
    return isinstance(rule, unknown.Unknown) and rule.is_python


def _unlearned(model: Model) -> Iterator[tuple[tuple[str, str], Graph, Rule]]:
    """Those with known bottoms and an unknown top. The user's word on a sample comes first."""
    filled = model.filled()
    for graph in build_nets(filled):
        for rule in filter(_is_python_without_rule, graph.rules):
            is_given = not rule.bottom and any(top.known for top in rule.top[:1])
            if rule in graph.ready and not is_given and not all(top.known for top in rule.top):
                yield (
                    (learned.net_key(filled, graph.net), learned.layer_key(rule.layer)),
                    graph,
                    rule,
                )


class _Lesson:
    """The runs of one layer: as it is, then at another batch and size to see what follows those."""

    def __init__(
        self, model: Model, caffe: Caffe, graph: Graph, rule: Rule, seconds: float
    ) -> None:
        self.model, self.caffe, self.seconds = model, caffe, seconds
        self.graph, self.rule = graph, rule
        self.passes = 0
        self.varies = False

    def of_data(self) -> list[learned.Seen]:
        layer, slots = self.rule.layer, self.rule.batch_slots()
        batch = slots[0].value if slots else 1
        seen = [learned.Seen((batch,), self._tops(layer))]
        if not slots:
            return seen
        other = _another(batch)
        seen.append(learned.Seen((other,), self._tops(layer.previewed(slots[0].write(other)))))
        if self.varies:  # Other samples came, so only the first axis says anything of the batch.
            largest = _largest([each.tops for each in seen])
            seen = [
                learned.Seen(inputs, tuple((*own[:1], *top[1:]) for own, top in zip(tops, largest)))
                for inputs, tops in seen
            ]
        if learned.tops_for((batch,), seen) is None:
            raise CaffeError(runs.OUT_OF_PROPORTION)
        return seen

    def with_bottoms(self) -> list[learned.Seen]:
        real = [each.shape for each in self.rule.bottom]
        full = batch = self.graph.batch_size or 0
        while batch > 4 and batch % 2 == 0 and _bytes(_at(real, full, batch)) > _PLENTY_OF_ZEROS:
            batch //= 2
        bottoms = _at(real, full, batch)
        seen = [self._seen(bottoms)]
        others = [_at(real, full, _another(batch))] if full else []
        if any(rule.size_slots() for rule in self.graph.data_rules):
            others.append([_with_other_sides(shape) for shape in bottoms])
        for shapes in (each for each in others if each != bottoms):
            with suppress(CaffeError):  # Its tops are then unknown at such a batch or size.
                more = [*seen, self._seen(shapes)]
                seen = more if learned.tops_for(seen[0].inputs, more) else seen
        if learned.tops_for(sum(real, ()), seen) is None:
            raise CaffeError(runs.OUT_OF_PROPORTION)
        return seen

    def notice(self, seen: learned.Seen) -> Notice:
        layer = self.rule.layer
        if not layer.bottoms:
            return runs.learned_from_data(layer, seen.tops, self.passes, self.varies)
        inputs = sum((each.shape for each in self.rule.bottom), ())
        return runs.learned_from_zeros(layer, seen.tops, at_a_smaller_batch=inputs != seen.inputs)

    def _seen(self, bottoms: Sequence[Shape]) -> learned.Seen:
        if _bytes(bottoms) > _MOST_ZEROS:
            raise CaffeError(runs.bottoms_too_large(_bytes(bottoms)))
        return learned.Seen(sum(bottoms, ()), self._tops(self.rule.layer, bottoms))

    def _tops(self, layer: Layer, bottoms: Sequence[Shape] = ()) -> tuple[Shape, ...]:
        phase = self.graph.net.phase_of(layer)
        passes = probe(self.model.filled(), self.caffe, layer, phase, bottoms, self.seconds)
        self.passes += len(passes)
        self.varies |= len(set(passes)) > 1
        return _largest(passes)


def _largest(passes: Sequence[Sequence[Shape]]) -> tuple[Shape, ...]:
    """Each side at its largest: a wide and an upright image suggest that a square one may come."""
    return tuple(
        tuple(map(max, zip(*shapes))) if len(set(map(len, shapes))) == 1 else max(shapes, key=prod)
        for shapes in zip(*passes)
    )


def _another(batch: int) -> int:
    return batch // 2 if batch > 2 and batch % 2 == 0 else 2 * batch


def _at(shapes: Sequence[Shape], old: int, new: int) -> list[Shape]:
    """At another batch. A first dim that is no multiple of the batch is taken for a constant."""
    return [
        (shape[0] // old * new, *shape[1:]) if old and shape and shape[0] % old == 0 else shape
        for shape in shapes
    ]


def _with_other_sides(shape: Shape) -> Shape:
    if len(shape) < 4 or shape[-2:] == (1, 1):
        return shape
    return (*shape[:-2], *(side + more for side, more in zip(shape[-2:], _OTHER_SIDES)))


def _bytes(shapes: Sequence[Shape]) -> int:
    return blob.FLOAT * sum(map(prod, shapes))
