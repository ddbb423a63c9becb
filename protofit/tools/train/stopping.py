"""Stopping Caffe with a snapshot, and saying so beforehand where that cannot be done."""

from __future__ import annotations

import signal
import sys
from contextlib import suppress

from protofit.machine import Caffe
from protofit.machine.build import hears_signals
from protofit.model import Model, Solver
from protofit.model.forks import Fork, fork_of
from protofit.notices import Notice
from protofit.run.monitor import Watch
from protofit.tools.train.preflight import require_solver
from protofit.tools.train.terms import Terms, warn_safely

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


def snapshot_and_stop(model: Model, terms: Terms, watch: Watch) -> bool:
    """Whether Caffe saved, as it does when its iteration ends. A second Ctrl-C does not wait."""
    caffe, log = terms.target.require_caffe(), watch.log
    with suppress(KeyboardInterrupt):
        in_set_up = all(log.phase == "setup" for _ in watch.ticks(_SET_UP_PATIENCE))
        if in_set_up or why_no_snapshot(model, caffe, watch):
            return False
        before = len(log.snapshots)
        signals = _signals(caffe, fork_as_built(model, caffe, log.fork), require_solver(model))
        for number in signals:
            watch.process.signal(number)
        message = "stopping, with a snapshot if this Caffe can take one; Ctrl-C again stops at once"
        warn_safely(terms.warn, Notice("stopping", message))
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
