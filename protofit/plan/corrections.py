"""What test-runs teach: the ways in which the profile may be wrong that agree with all of them."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple, Sequence

from protofit.edit import Settings
from protofit.machine import Target
from protofit.memory import Estimate, Profile
from protofit.options import Engine
from protofit.sizes import MIB

if TYPE_CHECKING:
    from protofit.run import Trial

# Shares of the memory that Caffe had room for.
_NOISE = 0.02  # Figures this close agree.
_NEAR_MISS = 0.05  # A run that was predicted to leave less may have died of very little.
_WORST_MISS = 0.08  # The most that a profile was too low on its own stack.

_DEARER_HANDLES = 1.5  # Times their cost: what is kept free for handles that were not measured.
_ROOM_FOR_A_GUESS = 0.15  # Of the buffers.
_SETUP_MARGIN = 4  # A death in set-up gives only the least that a handle can cost.


class Run(NamedTuple):
    """`load` measures how much passed through the layers whose needs may not be known."""

    settings: Settings
    trial: Trial
    load: int

    @property
    def peak(self) -> int | None:
        """Only a run that survived shows all that it needs."""
        return self.trial.peak_bytes if self.trial.survived else None

    @property
    def has_failed(self) -> bool:
        return self.trial.outcome == "out_of_memory"


class Correction(NamedTuple):
    """A build and a profile, and the bytes that they leave out."""

    engine: Engine
    profile: Profile
    fixed: float = 0
    per_handle: float = 0
    per_load: float = 0
    is_measured: bool = False

    def need(self, estimate: Estimate, load: int) -> int:
        more = self.fixed + self.per_handle * estimate.cudnn_handles + self.per_load * load
        if estimate.guessed and not self.is_measured:
            more += _ROOM_FOR_A_GUESS * estimate.buffer_bytes
        return estimate.total_under(self.profile) + round(more)


def corrections(
    runs: Sequence[Run], target: Target, estimates: Callable[[Engine, Settings], Estimate]
) -> list[Correction]:
    """The simplest explanations of the runs. Settings fit if they do under every one."""
    found = [Correction(engine, each) for engine in target.engines for each in target.profiles]
    if not runs:
        return found
    evidence = _Evidence(runs, target, estimates)
    if evidence.measured:
        found = evidence.fitted([each._replace(is_measured=True) for each in found])
    else:
        found = list(map(evidence.wary, found))
    return [*found, *evidence.untried_handles(found)]


def is_near_miss(run: Run, predicted: Estimate, target: Target) -> bool:
    still_to_come = predicted.parts["test_nets"] if run.trial.phase == "train" else 0
    spare = target.room_bytes - predicted.total_bytes + still_to_come
    close = 0 <= spare < _NEAR_MISS * target.room_bytes
    return close and predicted.complete and run.trial.phase != "setup"


class _Point(NamedTuple):
    handles: int
    load: int
    excess: int


class _Evidence(NamedTuple):
    runs: Sequence[Run]
    target: Target
    estimates: Callable[[Engine, Settings], Estimate]

    @property
    def measured(self) -> list[Run]:
        return [run for run in self.runs if run.peak]

    @property
    def deaths(self) -> list[Run]:
        return [run for run in self.runs if not run.trial.survived]

    def fitted(self, as_given: list[Correction]) -> list[Correction]:
        """The context and the handles come first, and then what grows with the batch."""
        if self.target.uses_profile and self._estimate(as_given[0], self.runs[0]).complete:
            # The truth may lie between two explanations, so one that falls short stays in.
            ranges = (list(self._context_or_handles(base)) for base in as_given)
            if kept := [each for each in ranges if any(map(self._explains_the_deaths, each))]:
                return list(chain.from_iterable(kept))
        return list(map(self._growing_with_load, as_given))

    def wary(self, base: Correction) -> Correction:
        """With no figure to go by, room is kept after a near miss for the profile's worst."""
        run = self.runs[-1]
        if run.trial.survived or not is_near_miss(run, self._estimate(base, run), self.target):
            return base
        per_handle = _DEARER_HANDLES * base.profile.handle if run.settings.savings else 0
        return base._replace(fixed=_WORST_MISS * self.target.room_bytes, per_handle=per_handle)

    def untried_handles(self, found: Sequence[Correction]) -> Iterator[Correction]:
        """Until two runs have measured their cost, more handles than were tried are a risk."""
        for each in found if self.target.uses_profile else ():
            tried = {self._estimate(each, run).cudnn_handles for run in self.measured}
            if len(tried) == 1 or (not tried and all(map(_in_setup, self.deaths))):
                most = max(tried, default=0)
                more = max(
                    self._worst_handle(each, most) - each.profile.handle - each.per_handle, 0
                )
                fixed, per_handle = each.fixed - more * most, each.per_handle + more
                yield each._replace(fixed=fixed, per_handle=per_handle)

    def _worst_handle(self, correction: Correction, tried: int) -> float:
        """Those of a run that died may have filled the card, or in set-up, more than that."""
        bounds = [
            self.target.room_bytes / handles * (_SETUP_MARGIN if _in_setup(run) else 1)
            for run in self.deaths
            if (handles := self._estimate(correction, run).cudnn_handles) > tried
        ]
        profile_is_off = correction.fixed > _NOISE * self.target.room_bytes
        dearer = correction.profile.handle * (1 + _DEARER_HANDLES) if profile_is_off else 0
        return min(bounds, default=dearer)

    def _context_or_handles(self, base: Correction) -> Iterator[Correction]:
        """Runs with as many handles cannot tell the two apart: either may be at fault, or both."""
        points, profile = self._points(base), base.profile
        few, many = min(points), max(points)
        slopes = [0.0]
        if few.handles < many.handles:
            slopes = [(many.excess - few.excess) / (many.handles - few.handles)]
        elif many.handles:
            in_proportion = profile.handle / (profile.context + profile.handle * many.handles or 1)
            slopes += many.excess * in_proportion, many.excess / many.handles
        for slope in slopes:
            offsets = [point.excess - slope * point.handles for point in points]
            agree = max(offsets) - min(offsets) <= max(_NOISE * self.target.room_bytes, 16 * MIB)
            if agree and max(offsets) >= -profile.context and slope >= -profile.handle:
                yield base._replace(fixed=max(offsets), per_handle=slope)

    def _growing_with_load(self, base: Correction) -> Correction:
        """Two runs give a line. With one, the excess is fixed, unless a layer has no rule."""
        *earlier, last = self._points(base)
        other = next((point for point in reversed(earlier) if point.load != last.load), None)
        estimate = self._estimate(base, self.measured[-1])
        slope = 0.0
        if other:
            slope = max((last.excess - other.excess) / (last.load - other.load), 0)
        elif not estimate.complete:
            slope = max((last.excess + estimate.overhead_parts.get("process", 0)) / last.load, 0)
        return base._replace(fixed=last.excess - slope * last.load, per_load=slope)

    def _explains_the_deaths(self, correction: Correction) -> bool:
        room = self.target.room_bytes * (1 - _NOISE)
        return all(self._need(correction, run) > room for run in self.deaths)

    def _points(self, base: Correction) -> list[_Point]:
        return [
            _Point(
                self._estimate(base, run).cudnn_handles,
                run.load,
                (run.peak or 0) - self._need(base, run),
            )
            for run in self.measured
        ]

    def _need(self, correction: Correction, run: Run) -> int:
        return correction.need(self._estimate(correction, run), run.load)

    def _estimate(self, correction: Correction, run: Run) -> Estimate:
        return self.estimates(correction.engine, run.settings)


def _in_setup(run: Run) -> bool:
    return run.trial.phase == "setup"
