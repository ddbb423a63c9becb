"""One life of Caffe: from its start or a snapshot until it ends, dies or is stopped."""

from __future__ import annotations

import math
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, NamedTuple

from protofit.files.writing import write_to
from protofit.model import Model
from protofit.notices import Notice
from protofit.run.log import RunLog
from protofit.run.monitor import CardMeter, Death, Watch, metering, over_the_cap
from protofit.run.process import Job, Process, device_numbers, environment, scratch_folder
from protofit.text import Remove, Word
from protofit.tools.train.neighbours import Neighbours
from protofit.tools.train.preflight import require_solver
from protofit.tools.train.results import Progress
from protofit.tools.train.snapshots import Snapshot
from protofit.tools.train.stopping import (
    can_step,
    no_snapshot_notice,
    snapshot_and_stop,
    why_no_snapshot,
)
from protofit.tools.train.terms import Terms

_INTERVAL = 0.25
_CAPPED_INTERVAL = 0.02
_DISPLAY = 20


class Attempt(NamedTuple):
    """`room_bytes` is what the card had for Caffe when it was last seen.

    It was `cut_off` if we stopped it, and it took no snapshot then.
    """

    log: RunLog
    death: Death | None
    stopped: bool
    killed: bool
    room_bytes: int | None
    cut_off: bool = False


def attempt(
    model: Model, terms: Terms, start: Snapshot | None, keep: Callable[[bytes], None]
) -> Attempt:
    """`keep` is given Caffe's log, which is followed through a file of our own."""
    solver, target = require_solver(model), terms.target
    caffe = target.require_caffe()
    cap = target.memory_bytes if target.device == "cpu" and target.memory_given else None
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        job = Job(
            solver=_write_runnable(model, terms, folder / "model"),
            devices=device_numbers(target.cards),
            weights=None if start else terms.weights,
            snapshot=start.path if start else None,
            cap_bytes=cap,
            max_iter=solver.param.max_iter if can_step(model) else None,
            level=model.nets[0].state.level,
        )
        meter = stack.enter_context(metering(target))
        command = job.command(caffe)
        variables = environment(model, target.cards, caffe.path)
        process = Process(command, model.root, variables, folder / "log", signal.SIGINT, keep)
        watch = Watch(stack.enter_context(process), meter)
        try:
            _follow(model, watch, terms, cap, start.iteration if start else 0)
        except BaseException as interruption:  # A listener that fails must not cost the work.
            saved = snapshot_and_stop(model, terms, watch)
            if not isinstance(interruption, KeyboardInterrupt):
                raise
            return Attempt(watch.log, None, True, killed=False, room_bytes=None, cut_off=not saved)
        return _outcome(watch, terms, cap)


def _write_runnable(model: Model, terms: Terms, folder: Path) -> Path:
    """A copy of the files in memory, for the chosen device, whose log shows progress."""
    filled = model.filled()
    solver = require_solver(filled)
    edits = [
        *solver.assign("solver_mode", Word(terms.target.device.upper())),
        *map(Remove, solver.find_all("device_id")),
        *solver.assign("display", solver.param.display or _DISPLAY),
    ]
    return write_to(filled.edited(edits), folder).paths[0]


def _follow(model: Model, watch: Watch, terms: Terms, cap: int | None, start: int) -> None:
    log, meter = watch.log, watch.meter
    headroom = terms.target.memory_bytes - terms.target.budget_bytes
    neighbours = Neighbours(meter, headroom) if isinstance(meter, CardMeter) else None
    pace = _Pace(require_solver(model).param.max_iter)
    shown = log.fork, log.cannot_snapshot
    for _ in watch.ticks(interval=_CAPPED_INTERVAL if cap else _INTERVAL):
        if watch.exceeds(cap):
            return
        if shown != (log.fork, log.cannot_snapshot):
            shown = log.fork, log.cannot_snapshot
            if why := why_no_snapshot(model, terms.target.require_caffe(), watch):
                terms.warn(no_snapshot_notice(why))
        for notice in neighbours.warnings() if neighbours else ():
            terms.warn(notice)
        if log.loss is not None and not math.isfinite(log.loss):
            message = "the loss is NaN or infinite; a lower base_lr usually helps"
            terms.warn(Notice("diverged", message))
        left = pace.seconds_left(log.iteration)
        iteration = start if log.iteration is None else log.iteration
        terms.progress(
            Progress(log.phase, iteration, pace.max_iter, log.loss, left, meter.used_bytes)
        )


class _Pace:
    def __init__(self, max_iter: int) -> None:
        self.max_iter = max_iter
        self._first = self._last = (0, 0.0)

    def seconds_left(self, iteration: int | None) -> float | None:
        if iteration is None:
            return None
        now = time.monotonic()
        if not self._first[1]:
            self._first = self._last = (iteration, now)
        elif iteration > self._last[0]:
            self._last = (iteration, now)
        done, took = self._last[0] - self._first[0], self._last[1] - self._first[1]
        return (self.max_iter - iteration) * took / done if done else None


def _outcome(watch: Watch, terms: Terms, cap: int | None) -> Attempt:
    status, meter = watch.process.status, watch.meter
    if cap and not watch.ended:
        death: Death | None = over_the_cap(cap)
    else:
        ended_well = status == 0 and (watch.log.done or watch.log.stopped_early)
        death = None if ended_well else watch.death(terms.target.device)
    card = meter.latest if isinstance(meter, CardMeter) else None
    room = (
        None if not card or card.free_bytes is None else card.free_bytes + (meter.used_bytes or 0)
    )
    killed = death is not None and death.cause == "none" and (status or 0) < 0
    return Attempt(watch.log, death, watch.log.stopped_early, killed, room)
