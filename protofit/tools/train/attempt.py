"""One life of Caffe: from its start or a snapshot until it ends, dies or is stopped."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Callable

from protofit.files.writing import write_to
from protofit.machine import Caffe, Target
from protofit.machine.build import hears_signals
from protofit.model import Model
from protofit.model.forks import Fork, fork_of
from protofit.notices import Notice
from protofit.run.log import RunLog
from protofit.run.monitor import CardMeter, Death, Watch, over_the_cap, running
from protofit.run.process import Job, scratch_folder
from protofit.text import Remove, Word
from protofit.tools.train.preflight import require_solver
from protofit.tools.train.progress import Divergence, Neighbours, Pace, Progress
from protofit.tools.train.snapshots import Snapshot

_INTERVAL = 0.25
_CAPPED_INTERVAL = 0.02
_SET_UP_PATIENCE = 1
_SNAPSHOT_PATIENCE = 600
_DISPLAY = 20
_STOPPING = "stopping, with a snapshot if this Caffe can take one; Ctrl-C again stops at once"
_SNAPSHOTS, _LEAST_SNAPSHOT_INTERVAL = 5, 1000  # For a solver that takes none.


class Attempt:
    """After `run`, its public fields say how it ended.

    `status` is None if it was cut off. If it was `stopped` and `has_heard`, Caffe may have saved.
    `room_bytes` is what the card had for Caffe when it was last seen.
    """

    def __init__(self, model: Model, target: Target, start: Snapshot | None) -> None:
        self._model, self._target, self._start = model, target, start
        self._caffe, self._notify = target.require_caffe(), target.options.notify
        self._first = start.iteration if start else 0
        self._last: int = require_solver(model).param.max_iter
        self._cap = target.memory_bytes if target.device == "cpu" and target.memory_given else None
        self.log = RunLog()
        self.divergence = Divergence(self._first, self._notify)
        self.status: int | None = None
        self.death: Death | None = None
        self.room_bytes: int | None = None
        self.hung_up_at: int | None = None  # Caffe may learn on between saving and stopping.
        self.stopped = self.has_heard = False

    def run(self, keep: Callable[[bytes], None], hang_ups: list[int]) -> None:
        """`keep` is given Caffe's log. Each of `hang_ups` asks for a snapshot, and is taken out."""
        with scratch_folder(self._model.root, self._caffe) as folder:
            job = Job(
                solver=write_to(self._runnable(), folder / "model").paths[0],
                weights=None if self._start else self._model.weights,
                snapshot=self._start.path if self._start else None,
                cap_bytes=self._cap,
                max_iter=self._last if can_step(self._model) else None,
                keep=keep,
            )
            with running(job, self._model, self._target, folder) as watch:
                self.log = watch.log
                try:
                    self._follow(watch, hang_ups)
                except KeyboardInterrupt:
                    self.stopped, self.has_heard = True, self._save_and_stop(watch, is_ctrl_c=True)
                except BaseException:  # A listener that fails must not cost the work.
                    self._save_and_stop(watch, is_ctrl_c=False)
                    raise

    def _runnable(self) -> Model:
        """The model for the chosen device, with a log that shows progress, and with snapshots."""
        filled = self._model.filled()
        solver = require_solver(filled)
        interval = solver.param.snapshot or max(self._last // _SNAPSHOTS, _LEAST_SNAPSHOT_INTERVAL)
        edits = [
            *solver.assign("solver_mode", Word(self._target.device.upper())),
            *map(Remove, solver.find_all("device_id")),
            *solver.assign("display", solver.param.display or min(_DISPLAY, self._last)),
            # Caffe takes a last iteration of 0 for one that the interval has saved.
            *solver.assign("snapshot", interval if self._last else 0),
            # With nothing left to learn, it would write over the snapshot that it started from.
            *solver.assign("snapshot_after_train", not self._start or self._first < self._last),
        ]
        return filled.edited(edits)

    def _follow(self, watch: Watch, hang_ups: list[int]) -> None:
        log, meter, target = self.log, watch.meter, self._target
        headroom = target.memory_bytes - target.budget_bytes
        neighbours = Neighbours(meter, headroom) if isinstance(meter, CardMeter) else None
        pace, shown = Pace(self._last), None
        for _ in watch.ticks(interval=_CAPPED_INTERVAL if self._cap else _INTERVAL):
            self.divergence.read(log.displays, is_complete=watch.ended)
            if self.divergence.is_lasting:
                return
            if self._cap and watch.exceeds(self._cap) and not watch.ended:
                self.death = over_the_cap(self._cap)
                return
            if shown != (log.fork, log.cannot_snapshot):
                shown = log.fork, log.cannot_snapshot
                if why := self._why_no_snapshot():
                    message = f"Ctrl-C will lose what was learned since the last snapshot: {why}"
                    self._notify(Notice("no_snapshot_on_stop", message))
            if log.is_lost:
                folder = watch.process.scratch.parent
                message = f"the disk of {folder} is full, so the log and the progress stop"
                self._notify(Notice("log_lost", f"{message}; training goes on without them"))
            if hang_ups and self._can_save():
                hang_ups.clear()
                watch.hang_up()
            for notice in neighbours.warnings() if neighbours else ():
                self._notify(notice)
            iteration = self._first if log.iteration is None else log.iteration
            left = pace.seconds_left(log.iteration)
            target.options.progress(
                Progress(log.phase, iteration, self._last, log.loss, left, meter.used_bytes)
            )
        self._note_the_end(watch)

    def _note_the_end(self, watch: Watch) -> None:
        self.status, meter = watch.process.status, watch.meter
        self.stopped = self.has_heard = self.log.stopped_early
        if self.status != 0 or not (self.log.done or self.stopped):
            self.death = watch.death(self._target.device)
        if isinstance(meter, CardMeter) and meter.latest and meter.latest.free_bytes is not None:
            self.room_bytes = meter.latest.free_bytes + (meter.used_bytes or 0)

    def _why_no_snapshot(self) -> str | None:
        """Why a signal cannot take one, as far as the log has shown by now."""
        if not self._caffe.identity.is_python:
            fork = fork_as_built(self._model, self._caffe, self.log.fork)
            return "this Caffe does not handle signals" if fork.saves_on == "nothing" else None
        if not can_step(self._model):
            return "this pycaffe must train without a pause (the caffe binary can do it)"
        return "this pycaffe has no Solver.snapshot" if self.log.cannot_snapshot else None

    def _can_save(self) -> bool:
        """Before its first step, Caffe would write over the snapshot that it started from."""
        is_first_test = self.log.phase == "test" and self.log.iteration == self._first
        has_learned = self.log.is_lost or not (self.log.phase == "setup" or is_first_test)
        return has_learned and not self._why_no_snapshot()

    def _save_and_stop(self, watch: Watch, is_ctrl_c: bool) -> bool:
        """Whether Caffe heard. It saves when its iteration ends. A second Ctrl-C does not wait."""
        saves_on = fork_as_built(self._model, self._caffe, self.log.fork).saves_on
        needs_hang_up = saves_on == "hangup" and not self._caffe.identity.is_python
        with suppress(KeyboardInterrupt):
            if sys.platform != "win32":
                if not any(self._can_save() for _ in watch.ticks(_SET_UP_PATIENCE)):
                    return False
                if needs_hang_up:
                    self.hung_up_at = self.log.iteration
                    watch.hang_up()
                watch.process.interrupt()
            elif not is_ctrl_c:  # There, Caffe shares our console, and hears only the user.
                return False
            with suppress(Exception, SystemExit):  # Nor must this listener.
                self._notify(Notice("stopping", _STOPPING))
            for _ in watch.ticks(_SNAPSHOT_PATIENCE):
                pass
            return needs_hang_up or self.log.stopped_early or watch.process.status == 0
        return False


def fork_as_built(model: Model, caffe: Caffe, shown: Fork | None = None) -> Fork:
    """SegNet has been carried over to newer Caffes, so the binary itself has the last word."""
    fork = shown if shown and not model.fork else fork_of(model)
    hears = None if caffe.identity.is_python else hears_signals(caffe.path)
    if hears is False:
        return fork._replace(saves_on="nothing")
    if hears and fork.saves_on == "nothing":
        return fork._replace(saves_on="stop", cards="batch_each")
    return fork


def can_step(model: Model) -> bool:
    """Each call of `step` forgets the smoothed loss, from which `plateau` sets the rate."""
    return fork_of(model).can_step and require_solver(model).param.lr_policy != "plateau"
