"""`set`: the linked edits for values that the user chose."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from typing import Callable, Iterable

from protofit.edit import Editor, Settings, make_asked_edits, write_given_size
from protofit.edit.batches import require_one_size
from protofit.edit.crop import Cropping
from protofit.edit.proportions import LONGEST_GAP, Sides
from protofit.errors import EditError, NetError, OptionError
from protofit.files import Input, load
from protofit.layers import rules_of
from protofit.machine import Target, find_target
from protofit.memory import Profile
from protofit.memory.pretrained import require_loadable
from protofit.model import Model
from protofit.options import Cards, Engine, Options, PathLike, Tests
from protofit.plan.plan import Plan, make_plan
from protofit.plan.predictor import Predictor
from protofit.sizes import Size
from protofit.wording import misuse, refusals


def set_values(
    model: Model | Input,
    *,
    batch_size: int | None = None,
    test_batch_size: int | None = None,
    crop_size: int | tuple[int, int] | str | None = None,
    effective_batch: int | None = None,
    gpu: Cards | None = None,
    trained_on: int | None = None,
    tests: Tests | None = None,
    freeze_to: str | None = None,
    weights: PathLike | None = None,
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    overhead: Size | None = None,
    caffe: PathLike | None = None,
) -> Plan:
    """Set these values and whatever must change with them, or raise EditError."""
    model = load(model)
    options = Options.of(locals(), model.root)
    target, crop, weights = (
        find_target(options, model, "estimate"),
        options.crop_size,
        options.weights,
    )

    def editor_at(sides: Sides | None) -> Editor:
        start = make_asked_edits(
            target.reading(model),
            tests=options.tests,
            freeze_to=options.freeze_to,
            weights=options.weights,
            sides=sides,
        )
        if isinstance(crop, int) and model.mode == "inference" and model.data_shapes and not sides:
            start = write_given_size(start.model, keeps_weights=False)
        return Editor(
            start, target.gpu, options.trained_on, options.effective_batch, options.weights
        )

    editor = editor_at(crop if isinstance(crop, tuple) else None)
    if isinstance(crop, int) and crop == editor.crop.size and editor.crop.would_cut:
        editor = editor_at((crop, crop))
    settings = editor.settings(_batches(editor, options.batch_size, options.test_batch_size))
    if isinstance(crop, int):
        _require_crop(editor.crop, crop)
        settings = replace(settings, crop_size=crop)
    if weights:
        require_loadable(editor.crop.graph_at(settings.crop_size), weights)
    _require_what_caffe_accepts(editor, settings, target)
    predictor = Predictor(editor, target)
    predictor.estimate(editor.current)  # A fault that the net has already is not the edit's.
    try:
        return make_plan(predictor, settings)
    except NetError as error:
        working = _batches_that_work(predictor, settings.batch_size)
        message = refusals.breaks_the_net(error, settings.batch_size, working)
        raise EditError(message, error.location) from None


def _batches_that_work(predictor: Predictor, size: int | None) -> list[int]:
    """The nearest on each side of `size`. Empty if the batch is not at fault."""
    editor = predictor.editor
    if not size or size == editor.current.batch_size:
        return []
    allowed = editor.allowed_batches(0) if editor.trains else range(1, size + LONGEST_GAP)
    place = bisect_left(allowed, size)
    below, above = allowed[:place][::-1], allowed[place:]

    def works(batch: int) -> bool:
        return predictor.may_accept(editor.settings({0: batch}))

    found = _first_of_each(works, below[:LONGEST_GAP], above[:LONGEST_GAP])
    return [] if size in found else found


def _first_of_each(works: Callable[[int], bool], *sides: Iterable[int]) -> list[int]:
    return [each for side in sides for each in islice(filter(works, side), 1)]


def _require_what_caffe_accepts(editor: Editor, settings: Settings, target: Target) -> None:
    current = editor.current
    model = editor.model.previewed(
        editor.crop.edits(settings.crop_size) if settings.crop_size else []
    )
    for net, old, new in zip(model.nets, current.batch_sizes, settings.batch_sizes):
        try:
            require_one_size(rules_of(model, net), Fraction(new or 1, old or 1))
        except NetError as error:
            raise EditError(error.message, error.location) from None
    if editor.solver and settings.iter_size > current.iter_size and not target.has_iter_size:
        effective = (settings.batch_size or 1) * editor.sharing.batches_after
        whole = None if editor.samples(0) == current.batch_size else editor.samples(0)
        raise EditError(refusals.lacks_iter_size(effective, whole))


def _batches(editor: Editor, batch: int | None, test_batch: int | None) -> dict[int, int]:
    if not editor.trains:
        if batch and test_batch and batch != test_batch:
            raise OptionError(misuse.ONE_BATCH)
        size = batch or test_batch
        if size and editor.current.batch_size is None:
            inputs = (rule.top[0] for rule in editor.graphs[0].data_rules[:1])
            if any(top.shape[:1] == (size,) for top in inputs):
                return {}  # It cannot be edited, but has that batch already.
            raise editor.no_batch(0)
        return {0: size} if size else {}
    if batch and editor.current.batch_size is None:
        raise editor.no_batch(0)
    size = batch or editor.current.batch_size
    if size and not batch and editor.effective < editor.current_effective:
        size = max((each for each in editor.allowed_batches(0) if each <= size), default=size)
    if size:
        _require_training_batch(editor, size)
    batches = {0: size} if size else {}
    if test_batch:
        batches.update(_test_batches(editor, test_batch, size))
    return batches


def _require_training_batch(editor: Editor, size: int) -> None:
    allowed = editor.allowed_batches(0)
    if size in allowed:
        return
    if editor.samples(0) % size == 0:
        raise EditError(refusals.uneven_batch(size, allowed, is_shared=len(editor.groups[0]) > 1))
    cards = editor.sharing.batches_after
    multiple = size * max(1, round(editor.samples(0) / size)) * cards
    raise EditError(refusals.no_divisor(size, allowed, editor.effective, cards, multiple))


def _test_batches(editor: Editor, size: int, training_batch: int | None) -> dict[int, int]:
    if len(editor.graphs) == 1:
        raise EditError(refusals.NO_TEST_NET)
    sizes = editor.settings({0: training_batch} if training_batch else {}).batch_sizes
    for net in editor.groups[0][1:]:
        shared = [layer for layer in editor.batches[0].slots if layer in editor.batches[net].slots]
        if shared and size != sizes[net]:
            raise EditError(refusals.holds_both_batches(shared[0]), shared[0].location)
    groups = list(editor.groups)[1:]
    for group in groups:
        allowed = editor.allowed_batches(group)
        if not allowed:
            raise editor.no_batch(group)
        if size in allowed:
            continue
        samples, is_shared = editor.samples(group), len(editor.groups[group]) > 1
        if samples % size:
            raise EditError(refusals.no_test_divisor(size, allowed, samples, bool(editor.solver)))
        raise EditError(refusals.uneven_batch(size, allowed, is_shared, is_test=True))
    return dict.fromkeys(groups, size)


def _require_crop(crop: Cropping, size: int) -> None:
    if size == crop.size:
        return
    if crop.obstacle:
        raise crop.obstacle
    try:
        crop.edits(size)
    except NetError as error:

        def accepts(other: int) -> bool:
            return crop.accepts((other, other) if other == crop.size and crop.would_cut else other)

        current = crop.size or size
        below = range(min(size - 1, crop.largest or size), 0, -1)[: 8 * LONGEST_GAP]
        above = range(size + 1, min(max(size, current) + LONGEST_GAP, crop.largest) + 1)
        accepted = _first_of_each(accepts, below, above)
        raise EditError(refusals.crop_not_accepted(size, error, accepted), error.location) from None
    if crop.weights and (lost := crop.weights_effect(size)):
        raise EditError(refusals.crop_loses_weights(lost))
