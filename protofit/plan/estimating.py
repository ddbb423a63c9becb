"""`estimate`: the figures of a model as it is, for the user's own Caffe, cards and RAM."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from protofit import memory
from protofit.edit import Editor, make_asked_edits
from protofit.edit.given_size import GivenSize, blaming_the_given_size
from protofit.edit.sharing import Sharing
from protofit.files import Input, load
from protofit.layers import count_samples, rules_of
from protofit.machine import Target, find_target
from protofit.memory import PROFILES, Estimate, Profile, is_idle
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Cards, Device, Engine, Options, PathLike, Tests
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
    options = Options.of(locals())
    model = as_asked(load(model), options)
    return estimate_on(model, find_target(options, model, "estimate"))


def as_asked(model: Model, options: Options) -> Model:
    return make_asked_edits(model, tests=options.tests, freeze_to=options.freeze_to).model


def estimate_on(model: Model, target: Target) -> Estimate:
    model = target.reading(model)
    sharing = Sharing.of(model, target.gpu, None)
    if sharing.divides and sharing.after > 1:
        editor = Editor(model, target.gpu)
        model = editor.on_one_card(editor.current)
    with blaming_the_given_size(model):
        found = memory.predict(model, target.engine, target.device, target.overhead, target.profile)
    found = found.in_one_memory() if target.shares_host_memory else found
    warnings = (
        *found.warnings,
        *sharing.notices(),
        *about_the_data(model, found),
        *about_the_machine(found, target),
        *about_the_given_size(model),
        *target.profile_warnings,
        *target.options.tiny_sizes(),
    )
    return replace(found, warnings=warnings)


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
    return [lost] if lost else []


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
