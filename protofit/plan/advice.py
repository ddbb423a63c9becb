"""Works out what to tell the user about a choice: why it is so, and what more there is room for."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, sqrt
from typing import Iterator

from protofit.edit import Settings
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.notices import Notice
from protofit.plan.cures import ways_to_a_steady_batch, ways_to_fit
from protofit.plan.predictor import Predictor
from protofit.plan.search import Search
from protofit.sizes import GIB
from protofit.wording import reasons
from protofit.wording.tips import Advice, tip
from protofit.wording.warnings import notice

_CARD_SIZES = (1, 2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 80)
_MOST_GROWTH = 4096
_WORTH_A_WORD = 1.25  # Times the batch, or the pixels.


def about(search: Search, chosen: Settings | None) -> list[Advice]:
    """The most useful first."""
    predictor = search.predictor
    if chosen is None:
        found = [*ways_to_fit(search), *_about_the_limits(search, chosen)]
        return [*found, *_why_nothing_fits(search), *_card_for_unchanged(predictor)]
    found = [*ways_to_a_steady_batch(search, chosen), *_about_the_size(search, chosen)]
    found += _about_the_limits(search, chosen)
    if not predictor.fits(search.editor.current):
        found += _card_for_unchanged(predictor)
    elif search.freedom.grow and predictor.before.complete:
        found += _room_to_grow(search, chosen)
    return [*found, *_after_a_light_run(search, chosen)]


def warnings_about(search: Search, chosen: Settings | None) -> list[Notice]:
    found: list[Notice] = []
    if chosen and search.freedom.squeeze is None and search.freedom.has_options:
        found += (*_try_squeeze(search, chosen), *_try_squeeze_for_size(search, chosen))
    if search.freedom.min_crop or search.freedom.max_crop:
        found += _what_holds_the_crop(search, chosen)
    for run in search.predictor.runs:
        if run.trial.outcome != "fits":
            found.append(notice("trial_failed", settings=run.settings, trial=run.trial))
    return found


def long_shot(search: Search) -> Settings | None:
    """The smallest settings, if only the profile says that they don't fit."""
    smallest, target = search.smallest(), search.predictor.target
    if smallest is None or target.overhead is not None:
        return None
    least = search.predictor.estimate(smallest)
    hopeless = least.buffer_bytes >= target.budget_bytes or least.blob_too_large
    return None if hopeless else smallest


def _what_holds_the_crop(search: Search, chosen: Settings | None) -> Iterator[Notice]:
    crop, crops = search.editor.crop, search.crop_range
    other = next((size for size in (crops.sizes[-1], crops.sizes[0]) if size != crop.size), None)
    if crop.obstacle or not crop.size:
        yield notice("crop_impossible", obstacle=crop.obstacle)
    elif layer := crops.stopped_by_shapes(chosen):
        yield notice("crop_impossible", uncounted=layer)
    elif refusal := crops.refusal():
        yield notice("crop_impossible", obstacle=refusal)
    elif other and (names := crop.inputs_left_behind(other)):
        yield notice("crop_impossible", left_behind=names)


def _why_nothing_fits(search: Search) -> Iterator[Advice]:
    predictor, smallest = search.predictor, search.smallest()
    least = predictor.estimate(smallest) if smallest else predictor.before
    died = any(run.settings == smallest and not run.peak for run in predictor.runs)
    if least.blob_too_large:
        yield tip("blob_too_large")
    elif smallest and died:
        yield tip("died_at_smallest", settings=smallest)
    elif smallest:
        need = predictor.need(smallest)
        exact = predictor.before.complete or any(run.peak for run in predictor.runs)
        memory = predictor.memory_for(need)
        yield tip("least", settings=smallest, need=need, exact=exact, memory=memory)
    for rule, dependence in search.editor.sensitivity[0].fixed_by[:1]:
        yield tip("fixed_batch", layer=rule.layer, reason=dependence.reason)
    if not (predictor.runs or why_no_run_would_prove_it(search.editor.graphs)) and long_shot(
        search
    ):
        yield tip("long_shot")
    yield tip("fixed_costs", least=least)


def _about_the_size(search: Search, chosen: Settings) -> Iterator[Advice]:
    editor, freedom = search.editor, search.freedom
    if editor.trains or not editor.crop.is_an_example:
        return
    if (chosen.crop_size or 0) < (editor.current.crop_size or 0):
        yield tip("tiles")
    elif not (editor.model.data_shapes or freedom.min_crop or freedom.max_crop):
        yield tip("example_size", shape=editor.graphs[0].data_rules[0].top[0].shape[1:])


def _about_the_limits(search: Search, chosen: Settings | None) -> Iterator[Advice]:
    if stop := search.crop_range.stopped_by_weights(chosen):
        yield tip("weights_limit", crop=stop[0], names=stop[1])
    if chosen is None or search.freedom.max_batch or search.freedom.grow:
        for layer in dict.fromkeys(search.editor.known_at_one_batch.values()):
            yield tip("fixed_batch", layer=layer, reason=reasons.KNOWN_AT_ONE_BATCH)


def _card_for_unchanged(predictor: Predictor) -> Iterator[Advice]:
    before = predictor.before
    failed = any(run.trial.outcome != "fits" for run in predictor.runs)
    if predictor.target.device == "gpu" and not before.blob_too_large and not failed:
        memory = predictor.memory_for(before.total_bytes)
        size = next((size for size in _CARD_SIZES if size * GIB >= memory), None)
        yield tip("card", gib=size, largest=_CARD_SIZES[-1], exact=before.complete)


def _try_squeeze(search: Search, chosen: Settings) -> Iterator[Notice]:
    batch = chosen.batch_size or 0
    worth_it = ceil(batch * _WORTH_A_WORD)
    if search.freedom.grow or not 0 < worth_it <= search.batches[-1]:
        return
    if search.editor.prefetch_slots or not chosen.plain_layers:
        # A new fit starts from the profile, whatever the runs of this one have shown.
        searches = [search, _afresh(search)] if search.predictor.runs else [search]
        picks = [each.freer(squeeze=True).best(least_batch=worth_it)[1] for each in searches]
        batches = [
            pick.batch if pick and pick.crop >= (chosen.crop_size or 0) else 0 for pick in picks
        ]
        if min(batches) >= worth_it:
            yield notice("try_squeeze", batch=min(batches))


def _try_squeeze_for_size(search: Search, chosen: Settings) -> Iterator[Notice]:
    worth_it = ceil((chosen.crop_size or 0) * sqrt(_WORTH_A_WORD))
    if not 0 < worth_it <= search.crop_range.sizes[-1]:
        return
    if search.freedom.max_crop and search.may_edit_engines and not chosen.plain_layers:
        _, pick = _afresh(search).freer(squeeze=True).best()
        if pick and pick.crop >= worth_it and pick.batch >= (chosen.batch_size or 0):
            yield notice("try_squeeze", crop=pick.crop)


def _afresh(search: Search) -> Search:
    return replace(search, predictor=replace(search.predictor, runs=()))


def _room_to_grow(search: Search, chosen: Settings) -> Iterator[Advice]:
    """Only reported, because going further changes training."""
    predictor, editor = search.predictor, search.editor
    batch, crop = chosen.batch_size, chosen.crop_size
    tests = {
        group: size for group in list(editor.groups)[1:] if (size := chosen.batch_sizes[group])
    }
    if editor.may_mix_sizes:
        yield tip("mixed_sizes")
    elif batch and not (editor.sensitivity[0].fixed_by or 0 in editor.known_at_one_batch):
        sizes = search.worth_trying(range(batch + 1, batch * _MOST_GROWTH))
        if most := predictor.largest(sizes, lambda size: editor.settings({**tests, 0: size})):
            effective = most * editor.sharing.batches_after if editor.trains else None
            yield tip("room_for_batch", batch=most, effective=effective)
    if crop and not editor.crop.obstacle:
        most = predictor.largest(
            range(crop + 1, search.crop_range.farthest(crop, max(editor.crop.largest, crop)) + 1),
            lambda size: (
                replace(chosen, crop_size=size) if search.crop_range.allows(size) else None
            ),
        )
        if most:
            yield tip("room_for_crop", crop=most, trains=editor.trains)


def _after_a_light_run(search: Search, chosen: Settings) -> Iterator[Advice]:
    runs = search.predictor.runs
    if len(runs) != 1 or not runs[0].peak:
        return
    predictor, on_card = search.predictor, search.predictor.target.uses_profile
    overhead = max(runs[0].peak - predictor.estimate(chosen).buffer_bytes, 0)
    if not on_card:  # The advice is to give that overhead, so it is tried as it would be followed.
        target = replace(
            predictor.target, options=replace(predictor.target.options, overhead=overhead)
        )
        search = Search(Predictor(search.editor, target), search.freedom)
    larger = search.choose()
    if larger and (larger.batch_size or 0) > (chosen.batch_size or 0):
        yield tip("light_run", settings=larger, overhead=overhead, on_card=on_card)
