"""`fit`: predict, edit, confirm. When a test-run disagrees, learn from it and choose again."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, get_args

from protofit.arguments import as_choice, as_count, as_file, as_flag, as_listener, as_seconds
from protofit.edit import Recipe, Settings
from protofit.errors import CaffeError, EditError
from protofit.machine import Cards, PathLike, Target, find_target
from protofit.memory import Device, Engine, Profile
from protofit.model import Input, Model, load
from protofit.plan import advice, wording
from protofit.plan.corrections import Run, is_near_miss
from protofit.plan.plan import Plan, Verdict, make_plan
from protofit.plan.predictor import Predictor
from protofit.plan.search import Freedom, Prefer, Search
from protofit.run import Trial, run_trial
from protofit.sizes import Size

MOST_TRIALS = 4

_MUCH_LIGHTER = 0.85  # Of the prediction: a run that passes with less has room to spare.
_WORTH_A_RUN = 1.25  # Times the batch.
_AFTER_A_NEAR_MISS = 0.92  # Of the budget.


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
    min_batch: int = 1,
    min_crop: int | None = None,
    prefer: Prefer = "batch",
    grow: bool = False,
    squeeze: bool | None = None,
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
        min_batch=as_count("--min-batch", min_batch) or 1,
        min_crop=as_count("--min-crop", min_crop),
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
    recipe = Recipe(
        model,
        target.gpu,
        as_count("--trained-on", trained_on),
        as_count("--effective-batch", effective_batch),
        as_file("--weights", weights, model.root),
    )
    return fit_recipe(
        recipe,
        target,
        freedom,
        verify=as_flag("verify", verify) is not False,
        timeout=as_seconds("--timeout", timeout),
        progress=as_listener("progress", progress),
    )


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

    def run(settings: Settings) -> Trial:
        return run_trial(
            recipe.model.edited(recipe.edits(recipe.per_card(settings))),
            target,
            weights=recipe.crop.weights,
            timeout=timeout,
            progress=lambda text: progress(f"batch {wording.batch_sizes(settings)}, {text}"),
        )

    freedom.check(recipe)
    freedom = replace(freedom, may_add_iter_size=target.has_iter_size)
    search = Search(Predictor(recipe, target), freedom)
    settings = search.choose()
    first = (settings or advice.long_shot(search)) if verify else None
    unverified = target.why_not_runnable() if first else "no test-run was made"
    if first and not unverified:
        search, settings = confirm(search, first, run)
    verdict = Verdict(unverified, advice.about(search, settings), advice.warnings(search, settings))
    return make_plan(search.predictor, settings, verdict)


def confirm(
    search: Search, first: Settings, run: Callable[[Settings], Trial]
) -> tuple[Search, Settings | None]:
    """The search with all that the runs showed, and the best settings that passed, if any did."""
    settings: Settings | None = first
    best: Settings | None = None
    chosen = False  # Whether `best` was expected to be the answer, and not only to be measured.
    while settings:
        expected = search.predictor.fits(settings) and settings != _probe(search)
        trial = run(settings)
        if trial.outcome not in ("fits", "out_of_memory"):
            raise CaffeError(
                "the test-run failed for a reason other than memory, so nothing was written: "
                f"{trial.message}"
            )
        search = replace(search, predictor=search.predictor.after(settings, trial))
        runs, was_the_last_try = search.predictor.runs, chosen
        if trial.outcome == "fits":
            best, chosen = settings, expected and search.predictor.before.complete
        if len(runs) == MOST_TRIALS or was_the_last_try or (best and _is_kept(search, expected)):
            break
        settings = _better_than(search, best, chosen) if best else _after_failure(search)
        if any(settings == earlier.settings for earlier in runs):
            break
    return search, best


def _is_kept(search: Search, expected: bool) -> bool:
    """A choice that passes at once stands, unless it shows the profile to be far too high."""
    predictor = search.predictor
    first, *later = predictor.runs
    if later or not expected:
        return False
    predicted = predictor.estimate(first.settings).total_bytes
    light = (first.peak or predicted) < _MUCH_LIGHTER * predicted
    return not (light and predictor.target.uses_profile)


def _after_failure(search: Search) -> Settings | None:
    predictor = search.predictor
    runs, target = predictor.runs, predictor.target
    if len(runs) == MOST_TRIALS - 1:
        return search.smallest()
    if runs[-1].peak:
        return search.choose() or search.smallest()
    if _probe(search):
        return _probe(search)
    less = round(target.budget_bytes * _AFTER_A_NEAR_MISS)
    wary = replace(predictor, target=replace(target, memory_bytes=less, headroom=0))
    return replace(search, predictor=wary).choose() or search.smallest()


def _probe(search: Search) -> Settings | None:
    """A run that dies gives no figure, so the next is made small enough to finish and be measured.

    None if the last run did not die, or so narrowly that a slightly smaller choice should pass.
    """
    predictor = search.predictor
    if not predictor.runs or predictor.runs[-1].trial.survived:
        return None
    *earlier, dead = predictor.runs
    if earlier or _died_of_handles(dead, search):
        return search.smallest()
    if not predictor.before.complete:
        probe = search.shrunk(dead.settings, 8)
        return search.smallest() if probe in (None, dead.settings) else probe
    if is_near_miss(dead, predictor.estimate(dead.settings).total_bytes, predictor.target):
        return None
    # With its handles, it measures them too. That needs room for them to cost twice as much.
    whole = search.smallest(lean=False)
    if whole and whole != dead.settings and not dead.settings.plain_layers:
        least = predictor.estimate(whole)
        if least.total_bytes + least.overhead_bytes <= predictor.target.room_bytes:
            return whole
    return search.smallest()


def _died_of_handles(dead: Run, search: Search) -> bool:
    return dead.trial.phase == "setup" and search.may_edit_engines


def _better_than(search: Search, best: Settings, chosen: bool) -> Settings | None:
    predictor = search.predictor
    measured = [run for run in predictor.runs if run.peak]
    failed = [run for run in predictor.runs if run.trial.outcome != "fits"]
    candidates = [search.choose()] if measured else []
    if failed and len(measured) < 2 and not predictor.before.complete:
        # One measurement cannot tell a fixed cost from one that grows, so a second is worth a try.
        candidates.append(search.shrunk(failed[-1].settings, 2))
    bar = _rank(best)
    if chosen:
        bar = (bar[0], bar[1] * _WORTH_A_RUN, float("inf"))
    return next((each for each in candidates if each and _rank(each) > bar), None)


def _rank(settings: Settings) -> tuple[float, ...]:
    crop, batch, *tests = (size or 0 for size in (settings.crop_size, *settings.batch_sizes))
    return crop, batch, -len(settings.plain_layers), *tests, settings.prefetch or float("inf")
