"""The estimate: a prediction of what Caffe will allocate, and where it goes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping, Sequence, get_args

from protofit.errors import OptionError
from protofit.memory import allowance, schedule
from protofit.memory.caveats import caveats, many_handles
from protofit.memory.demand import Demand
from protofit.memory.profile import PROFILES, Profile
from protofit.memory.read_only import ReadOnlyDict
from protofit.memory.samples import build_nets
from protofit.memory.tally import NetEstimate, NetTally, tally
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Device, Engine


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

    def in_one_memory(self) -> Estimate:
        """For a machine whose GPU has no memory but the host's, such as a Jetson."""
        parts = ReadOnlyDict({**self.overhead_parts, "host": self.host_bytes})
        other = self.other_engine
        return replace(self, overhead_parts=parts, other_engine=other and other.in_one_memory())

    def under(self, profile: Profile | str) -> Estimate:
        """The same model's figures under another profile, without building its nets again.

        The layers' own `overhead_bytes` stay as they were first computed.
        """
        if not isinstance(profile, Profile):
            if profile not in tuple(PROFILES):
                raise OptionError(f"a profile is a Profile, or one of {', '.join(PROFILES)}")
            profile = PROFILES[profile]
        other = self.other_engine
        if self._demand is None:
            named = profile if self.profile else None
            return replace(self, profile=named, other_engine=other and other.under(profile))
        costs, handles = self._demand.cost(profile), self._demand.handles_under(profile)
        kept = (notice for notice in self.warnings if notice.code != "many_handles")
        own = replace(
            self,
            overhead_parts=ReadOnlyDict({**self.overhead_parts, **costs}),
            cudnn_handles=handles,
            warnings=(*kept, *many_handles(handles, costs["handles"])),
            other_engine=None,
            profile=profile,
        )
        return larger_of(own, other and other.under(profile))


def predict(
    model: Model,
    engine: Engine | None = None,
    device: Device = "gpu",
    overhead: int | None = None,
    profile: Profile = PROFILES["pascal"],
) -> Estimate:
    if engine is None and device == "gpu":
        return larger_of(
            *(predict(model, each, device, overhead, profile) for each in get_args(Engine))
        )
    graph, *tests = build_nets(model, cudnn=engine == "cudnn" and device == "gpu")
    prices = profile if is_priced(device, overhead) else None
    first = tally(model, graph, prices)
    nets = [first, *(tally(model, test, prices, first.trained) for test in tests)]
    return add_up(model, nets, device, overhead, profile)


def is_priced(device: Device, overhead: int | None) -> bool:
    """Whether the overhead comes from the profile."""
    return overhead is None and device == "gpu"


def add_up(
    model: Model, nets: Sequence[NetTally], device: Device, overhead: int | None, profile: Profile
) -> Estimate:
    first, *tests = nets
    demand = Demand.of(model, [net.demand for net in nets], first.fork)
    costs, handles = demand.cost(profile), demand.handles_under(profile)
    parts = {**first.parts, "test_nets": sum(sum(net.parts.values()) for net in tests)}
    if overhead is not None:
        overhead_parts = {"given": overhead}
    elif device == "gpu":
        overhead_parts = costs
    else:
        overhead_parts = allowance.on_cpu(nets, model.solver, parts["test_nets"])
    loaded = (file for net in nets for file in net.whole_files)
    doubts = caveats(model, [net.doubts for net in nets], first.fork)
    warnings = [*model.warnings, *doubts, *schedule.assumptions(model)]
    warnings += many_handles(handles, costs["handles"])
    return Estimate(
        engine="cudnn" if first.cudnn else "caffe",
        parts=ReadOnlyDict(parts),
        overhead_parts=ReadOnlyDict(overhead_parts),
        cudnn_handles=handles,
        # Each net fills its own weights on the host, and a snapshot copies the history there twice.
        host_bytes=sum(net.host_bytes + net.filled_weights for net in nets) + 2 * parts["history"],
        complete=all(net.complete for net in nets),
        blob_too_large=any(net.blob_too_large for net in nets),
        nets=tuple(net.estimate for net in nets),
        warnings=tuple(dict.fromkeys(warnings)),
        largest_hdf5=max(loaded, key=lambda file: file[1], default=None),
        profile=profile if device == "gpu" else None,
        _demand=demand if is_priced(device, overhead) else None,
    )


def larger_of(one: Estimate, other: Estimate | None = None) -> Estimate:
    """Of one model's estimates for two builds, the one to plan by."""
    if other is None:
        return one
    less, more = sorted((one, other), key=lambda each: (each.total_bytes, each.engine == "caffe"))
    handles = tuple(notice for notice in less.warnings if notice.code == "many_handles")
    return replace(more, other_engine=less, warnings=more.warnings + handles)
