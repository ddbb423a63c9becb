"""`check`: a test-run of a model as it is, or of the user's own command."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Callable, Iterable, Iterator, Sequence

from protofit.edit.asked import with_asked_size
from protofit.errors import EditError, FileError, OptionError, ProtofitError
from protofit.files import Input, exists, load, short
from protofit.machine import Target, find_target
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.memory import Profile, build_nets
from protofit.memory.pretrained import require_weights_to_match
from protofit.model import Model
from protofit.model.forks import fork_of
from protofit.notices import Notice
from protofit.options import Cards, Device, Options, PathLike, Tests, as_path
from protofit.run.log import ACTIVITIES
from protofit.run.monitor import Watch, metering, over_the_cap
from protofit.run.process import Process, environment, scratch_folder
from protofit.run.signatures import find_failure
from protofit.run.trial import Outcome, Trial, judged, run_trial, takes_free_memory
from protofit.sizes import Size

COMMAND_TIMEOUT = 60.0


def check(
    model: Model | Input,
    *,
    memory: Size | None = None,
    headroom: Size = "10%",
    gpu: Cards | None = None,
    device: Device = "gpu",
    caffe: PathLike | None = None,
    profile: Profile | PathLike | None = None,
    weights: PathLike | None = None,
    tests: Tests | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Trial:
    """Run one training step and every test net with real Caffe. None of the user's files change.

    A test net that the solver never runs is only set up, unless `tests` is "run". "skip" leaves
    the test nets out. A failure of Caffe's is an outcome. Having no Caffe or no GPU raises.
    """
    model = load(model)
    options = Options.of(locals(), model.root)
    target = find_target(options, model, "run")
    model = target.running(replace(model, tests=options.tests or model.tests))
    model = with_asked_size(model, options).model
    try:
        if not model.reweighing:
            require_weights_to_match(model)
    except (EditError, FileError) as error:
        trial = Trial(
            "error", target.device, None, "setup", str(error), budget_bytes=target.budget_bytes
        )
    else:
        trial = _at_its_real_size(run_trial(model, target), model)
    warnings = (*model.warnings, *target.budget_warnings, *trial.warnings)
    if model.mode == "train":
        warnings += (*_snapshot_folder(model), *_several_cards(model, target))
    flaws = [notice for notice in model.warnings if notice.code == "mended"]
    # What ran was the repaired text, and not the files.
    if flaws and trial.outcome in ("fits", "unmeasured"):
        repair = f"{flaws[0].message}, as `protofit fit --in-place` does"
        message = f"{repair}. After that, {trial.message}"
        return replace(trial, outcome="error", phase="setup", message=message, warnings=warnings)
    return replace(trial, warnings=warnings)


def _snapshot_folder(model: Model) -> Iterator[Notice]:
    """A test-run saves nothing, so it cannot show that the real run would abort."""
    solver = model.solver
    if not solver or not (solver.param.snapshot or solver.param.snapshot_after_train):
        return
    folder = model.path(solver.text("snapshot_prefix") + "_").parent
    named, aborts = f"the snapshot folder {short(folder)}", "and Caffe aborts when it cannot save"
    if not (exists(folder) and folder.is_dir()):
        yield Notice("snapshot_folder_missing", f"{named} does not exist, {aborts}; create it")
    # The mode too, because the model may be trained by another user than root.
    elif not (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222):
        message = f"{named} is read-only, {aborts}; change snapshot_prefix"
        yield Notice("snapshot_folder_read_only", message)


def _several_cards(model: Model, target: Target) -> Iterator[Notice]:
    count = max(len(target.cards), len(model.solver.device_ids) if model.solver else 1)
    if count == 1:
        return
    if fork_of(model).cards == "batch_divided":
        difference = "NVCaffe divides the batch among them. `protofit fit` test-runs one's share"
    else:
        difference = "each needs more, for the buffers that exchange gradients"
    yield Notice("several_cards", f"the test-run used one card; on {count} cards, {difference}")


def _at_its_real_size(trial: Trial, model: Model) -> Trial:
    try:
        why = trial.outcome == "fits" and why_no_run_would_prove_it(build_nets(model))
    except ProtofitError:  # Caffe has run a net that cannot be counted.
        return trial
    if not why:
        return trial
    notice = Notice(
        "not_real_size",
        f"{why}, so this run does not show that it fits in real use. Give the real size with "
        "--data-shape C,H,W, or check the command that you use: `protofit check -- COMMAND`",
    )
    message = f"{trial.message}, but not at its real size"
    return replace(trial, message=message, warnings=(notice, *trial.warnings))


def check_command(
    command: Sequence[PathLike],
    *,
    memory: Size | None = None,
    headroom: Size = "10%",
    gpu: Cards | None = None,
    device: Device = "gpu",
    caffe: PathLike | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Trial:
    """Run the command that starts a model until it ends or `timeout` seconds pass, and measure it.

    It runs as it is, so it writes whatever it would. It fits if it ends well, or is seen training
    when the time is up. `gpu` says which card to watch; the command chooses its own.
    """
    is_list = isinstance(command, Iterable) and not isinstance(command, (str, bytes))
    words = [as_path("each word of a command", word) for word in command] if is_list else []
    if not words:
        raise OptionError("a command is a list of words, as in ['python', 'solve.py']")
    options = Options.of(locals())
    target, seconds = find_target(options, purpose="run"), options.timeout or COMMAND_TIMEOUT
    with scratch_folder() as folder, metering(target) as meter, Process(
        words, Path.cwd(), environment(), folder
    ) as process:
        watch = Watch(process, meter)
        first_over = None
        for _ in watch.ticks(seconds):
            if first_over is None and watch.exceeds(target.budget_bytes):
                first_over = watch.log.phase
            if target.device == "cpu" and watch.exceeds(target.memory_bytes):
                break
            options.progress(f"running {words[0]}: {ACTIVITIES[watch.log.phase]}")
        outcome, message, survived = _judge(watch, target, seconds)
    return Trial(
        outcome=outcome,
        device=target.device,
        peak_bytes=None if outcome == "unmeasured" else meter.peak_bytes,
        phase=first_over if survived else watch.log.phase,
        message=message,
        warnings=(*target.budget_warnings, *_limits(watch, target, seconds, survived)),
        survived=survived,
        budget_bytes=target.budget_bytes,
    )


def _judge(watch: Watch, target: Target, seconds: float) -> tuple[Outcome, str, bool]:
    """The outcome, its reason, and whether the command survived."""
    status, peak = watch.process.status if watch.ended else None, watch.meter.peak_bytes
    if status or (status == 0 and _died_unnoticed(watch)):
        death = watch.death(target.device, is_caffe=False)
        return "out_of_memory" if death.out_of_memory else "error", death.message, False
    if status is None and target.device == "cpu" and watch.exceeds(target.memory_bytes):
        return "out_of_memory", over_the_cap(target.memory_bytes).message, False
    if status is None and watch.log.loss is None and not watch.exceeds(target.budget_bytes):
        message = f"its log showed no finished iteration after {seconds:g} s"
        return "timeout", f"{message}; --timeout allows more", False
    if target.device == "gpu" and (watch.log.chose_cpu or peak == 0):
        hint = "name its card with --gpu, or give --device cpu"
        return "error", f"the command did not use {target.card}; {hint}", False
    return (*judged(watch, target, peak), True)


def _died_unnoticed(watch: Watch) -> bool:
    """A script that pipes Caffe into `tee` ends well whatever becomes of Caffe."""
    failure = None if watch.log.done else find_failure(watch.log.tail)
    return failure is not None and not failure.is_exception


def _limits(watch: Watch, target: Target, seconds: float, survived: bool) -> Iterator[Notice]:
    """What the run of a command does not show."""
    if target.device == "cpu" and target.caffe is None:
        yield Notice(
            "idle_not_measured",
            "no Caffe was found to measure when idle, so the peak is all that the command holds",
        )
    if survived and not watch.ended:
        message = f"the command was stopped after {seconds:g} s"
        if watch.log.test_net is None:
            message += ", before it ran a test net, which may need more"
        yield Notice("stopped", message)
    if target.device == "gpu" and watch.log.fork and watch.log.fork.takes_what_is_free:
        yield takes_free_memory()
    yield from watch.meter.warnings()
