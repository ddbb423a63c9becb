"""`estimate`: the figures of a model as it is, for the user's own Caffe, cards and RAM."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

import psutil

from protofit.edit import Editor, make_asked_edits
from protofit.edit.batches import Sharing
from protofit.files import Input, load
from protofit.layers import data_rules_of
from protofit.machine import Target, find_target
from protofit.memory import BUILDS, Estimate, Profile, build_nets, is_idle
from protofit.memory.estimate import count_nets, larger_of
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Cards, Device, Engine, Options, PathLike, Tests
from protofit.sizes import Size, format_size

_NOTABLY_LESS = 0.95
_NEARLY_ALL = 0.98


def estimate(
    model: Model | Input,
    *,
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    overhead: Size | None = None,
    gpu: Cards | None = None,
    device: Device = "gpu",
    caffe: PathLike | None = None,
    tests: Tests | None = None,
    freeze_to: str | None = None,
    freeze_norm: bool = False,
    fold: bool = False,
) -> Estimate:
    """Predict the memory that the model needs as it is, on each card. Nothing is run."""
    options, model = Options.of(locals()), load(model)
    return estimate_on(model, find_target(options, model, "estimate"))


def estimate_on(model: Model, target: Target) -> Estimate:
    asked = make_asked_edits(target.reading(model), target.options)
    found = as_it_is(asked.model, target)
    not_made = (notice for notice in asked.notices if notice.code == "not_folded")
    notices = (*not_made, *notices_about(found, asked.model, target), *need_at_best(found, target))
    return replace(found, warnings=(*found.warnings, *notices))


def as_it_is(model: Model, target: Target) -> Estimate:
    """What one card needs, whatever edits the options ask for."""
    sharing = Sharing.of(model, target.gpu, None)
    if sharing.divides and sharing.after > 1:
        editor = Editor(model, Options(gpu=target.gpu))
        model = editor.previewed(editor.per_card(editor.current))
    nets = count_nets(model, build_nets(model, guess=True))
    builds = (target.estimate(model, nets, engine) for engine in target.engines)
    found = larger_of(*(each.at_worst(target.profiles) for each in builds))
    return replace(found, warnings=(*found.warnings, *sharing.notices()))


def notices_about(found: Estimate, model: Model, target: Target) -> Iterator[Notice]:
    """What the nets alone do not show."""
    yield from _about_the_data(model, found)
    yield from _about_the_machine(found)
    yield from target.profile_warnings
    yield from target.options.tiny_sizes()


def need_at_best(found: Estimate, target: Target) -> Iterator[Notice]:
    """Where the profile or else the build is not known, and the cheapest would need much less."""
    for words, _, need in cheaper_cases(found, target):
        if need < _NOTABLY_LESS * found.total_bytes:
            yield Notice("assumed_profile", f"{words} needs only {format_size(need)}")
            return


def cheaper_cases(found: Estimate, target: Target) -> Iterator[tuple[str, Options, int]]:
    """The cheapest profile, then the cheaper build: a sentence's start, its options, the need."""
    if target.uses_profile and len(target.profiles) > 1:
        best = min(target.profiles, key=lambda each: found.under(each).total_bytes)
        words = f"With {best.machines} (see nvcc -V), --profile {best.name}"
        yield words, replace(target.options, profile=best.name), found.under(best).total_bytes
    if other := found.other_engine:
        words = f"If your Caffe is built {BUILDS[other.engine]}, --engine {other.engine}"
        yield words, replace(target.options, engine=other.engine), other.total_bytes


def _about_the_data(model: Model, found: Estimate) -> Iterator[Notice]:
    """Tests that score only a part of their data, or go round it many times."""
    solver = model.solver if len(found.nets) > 1 else None
    if solver is None:
        return
    for net, estimated in zip(model.nets[1:], found.nets[1:]):
        rules = data_rules_of(model, net)
        stored = next(filter(None, (rule.count_samples() for rule in rules)), None)
        if stored and estimated.batch_size and not is_idle(model, net):
            scored = solver.count(net.test_iter) * estimated.batch_size
            right = -(-stored // estimated.batch_size)
            if scored < _NEARLY_ALL * stored or scored >= 2 * right * estimated.batch_size:
                fault = "leaves some out" if scored < stored else "scores each several times"
                yield Notice(
                    "test_coverage",
                    f"a test scores {scored:,} samples, but its data has {stored:,}, so it "
                    f"{fault}. To go through it once, set test_iter: {right}",
                )


def _about_the_machine(found: Estimate) -> Iterator[Notice]:
    ram = psutil.virtual_memory().total
    if found.host_bytes > ram:
        message = (
            f"Caffe will hold {format_size(found.host_bytes)} in RAM, and this machine has "
            f"{format_size(ram)}"
        )
        file, size = found.largest_hdf5 or ("", 0)
        if size * 4 > found.host_bytes:
            message += (
                f". It loads {file} whole, as {format_size(size)} of floats, whatever the batch; "
                "`protofit split-hdf5` cuts it into parts"
            )
        yield Notice("host_memory", message)
