"""What one net takes. A search changes one net at a time, so the others' tallies can be kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence, get_args

from protofit.layers import INT_MAX, Kind
from protofit.memory import forks, passes
from protofit.memory.caveats import Doubts
from protofit.memory.demand import NetDemand, own_cost, rounding
from protofit.memory.graph import Graph
from protofit.memory.profile import Profile
from protofit.memory.read_only import ReadOnlyDict
from protofit.memory.samples import ShapeClues, training_clues
from protofit.memory.schedule import is_idle, lacks_loss
from protofit.model import Layer, Model, Phase, Shape


@dataclass(frozen=True)
class LayerEstimate:
    """A layer's own buffers: its tops, weights and scratch, with their gradients and history.

    `overhead_bytes` is what its own handles, streams, workspace and prefetching thread take. It is
    0 on the CPU, and when the overhead is given.
    """

    name: str
    type: str
    parts: Mapping[str, int]
    overhead_bytes: int = 0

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


class Trained(NamedTuple):
    """All that a test net's tally takes from the training net."""

    clues: ShapeClues
    weight_shapes: frozenset[tuple[str, tuple[Shape, ...]]]


class NetTally(NamedTuple):
    """`filled_weights` counts those too that a test net fills and then lets go of."""

    estimate: NetEstimate
    parts: Mapping[str, int]
    demand: NetDemand
    doubts: Doubts
    trained: Trained | None
    filled_weights: int
    host_bytes: int
    whole_files: Sequence[tuple[Path, int]]
    complete: bool
    blob_too_large: bool
    cudnn: bool
    fork: str | None

    def grown(self, far: NetTally, low: int, batch: int, high: int) -> NetTally:
        """A lower bound for a `batch` between its own, `low`, and `far`'s, `high`.

        A buffer that is in proportion to the batch at both is so between them. No other shrinks.
        """
        sizes = self.demand.sizes
        if len(sizes) != len(far.demand.sizes):
            return self
        grown = [
            size * batch // low if size * high == later * low else size
            for size, later in zip(sizes, far.demand.sizes)
        ]
        activations = self.parts["activations"] + sum(grown) - sum(sizes)
        return self._replace(
            parts={**self.parts, "activations": activations},
            demand=self.demand._replace(sizes=grown),
        )

    @property
    def bytes_alone(self) -> int:
        """About what the net adds to the others."""
        overhead = sum(layer.overhead_bytes for layer in self.estimate.layers)
        return (
            sum(self.parts.values()) + rounding(self.demand.sizes) + self.demand.padding + overhead
        )


def tally(
    model: Model, graph: Graph, prices: Profile | None, beside: Trained | None = None
) -> NetTally:
    """Run the passes over a newly built net, which can be done once. A test net is `beside` one."""
    trains = model.mode == "train" and beside is None
    if trains:
        if lacks_loss(model):
            passes.assume_loss(graph)
        passes.train_step(graph, model.solver)
    else:
        passes.share_weights(graph, dict(beside.weight_shapes) if beside else {})
        (passes.set_up_only if is_idle(model, graph.net) else passes.forward)(graph)
    forks.adjust(graph, trains)
    rules, buffers = graph.steps, _add_up_buffers(graph)
    return NetTally(
        estimate=_net_estimate(graph, buffers.by_layer, prices),
        parts=buffers.parts,
        demand=NetDemand.of(rules, buffers.sizes, buffers.padding),
        doubts=Doubts.of(graph.rules),
        trained=_trained(graph) if trains else None,
        filled_weights=buffers.filled_weights,
        host_bytes=sum(map(attrgetter("host_bytes"), rules)),
        whole_files=[(rule.whole_file, rule.host_bytes) for rule in rules if rule.whole_file],
        complete=graph.complete,
        blob_too_large=max(map(attrgetter("largest_count"), rules), default=0) > INT_MAX,
        cudnn=graph.context.cudnn,
        fork=graph.context.fork,
    )


def _trained(graph: Graph) -> Trained:
    shapes = graph.weight_shapes()
    return Trained(training_clues(graph), frozenset(zip(shapes, map(tuple, shapes.values()))))


class _Buffers(NamedTuple):
    by_layer: dict[Layer, dict[str, int]]
    parts: dict[str, int]
    sizes: list[int]
    padding: int
    filled_weights: int


def _add_up_buffers(graph: Graph) -> _Buffers:
    """In one pass, since a net has thousands."""
    by_layer: dict[Layer, dict[str, int]] = {rule.layer: {} for rule in graph.rules}
    parts = dict.fromkeys(get_args(Kind), 0)
    sizes, padding, untouched_weights = [], 0, 0
    for rule in graph.steps:
        own = by_layer[rule.layer]
        for buffer in rule.buffers:
            kind, size = buffer.kind, buffer.size
            if buffer.touched:
                own[kind] = own[kind] + size if kind in own else size
                parts[kind] += size
                if more := buffer.padding:
                    padding += more
                sizes.append(size + more)
            elif kind == "weights":
                untouched_weights += size
    return _Buffers(by_layer, parts, sizes, padding, parts["weights"] + untouched_weights)


def _net_estimate(
    graph: Graph, by_layer: Mapping[Layer, Mapping[str, int]], prices: Profile | None
) -> NetEstimate:
    return NetEstimate(
        phase=graph.net.phase,
        batch_size=graph.batch_size,
        blobs=ReadOnlyDict({name: blob.shape for name, blob in graph.blobs.items() if blob.known}),
        layers=tuple(
            LayerEstimate(
                rule.layer.name,
                rule.layer.type,
                ReadOnlyDict(by_layer[rule.layer]),
                own_cost(rule, prices) if prices else 0,
            )
            for rule in graph.rules
        ),
    )
