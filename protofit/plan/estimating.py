"""`estimate`: the figures of a model as it is, for the user's own Caffe, cards and RAM."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from protofit import memory
from protofit.edit import Effect, Recipe
from protofit.edit.learning import effect
from protofit.edit.sharing import Sharing
from protofit.machine import Cards, PathLike, Target, find_target
from protofit.memory import PROFILES, Device, Engine, Estimate, Profile
from protofit.model import Input, Model, load
from protofit.plan import wording
from protofit.sizes import MIB, Size

_SURELY_IN_RAM = 256 * MIB


def estimate(
    model: Model | Input,
    *,
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    overhead: Size | None = None,
    gpu: Cards | None = None,
    device: Device = "gpu",
    caffe: PathLike | None = None,
) -> Estimate:
    """Predict the memory that the model needs as it is, on each card. Nothing is run."""
    model = load(model)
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


def estimate_on(model: Model, target: Target) -> Estimate:
    model = target.reading(model)
    sharing = Sharing.of(model, target.gpu, None)
    if sharing.divides and sharing.after > 1:
        recipe = Recipe(model, target.gpu)
        model = recipe.on_one_card(recipe.current)
    found = memory.estimate(model, target.engine, target.device, target.overhead, target.profile)
    told = map(wording.notice, (*sharing.effects(), *about_the_machine(found, target)))
    return replace(found, warnings=(*found.warnings, *told, *target.profile_warnings))


def about_the_machine(found: Estimate, target: Target) -> Iterator[Effect]:
    if target.assumed and target.uses_profile:
        newest = PROFILES["hopper"]
        need = found.under(newest).total_bytes
        yield effect("identical", "assumed_profile", used=target.profile, other=newest, need=need)
    if found.host_bytes >= _SURELY_IN_RAM:
        import psutil

        ram = psutil.virtual_memory().total
        if found.host_bytes > ram:
            yield effect("identical", "host_memory", estimate=found, ram=ram)
