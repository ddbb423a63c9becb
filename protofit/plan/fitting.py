"""`fit`: predict, edit, confirm."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from typing import Callable, Hashable, Sequence

from protofit.edit import Editor, Settings
from protofit.edit.asked import with_asked_size
from protofit.edit.siblings import load_all
from protofit.errors import EditError
from protofit.files import Input
from protofit.layers import Rule, python_rules
from protofit.machine import Target, find_target
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.memory import Profile
from protofit.model import Model
from protofit.options import Cards, Device, Engine, Options, PathLike, Prefer, Tests
from protofit.plan.advice import advise, worth_a_run_anyway
from protofit.plan.choices import NO_CAPS, Caps
from protofit.plan.plan import Plan, make_plan, merged, require_what_it_needs, unchanged_plan
from protofit.plan.predictor import Predictor
from protofit.plan.search import Search
from protofit.sizes import Size


def fit(
    model: Model | Input | Sequence[Model | Input],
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
    freeze_norm: bool = False,
    fold: bool = False,
    weights: PathLike | None = None,
    caffe: PathLike | None = None,
    device: Device = "gpu",
    verify: bool = True,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Choose the mildest settings that fit, and test-run them where there is a Caffe that can.

    The arguments mean what the command line's options of the same names do, and `squeeze=False`
    is `--no-squeeze`. A list is several solvers of one net. A model that cannot be made to fit
    gives a plan whose `fits` is False; any other failure of Caffe raises CaffeError.
    """
    first, *others = load_all(model)
    return fit_on(first, find_target(Options.of(locals(), first.root), first), others=others)


def fit_on(
    model: Model, target: Target, caps: Caps = NO_CAPS, others: Sequence[Model] = ()
) -> Plan:
    """The one way in which settings are chosen, by `fit`, `train` and `diagnose` alike."""
    searches = Search.together([_predictor(each, target) for each in (model, *others)], caps)
    for search in searches:
        search.choices.require_sense()
    alone = [search.choose() for search in searches]
    confirmed = map(_confirmed, searches, _agreed(searches, alone) or alone)
    searches, chosen, reasons = map(list, zip(*confirmed))
    if together := _agreed(searches, chosen):
        return merged(list(map(_verdict, searches, together, reasons)))

    def lack(place: int) -> tuple[bool, float]:
        least = searches[place].smallest()
        return chosen[place] is None, searches[place].predictor.need(least) if least else inf

    worst = max(range(len(searches)), key=lack)  # What helps that one helps all.
    return _verdict(searches[worst], None, reasons[worst])


def _agreed(searches: Sequence[Search], chosen: Sequence[Settings | None]) -> list[Settings] | None:
    """Each solver's settings, with the least sizes that any chose, and the savings they need."""
    own = list(filter(None, chosen))
    if len(own) < len(searches) or len(own) == 1:
        return own if len(own) == len(searches) else None
    least: dict[Hashable, int] = {}
    for search, settings in zip(searches, own):
        for group, place in search.editor.places.items():
            size = settings.batch_sizes[group] or 0
            least[place] = min(least.get(place, size), size)
    crop = min((each.crop_size for each in own if each.crop_size), default=None)

    def lowered(search: Search, settings: Settings) -> Settings:
        sized = search.editor.settings({at: least[it] for at, it in search.editor.places.items()})
        sized = replace(sized, crop_size=settings.crop_size and crop, savings=settings.savings)
        return settings if sized == settings else search.thinned(sized)

    found = list(map(lowered, searches, own))
    steps = dict.fromkeys(step for each in found for step in each.savings)
    found = [
        replace(settings, savings=tuple(filter(set(search.free_steps).__contains__, steps)))
        for search, settings in zip(searches, found)
    ]
    return found if all(each.predictor.fits(it) for each, it in zip(searches, found)) else None


def _predictor(model: Model, target: Target) -> Predictor:
    if model.nets[0].is_fragment:
        raise EditError(
            f"{model.files[0].path} has only data layers, so there is nothing to fit; `set` can "
            "edit it"
        )
    editor = Editor(_with_python_shapes(target.reading(model), target), target.options)
    require_what_it_needs(editor, editor.graphs[0], target)
    for batch in editor.batches:
        batch.require_samples()
    return Predictor(editor, target)


def _confirmed(
    search: Search, settings: Settings | None
) -> tuple[Search, Settings | None, str | None]:
    """The search and the choice after the test-runs, and why none confirms it, if that is so."""
    editor, target = search.editor, search.predictor.target
    first = (settings or worth_a_run_anyway(search)) if target.options.verify else None
    graphs = [editor.crop.graph_at((settings or editor.current).crop_size), *editor.graphs[1:]]
    unverified = why_no_run_would_prove_it(graphs) or (
        target.why_not_runnable() if first else "no test-run was made"
    )
    if first and not unverified:
        from protofit.plan.confirming import confirm  # `run` is loaded only for a run.

        search, settings, unverified = confirm(search, first)
    if settings and unverified:
        _refuse_growth_on_a_lower_bound(search, settings, unverified)
        if not (search.predictor.before.is_whole or search.predictor.estimate(settings).is_whole):
            as_it_is = editor.settings({})  # A lower bound is no ground for a choice.
            settings = as_it_is if search.predictor.fits(as_it_is) else None
    return search, settings, unverified


def _verdict(search: Search, settings: Settings | None, unverified: str | None) -> Plan:
    predictor, target = search.predictor, search.predictor.target
    if settings:
        plan = make_plan(predictor, settings)
    else:
        plan = unchanged_plan(predictor, search.nearest_allowed() or search.editor.current)
    trials = {run.settings: run.trial for run in predictor.runs}
    last = trials.get(settings) if settings else next(reversed(trials.values()), None)
    passed = last if last and last.outcome == "fits" else None
    if settings and predictor.runs and not last:
        unverified = "another solver changed the settings after this one's test-run"
    advice = advise(search, settings)
    warnings = (*advice.notices, *target.budget_warnings, *(last.warnings if last else ()))
    return replace(
        plan,
        warnings=tuple(dict.fromkeys((*plan.warnings, *warnings))),
        fits=plan.after is not None and (bool(passed) or plan.after.complete or None),
        budget_bytes=target.budget_bytes,
        verified=target.device if passed else None,
        unverified=unverified,
        trials=len(predictor.runs),
        peak_bytes=passed.peak_bytes if passed else None,
        advice=(*advice.hints, *advice.remarks),
        hints=advice.hints,
    )


def _with_python_shapes(model: Model, target: Target) -> Model:
    if not (target.options.verify and target.caffe and python_rules(model)):
        return model
    from protofit.run.python_shapes import with_learned_shapes

    sized = with_asked_size(model, target.options).model  # The net may refuse the given size.
    taught = with_learned_shapes(sized, target)
    return replace(model, learned=taught.learned, warnings=taught.warnings)


def _refuse_growth_on_a_lower_bound(search: Search, settings: Settings, unverified: str) -> None:
    """It would fill the budget with what is counted, and leave nothing for the rest."""
    editor = search.editor
    is_larger = (settings.crop_size or 0) > (editor.current.crop_size or 0)
    has_more = (settings.batch_size or 0) > (editor.current.batch_size or 0)
    if editor.trains or not (is_larger or has_more):
        return
    for rule in editor.graph(0, settings.as_built).rules:
        # A Python layer works on the host, so its tops are all that it takes of the card.
        stays_small = is_larger and not rule.context.given.keys().isdisjoint(rule.layer.tops)
        has_its_tops = all(top.known for top in rule.top) and not stays_small
        if not (rule.complete or (rule.python_module and has_its_tops)):
            option, value = ("crop", "--crop-size") if is_larger else ("batch", "--batch-size")
            raise EditError(
                f"--max-{option} cannot tell how much fits: {rule.layer} cannot be counted, and "
                f"{unverified}. {_how_to_count(rule, search.predictor.target)}. Or choose "
                f"yourself, with `protofit set {value} N`",
                rule.layer.location,
            )


def _how_to_count(rule: Rule, target: Target) -> str:
    if not rule.bottom and not rule.python_module:
        return "Give the input's real size with --data-shape C,H,W"
    if not rule.python_module:
        return "Run `fit` where Caffe can test-run the model"
    if target.caffe and target.options.verify:
        return "Caffe did not show its shapes: `fit` without that option says why"
    return "Let `fit` learn its shapes: give any Caffe with --caffe, and no --no-verify"
