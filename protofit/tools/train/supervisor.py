"""`train`: start Caffe, and after each death decide whether and how to go on."""

from __future__ import annotations

import math
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterator, Literal

from protofit.errors import OptionError, ProtofitError
from protofit.files import Input, load, short
from protofit.machine import Caffe, Target, find_target
from protofit.memory import Profile
from protofit.memory.pretrained import require_weights_to_match
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Cards, Device, Options, PathLike, as_path
from protofit.run.log import Score
from protofit.run.monitor import Death
from protofit.run.process import is_full
from protofit.sizes import Size
from protofit.tools.train import preflight
from protofit.tools.train.attempt import Attempt, can_step, fork_as_built
from protofit.tools.train.kept_log import open_log, require_own_file
from protofit.tools.train.preflight import require_solver
from protofit.tools.train.progress import Progress
from protofit.tools.train.refit import refit
from protofit.tools.train.snapshots import Run, Runs, Snapshot

Ending = Literal["finished", "stopped", "out_of_memory", "error"]

_MOST_DEATHS_IN_PLACE = 2


@dataclass(frozen=True)
class TrainingRun:
    """To go on from here, train `solver` from `snapshot`, the newest whole one.

    `solver` is the one that was given, or its refitted copy. `scores` are the last that each test
    net gave in this run.
    """

    outcome: Ending
    device: Device
    iteration: int
    message: str
    solver: Path
    snapshot: Path | None
    log: Path
    restarts: int
    warnings: tuple[Notice, ...]
    scores: tuple[Score, ...] = ()


def train(
    model: Model | Input,
    *,
    weights: PathLike | None = None,
    snapshot: PathLike | None = None,
    gpu: Cards | None = None,
    device: Device = "gpu",
    memory: Size | None = None,
    headroom: Size = "10%",
    caffe: PathLike | None = None,
    profile: Profile | PathLike | None = None,
    log: PathLike | None = None,
    progress: Callable[[Progress], None] | None = None,
    notify: Callable[[Notice], None] | None = None,
) -> TrainingRun:
    """Train to `max_iter`, resuming after a crash and refitting after running out of memory.

    `snapshot` may be "latest". `notify` hears of each warning when it arises. A KeyboardInterrupt
    asks Caffe for a snapshot, and gives the outcome `stopped`. After SIGHUP, it saves and goes on.
    What cannot start at all raises.
    """
    model = load(model)
    if weights is not None and snapshot is not None:
        raise OptionError("give --weights to fine-tune or --snapshot to resume, but not both")
    options, solver = Options.of(locals(), model.root), require_solver(model)
    warnings: list[Notice] = []

    def warn(notice: Notice) -> None:
        if notice not in warnings:
            warnings.append(notice)
            options.notify(notice)

    target = find_target(replace(options, notify=warn), model, "run")
    as_read = target.reading(model)
    preflight.require_data(as_read)
    if snapshot is None:
        preflight.require_useful_weights(as_read)
    model = target.running(model)
    runs = Runs(model, model.files[0].path)
    start = None if snapshot is None else runs.named(snapshot, warn)
    require_weights_to_match(model)
    target = _with_the_right_program(model, target)
    fork = fork_as_built(model, target.require_caffe())
    preflight.require_one_process(model, solver, target, fork)
    log_path = Path(f"{runs.first.prefix}.log" if log is None else as_path("--log", log))
    inputs = [path for path in (model.weights, start and start.path) if path]
    require_own_file(log_path, model, inputs)
    for notice in (*model.warnings, *target.budget_warnings, *target.profile_warnings):
        warn(notice)
    preflight.make_snapshot_folder(runs.first.folder)
    with runs.claim(start, warn) as run:
        if runs.others_are_training(run) and log is None:  # Or their lines would be mixed.
            log_path = Path(f"{run.prefix}.log")
            require_own_file(log_path, model, inputs)
        # Without a prefix, Caffe would derive one from the path of the copy that it is given.
        if run is not runs.first or not solver.find("snapshot_prefix"):
            model = model.edited(require_solver(model).assign("snapshot_prefix", run.written))
        supervisor = _Supervisor(model, target, run, start)
        with open_log(log_path, warn) as kept:
            outcome, message = supervisor.train(kept.write)
    return TrainingRun(
        outcome=outcome,
        device=target.device,
        iteration=solver.param.max_iter if outcome == "finished" else supervisor.iteration,
        message=message,
        solver=supervisor.solver,
        snapshot=supervisor.start.path if supervisor.start else None,
        log=log_path,
        restarts=supervisor.restarts,
        warnings=tuple(warnings),
        scores=supervisor.last_scores(),
    )


def _with_the_right_program(model: Model, target: Target) -> Target:
    """pycaffe uses one card, and where it cannot go a step at a time, it cannot be stopped well."""
    caffe = target.require_caffe()
    if not caffe.identity.is_python or (len(target.gpu) < 2 and can_step(model)):
        return target
    if caffe.binary and caffe.binary != caffe.path:
        return replace(target, caffe=Caffe(caffe.binary))
    if len(target.gpu) > 1:
        raise OptionError("training on several cards needs the caffe binary; name it with --caffe")
    return target


@contextmanager
def _hearing_hang_ups() -> Iterator[list[int]]:
    """A terminal that closes sends SIGHUP, which must not end the training."""
    heard: list[int] = []
    with ExitStack() as stack:
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGHUP, lambda number, _frame: heard.append(number))
            stack.callback(signal.signal, signal.SIGHUP, before)
        yield heard


class _Supervisor:
    """`start` is where the next attempt begins: the newest whole snapshot, if there is one."""

    def __init__(self, model: Model, target: Target, run: Run, start: Snapshot | None) -> None:
        self.solver = model.files[0].path
        self.start = self._given = start
        self.iteration = _iteration_of(start)
        self.restarts = 0
        self._model, self._target, self._run = model, target, run
        self._notify = target.options.notify
        self._scores: dict[int, list[Score]] = {}
        self._furthest = _iteration_of(start)
        self._deaths_in_place = 0

    def train(self, keep: Callable[[bytes], None]) -> tuple[Ending, str]:
        with _hearing_hang_ups() as hang_ups:
            while True:
                try:
                    self._announce_resumption()
                    attempt = Attempt(self._model, self._target, self.start)
                    attempt.run(keep, hang_ups)
                    if ending := self._after(attempt):
                        return ending
                except KeyboardInterrupt:
                    return "stopped", "it was stopped while Caffe was not running"
                self.restarts += 1

    def last_scores(self) -> tuple[Score, ...]:
        """Not from before the first step, nor from iterations that a crash has undone."""
        scores = (score for _, of_a_net in sorted(self._scores.items()) for score in of_a_net)
        first = min(1, self.iteration)
        return tuple(score for score in scores if first <= score.iteration <= self.iteration)

    def _after(self, last: Attempt) -> tuple[Ending, str] | None:
        """How the training ends, or None if it goes on."""
        began, death = self.start, last.death
        was_loading = death and last.log.restoring and not (death.out_of_memory or death.killed)
        if began and was_loading and began != self._given:
            message = f"Caffe cannot load {short(began.path)}, so that snapshot is skipped"
            self._notify(Notice("snapshot_skipped", message))
            self.start = self._newest(began.iteration - 1)
            return None
        self._scores.update(last.log.scores)
        has_ended = last.log.done and not last.stopped
        if last.divergence.is_lasting or (has_ended and last.divergence.bad):
            return self._diverged(last)
        self.start = self._newest()
        self.iteration = max(last.log.iteration or 0, _iteration_of(self.start))
        if last.stopped:
            return self._stopped(last)
        max_iter = require_solver(self._model).param.max_iter
        is_saved = self.start is not None and self.start.iteration >= max_iter
        if death is None and not is_saved:
            return "error", f"Caffe ended without a sound last snapshot{self._disk()}"
        # A log that is lost cannot say that all went well.
        if death is None or (is_saved and death.killed and last.status == 0):
            return "finished", "it is done"
        return self._after_death(last, death)

    def _newest(self, last: float = math.inf) -> Snapshot | None:
        return next(self._run.whole(self._notify, last), self._given)

    def _diverged(self, last: Attempt) -> tuple[Ending, str]:
        first = last.divergence.bad[0]
        self.start = self._newest(last.divergence.sound_at)
        self.iteration = last.divergence.bad[-1].iteration
        before = "There is no snapshot from before"
        if self.start:
            before = f"The last snapshot from before is {short(self.start.path)}"
        return "error", (
            f"the training diverged: at iteration {first.iteration} the loss was {first.loss:g}. "
            f"{before}. A lower base_lr usually helps"
        )

    def _stopped(self, last: Attempt) -> tuple[Ending, str]:
        newest, then = self.start, self.iteration if last.hung_up_at is None else last.hung_up_at
        is_fresh = newest and newest.iteration >= then and self._run.ends_with(newest)
        if last.has_heard and is_fresh:
            return "stopped", "it was stopped, and a snapshot was taken"
        return "stopped", f"it was stopped, and no snapshot was taken then{self._disk()}"

    def _after_death(self, last: Attempt, death: Death) -> tuple[Ending, str] | None:
        is_bad_luck = death.out_of_memory or death.killed
        if not is_bad_luck and (death.certain or last.log.phase == "setup"):
            return "error", death.message + self._disk()
        if _iteration_of(self.start) <= self._furthest:
            self._deaths_in_place += 1
        else:  # A failure of its own counts even so, for it tends to return at the same place.
            self._furthest = _iteration_of(self.start)
            self._deaths_in_place = 0 if is_bad_luck else 1
        if self._deaths_in_place == _MOST_DEATHS_IN_PLACE:
            message = f"Caffe died twice without reaching a new snapshot: {death.message}"
            return ("out_of_memory" if death.out_of_memory else "error"), message + self._disk()
        how = "ran out of memory" if death.out_of_memory else "died"
        message = f"run {self.restarts + 1} {how} after iteration {self.iteration}: {death.message}"
        self._notify(Notice("crashed", message))
        return self._refit(last, death) if death.out_of_memory else None

    def _refit(self, last: Attempt, death: Death) -> tuple[Ending, str] | None:
        try:
            refitted = refit(
                self._model, self._target, self._run.prefix, last.log.phase, last.room_bytes
            )
        except ProtofitError as error:
            return "out_of_memory", f"{death.message}\nIt cannot be refitted: {error}"
        self._model, self.solver = refitted or (self._model, self.solver)
        return None

    def _disk(self) -> str:
        """The end of a message, if a full disk may be its cause."""
        folder = self._run.folder
        return f"; the disk of {folder} is full" if is_full(folder) else ""

    def _announce_resumption(self) -> None:
        if self.start:
            message = (
                f"resuming from iteration {self.start.iteration} ({short(self.start.path)}); Caffe "
                "reads the data from its beginning again, not from where it was"
            )
            self._notify(Notice("resumed", message))
        elif self.restarts:
            self._notify(Notice("started_over", "there is no snapshot, so it starts over"))


def _iteration_of(snapshot: Snapshot | None) -> int:
    return snapshot.iteration if snapshot else 0
