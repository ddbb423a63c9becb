"""Counts one net's buffers, on both engines. A count then serves for any mix of the two."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Container, Dict, Mapping, NamedTuple, NoReturn, Sequence, TypeVar

from protofit.layers import Rule
from protofit.memory import passes
from protofit.memory.graph import Graph
from protofit.memory.notices import NetNotices
from protofit.memory.overhead import LibraryUse
from protofit.memory.passes import is_idle, lacks_loss
from protofit.model import Model, Phase, Shape
from protofit.model.forks import INTEL
from protofit.options import Engine

_V = TypeVar("_V")

_NOTHING, _A_THREAD = LibraryUse(), LibraryUse(threads=1)


class ReadOnlyDict(Dict[str, _V]):
    """For results. Unlike a MappingProxyType, it survives pickle, deepcopy and asdict."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only; dict(...) gives a copy that can be changed")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),)


@dataclass(frozen=True)
class LayerEstimate:
    """A layer's own buffers: its tops, weights and scratch, with their gradients and history."""

    name: str
    type: str
    parts: Mapping[str, int]

    @property
    def buffer_bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class NetEstimate:
    """`batch_size` is None when it is not in the files. `blobs` has those whose shape is known."""

    phase: Phase
    batch_size: int | None
    blobs: Mapping[str, Shape] = field(repr=False)
    layers: tuple[LayerEstimate, ...] = field(repr=False)


class CountedLayer(NamedTuple):
    """On one engine. `sizes` are those of its buffers, in order."""

    estimate: LayerEstimate
    sizes: Sequence[int]
    use: LibraryUse


class CountedNet(NamedTuple):
    """`layers` are on Caffe's own engine. `on_cudnn` has those that it can run, by their place.

    `filled_weights` counts those too that a test net fills and then lets go of.
    """

    phase: Phase
    batch_size: int | None
    blobs: Mapping[str, Shape]
    layers: Sequence[CountedLayer]
    on_cudnn: Mapping[int, CountedLayer]
    notices: NetNotices
    weight_shapes: Mapping[str, Sequence[Shape]]
    filled_weights: int
    host_bytes: int
    whole_files: Sequence[tuple[Path, int]]
    complete: bool
    is_whole: bool
    fork: str | None

    def engine_in(self, build: Engine) -> Engine:
        return "caffe" if self.fork == INTEL else build  # Its MKL engines take cuDNN's place.

    def on(self, build: Engine, plain_layers: Container[str]) -> list[CountedLayer]:
        """In this build, if the layers of these names had `engine: CAFFE`."""
        layers = list(self.layers)
        for place, layer in self.on_cudnn.items() if self.engine_in(build) == "cudnn" else ():
            if layer.estimate.name not in plain_layers:
                layers[place] = layer
        return layers


def count_net(model: Model, graph: Graph, beside: CountedNet | None = None) -> CountedNet:
    """Run the passes over a net, which can be done only once. A test net is `beside` the first."""
    trains = model.mode == "train" and beside is None
    if trains:
        if lacks_loss(model):
            passes.assume_loss(graph)
        passes.train_step(graph, model.solver)
    else:
        passes.share_weights(graph, beside.weight_shapes if beside else {})
        (passes.set_up_only if is_idle(model, graph.net) else passes.forward)(graph)
    passes.adjust_for_fork(graph, trains)

    rules = graph.rules
    return CountedNet(
        phase=graph.net.phase,
        batch_size=graph.batch_size,
        blobs=ReadOnlyDict(graph.shapes),
        layers=[_counted(rule, "caffe") for rule in rules],
        on_cudnn={at: _counted(rule, "cudnn") for at, rule in enumerate(rules) if rule.handles},
        notices=NetNotices.of(rules),
        weight_shapes=graph.weight_shapes() if trains else {},
        filled_weights=sum(
            it.size for rule in rules for it in rule.buffers if it.kind == "weights"
        ),
        host_bytes=sum(rule.host_bytes for rule in rules),
        whole_files=[
            (rule.whole_file, rule.host_bytes) for rule in graph.data_rules if rule.whole_file
        ],
        complete=graph.complete,
        is_whole=graph.is_whole and not any(rule.has_stand_in_size for rule in graph.data_rules),
        fork=graph.context.fork,
    )


def _counted(rule: Rule, engine: Engine) -> CountedLayer:
    layer, buffers = rule.layer, [buffer for buffer in rule.buffers if buffer.touched]
    for buffer, only_on in rule.on_one_engine.items():
        if only_on == engine and not buffer.touched:
            buffers.append(buffer)
    parts: dict[str, int] = {}
    sizes = []
    for buffer in buffers:
        parts[buffer.kind] = parts.get(buffer.kind, 0) + buffer.size
        sizes.append(buffer.size)
    use = _A_THREAD if rule.prefetches else _NOTHING
    if engine == "cudnn":
        use = LibraryUse(rule.handles, rule.convolved)
    return CountedLayer(LayerEstimate(layer.name, layer.type, ReadOnlyDict(parts)), sizes, use)
