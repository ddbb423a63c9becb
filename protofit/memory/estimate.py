"""The estimate: a prediction of what Caffe will allocate, and where it goes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Iterable, Literal, Mapping, Sequence, get_args

from protofit.errors import Notice
from protofit.layers import INT_MAX, Kind, Rule
from protofit.memory import allowance, forks, passes
from protofit.memory.caveats import caveats, many_handles
from protofit.memory.demand import Demand
from protofit.memory.graph import Graph
from protofit.memory.profile import PROFILES, Profile
from protofit.memory.read_only import ReadOnlyDict
from protofit.memory.samples import build_nets
from protofit.model import Layer, Model, Phase, Shape

Engine = Literal["caffe", "cudnn"]
Device = Literal["gpu", "cpu"]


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


@dataclass(frozen=True)
class Estimate:
    """When it is not `complete`, its figures are lower bounds.

    `parts` adds up to `buffer_bytes`, and `overhead_parts` to `overhead_bytes`. When the build was
    not known, `engine` is the one that needs more, and `other_engine` holds the other's figures.
    `profile` is None on the CPU.
    """

    engine: Engine
    parts: Mapping[str, int]
    overhead_parts: Mapping[str, int]
    cudnn_handles: int
    host_bytes: int
    complete: bool
    blob_too_large: bool
    nets: tuple[NetEstimate, ...]
    warnings: tuple[Notice, ...]
    largest_hdf5: tuple[Path, int] | None = None
    other_engine: Estimate | None = field(default=None, repr=False)
    profile: Profile | None = None
    _demand: Demand | None = field(default=None, repr=False)  # None unless the profile prices it.

    @property
    def buffer_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def overhead_bytes(self) -> int:
        return sum(self.overhead_parts.values())

    @property
    def total_bytes(self) -> int:
        return self.buffer_bytes + self.overhead_bytes

    def layer_sizes(self) -> Counter[tuple[str, str]]:
        """The buffers of each layer over all the nets, by its name and type."""
        sizes: Counter[tuple[str, str]] = Counter()
        for layer in (layer for net in self.nets for layer in net.layers):
            sizes[layer.name, layer.type] += layer.buffer_bytes
        return sizes

    def under(self, profile: Profile) -> Estimate:
        """The same model's figures under another profile, without building its nets again.

        The layers' own `overhead_bytes` stay as they were first computed.
        """
        other = self.other_engine
        if self._demand is None:
            named = profile if self.profile else None
            return replace(self, profile=named, other_engine=other and other.under(profile))
        costs, handles = self._demand.cost(profile), self._demand.handles_under(profile)
        kept = (notice for notice in self.warnings if notice.code != "many_handles")
        own = replace(
            self,
            overhead_parts=ReadOnlyDict(costs),
            cudnn_handles=handles,
            warnings=(*kept, *many_handles(handles, costs["handles"])),
            other_engine=None,
            profile=profile,
        )
        return larger_of(own, other and other.under(profile))


def estimate(
    model: Model,
    engine: Engine | None = None,
    device: Device = "gpu",
    overhead: int | None = None,
    profile: Profile = PROFILES["pascal"],
) -> Estimate:
    if engine is None and device == "gpu":
        return larger_of(
            *(estimate(model, each, device, overhead, profile) for each in get_args(Engine))
        )
    graphs = build_nets(model, cudnn=engine == "cudnn" and device == "gpu")
    return tally(model, graphs, device, overhead, profile)


def tally(
    model: Model,
    graphs: Sequence[Graph],
    device: Device,
    overhead: int | None,
    profile: Profile = PROFILES["pascal"],
) -> Estimate:
    """Run the passes over the model's newly built nets, which can be done once, and add up."""
    if model.mode == "train":
        passes.train(graphs, model.solver)
    else:
        passes.forward(graphs[0])
    forks.adjust(graphs, trains=model.mode == "train")
    rules = [rule for graph in graphs for rule in graph.steps]
    demand = Demand.of(model, rules, graphs[0].context.fork)
    costs, handles = demand.cost(profile), demand.handles_under(profile)
    priced = overhead is None and device == "gpu"
    nets = tuple(
        _net_estimate(graph, lambda rule: demand.own_cost(rule, profile) if priced else 0)
        for graph in graphs
    )
    parts = _parts(nets)
    if overhead is not None:
        overhead_parts = {"given": overhead}
    elif device == "gpu":
        overhead_parts = costs
    else:
        overhead_parts = allowance.on_cpu(rules, model.solver, parts["test_nets"])
    loaded = [(rule.whole_file, rule.host_bytes) for rule in rules if rule.whole_file]
    warnings = [*model.warnings, *caveats(model, graphs), *many_handles(handles, costs["handles"])]
    return Estimate(
        engine="cudnn" if graphs[0].context.cudnn else "caffe",
        parts=ReadOnlyDict(parts),
        overhead_parts=ReadOnlyDict(overhead_parts),
        cudnn_handles=handles,
        host_bytes=_host_bytes(rules, parts),
        complete=all(graph.complete for graph in graphs),
        blob_too_large=any(rule.largest_count > INT_MAX for rule in rules),
        nets=nets,
        warnings=tuple(dict.fromkeys(warnings)),
        largest_hdf5=max(loaded, key=lambda file: file[1], default=None),
        profile=profile if device == "gpu" else None,
        _demand=demand if priced else None,
    )


def larger_of(one: Estimate, other: Estimate | None = None) -> Estimate:
    """Of one model's estimates for two builds, the one to plan by."""
    if other is None:
        return one
    less, more = sorted((one, other), key=lambda each: (each.total_bytes, each.engine == "caffe"))
    handles = tuple(notice for notice in less.warnings if notice.code == "many_handles")
    return replace(more, other_engine=less, warnings=more.warnings + handles)


def _net_estimate(graph: Graph, overhead_of: Callable[[Rule], int]) -> NetEstimate:
    by_layer: dict[Layer, dict[str, int]] = {rule.layer: {} for rule in graph.rules}
    for rule in graph.steps:
        parts = by_layer[rule.layer]
        for buffer in rule.buffers:
            if buffer.touched:
                parts[buffer.kind] = parts.get(buffer.kind, 0) + buffer.size
    return NetEstimate(
        phase=graph.net.phase,
        batch_size=graph.batch_size,
        blobs=ReadOnlyDict({name: blob.shape for name, blob in graph.blobs.items() if blob.known}),
        layers=tuple(
            LayerEstimate(
                rule.layer.name,
                rule.layer.type,
                ReadOnlyDict(by_layer[rule.layer]),
                overhead_of(rule),
            )
            for rule in graph.rules
        ),
    )


def _parts(nets: Sequence[NetEstimate]) -> dict[str, int]:
    first, *tests = nets
    parts = dict.fromkeys(get_args(Kind), 0)
    for layer in first.layers:
        for kind, size in layer.parts.items():
            parts[kind] += size
    return {**parts, "test_nets": sum(layer.buffer_bytes for net in tests for layer in net.layers)}


def _host_bytes(rules: Iterable[Rule], parts: Mapping[str, int]) -> int:
    """Each net fills its own weights on the host, and a snapshot copies the history there twice."""
    held = sum(
        rule.host_bytes + sum(buffer.size for buffer in rule.buffers if buffer.kind == "weights")
        for rule in rules
    )
    return held + 2 * parts["history"]
