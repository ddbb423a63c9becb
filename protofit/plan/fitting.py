"""`fit`: predict, edit, confirm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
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
from protofit.edit import Recipe, Settings, lay_groundwork, write_given_size
from protofit.edit.given_size import blaming_the_given_size
from protofit.errors import EditError, ProtofitError
from protofit.machine import Cards, PathLike, Target, find_target
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.memory import Device, Engine, Profile, build_nets
from protofit.memory.pretrained import require_loadable
from protofit.memory.schedule import has_python_layers
from protofit.model import Input, Model, Tests, load
from protofit.plan import advice
from protofit.plan.estimating import about_the_given_size
from protofit.plan.plan import Plan, Verdict, make_plan
from protofit.plan.predictor import Predictor
from protofit.plan.search import Freedom, Prefer, Search
from protofit.sizes import Size
from protofit.wording import machines, refusals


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
        raise EditError(refusals.only_data_layers(model.files[0].path))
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
    least = 0 if freedom.max_crop else freedom.min_crop or 0
    write_size = partial(write_given_size, least=least, keeps_weights=not weights)
    resizes = model.mode == "inference" and (freedom.min_crop or freedom.max_crop)
    if verify and target.caffe and has_python_layers(model):
        from protofit.run.python_shapes import with_learned_shapes

        sized = write_size(model).model if resizes else model  # The net may refuse the given size.
        with blaming_the_given_size(sized):
            taught = with_learned_shapes(sized, target, timeout, progress)
        model = replace(model, learned=taught.learned, warnings=taught.warnings)
    start = lay_groundwork(
        model,
        tests=as_choice("--tests", tests, get_args(Tests)),
        freeze_to=as_name("--freeze-to", freeze_to),
        weights=weights,
    )
    recipe = Recipe(
        write_size(model) if resizes else start,
        target.gpu,
        as_count("--trained-on", trained_on),
        as_count("--effective-batch", effective_batch),
        weights,
    )
    if weights:
        _require_loadable(recipe, weights)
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
    for batch in recipe.batches:
        batch.require_samples()
    freedom.check(recipe)
    freedom = freedom._replace(may_add_iter_size=target.has_iter_size)
    search = Search(Predictor(recipe, target), freedom)
    search.crop_range.require_any()
    settings = search.choose()
    first = (settings or advice.long_shot(search)) if verify else None
    graphs = [recipe.crop.graph_at((settings or recipe.current).crop_size), *recipe.graphs[1:]]
    unverified = why_no_run_would_prove_it(graphs) or (
        target.why_not_runnable() if first else machines.NOT_TRIED
    )
    if settings and unverified:
        _refuse_growth_on_a_lower_bound(recipe, settings, unverified)
    if first and not unverified:
        from protofit.plan.confirming import confirm  # A prediction alone starts faster without.

        search, settings = confirm(search, first, timeout, progress)
    tips, warnings = advice.about(search, settings), advice.warnings_about(search, settings)
    nearest = None if settings else search.nearest_allowed()
    verdict = Verdict(unverified, tips, warnings, nearest, freedom.has_options)
    return make_plan(search.predictor, settings, verdict)


def _require_loadable(recipe: Recipe, weights: Path) -> None:
    """Where only the size of --data-shape is at fault, renaming a layer is the wrong cure."""
    try:
        require_loadable(recipe.graphs[0], weights)
    except ProtofitError as error:
        for lost in about_the_given_size(recipe.model):
            require_loadable(build_nets(replace(recipe.model, data_shapes={}))[0], weights)
            raise type(error)(lost.message, error.location) from None
        raise


def _refuse_growth_on_a_lower_bound(recipe: Recipe, settings: Settings, unverified: str) -> None:
    """It would fill the budget with what is counted, and leave nothing for the rest."""
    is_larger = (settings.crop_size or 0) > (recipe.current.crop_size or 0)
    has_more = (settings.batch_size or 0) > (recipe.current.batch_size or 0)
    if recipe.trains or not (is_larger or has_more):
        return
    was_tried = any(notice.code == "shapes_not_learned" for notice in recipe.model.warnings)
    for rule in build_nets(recipe.on_one_card(settings))[0].rules:
        # A Python layer works on the host, so its tops are all that it takes of the card.
        stays_small = is_larger and not rule.context.given.keys().isdisjoint(rule.layer.tops)
        has_its_tops = all(top.known for top in rule.top) and not stays_small
        if not (rule.complete or (rule.python_module and has_its_tops)):
            message = refusals.growth_not_counted(rule, is_larger, unverified, was_tried)
            raise EditError(message, rule.layer.location)
