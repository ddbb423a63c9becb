"""`set`: the linked edits for values that the user chose."""

from __future__ import annotations

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import Callable, Iterable, Sequence

from protofit.edit import Editor, Settings
from protofit.edit.batches import require_one_size
from protofit.edit.crop import Cropping
from protofit.edit.resizing import LONGEST_GAP
from protofit.edit.siblings import load_all
from protofit.errors import EditError, NetError, OptionError
from protofit.files import Input
from protofit.layers import rules_of
from protofit.machine import Target, find_target
from protofit.memory import Profile
from protofit.model import Model
from protofit.options import Cards, Engine, Options, PathLike, Tests
from protofit.plan.choices import Choices
from protofit.plan.estimating import need_at_best
from protofit.plan.plan import Plan, make_plan, merged, require_what_it_needs
from protofit.plan.predictor import Predictor
from protofit.sizes import Size


def set_values(
    model: Model | Input | Sequence[Model | Input],
    *,
    batch_size: int | None = None,
    test_batch_size: int | None = None,
    crop_size: int | tuple[int, int] | str | None = None,
    effective_batch: int | None = None,
    gpu: Cards | None = None,
    trained_on: int | None = None,
    tests: Tests | None = None,
    freeze_to: str | None = None,
    freeze_norm: bool = False,
    fold: bool = False,
    weights: PathLike | None = None,
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    overhead: Size | None = None,
    caffe: PathLike | None = None,
) -> Plan:
    """Set these values and whatever must change with them, or raise EditError."""
    models = load_all(model)
    target = find_target(Options.of(locals(), models[0].root), models[0], "estimate")
    try:
        return _set_all(models, target)
    except _NoDivisor as error:
        raise EditError(error.message + _what_allows_it(models, target, error.effective)) from None


class _NoDivisor(EditError):
    effective = 0  # The nearest effective batch that the batch does divide.


def _what_allows_it(models: Sequence[Model], target: Target, effective: int) -> str:
    ways: tuple[Tests | None, ...] = (target.options.tests, "skip")
    for tests in ways:
        options = replace(target.options, effective_batch=effective, tests=tests)
        with suppress(EditError, OptionError):
            _set_all(models, target.with_options(options))
            cost = "" if tests == target.options.tests else ", with no tests during training"
            return f"; {' '.join(options.words(target.options))} allows it all the same{cost}"
    return ""


def _set_all(models: Sequence[Model], target: Target) -> Plan:
    """A test batch is for those of the solvers that have tests."""
    untested = target
    if any(len(model.nets) > 1 for model in models):
        untested = target.with_options(replace(target.options, test_batch_size=None))
    targets = (target if len(model.nets) > 1 else untested for model in models)
    return merged([_set(it.reading(model), it) for model, it in zip(models, targets)])


def _set(model: Model, target: Target) -> Plan:
    options, crop = target.options, target.options.crop_size
    editor = Editor(model, options)
    if isinstance(crop, int) and crop == editor.crop.size and editor.crop.would_cut:
        editor = Editor(model, replace(options, crop_size=(crop, crop)))
    settings = editor.settings(_batches(editor, options.batch_size, options.test_batch_size))
    if isinstance(crop, int):
        _require_crop(editor.crop, crop)
        settings = replace(settings, crop_size=crop)
    require_what_it_needs(editor, editor.crop.graph_at(settings.crop_size), target)
    _require_what_caffe_accepts(editor, settings, target)
    predictor = Predictor(editor, target)
    predictor.estimate(editor.current)  # A fault that the net has already is not the edit's.
    try:
        plan = make_plan(predictor, settings)
    except NetError as error:
        message, size = f"this edit would break the net: {error.message}", settings.batch_size
        if size and (working := _batches_that_work(Choices(editor, target), editor, size)):
            message += f". The nearest batches that work: {_nearest(size, working)}"
        raise EditError(message, error.location) from None

    at_best = need_at_best(predictor.estimate(settings), target)
    return replace(plan, warnings=(*plan.warnings, *at_best))


def _batches_that_work(choices: Choices, editor: Editor, size: int) -> list[int]:
    """The nearest on each side of `size`. Empty if the batch is not at fault."""
    if size == editor.current.batch_size:
        return []
    allowed = editor.allowed_batches(0) if editor.trains else range(1, size + LONGEST_GAP)
    place = bisect_left(allowed, size)
    below, above = allowed[:place][::-1], allowed[place:]
    works = partial(choices.accepts, 0)
    found = _first_of_each(works, below[:LONGEST_GAP], above[:LONGEST_GAP])
    return [] if size in found else found


def _first_of_each(works: Callable[[int], bool], *sides: Iterable[int]) -> list[int]:
    return [each for side in sides for each in islice(filter(works, side), 1)]


def _nearest(wanted: int, allowed: Sequence[int]) -> str:
    """The allowed values on either side of `wanted`."""
    below = max((value for value in allowed if value < wanted), default=None)
    above = min((value for value in allowed if value > wanted), default=None)
    return " and ".join(str(value) for value in (below, above) if value is not None) or "none"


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
        message = (
            f"this Caffe has no iter_size, and would refuse the solver. --effective-batch "
            f"{effective}, which changes training, does without it"
        )
        if editor.samples(0) != current.batch_size:
            message += f", and so does --batch-size {editor.samples(0)}"
        raise EditError(message)


def _batches(editor: Editor, batch: int | None, test_batch: int | None) -> dict[int, int]:
    if not editor.trains:
        if batch and test_batch and batch != test_batch:
            raise OptionError(
                "this net has one batch, so --batch-size and --test-batch-size cannot differ"
            )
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
    if batch and editor.model.is_digits:  # Its one field sets both batches.
        batches = dict.fromkeys(editor.places, batch)
    if test_batch:
        batches.update(_test_batches(editor, test_batch, size))
    return batches


def _require_training_batch(editor: Editor, size: int) -> None:
    allowed = editor.allowed_batches(0)
    if size in allowed:
        return
    if editor.samples(0) % size == 0:
        raise _uneven(editor, 0, size)
    cards = editor.sharing.batches_after
    shared = f" on {cards} cards" if cards > 1 else ""
    error = _NoDivisor(
        f"a batch of {size} does not divide the effective batch of {editor.effective}{shared}, so "
        f"training would change. The nearest that do are {_nearest(size, allowed)}"
    )
    error.effective = size * max(1, round(editor.samples(0) / size)) * cards
    raise error


def _uneven(editor: Editor, group: int, size: int) -> EditError:
    is_shared = len(editor.groups[group]) > 1
    other = "the samples scored by a test net that shares its batch" if is_shared else "the cards"
    return EditError(
        f"a {'test batch' if group else 'batch'} of {size} does not go evenly with {other}; the "
        f"nearest that do are {_nearest(size, editor.allowed_batches(group))}"
    )


def _test_batches(editor: Editor, size: int, training_batch: int | None) -> dict[int, int]:
    if len(editor.graphs) == 1:
        raise EditError("there is no test net, so there is no test batch to set")
    sizes = editor.settings({0: training_batch} if training_batch else {}).batch_sizes
    for net in editor.groups[0][1:]:
        shared = [layer for layer in editor.batches[0].slots if layer in editor.batches[net].slots]
        if shared and size != sizes[net]:
            raise EditError(
                f"{shared[0]} holds the batch of both the training and the test net, so "
                "--batch-size sets both",
                shared[0].location,
            )
    groups = list(editor.groups)[1:]
    for group in groups:
        allowed = editor.allowed_batches(group)
        if not allowed:
            raise editor.no_batch(group)
        if size in allowed:
            continue
        samples = editor.samples(group)
        if samples % size:
            what = f"the {samples} samples that a test scores" if editor.solver else samples
            raise EditError(
                f"a test batch of {size} does not divide {what}; the nearest that do are "
                f"{_nearest(size, allowed)}"
            )
        raise _uneven(editor, group, size)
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
        raise EditError(
            f"the net does not accept a crop of {size}: {error.message}. The nearest that it "
            f"accepts: {_nearest(size, accepted)}",
            error.location,
        ) from None
    if crop.model.weights and (lost := crop.weights_notice(size)):
        raise EditError(f"{lost.message}, or leave out --weights")
