"""One life of Caffe: from its start or a snapshot until it ends, dies or is stopped."""

from __future__ import annotations

import math
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Callable, NamedTuple

from protofit.files.writing import write_to
from protofit.machine import Caffe, Target
from protofit.machine.build import hears_signals
from protofit.model import Model, Solver
from protofit.model.forks import Fork, fork_of
from protofit.notices import Notice
from protofit.run.log import RunLog
from protofit.run.monitor import CardMeter, Death, Watch, metering, over_the_cap
from protofit.run.process import Job, Process, device_numbers, environment, scratch_folder
from protofit.text import Remove, Word
from protofit.tools.train.preflight import require_solver
from protofit.tools.train.progress import Neighbours, Pace, Progress
from protofit.tools.train.snapshots import Snapshot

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
    model: Model, target: Target, start: Snapshot | None, keep: Callable[[bytes], None]
) -> Attempt:
    """`keep` is given Caffe's log, which is followed through a file of our own."""
    solver = require_solver(model)
    caffe = target.require_caffe()
    cap = target.memory_bytes if target.device == "cpu" and target.memory_given else None
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        job = Job(
            solver=_write_runnable(model, target, folder / "model"),
            devices=device_numbers(target.cards),
            weights=None if start else target.options.weights,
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
            _follow(model, watch, target, cap, start.iteration if start else 0)
        except BaseException as interruption:  # A listener that fails must not cost the work.
            saved = snapshot_and_stop(model, target, watch)
            if not isinstance(interruption, KeyboardInterrupt):
                raise
            return Attempt(watch.log, None, True, killed=False, room_bytes=None, cut_off=not saved)
        return _outcome(watch, target, cap)


def _write_runnable(model: Model, target: Target, folder: Path) -> Path:
    """A copy of the files in memory, for the chosen device, whose log shows progress."""
    filled = model.filled()
    solver = require_solver(filled)
    edits = [
        *solver.assign("solver_mode", Word(target.device.upper())),
        *map(Remove, solver.find_all("device_id")),
        *solver.assign("display", solver.param.display or _DISPLAY),
    ]
    return write_to(filled.edited(edits), folder).paths[0]


def _follow(model: Model, watch: Watch, target: Target, cap: int | None, start: int) -> None:
    log, meter = watch.log, watch.meter
    headroom = target.memory_bytes - target.budget_bytes
    neighbours = Neighbours(meter, headroom) if isinstance(meter, CardMeter) else None
    pace = Pace(require_solver(model).param.max_iter)
    shown = log.fork, log.cannot_snapshot
    for _ in watch.ticks(interval=_CAPPED_INTERVAL if cap else _INTERVAL):
        if watch.exceeds(cap):
            return
        if shown != (log.fork, log.cannot_snapshot):
            shown = log.fork, log.cannot_snapshot
            if why := why_no_snapshot(model, target.require_caffe(), watch):
                target.options.notify(no_snapshot_notice(why))
        for notice in neighbours.warnings() if neighbours else ():
            target.options.notify(notice)
        if log.loss is not None and not math.isfinite(log.loss):
            message = "the loss is NaN or infinite; a lower base_lr usually helps"
            target.options.notify(Notice("diverged", message))
        left = pace.seconds_left(log.iteration)
        iteration = start if log.iteration is None else log.iteration
        target.options.progress(
            Progress(log.phase, iteration, pace.max_iter, log.loss, left, meter.used_bytes)
        )


def _outcome(watch: Watch, target: Target, cap: int | None) -> Attempt:
    status, meter = watch.process.status, watch.meter
    if cap and not watch.ended:
        death: Death | None = over_the_cap(cap)
    else:
        ended_well = status == 0 and (watch.log.done or watch.log.stopped_early)
        death = None if ended_well else watch.death(target.device)
    card = meter.latest if isinstance(meter, CardMeter) else None
    room = (
        None if not card or card.free_bytes is None else card.free_bytes + (meter.used_bytes or 0)
    )
    killed = death is not None and death.cause == "none" and (status or 0) < 0
    return Attempt(watch.log, death, watch.log.stopped_early, killed, room)


_SET_UP_PATIENCE = 1
_SNAPSHOT_PATIENCE = 600
_BY_A_SHELL = 128  # What a shell adds to the number of the signal that killed its child.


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


def why_no_snapshot(model: Model, caffe: Caffe, watch: Watch | None = None) -> str | None:
    """Why Ctrl-C cannot take a snapshot, as far as is known by now."""
    if sys.platform == "win32":
        return "Windows has no signal to ask for one"
    if not caffe.identity.is_python:
        fork = fork_as_built(model, caffe, watch.log.fork if watch else None)
        return "this Caffe does not handle signals" if fork.saves_on == "nothing" else None
    if not can_step(model):
        return "this pycaffe must train without a pause (the caffe binary can do it)"
    return "this pycaffe has no Solver.snapshot" if watch and watch.log.cannot_snapshot else None


def no_snapshot_notice(why: str) -> Notice:
    return Notice(
        "no_snapshot_on_stop",
        f"Ctrl-C cannot take a snapshot, because {why}. Stopping loses all that was learned "
        "since the solver's last `snapshot`",
    )


def snapshot_and_stop(model: Model, target: Target, watch: Watch) -> bool:
    """Whether Caffe saved, as it does when its iteration ends. A second Ctrl-C does not wait."""
    caffe, log = target.require_caffe(), watch.log
    with suppress(KeyboardInterrupt):
        in_set_up = all(log.phase == "setup" for _ in watch.ticks(_SET_UP_PATIENCE))
        if in_set_up or why_no_snapshot(model, caffe, watch):
            return False
        before = len(log.snapshots)
        signals = _signals(caffe, fork_as_built(model, caffe, log.fork), require_solver(model))
        for number in signals:
            watch.process.signal(number)
        message = "stopping, with a snapshot if this Caffe can take one; Ctrl-C again stops at once"
        with suppress(Exception, SystemExit):  # A listener that fails must not cost the snapshot.
            target.options.notify(Notice("stopping", message))
        for _ in watch.ticks(_SNAPSHOT_PATIENCE):
            pass
        # One that the signal killed, or did not stop, can only have taken its usual snapshots.
        unheard = [None, *(status for it in signals for status in (-it, _BY_A_SHELL + it))]
        heard = log.stopped_early or watch.process.status not in unheard
        return heard and len(log.snapshots) > before
    return False


def _signals(caffe: Caffe, fork: Fork, solver: Solver) -> list[int]:
    saves_as_it_stops = fork.saves_on == "stop" and solver.param.snapshot_after_train
    if sys.platform == "win32" or caffe.identity.is_python or saves_as_it_stops:
        return [signal.SIGINT]
    return [signal.SIGHUP, signal.SIGINT]
