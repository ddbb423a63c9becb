"""`estimate`: the figures of a model as it is, for the user's own Caffe, cards and RAM."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, get_args

from protofit import memory
from protofit.arguments import as_choice, as_name
from protofit.edit import Effect, Recipe, lay_groundwork
from protofit.edit.given_size import GivenSize, blaming_the_given_size
from protofit.edit.sharing import Sharing
from protofit.errors import Notice
from protofit.layers import count_samples, rules_of
from protofit.machine import Cards, PathLike, Target, find_target
from protofit.memory import PROFILES, Device, Engine, Estimate, Profile, is_idle
from protofit.model import Input, Model, Tests, load
from protofit.sizes import MIB, Size
from protofit.wording.warnings import notice

_SURELY_IN_RAM = 256 * MIB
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
) -> Estimate:
    """Predict the memory that the model needs as it is, on each card. Nothing is run."""
    model = as_asked(load(model), tests, freeze_to)
    target = find_target(
        model,
        "estimate",
        gpu=gpu,
        device=device,
        caffe=caffe,
        engine=engine,
        profile=profile,
        overhead=overhead,
    )
    return estimate_on(model, target)


def as_asked(model: Model, tests: Tests | None, freeze_to: str | None) -> Model:
    return lay_groundwork(
        model,
        tests=as_choice("--tests", tests, get_args(Tests)),
        freeze_to=as_name("--freeze-to", freeze_to),
    ).model


def estimate_on(model: Model, target: Target) -> Estimate:
    model = target.reading(model)
    sharing = Sharing.of(model, target.gpu, None)
    if sharing.divides and sharing.after > 1:
        recipe = Recipe(model, target.gpu)
        model = recipe.on_one_card(recipe.current)
    with blaming_the_given_size(model):
        found = memory.predict(model, target.engine, target.device, target.overhead, target.profile)
    found = found.in_one_memory() if target.shares_host_memory else found
    warnings = (
        *found.warnings,
        *map(told, sharing.effects()),
        *about_the_data(model, found),
        *about_the_machine(found, target),
        *about_the_given_size(model),
        *target.profile_warnings,
    )
    return replace(found, warnings=warnings)


def told(effect: Effect) -> Notice:
    return notice(effect.code, **effect.facts)


def about_the_data(model: Model, found: Estimate) -> Iterator[Notice]:
    """Tests that score only a part of their data, or go round it many times."""
    solver = model.solver if len(found.nets) > 1 else None
    if solver is None:
        return
    for net, estimated in zip(model.nets[1:], found.nets[1:]):
        rules = rules_of(model, net, net.data_layers)
        stored = next(filter(None, map(count_samples, rules)), None)
        if stored and estimated.batch_size and not is_idle(model, net):
            scored = solver.count(net.test_iter) * estimated.batch_size
            right = -(-stored // estimated.batch_size)
            if scored < _NEARLY_ALL * stored or scored >= 2 * right * estimated.batch_size:
                yield notice("test_coverage", scored=scored, stored=stored, right=right)


def about_the_given_size(model: Model) -> list[Notice]:
    given = GivenSize.of(model) if model.mode == "inference" else None
    lost = given.weights_effect() if given else None
    return [told(lost)] if lost else []


def about_the_machine(found: Estimate, target: Target) -> Iterator[Notice]:
    if target.assumed and target.uses_profile:
        newest = PROFILES["hopper"]
        need = found.under(newest).total_bytes
        yield notice("assumed_profile", other=newest, need=need)
    if found.host_bytes >= _SURELY_IN_RAM:
        import psutil

        ram = psutil.virtual_memory().total
        if found.host_bytes > ram:
            yield notice("host_memory", estimate=found, ram=ram)
