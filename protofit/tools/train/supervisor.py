"""`train`: start Caffe, and after each death decide whether and how to go on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Literal

from protofit.errors import OptionError, ProtofitError
from protofit.files import Input, load, short
from protofit.machine import Caffe, Target, find_target
from protofit.memory import Profile
from protofit.memory.pretrained import require_weights_to_match
from protofit.model import Model, portable_path
from protofit.notices import Notice
from protofit.options import Cards, Device, Options, PathLike, as_file, as_path
from protofit.run.log import Score
from protofit.run.monitor import Death
from protofit.sizes import Size
from protofit.tools.train import preflight
from protofit.tools.train.attempt import (
    Attempt,
    attempt,
    can_step,
    fork_as_built,
    no_snapshot_notice,
    why_no_snapshot,
)
from protofit.tools.train.kept_log import KeptLog, open_log, require_own_file
from protofit.tools.train.progress import Progress
from protofit.tools.train.refit import refit
from protofit.tools.train.snapshots import (
    EarlierRuns,
    Snapshot,
    Snapshots,
    others_are_training,
    snapshot_prefix,
)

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
    asks Caffe for a snapshot, and gives the outcome `stopped`. What cannot start at all raises.
    """
    model = load(model)
    if weights is not None and snapshot is not None:
        raise OptionError("give --weights to fine-tune or --snapshot to resume, but not both")
    options, solver = Options.of(locals(), model.root), preflight.require_solver(model)
    warnings: list[Notice] = []

    def warn(notice: Notice) -> None:
        if notice not in warnings:
            warnings.append(notice)
            options.notify(notice)

    earlier = EarlierRuns(model, solver, warn)
    if str(snapshot) == "latest" and not Path("latest").is_file():
        snapshot = earlier.latest()
    snapshot = None if snapshot is None else as_file("--snapshot", snapshot, model.root)
    snapshots = Snapshots(model.root, snapshot, warn)
    weights = options.weights
    preflight.require_data(model)
    if snapshot is None:
        preflight.require_live_weights(model, solver, weights)
    at_start = list(preflight.snapshot_warnings(model, solver))
    target = find_target(options, model, "run")
    model = target.running(model)
    require_weights_to_match(model, weights)
    target = _with_the_right_program(model, target)
    fork = fork_as_built(model, target.require_caffe())
    preflight.require_one_process(model, solver, target, fork)
    if why := why_no_snapshot(model, target.require_caffe()):
        at_start.append(no_snapshot_notice(why))
    written = snapshot_prefix(model, solver)
    target = replace(target, options=replace(options, notify=warn))
    log_path = Path(f"{written}.log" if log is None else as_path("--log", log))
    inputs = [path for path in (weights, snapshot) if path]
    require_own_file(log_path, model, inputs)
    for notice in (*model.warnings, *target.budget_warnings, *target.profile_warnings, *at_start):
        warn(notice)
    with earlier.free_prefix(snapshots.first) as prefix:
        if others_are_training(written, prefix) and log is None:  # Or their lines would be mixed.
            log_path = Path(f"{prefix}.log")
            require_own_file(log_path, model, inputs)
        with open_log(log_path, warn) as kept:
            supervisor = _Supervisor(_saving_under(prefix, model), target, snapshots, kept)
            outcome, message = supervisor.run()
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
        scores=tuple(score for _, scores in sorted(supervisor.scores.items()) for score in scores),
    )


def _with_the_right_program(model: Model, target: Target) -> Target:
    """pycaffe uses one card, and where it cannot go a step at a time, it cannot be stopped well."""
    caffe = target.require_caffe()
    if not caffe.identity.is_python or (len(target.gpu) < 2 and can_step(model)):
        return target
    binary = Caffe(caffe.binary) if caffe.binary else None
    if len(target.gpu) < 2:
        library = caffe.identity.library
        is_twin = library and binary and binary.build and binary.build.library == library
        return replace(target, caffe=binary) if is_twin else target
    if binary is None or binary.path == caffe.path:
        raise OptionError("training on several cards needs the caffe binary; name it with --caffe")
    return replace(target, caffe=binary)


def _saving_under(prefix: str, model: Model) -> Model:
    """Without a prefix, Caffe would derive one from the path of the copy that it is given."""
    solver = preflight.require_solver(model)
    if solver.find("snapshot_prefix") and prefix == snapshot_prefix(model, solver):
        return model
    # A snapshot names its weights by this prefix, so an absolute one would tie it to its folder.
    path = Path(prefix)
    if not solver.find("snapshot_prefix"):
        path = short(path, model.root)
    elif not portable_path(solver.text("snapshot_prefix")).is_absolute():
        path = path.relative_to(model.root)
    return model.edited(solver.assign("snapshot_prefix", path.as_posix()))


class _Supervisor:
    """`start` is where the next attempt begins: the newest whole snapshot, if there is one."""

    def __init__(self, model: Model, target: Target, snapshots: Snapshots, log: KeptLog) -> None:
        self.solver = model.files[0].path
        self.start = snapshots.first
        self.iteration = _iteration_of(self.start)
        self.restarts = 0
        self.scores: dict[int, list[Score]] = {}
        self._log = log
        self._model = model
        self._target = target
        self._snapshots = snapshots
        self._deaths_in_place = 0

    def run(self) -> tuple[Ending, str]:
        while True:
            self._announce_resumption()
            try:
                ending = self._after(
                    attempt(self._model, self._target, self.start, self._log.write)
                )
            except KeyboardInterrupt:
                return "stopped", "it was stopped while Caffe was not running"
            if ending:
                return ending
            self.restarts += 1

    def _after(self, last: Attempt) -> tuple[Ending, str] | None:
        """How the training ends, or None if it goes on."""
        began, death = self.start, last.death
        unreadable = began and death and last.log.restoring and not death.out_of_memory
        if began and unreadable and not last.killed and began != self._snapshots.first:
            self._snapshots.skip(began.path, f"Caffe cannot load {short(began.path)}")
            self.start = self._snapshots.newest()
            return None
        self._snapshots.add(last.log.snapshots)
        self.start = self._snapshots.newest()
        self.iteration = max(last.log.iteration or 0, _iteration_of(self.start))
        self.scores.update(last.log.scores)
        if last.cut_off:
            return "stopped", "it was stopped, and no snapshot was taken then"
        if death is None:
            if last.stopped:
                return "stopped", "it was stopped, and a snapshot was taken"
            return "finished", "it is done"
        if _is_a_fault(death, last):
            return "error", death.message
        if _iteration_of(self.start) <= _iteration_of(began):
            self._deaths_in_place += 1
        else:  # A failure of its own counts even so, for it tends to return at the same place.
            self._deaths_in_place = 0 if death.out_of_memory or last.killed else 1
        if self._deaths_in_place == _MOST_DEATHS_IN_PLACE:
            outcome: Ending = "out_of_memory" if death.out_of_memory else "error"
            return outcome, f"Caffe died twice without reaching a new snapshot: {death.message}"
        how = "ran out of memory" if death.out_of_memory else "died"
        message = f"run {self.restarts + 1} {how} after iteration {self.iteration}: {death.message}"
        self._target.options.notify(Notice("crashed", message))
        return self._refit(last, death) if death.out_of_memory else None

    def _refit(self, last: Attempt, death: Death) -> tuple[Ending, str] | None:
        try:
            refitted = refit(self._model, self._target, last)
        except ProtofitError as error:
            return "out_of_memory", f"{death.message}\nIt cannot be refitted: {error}"
        if refitted:
            self._model, self.solver = refitted
        return None

    def _announce_resumption(self) -> None:
        if self.start:
            message = (
                f"resuming from iteration {self.start.iteration} ({short(self.start.path)}); Caffe "
                "reads the data from its beginning again, not from where it was"
            )
            self._target.options.notify(Notice("resumed", message))
        elif self.restarts:
            self._target.options.notify(
                Notice("started_over", "there is no snapshot, so it starts over")
            )


def _is_a_fault(death: Death, last: Attempt) -> bool:
    """Whether the same would happen again. A vague failure in mid-run may have been bad luck."""
    if death.out_of_memory or last.killed:
        return False
    return death.certain or last.log.phase == "setup"


def _iteration_of(snapshot: Snapshot | None) -> int:
    return snapshot.iteration if snapshot else 0
