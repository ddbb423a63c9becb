"""What nets ask of CUDA and cuDNN beyond their buffers, and what that costs under a profile."""

from __future__ import annotations

from bisect import bisect_left, insort
from operator import attrgetter
from typing import NamedTuple, Sequence

from protofit.layers import Convolved, Rule
from protofit.memory.profile import Profile, Workspace
from protofit.model import Model
from protofit.model.forks import fork_named
from protofit.sizes import MIB

_STOCK_CAP = 8 * MIB
_DEFAULT_RICHNESS = 300  # MiB
_POOLED_BUFFERS = 3
_WINOGRAD_BYTES = 64  # For each pair of channels: a 3×3 filter becomes 4×4 floats.
_SMALL, _GRAIN, _BLOCK = 1 * MIB, 512, 2 * MIB


class NetDemand(NamedTuple):
    """One net's share. `sizes` are those of its buffers, in order, and include the `padding`."""

    threads: int
    handles: int
    convolutions: Sequence[Convolved]
    sizes: Sequence[int]
    padding: int

    @classmethod
    def of(cls, rules: Sequence[Rule], sizes: Sequence[int], padding: int) -> NetDemand:
        return cls(
            threads=sum(map(attrgetter("prefetches"), rules)),
            handles=sum(map(attrgetter("handles"), rules)),
            convolutions=[rule.convolved for rule in rules if rule.convolved],
            sizes=sizes,
            padding=padding,
        )


class Demand(NamedTuple):
    """The same under every profile. `fork_workspace` is set if the model is written for a fork."""

    threads: int
    handles: int
    convolutions: tuple[Convolved, ...]
    rounding: int
    fork_workspace: Workspace | None
    pool_limit: int

    @classmethod
    def of(cls, model: Model, nets: Sequence[NetDemand], fork: str | None) -> Demand:
        workspace = fork_named(fork).workspace
        richness = model.solver.integer("richness") if model.solver and workspace == "pooled" else 0
        sizes = [size for net in nets for size in net.sizes]
        return cls(
            threads=sum(net.threads for net in nets),
            handles=sum(net.handles for net in nets),
            convolutions=tuple(each for net in nets for each in net.convolutions),
            rounding=rounding(sizes) + sum(net.padding for net in nets),
            fork_workspace=workspace,
            pool_limit=(richness if richness > 0 else _DEFAULT_RICHNESS) * MIB,
        )

    def handles_under(self, profile: Profile) -> int:
        return min(self.handles, 1) if self._kind(profile) == "shared" else self.handles

    def cost(self, profile: Profile) -> dict[str, int]:
        kind = self._kind(profile)
        streams = 0 if kind == "shared" else sum(each.streams for each in self.convolutions)
        workspaces = self._workspaces(profile)
        return {
            "context": profile.context + profile.cudnn * bool(self.handles),
            "threads": profile.thread * self.threads,
            "handles": profile.handle * self.handles_under(profile) + profile.stream * streams,
            "workspace": sum(workspaces),
            "rounding": self.rounding + sum(-size % _BLOCK for size in workspaces if size > _SMALL),
        }

    def _kind(self, profile: Profile) -> Workspace:
        return self.fork_workspace or profile.workspace

    def _workspaces(self, profile: Profile) -> list[int]:
        """The size of each allocation."""
        kind = self._kind(profile)
        if kind in ("capped", "uncapped"):
            return [_own_workspace(each, profile) for each in self.convolutions]
        largest = max((_one_copy(each, profile) for each in self.convolutions), default=0)
        return [largest] if kind == "shared" else [min(largest, self.pool_limit)] * _POOLED_BUFFERS


def own_cost(rule: Rule, profile: Profile) -> int:
    """What goes if this one layer does. What it shares with the others stays."""
    if not (rule.handles or rule.prefetches):
        return 0
    kind = fork_named(rule.context.fork).workspace or profile.workspace
    cost = profile.thread * rule.prefetches
    if kind == "shared":
        return cost
    if rule.convolved:
        cost += profile.stream * rule.convolved.streams
        cost += 0 if kind == "pooled" else _own_workspace(rule.convolved, profile)
    return cost + profile.handle * rule.handles


def rounding(sizes: Sequence[int]) -> int:
    """What CUDA holds beyond these buffers. It hands out blocks, and packs small buffers."""
    held = 0
    gaps: list[int] = []
    for size in [size + -size % _GRAIN for size in sizes if size]:
        is_small = size <= _SMALL and gaps
        if is_small and size < gaps[0]:  # Most are tiny, and the tightest gap stays the tightest.
            gaps[0] -= size
            continue
        if is_small and size <= gaps[-1]:
            room = gaps.pop(bisect_left(gaps, size))
        else:
            room = size + -size % _BLOCK
            held += room
        if size < room <= _BLOCK:
            insort(gaps, room - size)
    # The real order may pack worse, so the emptiest block counts as if a new one had just begun.
    return held + (_BLOCK - gaps[-1] if gaps else 0) - sum(sizes)


def _one_copy(convolved: Convolved, profile: Profile) -> int:
    if profile.algorithm == "copies":
        return convolved.operand_bytes
    return _WINOGRAD_BYTES * convolved.winograd_pairs


def _own_workspace(convolved: Convolved, profile: Profile) -> int:
    """A copy for each stream. Over the cap, cuDNN picks an algorithm that needs nearly none."""
    copy = _one_copy(convolved, profile)
    if profile.workspace == "uncapped":
        return convolved.streams * 2 * copy
    return convolved.streams * copy if copy <= _STOCK_CAP else 0
