"""The commands that follow `fit` and `set`. Each must work as it is printed."""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Iterator

import click
from click.core import ParameterSource

from protofit.arguments import as_card_numbers, as_file
from protofit.cli import output
from protofit.layers import frozen_at_zero, rules_of
from protofit.machine import Caffe, find_caffe
from protofit.model import Model
from protofit.model.locating import short
from protofit.plan.regions import is_configured

# What a command needs to be told again. The written solver leads to its nets by itself.
_READING = ("mode", "define", "stage", "level", "config")
_RUNNING = ("gpu", "device", "weights")
_FOR_UNWRITTEN = ("net", "test_net")


def needs_its_script(model: Model) -> bool:
    """Whether Caffe alone cannot run the model at its real sizes."""
    return is_configured(rules_of(model, model.nets[0]))


def check_command(model: Model, file: Path) -> str:
    names = [*_READING, *_RUNNING, "memory", "headroom", *["tests"] * (model.tests == "run")]
    names += _FOR_UNWRITTEN * (file == model.files[0].path)
    words = ["protofit", "check", file, *_as_typed(names)]
    for name, shape in model.data_shapes.items():  # Not one that was written into the file.
        words += "--data-shape", f"{name}=" * bool(name) + ",".join(map(str, shape))
    return output.shell([*words, *_root(model)])


def train_command(model: Model, solver: Path) -> str | None:
    """None for a model that only its own script can train."""
    given = click.get_current_context().params
    rules = rules_of(model, model.nets[0])
    weights = as_file("--weights", given["weights"], model.root)
    if any(rule.fed_by_script for rule in rules) or needs_its_script(model):
        return None
    if model.solver is None or (any(frozen_at_zero(rules)) and not weights):
        return None
    on_cpu, gpus = given.get("device") == "cpu", as_card_numbers(given["gpu"])
    caffe = find_caffe(given["caffe"], model.root)
    if caffe is None or (caffe.build and caffe.build.cpu_only and not on_cpu):
        caffe = Caffe(Path("caffe"))  # It is for another machine.
    solver_on_cpu = model.solver.text("solver_mode", "GPU") in ("CPU", "0")
    python_layers = any(rule.python_module for net in model.nets for rule in rules_of(model, net))
    if not caffe.binary or model.defines or python_layers or (on_cpu and not solver_on_cpu):
        words = [
            "protofit",
            "train",
            solver,
            *_as_typed([*_RUNNING, "caffe", "define"]),
            *_root(model),
        ]
        return output.shell(words)
    if solver_on_cpu and not on_cpu:
        gpus = gpus or tuple(model.solver.device_ids[:1])
    from_root = short(solver, model.root), weights and short(weights, model.root)
    commands = [caffe.train_command(*from_root, gpus)]
    if level := model.nets[0].state.level:  # The binary puts its own in place of the solver's.
        commands[0] += ["--level", str(level)]
    if _root(model):
        commands.insert(0, ["cd", str(model.root)])
    return " && ".join(map(output.shell, commands))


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
