"""The test-run: training and then the test nets, measured, in a folder of its own."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Literal

from protofit.errors import FileError, ProtofitError
from protofit.files.writing import write_to
from protofit.machine import Target
from protofit.memory import predict
from protofit.model import Model
from protofit.model.forks import Fork, fork_of
from protofit.notices import Notice
from protofit.options import Device
from protofit.run.log import ACTIVITIES, RunPhase
from protofit.run.monitor import Death, Watch, over_the_cap, running
from protofit.run.process import Job, scratch_folder
from protofit.run.trial_files import Schedule, TrialFiles, write_trial_files
from protofit.sizes import MIB, format_size

Outcome = Literal["fits", "out_of_memory", "unmeasured", "error", "timeout"]

DEFAULT_TIMEOUT = 300.0

_NEXT_TO_NOTHING = 4 * MIB  # What a shell or a container's client may grow by.
_AT_ONCE = 5.0  # Seconds. A silent command that takes longer may have had Caffe run elsewhere.


@dataclass(frozen=True)
class Trial:
    """The result of a test-run. `phase` is where it failed, or first went over the budget.

    Only if it `survived` is `peak_bytes` all that it needs; else it is what it had reached.
    One that is `unmeasured` survived, but has no peak that can be believed.
    """

    outcome: Outcome
    device: Device
    peak_bytes: int | None
    phase: RunPhase | None
    message: str
    warnings: tuple[Notice, ...] = ()
    survived: bool = False
    budget_bytes: int | None = None


def run_trial(model: Model, target: Target, *, one_step: bool = False) -> Trial:
    """Run `model` as it is in memory, from its root. On the CPU, its memory is really capped.

    `one_step` is for measuring alone: it ends before a build takes whatever memory is free.
    """
    model = target.running(model.filled())
    schedule = Schedule.of(model, target)
    if one_step:
        return _run(target, model, schedule._replace(steps=1))[0]
    trial, shown = _run(target, model, schedule)
    if shown and not model.fork and (trial.survived or trial.outcome == "error"):
        model = replace(model, fork=shown.name)
        planned, schedule = schedule, Schedule.of(model, target)
        if schedule != planned:
            trial, _ = _run(target, model, schedule)
    if not (trial.survived and schedule.steps > 1 and fork_of(model).takes_what_is_free):
        return trial
    taken = trial.peak_bytes
    if trial.outcome == "out_of_memory":  # With less memory free, it would have taken less.
        trial, _ = _run(target, model, schedule._replace(steps=1))
    return replace(trial, warnings=(*trial.warnings, takes_free_memory(taken, trial.peak_bytes)))


def takes_free_memory(taken: int | None = None, peak: int | None = None) -> Notice:
    message = "this Caffe takes much of the free memory for cuDNN, and less when less is free. "
    if taken and taken != peak:
        message += f"Here it went up to {format_size(taken)}; the peak is its need without that"
    else:
        message += "The peak includes that, so the model may need less"
    return Notice("takes_free_memory", message)


def _run(target: Target, model: Model, schedule: Schedule) -> tuple[Trial, Fork | None]:
    """One start of Caffe, and the fork that its log showed."""
    with scratch_folder(model.root, target.require_caffe()) as folder:
        try:
            if model.reweighing and model.weights:  # A folded net cannot load the old ones.
                model = write_to(model, folder / "folded").model
            files = write_trial_files(model, target, folder, schedule)
        except OSError as error:
            raise FileError(f"cannot prepare the test-run: {error}") from None
        cap = target.memory_bytes if target.device == "cpu" else None
        job = Job(files.solver, model.weights, cap_bytes=cap)
        with running(job, model, target, folder) as watch:
            return _Follower(model, target, files, watch).follow(cap), watch.log.fork


def judged(watch: Watch, target: Target, peak: int | None, buffers: int = 0) -> tuple[Outcome, str]:
    """The outcome of a run that survived. A figure that may be too low can only show too much."""
    size, budget = format_size(peak or 0), format_size(target.budget_bytes)
    if peak and peak > target.budget_bytes:
        return "out_of_memory", f"it ran, but peaked at {size}, over the budget of {budget}"
    if why := _why_not_believed(watch, target, peak, buffers):
        return "unmeasured", f"it ran, but its memory could not be measured: {why}"
    return "fits", f"it peaked at {size}, within the budget of {budget}"


def _why_not_believed(watch: Watch, target: Target, peak: int | None, buffers: int) -> str | None:
    if target.device == "cpu":
        has_worked = watch.log.phase != "setup" or time.monotonic() - watch.started > _AT_ONCE
        is_unseen = has_worked and (peak is None or not watch.caffe_pid)
        if is_unseen and (peak or 0) < max(buffers, _NEXT_TO_NOTHING):
            return "no process that protofit can see was Caffe, which may run in a container"
        return None
    if why := watch.meter.why_too_low():
        return why
    if not peak:
        return f"the driver showed none on {target.card}. Caffe may have used another card"
    if peak < buffers:
        shown, least = format_size(peak), format_size(buffers)
        return f"the driver showed {shown}, but the model's buffers alone take {least}"
    return None


@dataclass(frozen=True)
class _Follower:
    """Follows a test-run to its outcome."""

    model: Model
    target: Target
    files: TrialFiles
    watch: Watch

    def follow(self, cap: int | None) -> Trial:
        watch, device, options = self.watch, self.target.device, self.target.options
        seconds, progress = options.timeout or DEFAULT_TIMEOUT, options.progress
        first_over = None
        progress(self._news)  # It may be over by the first look.
        for _ in watch.ticks(seconds):
            done = self._has_seen_it_all
            if done:
                watch.sample()
            if first_over is None and (self._peak or 0) > self.target.budget_bytes:
                first_over = self._phase
            if done:
                outcome, message = judged(watch, self.target, self._peak, self._buffers())
                needs_more = outcome == "out_of_memory" and watch.meter.why_too_low()
                return self._trial(outcome, message, first_over, survived=not needs_more)
            if not watch.ended and cap and watch.exceeds(cap):
                return self._failure(over_the_cap(cap))
            progress(self._news)
        if watch.ended and watch.process.status == 0 and watch.log.done:
            message = "Caffe ended, but its log shows no test after training, so nothing is proven"
            return self._trial("error", message, self._phase)
        if watch.ended:
            return self._failure(watch.death(device))
        message = f"it was still {ACTIVITIES[self._phase]} after {seconds:g} s; raise --timeout"
        return self._trial("timeout", message, self._phase)

    def _buffers(self) -> int:
        """The least that the run must have held. On the CPU, untouched zeros take no memory."""
        target, watch = self.target, self.watch
        if target.device == "cpu" and watch.caffe_pid:
            return 0
        try:
            need = predict(self.model, target.engine, target.device)
        except ProtofitError:  # Caffe has run a net that cannot be counted.
            return 0
        if watch.meter.by_process and not need.complete:  # A guess gives way to a measurement.
            return 0
        spare = 0 if self.model.solver else need.parts["history"] // 2  # It may have been SGD.
        return min(need.buffer_bytes, (need.other_engine or need).buffer_bytes) - spare

    def _failure(self, death: Death) -> Trial:
        message = death.message
        for temporary, original in self.files.originals.items():
            message = message.replace(temporary, original)
        outcome: Outcome = "out_of_memory" if death.out_of_memory else "error"
        return self._trial(outcome, message, self._phase)

    def _trial(
        self, outcome: Outcome, message: str, phase: RunPhase | None, survived: bool = False
    ) -> Trial:
        return Trial(
            outcome=outcome,
            device=self.target.device,
            peak_bytes=None if outcome == "unmeasured" else self._peak,
            phase=phase,
            message=message,
            warnings=(*self.files.warnings, *(self.watch.meter.warnings() if survived else ())),
            survived=survived,
            budget_bytes=self.target.budget_bytes,
        )

    @property
    def _has_seen_it_all(self) -> bool:
        """Tests that ran before the training step do not count."""
        log, schedule = self.watch.log, self.files.schedule
        if not schedule.steps:
            return log.test_net == schedule.idle_net
        # NVCaffe never reaches the idle net if a test net has no output.
        ended_well = self.watch.ended and self.watch.process.status == 0 and log.done
        last = schedule.idle_net - 1 if ended_well and schedule.passes else schedule.idle_net
        return last in log.tested_after_a_step

    @property
    def _news(self) -> str:
        so_far = "" if self._peak is None else f", {format_size(self._peak)} so far"
        return f"test-run on the {self.target.device.upper()}: {ACTIVITIES[self._phase]}{so_far}"

    @property
    def _peak(self) -> int | None:
        peak = self.watch.meter.peak_bytes
        return None if peak is None else peak + self.files.hidden_bytes

    @property
    def _phase(self) -> RunPhase:
        """Nothing follows the tests, the idle net is no test, and inference is all test."""
        log = self.watch.log
        if log.phase == "setup":
            return "setup"
        tested = log.phase == "test" or log.tested_after_a_step
        has_tests = any(self.files.schedule.passes)
        return "test" if (tested and has_tests) or self.model.mode != "train" else "train"
