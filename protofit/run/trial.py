"""The test-run: one training step and then every test net, measured, in a folder of its own."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Literal

from protofit.errors import FileError, Notice
from protofit.machine import Target
from protofit.memory import Device
from protofit.model import Model
from protofit.run.hazards import hazards
from protofit.run.log import RunPhase
from protofit.run.monitor import Death, Watch, metering, over_the_cap
from protofit.run.process import Job, Process, device_numbers, environment, scratch_folder
from protofit.run.rehearsal import Rehearsal, write_rehearsal
from protofit.sizes import format_size

Outcome = Literal["fits", "out_of_memory", "error", "timeout"]

DEFAULT_TIMEOUT = 300.0
ACTIVITIES: dict[RunPhase, str] = {
    "setup": "setting up",
    "train": "training",
    "test": "running a test net",
}


@dataclass(frozen=True)
class Trial:
    """The result of a test-run. `phase` is where it failed, or first went over the budget.

    Only if it `survived` is `peak_bytes` all that it needs; else it is what it had reached.
    """

    outcome: Outcome
    device: Device
    peak_bytes: int | None
    phase: RunPhase | None
    message: str
    warnings: tuple[Notice, ...] = ()
    survived: bool = False
    budget_bytes: int | None = None


def run_trial(
    model: Model,
    target: Target,
    *,
    weights: Path | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] = lambda _text: None,
) -> Trial:
    """Run `model` as it is in memory, from its root. On the CPU, its memory is really capped."""
    caffe, model = target.require_caffe(), model.filled()
    cards = [target.card] if target.card else []
    with scratch_folder() as folder, metering(target) as meter:
        try:
            rehearsal = write_rehearsal(model, target, folder)
        except OSError as error:
            raise FileError(f"cannot prepare the test-run: {error}") from None
        job = Job(
            solver=rehearsal.solver,
            devices=device_numbers(cards),
            weights=weights,
            cap_bytes=target.memory_bytes if target.device == "cpu" else None,
            level=model.nets[0].state.level,
        )
        variables = {
            **environment(model, cards, caffe.path),
            "TMPDIR": str(folder),
            "HDF5_USE_FILE_LOCKING": "FALSE",
        }
        with Process(job.command(caffe), model.root, variables, folder / "log") as process:
            follower = _Follower(model, target, rehearsal, Watch(process, meter))
            return follower.follow(job.cap_bytes, timeout or DEFAULT_TIMEOUT, progress)


def against_budget(peak: int | None, budget: int) -> tuple[Outcome, str]:
    """The outcome of a run that survived."""
    if peak is None:
        return "fits", "it ran, but its memory could not be measured"
    sizes = format_size(peak), format_size(budget)
    if peak > budget:
        return "out_of_memory", "it ran, but peaked at {}, over the budget of {}".format(*sizes)
    return "fits", "it peaked at {}, within the budget of {}".format(*sizes)


@dataclass(frozen=True)
class _Follower:
    """Follows a test-run to its outcome."""

    model: Model
    target: Target
    rehearsal: Rehearsal
    watch: Watch

    def follow(self, cap: int | None, seconds: float, progress: Callable[[str], None]) -> Trial:
        watch, device = self.watch, self.target.device
        first_over = None
        for _ in watch.ticks(seconds):
            done = watch.log.test_net == self.rehearsal.idle_net
            if done:
                watch.sample()
            outcome, message = against_budget(self._peak, self.target.budget_bytes)
            if first_over is None and outcome != "fits":
                first_over = self._phase
            if done:
                return self._trial(outcome, message, first_over, survived=True)
            if not watch.ended and cap and watch.exceeds(cap):
                return self._failure(over_the_cap(cap))
            so_far = "" if self._peak is None else f", {format_size(self._peak)} so far"
            progress(f"test-run on the {device.upper()}: {ACTIVITIES[self._phase]}{so_far}")
        if watch.ended:
            return self._failure(watch.death(device))
        message = f"it was still {ACTIVITIES[self._phase]} after {seconds:g} s; raise --timeout"
        return self._trial("timeout", message, self._phase)

    def _failure(self, death: Death) -> Trial:
        message = death.message
        for temporary, original in self.rehearsal.originals.items():
            message = message.replace(temporary, original)
        outcome: Outcome = "out_of_memory" if death.out_of_memory else "error"
        return self._trial(outcome, message, self._phase)

    def _trial(
        self, outcome: Outcome, message: str, phase: RunPhase | None, survived: bool = False
    ) -> Trial:
        return Trial(
            outcome=outcome,
            device=self.target.device,
            peak_bytes=self._peak,
            phase=phase,
            message=message,
            warnings=(
                *self.rehearsal.warnings,
                *(self.watch.meter.warnings() if survived else ()),
                *hazards(self.model, self.target.cards),
            ),
            survived=survived,
            budget_bytes=self.target.budget_bytes,
        )

    @property
    def _peak(self) -> int | None:
        peak = self.watch.meter.peak_bytes
        return None if peak is None else peak + self.rehearsal.hidden_bytes

    @property
    def _phase(self) -> RunPhase:
        """Nothing follows the tests, the idle net is no test, and inference is all test."""
        log = self.watch.log
        if log.phase == "setup":
            return "setup"
        tested = log.test_net is not None and self.rehearsal.idle_net > 0
        return "test" if tested or self.model.mode != "train" else "train"
