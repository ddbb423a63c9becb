"""`fit`: predict, edit, confirm."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, get_args

from protofit.arguments import (
    as_choice,
    as_count,
    as_file,
    as_flag,
    as_listener,
    as_name,
    as_seconds,
)
from protofit.edit import Recipe, lay_groundwork, write_given_size
from protofit.errors import EditError
from protofit.machine import Cards, PathLike, Target, find_target
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.memory import Device, Engine, Profile
from protofit.memory.schedule import has_python_layers
from protofit.model import Input, Model, Tests, load
from protofit.plan import advice
from protofit.plan.plan import Plan, Verdict, make_plan
from protofit.plan.predictor import Predictor
from protofit.plan.search import Freedom, Prefer, Search
from protofit.sizes import Size


def fit(
    model: Model | Input,
    *,
    memory: Size | None = None,
    headroom: Size = "10%",
    overhead: Size | None = None,
    gpu: Cards | None = None,
    trained_on: int | None = None,
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    effective_batch: int | None = None,
    min_batch: int | None = None,
    min_crop: int | None = None,
    max_batch: int | None = None,
    max_crop: int | None = None,
    prefer: Prefer = "batch",
    grow: bool = False,
    squeeze: bool | None = None,
    tests: Tests | None = None,
    freeze_to: str | None = None,
    weights: PathLike | None = None,
    caffe: PathLike | None = None,
    device: Device = "gpu",
    verify: bool = True,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Choose the mildest settings that fit, and test-run them where there is a Caffe that can.

    The arguments mean what the command line's options of the same names do, and `squeeze=False`
    is `--no-squeeze`. A model that cannot be made to fit gives a plan whose `fits` is False; any
    other failure of Caffe raises CaffeError.
    """
    model = load(model)
    if model.nets[0].is_fragment:
        raise EditError(
            f"{model.files[0].path} has only data layers, so there is nothing to fit; `set` can "
            "edit it"
        )
    freedom = Freedom(
        min_batch=as_count("--min-batch", min_batch),
        min_crop=as_count("--min-crop", min_crop),
        max_batch=as_count("--max-batch", max_batch),
        max_crop=as_count("--max-crop", max_crop),
        prefer=as_choice("--prefer", prefer, get_args(Prefer)) or "batch",
        grow=bool(as_flag("--grow", grow)),
        squeeze=as_flag("--squeeze", squeeze),
    )
    target = find_target(
        model,
        memory=memory,
        headroom=headroom,
        gpu=gpu,
        device=device,
        caffe=caffe,
        engine=engine,
        profile=profile,
        overhead=overhead,
    )
    model, weights = target.reading(model), as_file("--weights", weights, model.root)
    verify = as_flag("verify", verify) is not False
    timeout, progress = as_seconds("--timeout", timeout), as_listener("progress", progress)
    if verify and target.caffe and has_python_layers(model):
        from protofit.run.python_shapes import with_learned_shapes

        model = with_learned_shapes(model, target, timeout, progress)
    start = lay_groundwork(
        model,
        tests=as_choice("--tests", tests, get_args(Tests)),
        freeze_to=as_name("--freeze-to", freeze_to),
        weights=weights,
    )
    if model.mode == "inference" and (freedom.min_crop or freedom.max_crop):
        start = write_given_size(model)
    recipe = Recipe(
        start,
        target.gpu,
        as_count("--trained-on", trained_on),
        as_count("--effective-batch", effective_batch),
        weights,
    )
    if weights:
        from protofit.run.pretrained import require_loadable

        require_loadable(recipe.graphs[0], weights)
    return fit_recipe(recipe, target, freedom, verify=verify, timeout=timeout, progress=progress)


def fit_recipe(
    recipe: Recipe,
    target: Target,
    freedom: Freedom,
    *,
    verify: bool,
    timeout: float | None = None,
    progress: Callable[[str], None] = lambda _text: None,
) -> Plan:
    """The one way in which settings are chosen, by `fit`, `train` and `diagnose` alike."""
    freedom.check(recipe)
    freedom = replace(freedom, may_add_iter_size=target.has_iter_size)
    search = Search(Predictor(recipe, target), freedom)
    settings = search.choose()
    first = (settings or advice.long_shot(search)) if verify else None
    unverified = why_no_run_would_prove_it(recipe.graphs) or (
        target.why_not_runnable() if first else "no test-run was made"
    )
    if first and not unverified:
        from protofit.plan.confirming import confirm  # A prediction alone starts faster without.

        search, settings = confirm(search, first, timeout, progress)
    verdict = Verdict(unverified, advice.about(search, settings), advice.warnings(search, settings))
    return make_plan(search.predictor, settings, verdict)
