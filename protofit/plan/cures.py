"""The ways out, when nothing fits or live BatchNorm is left with too few samples."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, Iterator, get_args

from protofit.edit import AskedEdits, Editor, Settings, make_asked_edits, write_given_size
from protofit.edit.sensitivity import STEADY_STATISTICS
from protofit.errors import ProtofitError
from protofit.layers import LIVE_STATISTICS
from protofit.memory.cudnn_3d import estimate_with_3d_cudnn
from protofit.model import Model
from protofit.options import Engine
from protofit.plan import rcnn_cures
from protofit.plan.bisecting import last_that
from protofit.plan.predictor import Predictor
from protofit.plan.search import Search
from protofit.wording.tips import Advice, tip

_SMALLEST_USEFUL_CROP = 16
_WORTH_A_REBUILD = 0.9
_WORTH_SKIPPING = 0.1  # The share of the need that the test nets take.
_WORTH_ANOTHER_BATCH = 1.25
_NEAR = 0.1  # Of the effective batch.


def ways_to_fit(search: Search) -> Iterator[Advice]:
    """Each is tried. Those that leave training as it is come first."""
    runs = search.predictor.runs
    is_unsure = bool(runs) and not runs[-1].trial.survived  # A death gives no figure.
    found = _ways(replace(search, predictor=search.predictor.in_hindsight()), is_unsure)
    return (each._replace(is_unsure=is_unsure) for each in found)


def _ways(search: Search, is_unsure: bool) -> Iterator[Advice]:
    freedom, editor = search.freedom, search.editor
    others = {each: _on(search, engine=each) for each in _other_engines(search)}
    fitting = {engine: other.choose() for engine, other in others.items()}
    may_have_it = search.predictor.target.engine is None
    builds = [
        tip("other_build", engine=engine, settings=chosen, may_have_it=may_have_it)
        for engine, chosen in fitting.items()
        if chosen
    ]
    yield from builds if may_have_it else ()
    if not freedom.squeeze and (chosen := search.freer(squeeze=True, grow=False).choose()):
        yield tip("squeeze", settings=chosen)
    if len(editor.graphs) > 1 and (
        chosen := _after(search, make_asked_edits(editor.model, tests="skip")).choose()
    ):
        yield tip("skip_tests", settings=chosen)
    if chosen := _on(search, headroom=0).choose():
        yield tip("no_headroom", settings=chosen)
    yield from () if may_have_it else builds
    yield from _with_3d_cudnn(search)
    for cure in rcnn_cures.cures(search.predictor):
        yield tip("regions", words=cure.words, need=cure.need)
    if search.batches[:1] != [1] and (chosen := search.freer(min_batch=1).choose()):
        yield tip("min_batch", batch=chosen.batch_size)
    if not freedom.may_add_iter_size and (chosen := search.freer(may_add_iter_size=True).choose()):
        effective = (chosen.batch_size or 1) * editor.sharing.batches_after
        yield tip("without_iter_size", effective=effective)
    else:
        yield from _nearby_effective_batch(search, 0)
    yield from _freezing(search)
    crop = _largest_crop(search)
    if crop:
        lowest = max(crop // 2, _SMALLEST_USEFUL_CROP) if is_unsure else crop
        yield _smaller_crop(editor, lowest, None)
    for engine in (engine for engine, chosen in fitting.items() if not chosen):
        yield from _less_with(others[engine], search, crop)


def ways_to_a_steady_batch(search: Search, chosen: Settings) -> Iterator[Advice]:
    """These are named from the figures at hand, since a plan that fits should come quickly."""
    editor, predictor, batch = search.editor, search.predictor, chosen.batch_size or 0
    live = [
        rule for rule, it in editor.sensitivity[0].dependences if it.code == LIVE_STATISTICS.code
    ]
    lowered = batch < min(editor.current.batch_size or 0, STEADY_STATISTICS)
    if not (editor.trains and live and lowered):
        return
    after = predictor.estimate(chosen)
    larger = max(batch + 1, round(batch * _WORTH_ANOTHER_BATCH))
    tight = replace(search.shrunk(chosen, 1) or chosen, prefetch=chosen.prefetch)
    if larger not in search.batches and predictor.may_grow_without_cudnn(tight, larger):
        yield from _nearby_effective_batch(search, larger)
    tests = after.parts["test_nets"]
    other = next(each for each in get_args(Engine) if each != after.engine)
    smaller_build = predictor.target.engine and _on(search, engine=other).predictor.need(chosen)
    yield tip(
        "steady_batch",
        freeze_to=_with_its_followers(editor, live[-1].layer.name),
        tests=tests if tests >= _WORTH_SKIPPING * after.total_bytes else None,
        crop=not (editor.crop.obstacle or search.freedom.prefer == "crop"),
        engine=other if 0 < (smaller_build or 0) < _WORTH_A_REBUILD * after.total_bytes else None,
    )


def _nearby_effective_batch(search: Search, least: int) -> Iterator[Advice]:
    """One with a divisor of `least` or more that fits. When nothing fits, it need not be near."""
    editor = search.editor
    if not editor.trains or not editor.current.batch_size:
        return
    free = search.freer(any_batch=True, grow=False)
    _, pick = free.best()
    sizes = range(pick.batch, max(least, free.batches[0]) - 1, -1) if pick else range(0)

    def nearest_multiple(batch: int) -> int:
        step = batch * editor.sharing.batches_after
        return max((2 * editor.effective + step) // (2 * step), 1) * step

    def distance(effective: int) -> float:
        return max(abs(effective / editor.effective - 1), _NEAR)

    effective = min(map(nearest_multiple, sizes), key=distance, default=editor.effective)
    if effective != editor.effective and (not least or distance(effective) == _NEAR):
        with suppress(ProtofitError):
            chosen = _after(search, editor.asked, effective).choose()
            if chosen and (chosen.batch_size or 0) >= least:
                old = editor.effective
                yield tip("effective_batch", effective=effective, old=old, settings=chosen)


def _freezing(search: Search) -> Iterator[Advice]:
    """The earliest layer that will do."""
    editor = search.editor
    if not (editor.trains and editor.graphs[0].complete):
        return
    names = (rule.layer.name for rule in editor.graphs[0].rules if rule.weights)
    ends = list(dict.fromkeys(_with_its_followers(editor, name) for name in names))[:-1]

    def fits(name: str) -> bool | None:
        try:
            frozen = _after(search, make_asked_edits(editor.model, freeze_to=name))
        except ProtofitError:
            return None
        smallest = frozen.smallest()
        return bool(smallest and frozen.predictor.fits(smallest))

    if ends and fits(ends[-1]):
        yield tip("freeze", layer=last_that(fits, ends[::-1]))


def _with_its_followers(editor: Editor, name: str) -> str:
    """The last layer that has weights, of this one and those that go on in place after it."""
    rules = editor.graphs[0].rules
    for rule in rules[[rule.layer.name for rule in rules].index(name) + 1 :]:
        if not rule.in_place:
            break
        name = rule.layer.name if rule.weights else name
    return name


def _other_engines(search: Search) -> list[Engine]:
    target = search.predictor.target
    engines = get_args(Engine)[::-1] if target.device == "gpu" else ()
    return [engine for engine in engines if engine != target.engine]


def _less_with(other: Search, own: Search, own_crop: int) -> Iterator[Advice]:
    """A build with which it still does not fit, but comes much nearer."""
    smallest, own_smallest, engine = other.smallest(), own.smallest(), other.predictor.target.engine
    if smallest and own_smallest and not own.predictor.lessons:  # Its figures are the profile's.
        least = other.predictor.estimate(smallest)
        if least.total_bytes < own.predictor.need(own_smallest) * _WORTH_A_REBUILD:
            if (crop := _largest_crop(other)) > own_crop:
                yield _smaller_crop(own.editor, crop, engine)
            memory = own.predictor.memory_for(least.total_bytes)
            if not least.blob_too_large:  # No card would do.
                yield tip("other_build_least", engine=engine, least=least, memory=memory)


def _with_3d_cudnn(search: Search) -> Iterator[Advice]:
    target, smallest = search.predictor.target, search.smallest(lean=False)
    if target.device == "gpu" and smallest:
        model = search.editor.on_one_card(smallest)
        found = estimate_with_3d_cudnn(model, target.overhead, target.profile)
        if found and not found.blob_too_large:
            fits = found.total_bytes <= target.budget_bytes
            yield tip("cudnn_3d", settings=smallest, need=found.total_bytes, fits=fits)


def _smaller_crop(editor: Editor, crop: int, engine: Engine | None) -> Advice:
    tiles = not editor.trains and editor.crop.is_an_example
    return tip("min_crop", crop=crop, trains=editor.trains, tiles=tiles, engine=engine)


def _largest_crop(search: Search) -> int:
    """That fits, or else 0."""
    model = search.editor.model
    with suppress(ProtofitError):
        if model.mode == "inference" and model.data_shapes:
            search = _after(search, write_given_size(model))
        chosen = search.freer(min_crop=_SMALLEST_USEFUL_CROP, prefer="batch").choose()
        size, crop = (chosen and chosen.crop_size) or 0, search.editor.crop
        return 0 if size and crop.must_load_weights and crop.lost_weights(size) else size
    return 0


def _on(search: Search, **target: Any) -> Search:
    predictor = search.predictor
    changed = replace(predictor.target, options=replace(predictor.target.options, **target))
    return replace(search, predictor=replace(predictor, target=changed))


def _after(search: Search, start: Model | AskedEdits, effective: int | None = None) -> Search:
    """The same search, from other files or for another effective batch."""
    editor, target = search.editor, search.predictor.target
    trained_on = editor.sharing.before if editor.trains else None
    if editor.effective != editor.current_effective:
        effective = effective or editor.effective
    other = Editor(start, target.gpu, trained_on, effective, editor.crop.weights)
    return Search(Predictor(other, target, lessons=search.predictor.lessons), search.freedom)
