"""Options that would help. Each is found by making the same search with it, so it works."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain, islice
from typing import Dict, Iterator, Sequence

from protofit.edit import Editor, Offer, Settings
from protofit.edit.sensitivity import STEADY_STATISTICS
from protofit.errors import NetError, ProtofitError
from protofit.layers import forks
from protofit.machine import shell
from protofit.memory import BUILDS
from protofit.options import Options
from protofit.plan.choices import Choices
from protofit.plan.predictor import Predictor
from protofit.plan.search import Pick, Search, last_that

TILES = "Cut a larger image into tiles that overlap, and run them one by one."
WORTH_A_WORD = 1.25  # Times the batch, or the pixels.

_SMALLEST_USEFUL_CROP = 16
_MOST_HINTS = 3
_FAR = 4  # Times the batch.
_NEAR = 0.1  # Of the effective batch.

Values = Dict[str, int]

# py-faster-rcnn's sizes are in its configuration. Each has its least useful value and its step.
# MAX_SIZE limits both sides of an image. SCALES is left alone: `--set` wants a list for it under an
# old easydict, and a tuple under a new one.
_IMAGES = {"TRAIN.IMS_PER_BATCH": (1, 1)}
_SIZES = {"TRAIN.MAX_SIZE": (200, 20), "TEST.MAX_SIZE": (200, 20)}
_REGIONS = {"TRAIN.BATCH_SIZE": (32, 32), "TEST.RPN_POST_NMS_TOP_N": (50, 50)}


def tried(search: Search, options: Options, least: int = 0) -> Pick | None:
    """What `fit` would choose with these options, unless it refuses or stays under `least`."""
    try:
        searches = search.with_options(options)
        for each in searches:
            each.choices.require_sense()
        picks = [each.best()[1] if each.has_room_for(least) else None for each in searches]
    except ProtofitError:
        return None
    pick = None if None in picks else min(filter(None, picks))
    return pick if pick and pick.batch >= least else None


def hints(search: Search, chosen: Settings | None) -> list[str]:
    """Each names options to add to the command, the batch that they lead to, and their cost."""
    runs = search.predictor.runs
    is_sure = runs[-1].trial.survived if runs else search.predictor.before.complete
    would = "would" if is_sure else "may"  # A death gives no figure.
    search = replace(search, predictor=search.predictor.in_hindsight())
    found: Iterator[str | None]
    if chosen is None:
        offered = (_mildest(search, offer, 0, would) for offer in _offers_to_fit(search))
        found = chain(_for_rcnn(search.predictor, would), offered)
    else:
        batch = chosen.batch_size or 0
        least = max(batch + 1, round(batch * WORTH_A_WORD))
        offers = _offers_of_more(search, batch, least)
        found = (_mildest(search, offer, least, would) for offer in offers)
    return list(islice(filter(None, found), _MOST_HINTS))


def _mildest(search: Search, offer: Offer, least: int, would: str) -> str | None:
    """The first of its choices that allows a batch of `least` or more."""
    found: dict[int, int] = {}

    def helps(place: int) -> bool:
        if pick := tried(search, offer.choices[place], least):
            found[place] = pick.batch
        return place in found

    places = range(len(offer.choices))[::-1]
    if not (places and helps(places[0])):
        return None
    last_that(helps, places[1:])
    place = min(found)
    options, batch = offer.choices[place], found[place]
    words = f"{shell.quoted(*options.words(search.options))} {offer.needs}".strip()
    if least:
        return f"{words} {would} allow a batch of {batch}. {offer.cost}".strip()
    at = at_batch(batch) if options.min_batch == search.options.min_batch else ""
    return f"It {would} fit with {words}{at}. {offer.cost}".strip()


def at_batch(batch: int | None) -> str:
    return f", at a batch of {batch}" if batch else ""


def _offers_to_fit(search: Search) -> Iterator[Offer]:
    """The best first: those that cost nothing, then those that lift what stands in the way."""
    options, editor, target = search.options, search.editor, search.predictor.target
    if not (options.squeeze or options.grow):
        yield Offer([replace(options, squeeze=True)], "")
    yield from _lower_floors(search)
    yield from _of_savings(search, last_resort=False)
    if search.choices.needs_one_pass:
        yield from _other_effective_batch(search, 0)
    if len(editor.graphs) > 1:
        yield Offer([replace(options, tests="skip")], "You then score snapshots yourself.")
    if target.budget_bytes < target.memory_bytes:
        yield Offer([replace(options, headroom=0)], "Nothing else may use the memory then.")
    for engine in ("cudnn", "caffe") if target.device == "gpu" else ():
        if engine != target.engine:
            yield Offer(
                [replace(options, engine=engine)], f"That needs a Caffe built {BUILDS[engine]}."
            )
    if not search.choices.needs_one_pass:
        yield from _other_effective_batch(search, 0)
    yield from _smaller_crop(search)
    yield from _of_savings(search, last_resort=True)


def _offers_of_more(search: Search, batch: int, least: int) -> Iterator[Offer]:
    """When the batch must fall far, or live BatchNorm is left with few samples."""
    editor, current = search.editor, search.editor.current.batch_size or 0
    is_live = editor.trains and editor.sensitivity[0].has_live_statistics
    is_noisy = is_live and batch < min(current, STEADY_STATISTICS)
    if is_noisy or 0 < batch * _FAR <= current:
        yield from (it for it in _of_savings(search, last_resort=False) if it.saves_memory)
    if is_noisy and least not in search.choices.batches:
        yield from _other_effective_batch(search, least)


def _of_savings(search: Search, last_resort: bool) -> Iterator[Offer]:
    for saving in reversed(search.editor.savings.values()):
        offer = None if saving.is_asked(search.options) else saving.offer()
        if offer and offer.last_resort == last_resort:
            yield offer


def _lower_floors(search: Search) -> Iterator[Offer]:
    options, batches = search.options, search.choices.batches
    if 1 not in batches and (pick := tried(search, replace(options, min_batch=1))):
        floor = search.editor.sensitivity[0].floor if search.editor.trains else None
        is_below = pick.batch < search.choices.floor
        cost = f"That can harm training: {floor.reason}." if floor and is_below else ""
        yield Offer([replace(options, min_batch=pick.batch or 1)], cost)


def _other_effective_batch(search: Search, least: int) -> Iterator[Offer]:
    """One with a divisor of `least` or more that fits. When nothing fits, it need not be near."""
    editor = search.editor
    if not (editor.trains and editor.current.batch_size):
        return
    steady = search.with_options(replace(search.options, grow=False))[0]
    free = Choices(editor, steady.predictor.target, search.choices.caps, any_batch=True)
    freed = replace(steady, choices=free)
    pick = freed.best()[1] if freed.has_room_for(least) else None
    if pick is None:
        return

    def nearest_multiple(batch: int) -> int:
        step = batch * editor.sharing.batches_after
        if free.needs_one_pass:
            return step * editor.current.iter_size
        return max((2 * editor.effective + step) // (2 * step), 1) * step

    def distance(effective: int) -> float:
        return max(abs(effective / editor.effective - 1), _NEAR)

    sizes = range(pick.batch, max(least, free.batches[0]) - 1, -1)
    effective = min(map(nearest_multiple, sizes), key=distance, default=editor.effective)
    if effective != editor.effective and (not least or distance(effective) == _NEAR):
        yield Offer(
            [replace(search.options, effective_batch=effective)],
            f"That changes training, which now has {editor.effective} samples in a step.",
        )


def _smaller_crop(search: Search) -> Iterator[Offer]:
    options, editor = search.options, search.editor
    least = min(_SMALLEST_USEFUL_CROP, options.max_crop or _SMALLEST_USEFUL_CROP)
    pick = tried(search, replace(options, min_crop=least, prefer="batch"))
    if not (pick and pick.crop):
        return
    cost = "That changes what the model learns." if editor.trains else "The input gets smaller."
    if not editor.trains and editor.crop.is_an_example:
        cost += f" {TILES}"
    yield Offer([replace(options, min_crop=pick.crop)], cost)


def _for_rcnn(predictor: Predictor, would: str) -> Iterator[str]:
    for values in rcnn_settings(predictor):
        words = " ".join(f"{key} {value}" for key, value in values.items())
        hint = (
            f"It {would} fit if you add this to py-faster-rcnn's command, which changes the "
            f"results: `--set {words}`"
        )
        followed = _configured(predictor, values).predictor
        if not followed.fits(followed.editor.current):
            hint += ". The net needs edits too: put the same in the file of --config, and fit again"
        yield hint


def rcnn_settings(predictor: Predictor) -> list[Values]:
    """Each is enough by itself: fewer images, smaller ones, fewer regions, or else all at once."""
    used = forks.faster_rcnn.settings_used(predictor.editor.graphs[0].rules)
    images, sizes, regions = (
        [
            {key: value}
            for key, (least, step) in kind.items()
            for value in range(least, used.get(key, 0), step)
        ]
        for kind in (_IMAGES, _SIZES, _REGIONS)
    )
    each_alone = (_last_that_fits(predictor, kind) for kind in (images, sizes, regions))
    if found := list(filter(None, each_alone)):
        return found
    fewest = {key: value for each in (*images[:1], *regions[:1]) for key, value in each.items()}
    lean = fewest and _last_that_fits(predictor, [{**size, **fewest} for size in sizes or [{}]])
    if not lean:
        return []
    # At that size, there may be room for more regions again, or for all of them.
    rest = {key: value for key, value in lean.items() if key not in _REGIONS}
    return [_last_that_fits(predictor, [{**rest, **more} for more in (*regions, {})]) or lean]


def _last_that_fits(predictor: Predictor, rising: Sequence[Values]) -> Values | None:
    def fits(values: Values) -> bool | None:
        try:
            return _configured(predictor, values).has_room_for()
        except NetError:
            return None

    return last_that(fits, rising)


def _configured(predictor: Predictor, values: Values) -> Search:
    model, target = predictor.editor.asked.original, predictor.target
    editor = Editor(replace(model, config={**model.config, **values}), target.options)
    return Search(Predictor(editor, target), Choices(editor, target))
