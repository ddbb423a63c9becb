"""What nets ask of CUDA and cuDNN beyond their buffers, and what that costs under a profile."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from typing import Iterable, NamedTuple, Sequence

from protofit.layers import Convolved
from protofit.memory.profile import Profile, Workspace
from protofit.model import Model
from protofit.model.forks import fork_of
from protofit.sizes import MIB

_STOCK_CAP = 8 * MIB
_DEFAULT_RICHNESS = 300  # MiB
_POOLED_BUFFERS = 3
_WINOGRAD_BYTES = 64  # For each pair of channels: a 3×3 filter becomes 4×4 floats.
_SMALL, _GRAIN, _BLOCK = 1 * MIB, 512, 2 * MIB


class LibraryUse(NamedTuple):
    """What one layer asks of CUDA and cuDNN."""

    handles: int = 0
    convolved: Convolved | None = None
    threads: int = 0


class Overhead(NamedTuple):
    """The same under every profile. `fork_workspace` is set if the model is written for a fork.

    `uses` has each use with the number of layers that make it.
    """

    uses: tuple[tuple[LibraryUse, int], ...]
    rounding: int
    fork_workspace: Workspace | None
    pool_limit: int

    @classmethod
    def of(cls, model: Model, uses: Iterable[LibraryUse], rounded: int = 0) -> Overhead:
        workspace = fork_of(model).workspace
        richness = model.solver.integer("richness") if model.solver and workspace == "pooled" else 0
        limit = (richness if richness > 0 else _DEFAULT_RICHNESS) * MIB
        return cls(tuple(Counter(uses).items()), rounded, workspace, limit)

    def handles(self, profile: Profile) -> int:
        count = sum(use.handles * layers for use, layers in self.uses)
        return min(count, 1) if self._kind(profile) == "shared" else count

    def cost(self, profile: Profile) -> dict[str, int]:
        convolutions = [(use.convolved, layers) for use, layers in self.uses if use.convolved]
        is_shared, handles = self._kind(profile) == "shared", self.handles(profile)
        streams = 0 if is_shared else sum(each.streams * layers for each, layers in convolutions)
        workspaces = self._workspaces(convolutions, profile)
        unused = sum(-size % _BLOCK * count for size, count in workspaces if size > _SMALL)
        return {
            "context": profile.context + (profile.cudnn if handles else 0),
            "threads": profile.thread * sum(use.threads * layers for use, layers in self.uses),
            "handles": profile.handle * handles + profile.stream * streams,
            "workspace": sum(size * count for size, count in workspaces),
            "rounding": self.rounding + unused,
        }

    def own_cost(self, use: LibraryUse, profile: Profile) -> int:
        """What goes if this one layer does. What it shares with the others stays."""
        kind, cost = self._kind(profile), profile.thread * use.threads
        if kind == "shared":
            return cost
        if use.convolved:
            cost += profile.stream * use.convolved.streams
            cost += 0 if kind == "pooled" else _own_workspace(use.convolved, profile)
        return cost + profile.handle * use.handles

    def _kind(self, profile: Profile) -> Workspace:
        return self.fork_workspace or profile.workspace

    def _workspaces(
        self, convolutions: Sequence[tuple[Convolved, int]], profile: Profile
    ) -> list[tuple[int, int]]:
        """The size of each allocation, and how often it is made."""
        kind = self._kind(profile)
        if kind in ("capped", "uncapped"):
            return [(_own_workspace(each, profile), layers) for each, layers in convolutions]
        most = max((_one_copy(each, profile) for each, _ in convolutions), default=0)
        return [(most, 1) if kind == "shared" else (min(most, self.pool_limit), _POOLED_BUFFERS)]


def rounding(sizes: Sequence[int]) -> int:
    """What CUDA holds beyond these buffers. It hands out blocks, and packs small buffers."""
    held = 0
    gaps: list[int] = []
    for size in filter(None, sizes):
        size += -size % _GRAIN
        if size <= _SMALL and gaps and size <= gaps[-1]:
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
