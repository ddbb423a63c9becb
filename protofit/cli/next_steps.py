"""The commands that follow `fit` and `set`. Each must work as it is printed."""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Iterator, Sequence

import click
from click.core import ParameterSource

from protofit.files import exists, short
from protofit.layers import forks, frozen_at_zero, python_rules, rules_of
from protofit.machine import Caffe, find_caffe, shell
from protofit.memory.schedule import has_python_layers
from protofit.model import Model, Solver
from protofit.options import Options

# What a command needs to be told again. The written solver leads to its nets by itself.
_READING = ("mode", "define", "stage", "level", "config")
_FOR_UNWRITTEN = ("net", "test_net")


def _needs_its_script(model: Model) -> bool:
    """Whether Caffe alone cannot run the model at its real sizes."""
    inputs = rules_of(model, model.nets[0], model.nets[0].data_layers)
    return forks.faster_rcnn.is_configured([*inputs, *python_rules(model)])


def command_to_check(given: Model, model: Model, file: Path) -> str:
    """`given` has the same Python layers unless the tests were taken out, and is read already."""
    names = [*_READING, *_running(model), "memory", "headroom", *["tests"] * (model.tests == "run")]
    names += _FOR_UNWRITTEN * (file == model.files[0].path)
    words = ["protofit", "check", file, *_as_typed(names)]
    for name, shape in model.data_shapes.items():  # Not one that was written into the file.
        words += "--data-shape", f"{name}=" * bool(name) + ",".join(map(str, shape))
    path = python_path(model if model.tests == "skip" else given, file)
    return path + shell.quoted(*words, *_root(model))


def command_to_train(model: Model, solver: Path) -> str | None:
    """None for a model that only its own script can train."""
    given = click.get_current_context().params
    rules = rules_of(model, model.nets[0])
    weights = Options.of({"weights": given["weights"]}, model.root).weights
    if any(rule.fed_by_script for rule in rules) or _needs_its_script(model):
        return None
    if model.solver is None or (any(frozen_at_zero(rules)) and not weights):
        return None
    if words := _with_the_binary(model, model.solver, solver, weights):
        commands = [["cd", model.root], words] if _root(model) else [words]
        command = " && ".join(shell.quoted(*each) for each in commands)
    elif len(model.solver.device_ids) > 1:  # `train` starts one process, and refuses these.
        return None
    else:
        names = [*_running(model), "define", *_FOR_UNWRITTEN * (solver == model.files[0].path)]
        words = ["protofit", "train", solver, *_as_typed(names), *_root(model)]
        words += ["--device", "cpu"] * ("device" not in given and _device(model) == "cpu")
        command = python_path(model, solver) + shell.quoted(*words)
    snapshots = model.path(model.solver.text("snapshot_prefix") + "_").parent
    return command if exists(snapshots) else f"{shell.making_folder(short(snapshots))} && {command}"


def _usable_caffe(model: Model) -> Caffe | None:
    given = click.get_current_context().params
    caffe = find_caffe(given["caffe"], model.root)
    return caffe if caffe and caffe.may_run_on(_device(model)) else None


def _device(model: Model) -> str:
    """`set` has no --device, and goes by the solver."""
    given = click.get_current_context().params
    if "device" in given or given["gpu"]:
        return str(given.get("device") or "gpu")
    return "cpu" if model.solver and _is_for_the_cpu(model.solver) else "gpu"


def _is_for_the_cpu(solver: Solver) -> bool:
    return solver.text("solver_mode", "GPU") in ("CPU", "0")


def _running(model: Model) -> list[str]:
    is_named = click.get_current_context().params["caffe"]
    return ["gpu", "device", "weights", *["caffe"] * bool(is_named and _usable_caffe(model))]


def _with_the_binary(
    model: Model, solver: Solver, file: Path, weights: Path | None
) -> Sequence[object] | None:
    """The words to run from the root. None if Caffe needs the help of `protofit train`."""
    given = click.get_current_context().params
    on_cpu, gpus = _device(model) == "cpu", Options.of({"gpu": given["gpu"]}).gpu
    caffe = _usable_caffe(model) or Caffe(Path("caffe"))
    # A script of another name may start either the binary or a Python.
    is_binary = caffe.binary and (caffe.build or caffe.binary.stem == "caffe")
    solver_on_cpu = _is_for_the_cpu(solver)
    is_misled = any(given[name] for name in _FOR_UNWRITTEN) or any(
        notice.code == "net_path" for notice in model.warnings
    )
    if not is_binary or model.defines or has_python_layers(model) or (on_cpu and not solver_on_cpu):
        return None
    if is_misled and file == model.files[0].path:  # Only a copy gets the right paths to its nets.
        return None
    if solver_on_cpu and not on_cpu:
        gpus = gpus or tuple(solver.device_ids[:1])
    from_root = short(file, model.root), weights and short(weights, model.root)
    if len(solver.device_ids) > 1:  # TSN's fork gives each of these cards an MPI process.
        return ["mpirun", "-np", len(solver.device_ids), *caffe.train_command(*from_root)]
    level = model.nets[0].state.level  # The binary puts its own in place of the solver's.
    return [*caffe.train_command(*from_root, gpus), *["--level", level] * bool(level)]


def python_path(model: Model, file: Path) -> str:
    """What lets a copy find the Python layers that lie beside the original."""
    if file == model.files[0].path or not has_python_layers(model):
        return ""
    from protofit.run.process import module_folders

    known = (Path.cwd().resolve(), model.root)
    return shell.importing_from([it for it in module_folders(model) if it.resolve() not in known])


def _root(model: Model) -> list[object]:
    return [] if model.root == Path.cwd().resolve() else ["--root", model.root]


def _as_typed(names: Collection[str]) -> Iterator[object]:
    """Those of these options that the user gave."""
    context = click.get_current_context()
    for parameter in context.command.params:
        name = str(parameter.name)
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            value = context.params[name]
            if isinstance(value, dict):
                value = tuple(f"{key}={text}" for key, text in value.items())
            for each in value if isinstance(value, tuple) else [value]:
                yield from (parameter.opts[0], each)
