"""The estimate: a prediction of what Caffe will allocate, and where it goes."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Collection, Container, Mapping, Sequence, get_args

from protofit.errors import OptionError
from protofit.layers import INT_MAX, Kind
from protofit.memory import passes
from protofit.memory.counting import CountedLayer, CountedNet, NetEstimate, ReadOnlyDict, count_net
from protofit.memory.graph import Graph
from protofit.memory.notices import estimate_notices, many_handles
from protofit.memory.overhead import Overhead, rounding
from protofit.memory.profile import PROFILES, Profile
from protofit.memory.samples import build_nets
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Device, Engine
from protofit.sizes import MIB

BUILDS = {"caffe": "without cuDNN", "cudnn": "with cuDNN"}

_CPU_PROCESS = 16 * MIB
_CPU_THREAD = 10 * MIB  # A prefetching thread's stack, and the records that it is decoding.
_CPU_TEMPORARIES = {"Nesterov": 1, "AdaGrad": 1, "RMSProp": 1, "AdaDelta": 2, "Adam": 1}


@dataclass(frozen=True)
class Estimate:
    """Unless it is `complete`, its figures rest on a guess (`guessed`), or else are lower bounds.

    `parts` adds up to `buffer_bytes`, and `overhead_parts` to `overhead_bytes`. When the build was
    not known, `engine` is the one that needs more, and `other_engine` holds the other's figures.
    `profile` is None on the CPU. With `is_worst_case`, it is the costliest of several possible.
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
    guessed: bool = False
    is_worst_case: bool = False
    _overhead: Overhead | None = field(default=None, repr=False)  # None unless a profile prices it.

    @property
    def buffer_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def overhead_bytes(self) -> int:
        return sum(self.overhead_parts.values())

    @property
    def total_bytes(self) -> int:
        return self.buffer_bytes + self.overhead_bytes

    @property
    def is_whole(self) -> bool:
        """Whether there is a figure for the whole model."""
        return self.complete or self.guessed

    def layer_sizes(self) -> Counter[tuple[str, str]]:
        """The buffers of each layer over all the nets, by its name and type."""
        sizes: Counter[tuple[str, str]] = Counter()
        for layer in (layer for net in self.nets for layer in net.layers):
            sizes[layer.name, layer.type] += layer.buffer_bytes
        return sizes

    def named_batches(self) -> str:
        """Those that the files hold, which may be none."""
        first, *tests = (net.batch_size for net in self.nets)
        names = [f"batch {first}"] if first else []
        if any(tests):
            names.append(f"test {', '.join(str(size or '?') for size in tests)}")
        return ", ".join(names)

    def total_under(self, profile: Profile) -> int:
        """For its own build."""
        costs = self._overhead.cost(profile) if self._overhead else {}
        return self.buffer_bytes + sum({**self.overhead_parts, **costs}.values())

    def at_worst(self, profiles: Sequence[Profile]) -> Estimate:
        """Of one build, under that one of the profiles which costs it most."""
        worst = self.under(max(profiles, key=self.total_under))
        return replace(worst, is_worst_case=len(profiles) > 1 and bool(self._overhead))

    def under(self, profile: Profile | str) -> Estimate:
        """The same model's figures under another profile, without building its nets again."""
        if not isinstance(profile, Profile):
            if profile not in tuple(PROFILES):
                raise OptionError(f"a profile is a Profile, or one of {', '.join(PROFILES)}")
            profile = PROFILES[profile]
        other = self.other_engine
        if self._overhead is None:
            named = profile if self.profile else None
            return replace(self, profile=named, other_engine=other and other.under(profile))
        costs, handles = self._overhead.cost(profile), self._overhead.handles(profile)
        kept = (notice for notice in self.warnings if notice.code != "many_handles")
        own = replace(
            self,
            overhead_parts=ReadOnlyDict({**self.overhead_parts, **costs}),
            cudnn_handles=handles,
            warnings=(*kept, *many_handles(handles, costs["handles"])),
            other_engine=None,
            profile=profile,
            is_worst_case=False,
        )
        return larger_of(own, other and other.under(profile))


def predict(
    model: Model,
    engine: Engine | None = None,
    device: Device = "gpu",
    overhead: int | None = None,
    profile: Profile = PROFILES["pascal"],
) -> Estimate:
    """For the costlier build, unless one is given."""
    nets = count_nets(model, build_nets(model, guess=True))
    builds = possible_builds(engine, device)
    return larger_of(*(add_up(model, nets, each, device, overhead, profile) for each in builds))


def possible_builds(engine: Engine | None, device: Device) -> tuple[Engine, ...]:
    return ("caffe",) if device == "cpu" else (engine,) if engine else get_args(Engine)


def count_nets(model: Model, graphs: Sequence[Graph]) -> list[CountedNet]:
    first = count_net(model, graphs[0])
    return [first, *(count_net(model, test, first) for test in graphs[1:])]


def add_up(
    model: Model,
    nets: Sequence[CountedNet],
    engine: Engine,
    device: Device,
    given: int | None,
    profile: Profile,
    plain_layers: Container[str] = (),
) -> Estimate:
    """`given` is the whole overhead, in place of the profile's."""
    engine = nets[0].engine_in(engine)
    first, *tests = by_net = [net.on(engine, plain_layers) for net in nets]
    layers = [layer for net in by_net for layer in net]
    parts = dict.fromkeys(get_args(Kind), 0)
    for layer in first:
        for kind, size in layer.estimate.parts.items():
            parts[kind] += size
    parts["test_nets"] = sum(sum(layer.sizes) for net in tests for layer in net)

    rounded = rounding([size for layer in layers for size in layer.sizes])
    overhead = Overhead.of(model, [layer.use for layer in layers], rounded)
    costs, handles = overhead.cost(profile), overhead.handles(profile)
    if given is not None:
        overhead_parts = {"given": given}
    elif device == "cpu":
        overhead_parts = _on_the_cpu(model, nets, layers, parts["test_nets"])
    else:
        overhead_parts = costs

    notices = estimate_notices(model, [net.notices for net in nets], nets[0].fork, engine)
    warnings = [*model.warnings, *notices, *passes.assumptions(model)]
    warnings += many_handles(handles, costs["handles"])
    complete = all(net.complete for net in nets)
    loaded = (file for net in nets for file in net.whole_files)
    return Estimate(
        engine=engine,
        parts=ReadOnlyDict(parts),
        overhead_parts=ReadOnlyDict(overhead_parts),
        cudnn_handles=handles,
        # Each net fills its own weights on the host, and a snapshot copies the history there twice.
        host_bytes=sum(net.host_bytes + net.filled_weights for net in nets) + 2 * parts["history"],
        complete=complete,
        guessed=not complete and all(net.is_whole for net in nets),
        blob_too_large=any(net.notices.largest_blob[0] > INT_MAX for net in nets),
        nets=tuple(
            NetEstimate(net.phase, net.batch_size, net.blobs, tuple(it.estimate for it in own))
            for net, own in zip(nets, by_net)
        ),
        warnings=tuple(dict.fromkeys(warnings)),
        largest_hdf5=max(loaded, key=lambda file: file[1], default=None),
        profile=profile if device == "gpu" else None,
        _overhead=overhead if overhead_parts is costs else None,
    )


def layer_costs(
    model: Model, layers: Sequence[CountedLayer], profiles: Collection[Profile]
) -> dict[str, int]:
    """By name, each layer's buffers and its own handles and workspace, at their worst."""
    overhead = Overhead.of(model, [layer.use for layer in layers])
    worst = {
        use: max((overhead.own_cost(use, each) for each in profiles), default=0)
        for use, _ in overhead.uses
    }
    costs: dict[str, int] = defaultdict(int)
    for estimate, sizes, use in layers:
        costs[estimate.name] += sum(sizes) + worst[use]
    return costs


def _on_the_cpu(
    model: Model, nets: Sequence[CountedNet], layers: Sequence[CountedLayer], test_bytes: int
) -> dict[str, int]:
    """Caffe's CPU code touches nearly what its GPU code does. This is what it holds besides."""
    filled = sum(net.filled_weights for net in nets)
    in_use = sum(layer.estimate.parts.get("weights", 0) for layer in layers)
    temporaries = _CPU_TEMPORARIES.get(model.solver.type, 0) if model.solver else 0
    return {
        "process": _CPU_PROCESS + _CPU_THREAD * sum(layer.use.threads for layer in layers),
        # A test net lets go of weights of its own just before its buffers are first touched.
        "unshared weights": max(filled - in_use - test_bytes, 0),
        "solver temporaries": in_use * temporaries,
        "loaded data": sum(size for net in nets for _, size in net.whole_files),
    }


def larger_of(one: Estimate, other: Estimate | None = None) -> Estimate:
    """Of one model's estimates for two builds, the one to plan by."""
    if other is None:
        return one
    less, more = sorted((one, other), key=lambda each: (each.total_bytes, each.engine == "caffe"))
    handles = tuple(notice for notice in less.warnings if notice.code == "many_handles")
    return replace(more, other_engine=less, warnings=more.warnings + handles)
