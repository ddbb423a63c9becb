"""Learns from a real Caffe the tops of the Python layers that have no rule."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from math import inf, prod
from typing import Iterator, Sequence

import psutil

from protofit.errors import CaffeError, ProtofitError
from protofit.layers import Rule, blob, python_rules, show, unknown
from protofit.machine import Caffe, Target
from protofit.machine.installation import module_folders
from protofit.memory import Graph, build_nets
from protofit.model import Layer, Model, Phase, Seen, Shape
from protofit.notices import Notice
from protofit.run.log import Idle
from protofit.run.monitor import HostMeter, Watch
from protofit.run.process import Job, scratch_folder
from protofit.run.trial_files import write_probing_solver
from protofit.sizes import GIB, MIB, format_size

DEFAULT_TIMEOUT = 60.0

_DATA_PASSES = 20
_SAMPLING_SECONDS = 3.0  # After the first pass, a slow layer gets no more than this.
_MOST_MEMORY = 4 * GIB
_PLENTY_OF_ZEROS, _MOST_ZEROS = 64 * MIB, GIB
_OTHER_SIDES = (32, 64)  # Added to a map's height and width: unequal, and a multiple of any stride.


def with_learned_shapes(model: Model, target: Target) -> Model:
    """The model with what could be learned, and a warning for each layer that was tried."""
    if target.caffe is None or not any(map(_is_python_without_rule, python_rules(model))):
        return model
    tried: set[tuple[str, str]] = set()
    warnings: list[Notice] = []
    while found := next((each for each in _unlearned(model) if each[0] not in tried), None):
        key, graph, rule = found
        tried.add(key)
        target.options.progress(f"asking Caffe, on the CPU, for the shapes of {rule.layer}")
        lesson = _Lesson(
            model, target.caffe, graph, rule, target.options.timeout or DEFAULT_TIMEOUT
        )
        try:
            seen = lesson.with_bottoms() if rule.bottom else lesson.of_data()
            inputs = sum((it.shape for it in rule.bottom), ()) if rule.bottom else seen[0].inputs
            if unknown.tops_for(inputs, seen) is None:
                raise CaffeError("its tops are not in proportion to the batch")
            taught = replace(model, learned={**model.learned, key: tuple(seen)})
            build_nets(taught)
        except (ProtofitError, OSError, ValueError) as error:
            why = error.message if isinstance(error, ProtofitError) else error
            message = f"the shapes of {rule.layer} could not be learned from Caffe: {why}"
            warnings.append(Notice("shapes_not_learned", message))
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
                key = unknown.net_key(filled, graph.net), unknown.layer_key(rule.layer)
                yield key, graph, rule


class _Lesson:
    """The runs of one layer: as it is, then at another batch and size to see what follows those."""

    def __init__(
        self, model: Model, caffe: Caffe, graph: Graph, rule: Rule, seconds: float
    ) -> None:
        self.model, self.caffe, self.seconds = model, caffe, seconds
        self.graph, self.rule = graph, rule
        self.passes = 0
        self.varies = False

    def of_data(self) -> list[Seen]:
        layer, slots = self.rule.layer, self.rule.batch_slots()
        batch = slots[0].value if slots else 1
        seen = [Seen((batch,), self._tops(layer))]
        if not slots:
            return seen
        other = _another(batch)
        seen.append(Seen((other,), self._tops(layer.previewed(slots[0].write(other)))))
        if self.varies:  # Other samples came, so only the first axis says anything of the batch.
            largest = _largest([each.tops for each in seen])
            seen = [
                Seen(inputs, tuple((*own[:1], *top[1:]) for own, top in zip(tops, largest)))
                for inputs, tops in seen
            ]
        return seen

    def with_bottoms(self) -> list[Seen]:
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
                seen = more if unknown.tops_for(seen[0].inputs, more) else seen
        return seen

    def notice(self, seen: Seen) -> Notice:
        layer = self.rule.layer
        shapes = ", ".join(f"'{name}' {show(top)}" for name, top in zip(layer.tops, seen.tops))
        said = f"{layer} gave {shapes} when Caffe ran it on the CPU"
        if layer.bottoms:
            if seen.inputs != sum((each.shape for each in self.rule.bottom), ()):
                said += " at a smaller batch"
            return Notice("learned_shapes", f"{said}. That holds for bottoms of zeros")
        hint = f"give the largest with --data-shape {layer.tops[0]}=C,H,W"
        if self.varies:
            return Notice(
                "varying_size",
                f"{said}. Its sizes vary, and these are the largest sides in {self.passes} "
                f"batches. If there are larger samples, {hint}",
            )
        said += f". That holds for this sample; if sizes vary, {hint}"
        return Notice("learned_shapes", said)

    def _seen(self, bottoms: Sequence[Shape]) -> Seen:
        if _bytes(bottoms) > _MOST_ZEROS:
            raise CaffeError(f"its bottoms would take {format_size(_bytes(bottoms))} on the host")
        return Seen(sum(bottoms, ()), self._tops(self.rule.layer, bottoms))

    def _tops(self, layer: Layer, bottoms: Sequence[Shape] = ()) -> tuple[Shape, ...]:
        phase = self.graph.net.phase_of(layer)
        passes = _run_alone(self.model.filled(), self.caffe, layer, phase, bottoms, self.seconds)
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


def _run_alone(
    model: Model, caffe: Caffe, layer: Layer, phase: Phase, bottoms: Sequence[Shape], seconds: float
) -> list[tuple[Shape, ...]]:
    """The tops after each pass on the CPU. Raises CaffeError if there was none.

    The rest of the net stays out, so no weights are made, no database is opened, and this Caffe
    need not know a fork's layers.
    """
    passes = 1 if bottoms else _DATA_PASSES
    limit = min(_MOST_MEMORY, psutil.virtual_memory().available // 2)
    with scratch_folder(model.root, caffe) as folder:
        solver = write_probing_solver(folder, model.root, layer, phase, bottoms, passes)
        job = Job(solver, modules=module_folders(model), hides_cards=True)
        with job.start(caffe, model.root, folder) as process:
            watch = Watch(process, HostMeter(Idle(0)))
            seen, enough = watch.log.shapes, inf
            for _ in watch.ticks(seconds):
                if seen:
                    enough = min(enough, time.monotonic() + _SAMPLING_SECONDS)
                if len(seen) >= passes or time.monotonic() > enough or watch.exceeds(limit):
                    break
            if seen:
                return seen
            if watch.ended:
                raise CaffeError(watch.death("cpu").message)
    if watch.exceeds(limit):
        raise CaffeError(f"it was stopped when it held {format_size(limit)} of the host's memory")
    raise CaffeError(f"it gave nothing within {seconds:g} s; --timeout allows more")
