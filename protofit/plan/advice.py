"""Works out what would make a model fit, and what more a card has room for."""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import Any, Iterator, get_args

from protofit.edit import Effect, Settings
from protofit.edit.learning import effect
from protofit.memory import Engine
from protofit.plan.predictor import Predictor, last_that
from protofit.plan.search import Search
from protofit.plan.wording import Advice, tip
from protofit.sizes import GIB, MIB, parse_share

_CARD_SIZES = (1, 2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 80)
_SMALLEST_USEFUL_CROP = 16
_MOST_GROWTH = 4096
_WORTH_A_REBUILD = 0.9
_WORTH_A_WORD = 1.25  # Times the batch.


def about(search: Search, chosen: Settings | None) -> list[Advice]:
    predictor = search.predictor
    if chosen is None:
        return [*_when_nothing_fits(search), *_card_for_unchanged(predictor)]
    found: list[Advice] = []
    if not predictor.fits(search.recipe.current):
        found += _card_for_unchanged(predictor)
    elif search.freedom.grow and predictor.before.complete:
        found += _room_to_grow(search, chosen)
    return [*found, *_after_a_light_run(search, chosen)]


def warnings(search: Search, chosen: Settings | None) -> list[Effect]:
    found = list(_try_squeeze(search, chosen)) if chosen else []
    crop = search.recipe.crop
    if search.freedom.min_crop and (crop.obstacle or not crop.size):
        found.append(effect("identical", "crop_impossible", obstacle=crop.obstacle))
    for run in search.predictor.runs:
        if run.trial.outcome != "fits":
            found.append(
                effect("identical", "trial_failed", settings=run.settings, trial=run.trial)
            )
    return found


def long_shot(search: Search) -> Settings | None:
    """The smallest settings, if only the profile says that they don't fit."""
    smallest, target = search.smallest(), search.predictor.target
    if smallest is None or target.overhead is not None:
        return None
    least = search.predictor.estimate(smallest)
    hopeless = least.buffer_bytes >= target.budget_bytes or least.blob_too_large
    return None if hopeless else smallest


def _when_nothing_fits(search: Search) -> Iterator[Advice]:
    predictor, smallest = search.predictor, search.smallest()
    least = predictor.estimate(smallest) if smallest else predictor.before
    yield tip("fixed_costs", least=least)
    died = any(run.settings == smallest and not run.peak for run in predictor.runs)
    if least.blob_too_large:
        yield tip("blob_too_large")
    elif smallest and died:
        yield tip("died_at_smallest", settings=smallest)
    elif smallest:
        need = predictor.need(smallest)
        exact = predictor.before.complete or any(run.peak for run in predictor.runs)
        memory = _memory_for(need, predictor)
        yield tip("least", settings=smallest, need=need, exact=exact, memory=memory)
    for rule, dependence in search.recipe.learning[0].fixed_by[:1]:
        yield tip("fixed_batch", layer=rule.layer, reason=dependence.reason)
    if not predictor.runs:
        if long_shot(search):
            yield tip("long_shot")
        yield from _other_builds(search)
        yield from _cures(search)


def _other_builds(search: Search) -> Iterator[Advice]:
    target, smallest = search.predictor.target, search.smallest()
    for engine in get_args(Engine)[::-1]:
        if target.device == "cpu" or engine == target.engine:
            continue
        other = _on(search, engine=engine)
        if chosen := other.choose():
            yield tip("other_build", engine=engine, settings=chosen)
        elif smallest and (its_smallest := other.smallest()):
            least = other.predictor.estimate(its_smallest)
            if least.total_bytes < search.predictor.need(smallest) * _WORTH_A_REBUILD:
                memory = _memory_for(least.total_bytes, search.predictor)
                yield tip("other_build_least", engine=engine, least=least, memory=memory)


def _cures(search: Search) -> Iterator[Advice]:
    freedom = search.freedom
    if not freedom.squeeze and (chosen := _freer(search, squeeze=True).choose()):
        yield tip("squeeze", settings=chosen)
    if freedom.min_batch > 1 and (chosen := _freer(search, min_batch=1).choose()):
        yield tip("min_batch", batch=chosen.batch_size)
    if not freedom.may_add_iter_size and (
        chosen := _freer(search, may_add_iter_size=True).choose()
    ):
        effective = (chosen.batch_size or 1) * search.recipe.sharing.batches_after
        yield tip("without_iter_size", effective=effective)
    if chosen := _freer(search, min_crop=_SMALLEST_USEFUL_CROP, prefer="batch").choose():
        yield tip("min_crop", crop=chosen.crop_size)
    if chosen := _on(search, headroom=0).choose():
        yield tip("no_headroom", settings=chosen)


def _card_for_unchanged(predictor: Predictor) -> Iterator[Advice]:
    before = predictor.before
    failed = any(run.trial.outcome != "fits" for run in predictor.runs)
    if predictor.target.device == "gpu" and not before.blob_too_large and not failed:
        memory = _memory_for(before.total_bytes, predictor)
        size = next((size for size in _CARD_SIZES if size * GIB >= memory), None)
        yield tip("card", gib=size, largest=_CARD_SIZES[-1], exact=before.complete)


def _try_squeeze(search: Search, chosen: Settings) -> Iterator[Effect]:
    freedom, batch = search.freedom, chosen.batch_size or 0
    worth_it = ceil(batch * _WORTH_A_WORD)
    if freedom.squeeze is not None or freedom.grow or not 0 < worth_it <= search.batches[-1]:
        return
    if search.recipe.prefetch_slots or not chosen.plain_layers:
        _, pick = _freer(search, squeeze=True).best(least_batch=worth_it)
        if pick and pick.batch >= worth_it and pick.crop >= (chosen.crop_size or 0):
            yield effect("identical", "try_squeeze", batch=pick.batch)


def _room_to_grow(search: Search, chosen: Settings) -> Iterator[Advice]:
    """Only reported, because going further changes training."""
    predictor, recipe = search.predictor, search.recipe
    batch, crop = chosen.batch_size, chosen.crop_size
    tests = {
        group: size for group in list(recipe.groups)[1:] if (size := chosen.batch_sizes[group])
    }
    if batch and not recipe.learning[0].fixed_by:
        sizes = range(batch + 1, batch * _MOST_GROWTH)
        if most := predictor.largest(sizes, lambda size: recipe.settings({**tests, 0: size})):
            effective = most * recipe.sharing.batches_after if recipe.trains else None
            yield tip("room_for_batch", batch=most, effective=effective)
    if crop and not recipe.crop.obstacle:
        most = predictor.largest(
            range(crop + 1, recipe.crop.largest + 1),
            lambda size: replace(chosen, crop_size=size) if search.allows_crop(size) else None,
        )
        if most:
            yield tip("room_for_crop", crop=most, trains=recipe.trains)


def _after_a_light_run(search: Search, chosen: Settings) -> Iterator[Advice]:
    runs = search.predictor.runs
    larger = search.choose() if len(runs) == 1 and runs[0].peak else None
    if larger and (larger.batch_size or 0) > (chosen.batch_size or 0):
        overhead = max((runs[0].peak or 0) - search.predictor.estimate(chosen).buffer_bytes, 0)
        on_card = search.predictor.target.uses_profile
        yield tip("light_run", settings=larger, overhead=overhead, on_card=on_card)


def _freer(search: Search, **freedom: Any) -> Search:
    return replace(search, freedom=replace(search.freedom, **freedom))


def _on(search: Search, **target: Any) -> Search:
    predictor = search.predictor
    return replace(search, predictor=replace(predictor, target=replace(predictor.target, **target)))


def _memory_for(need: int, predictor: Predictor) -> int:
    """The least whole number of MiB that leaves `need` after the headroom."""
    sizes, headroom = range(2**40 * MIB, 0, -MIB), predictor.target.headroom
    return last_that(lambda size: size - parse_share(headroom, size) >= need, sizes) or sizes[0]
