"""What test-runs teach: the ways in which the profile may be wrong that agree with all of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable, Iterator, NamedTuple, Sequence

from protofit.edit import Settings
from protofit.machine import Target
from protofit.memory import Algorithm, Engine, Estimate, Profile, Workspace
from protofit.run import Trial
from protofit.sizes import MIB

_NOISE = 0.02  # Of the room: figures this close are taken to agree.
_NEAR_MISS = (
    0.05  # Of the room: a run that was predicted to leave less may have died of very little.
)
_SETUP_MARGIN = 4  # A death in set-up gives only the least that a handle can cost.
_OTHER_WORKSPACES: tuple[tuple[Workspace, Algorithm], ...] = (
    ("capped", "copies"),
    ("uncapped", "copies"),
    ("capped", "winograd"),
)


class Run(NamedTuple):
    """`load` measures how much passed through the layers whose needs may not be known."""

    settings: Settings
    trial: Trial
    load: int

    @property
    def peak(self) -> int | None:
        """Only a run that survived shows all that it needs."""
        return self.trial.peak_bytes if self.trial.survived else None


@dataclass(frozen=True)
class Correction:
    """A build and a profile, and the bytes that they leave out."""

    engine: Engine
    profile: Profile
    fixed: float = 0
    per_handle: float = 0
    per_load: float = 0

    def need(self, estimate: Estimate, load: int) -> int:
        priced = (
            estimate if estimate.profile in (None, self.profile) else estimate.under(self.profile)
        )
        more = self.fixed + self.per_handle * estimate.cudnn_handles + self.per_load * load
        return priced.total_bytes + round(more)


Estimates = Callable[[Engine, Settings], Estimate]


class _Point(NamedTuple):
    handles: int
    load: int
    excess: int


def corrections(runs: Sequence[Run], target: Target, estimates: Estimates) -> list[Correction]:
    """The simplest explanations of the runs. Settings fit if they do under every one."""
    as_given = [Correction(engine, target.profile) for engine in target.engines]
    deaths = [run for run in runs if not run.trial.survived]
    measured = [run for run in runs if run.peak]
    if not measured:
        return [*as_given, *_untried_handles(as_given, deaths, measured, target, estimates)]

    def fitted(bases: Sequence[Correction], fit: _Fit) -> list[Correction]:
        return [each for base in bases for each in fit(base, measured, target, estimates)]

    def explains_deaths(correction: Correction) -> bool:
        return all(
            correction.need(estimates(correction.engine, run.settings), run.load)
            > target.room_bytes * (1 - _NOISE)
            for run in deaths
        )

    found: list[Correction] = []
    if target.uses_profile and estimates(target.engines[0], runs[0].settings).complete:
        others = _with_other_workspaces(as_given)
        read_from_library = bool(target.caffe and target.caffe.build)
        for bases in [as_given] * read_from_library + [as_given + others]:
            found = found or list(filter(explains_deaths, fitted(bases, _context_or_handles)))
    found = found or fitted(as_given, _growing_with_load)
    return [*found, *_untried_handles(found, deaths, measured, target, estimates)]


def is_near_miss(run: Run, predicted: int, target: Target) -> bool:
    spare = target.room_bytes - predicted
    return run.trial.phase != "setup" and spare < _NEAR_MISS * target.room_bytes


_Fit = Callable[[Correction, Sequence[Run], Target, Estimates], Iterator[Correction]]


def _points(base: Correction, measured: Sequence[Run], estimates: Estimates) -> list[_Point]:
    pairs = ((run, estimates(base.engine, run.settings)) for run in measured)
    return [
        _Point(estimate.cudnn_handles, run.load, (run.peak or 0) - base.need(estimate, run.load))
        for run, estimate in pairs
    ]


def _with_other_workspaces(bases: Sequence[Correction]) -> list[Correction]:
    return [
        replace(base, profile=replace(base.profile, workspace=kind, algorithm=law))
        for base in bases
        for kind, law in _OTHER_WORKSPACES
        if base.engine == "cudnn"
        and (kind, law) != (base.profile.workspace, base.profile.algorithm)
    ]


def _context_or_handles(
    base: Correction, measured: Sequence[Run], target: Target, estimates: Estimates
) -> Iterator[Correction]:
    """Runs with as many handles cannot tell the two apart, so either may be at fault, or both."""
    points, profile = _points(base, measured, estimates), base.profile
    few, many = min(points), max(points)
    if few.handles < many.handles:
        slopes = [(many.excess - few.excess) / (many.handles - few.handles)]
    elif many.handles:
        in_proportion = profile.handle / (profile.context + profile.handle * many.handles or 1)
        slopes = [0, many.excess * in_proportion, many.excess / many.handles]
    else:
        slopes = [0]
    for slope in slopes:
        offsets = [point.excess - slope * point.handles for point in points]
        agrees = max(offsets) - min(offsets) <= max(_NOISE * target.room_bytes, 16 * MIB)
        if agrees and max(offsets) >= -profile.context and slope >= -profile.handle:
            yield replace(base, fixed=max(offsets), per_handle=slope)


def _growing_with_load(
    base: Correction, measured: Sequence[Run], target: Target, estimates: Estimates
) -> Iterator[Correction]:
    """Two runs give a line. With one, the excess is fixed, unless a layer has no rule."""
    *earlier, last = _points(base, measured, estimates)
    other = next((point for point in reversed(earlier) if point.load != last.load), None)
    estimate = estimates(base.engine, measured[-1].settings)
    if other:
        slope = (last.excess - other.excess) / (last.load - other.load)
    elif estimate.complete:
        slope = 0
    else:
        slope = (last.excess + estimate.overhead_parts.get("process", 0)) / last.load
    slope = max(slope, 0)
    yield replace(base, fixed=last.excess - slope * last.load, per_load=slope)


def _untried_handles(
    found: Sequence[Correction],
    deaths: Sequence[Run],
    measured: Sequence[Run],
    target: Target,
    estimates: Estimates,
) -> Iterator[Correction]:
    """Handles may have killed a run. Beyond those that were measured, they count at the worst."""
    if not target.uses_profile or "cudnn" not in target.engines:
        return
    tried = {estimates("cudnn", run.settings).cudnn_handles for run in measured}
    for run in deaths:
        handles, in_setup = (
            estimates("cudnn", run.settings).cudnn_handles,
            run.trial.phase == "setup",
        )
        if len(tried) < 2 and handles > max(tried, default=0) and (measured or in_setup):
            worst = target.room_bytes / handles * (_SETUP_MARGIN if in_setup else 1)
            for each in (each for each in found if each.engine == "cudnn"):
                more = max(worst - each.profile.handle - each.per_handle, 0)
                fixed = each.fixed - more * max(tried, default=0)
                yield replace(each, fixed=fixed, per_handle=each.per_handle + more)
