"""`fit`: predict, edit, confirm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable

from protofit.edit import Editor, Settings, make_asked_edits, write_given_size
from protofit.edit.given_size import blaming_the_given_size
from protofit.errors import EditError, ProtofitError
from protofit.files import Input, load
from protofit.machine import Target, find_target
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.memory import Profile, build_nets
from protofit.memory.pretrained import require_loadable
from protofit.memory.schedule import has_python_layers
from protofit.model import Model
from protofit.options import Cards, Device, Engine, Options, PathLike, Prefer, Tests
from protofit.plan import advice
from protofit.plan.estimating import about_the_given_size
from protofit.plan.plan import Plan, Verdict, make_plan
from protofit.plan.predictor import Predictor
from protofit.plan.search import NO_CAPS, Caps, Freedom, Search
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
    return fit_on(model, find_target(Options.of(locals(), model.root), model))


def fit_on(model: Model, target: Target, caps: Caps = NO_CAPS) -> Plan:
    """The one way in which settings are chosen, by `fit`, `train` and `diagnose` alike."""
    if model.nets[0].is_fragment:
        raise EditError(refusals.only_data_layers(model.files[0].path))
    options = target.options
    freedom = Freedom(
        options.min_batch,
        options.min_crop,
        options.max_batch,
        options.max_crop,
        options.prefer,
        options.grow,
        options.squeeze,
        most_batch=caps.batch,
        most_test_batch=caps.test_batch,
    )
    model, weights = target.reading(model), options.weights
    verify, timeout, progress = options.verify, options.timeout, options.progress
    least = 0 if freedom.max_crop else freedom.min_crop or 0
    write_size = partial(write_given_size, least=least, keeps_weights=not weights)
    resizes = model.mode == "inference" and (freedom.min_crop or freedom.max_crop)
    if verify and target.caffe and has_python_layers(model):
        from protofit.run.python_shapes import with_learned_shapes

        sized = write_size(model).model if resizes else model  # The net may refuse the given size.
        with blaming_the_given_size(sized):
            taught = with_learned_shapes(sized, target, timeout, progress)
        model = replace(model, learned=taught.learned, warnings=taught.warnings)
    start = make_asked_edits(
        model,
        tests=options.tests,
        freeze_to=options.freeze_to,
        weights=weights,
    )
    editor = Editor(
        write_size(model) if resizes else start,
        target.gpu,
        options.trained_on,
        options.effective_batch,
        weights,
    )
    if weights:
        _require_loadable(editor, weights)
    return _fit_editor(editor, target, freedom, verify=verify, timeout=timeout, progress=progress)


def _fit_editor(
    editor: Editor,
    target: Target,
    freedom: Freedom,
    *,
    verify: bool,
    timeout: float | None = None,
    progress: Callable[[str], None] = lambda _text: None,
) -> Plan:
    for batch in editor.batches:
        batch.require_samples()
    freedom.check(editor)
    freedom = freedom._replace(may_add_iter_size=target.has_iter_size)
    search = Search(Predictor(editor, target), freedom)
    search.crop_range.require_any()
    settings = search.choose()
    first = (settings or advice.long_shot(search)) if verify else None
    graphs = [editor.crop.graph_at((settings or editor.current).crop_size), *editor.graphs[1:]]
    unverified = why_no_run_would_prove_it(graphs) or (
        target.why_not_runnable() if first else machines.NOT_TRIED
    )
    if settings and unverified:
        _refuse_growth_on_a_lower_bound(editor, settings, unverified)
    if first and not unverified:
        from protofit.plan.confirming import confirm  # A prediction alone starts faster without.

        search, settings = confirm(search, first, timeout, progress)
    tips, warnings = advice.about(search, settings), advice.warnings_about(search, settings)
    nearest = None if settings else search.nearest_allowed()
    verdict = Verdict(unverified, tips, warnings, nearest, freedom.has_options)
    return make_plan(search.predictor, settings, verdict)


def _require_loadable(editor: Editor, weights: Path) -> None:
    """Where only the size of --data-shape is at fault, renaming a layer is the wrong cure."""
    try:
        require_loadable(editor.graphs[0], weights)
    except ProtofitError as error:
        for lost in about_the_given_size(editor.model):
            require_loadable(build_nets(replace(editor.model, data_shapes={}))[0], weights)
            raise type(error)(lost.message, error.location) from None
        raise


def _refuse_growth_on_a_lower_bound(editor: Editor, settings: Settings, unverified: str) -> None:
    """It would fill the budget with what is counted, and leave nothing for the rest."""
    is_larger = (settings.crop_size or 0) > (editor.current.crop_size or 0)
    has_more = (settings.batch_size or 0) > (editor.current.batch_size or 0)
    if editor.trains or not (is_larger or has_more):
        return
    was_tried = any(notice.code == "shapes_not_learned" for notice in editor.model.warnings)
    for rule in build_nets(editor.on_one_card(settings))[0].rules:
        # A Python layer works on the host, so its tops are all that it takes of the card.
        stays_small = is_larger and not rule.context.given.keys().isdisjoint(rule.layer.tops)
        has_its_tops = all(top.known for top in rule.top) and not stays_small
        if not (rule.complete or (rule.python_module and has_its_tops)):
            message = refusals.growth_not_counted(rule, is_larger, unverified, was_tried)
            raise EditError(message, rule.layer.location)
