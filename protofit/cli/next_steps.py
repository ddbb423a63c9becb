"""The commands that follow `fit`, `set` and `train`. Each must work as it is printed."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Sequence

import click

from protofit.files import exists, short
from protofit.layers import data_rules_of, forks, frozen_at_zero, python_rules, rules_of
from protofit.machine import Caffe, find_caffe, shell
from protofit.machine.fields import caffe_for
from protofit.machine.installation import module_folders
from protofit.model import Model, Solver
from protofit.options import Options

# The options that each command is told again.
_TRAIN = ("define", "gpu", "device", "caffe")
_CHECK = (*_TRAIN, "mode", "stage", "level", "config", "memory", "headroom")
_RESUME = (*_CHECK, "profile", "data_shape")


class NoCommand(NamedTuple):
    reason: str


def command_to_check(given: Model, model: Model, file: Path) -> str:
    """The layers are taken from the `given` model, where they have been read already."""
    given = model if model.tests == "skip" else given  # It may have lost Python layers.
    if _is_configured(given):
        return "protofit check -- YOUR_OWN_COMMAND"
    options, nets, _ = _given(given, _CHECK)
    # A shape that was written into the file is no longer among the model's.
    tests = model.tests if model.tests == "run" else None
    options = replace(options, data_shape=model.data_shapes, tests=tests)
    words = [*options.words(), *_weights(model)]
    return _protofit("check", given, file, nets, words)


def how_to_train(
    model: Model, file: Path, earlier: Sequence[tuple[Model, Path]] = ()
) -> str | NoCommand:
    """`earlier` are the models, with their solvers' files, that will be trained before this one."""
    from protofit.tools.train.snapshots import Runs  # Slow to import, and not always needed.

    solver = model.solver
    if solver is None or _needs_its_script(model):
        return NoCommand("Train it with its own script.")
    options, nets, caffe = _given(model, _TRAIN)
    run = Runs(model, file).first
    taken = {prefix for other in earlier for prefix in Runs(*other).first.prefixes}
    # Without a prefix, each Caffe chooses its own.
    is_safe = solver.find("snapshot_prefix") and run.is_unused() and taken.isdisjoint(run.prefixes)
    # Only a copy gets the right paths to its nets.
    is_misled = nets or any(notice.code == "net_path" for notice in model.warnings)
    command = _caffe(model, solver, file, options, caffe or Caffe(Path("caffe")))
    if command and is_safe and not (is_misled and _is_original(model, file)):
        making = "" if exists(run.folder) else f"{shell.making_folder(short(run.folder))} && "
        return making + command
    if len(solver.device_ids) < 2:  # `train` starts one process, and refuses the others.
        return _protofit("train", model, file, nets, [*options.words(), *_weights(model)])
    first = "" if is_safe else "Give it a new snapshot_prefix, so that no snapshot is replaced. "
    return NoCommand(f"{first}Train it with its own script.")


def command_to_resume(model: Model, file: Path, snapshot: Path, log: Path | None) -> str:
    options, nets, _ = _given(model, _RESUME)
    words = ["--snapshot", short(snapshot), *options.words()]
    if log and (log.is_file() or log == Path(os.devnull)):  # No one may read a pipe then.
        words += "--log", log
    return _protofit("train", model, file, nets, words)


def _given(model: Model, names: Sequence[str]) -> tuple[Options, list[object], Caffe | None]:
    """Those options of the running command, the words that named its nets, and its Caffe."""
    given = click.get_current_context().params
    options = Options.of({name: given.get(name) for name in names})
    if "device" not in given and not options.gpu and _is_for_the_cpu(model):
        options = replace(options, device="cpu")  # `set` has no --device, and goes by the solver.
    caffe, _ = caffe_for(model, find_caffe(options.caffe, model.root), options)
    if not (caffe and caffe.may_run_on(options.device)):  # The command is for another machine.
        options, caffe = replace(options, caffe=None), None
    nets = [("--net", given["net"]), *(("--test-net", path) for path in given["test_net"])]
    return options, [word for option, path in nets if path for word in (option, path)], caffe


def _protofit(
    action: str, model: Model, file: Path, nets: Sequence[object], options: Sequence[object]
) -> str:
    """A copy leads to its nets by itself, but not to the Python layers beside the original."""
    words = ["protofit", action, short(file), *options]
    if not _is_at_the_root(model):
        words += "--root", model.root
    if _is_original(model, file):
        return shell.quoted(*words, *nets)
    return _python_path(model) + shell.quoted(*words)


def _caffe(model: Model, solver: Solver, file: Path, options: Options, caffe: Caffe) -> str | None:
    """None if Caffe needs the help of `protofit train`."""
    # A script of another name may start either the binary or a Python.
    is_binary = caffe.binary and (caffe.build or caffe.binary.stem == "caffe")
    is_sent_to_the_cpu = options.device == "cpu" and not _is_for_the_cpu(model)
    if not is_binary or model.defines or python_rules(model) or is_sent_to_the_cpu:
        return None
    words: list[object] = [caffe.binary, "train", "--solver", short(file, model.root)]
    words += _weights(model, model.root)
    if len(solver.device_ids) > 1:  # TSN's fork gives each of these cards an MPI process.
        words = ["mpirun", "-np", len(solver.device_ids), *words]
    elif options.gpu or (options.device == "gpu" and _is_for_the_cpu(model)):
        words += "--gpu", ",".join(map(str, options.gpu or solver.device_ids[:1]))
    if level := model.nets[0].state.level:  # The binary puts its own in place of the solver's.
        words += "--level", level
    moving = "" if _is_at_the_root(model) else f"{shell.changing_folder(model.root)} && "
    return moving + shell.quoted(*words)


def _needs_its_script(model: Model) -> bool:
    """Whether only a script fills its inputs or its frozen weights, or gives it its real sizes."""
    return (
        any(rule.fed_by_script for rule in data_rules_of(model, model.nets[0]))
        or (any(frozen_at_zero(rules_of(model, model.nets[0]))) and not model.weights)
        or _is_configured(model)
    )


def _is_configured(model: Model) -> bool:
    return forks.faster_rcnn.is_configured(python_rules(model))


def _python_path(model: Model) -> str:
    if not python_rules(model):
        return ""
    known = (Path.cwd().resolve(), model.root)
    return shell.importing_from([it for it in module_folders(model) if it.resolve() not in known])


def _weights(model: Model, start: Path | None = None) -> list[object]:
    return ["--weights", short(model.weights, start)] if model.weights else []


def _is_for_the_cpu(model: Model) -> bool:
    return model.solver is not None and model.solver.text("solver_mode", "GPU") in ("CPU", "0")


def _is_original(model: Model, file: Path) -> bool:
    return file == model.files[0].path


def _is_at_the_root(model: Model) -> bool:
    return model.root == Path.cwd().resolve()
