"""Why `fit` or `set` refuses a batch, a size or a frozen part, and what would work."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Iterable, Sequence

from protofit.errors import ProtofitError
from protofit.layers import INT_MAX, Rule, show
from protofit.model import Layer, Shape
from protofit.notices import Notice, listed

NOTHING_TO_WRITE = "the model does not fit, so there is nothing to write"


def only_data_layers(file: Path) -> str:
    return f"{file} has only data layers, so there is nothing to fit; `set` can edit it"


def breaks_the_net(fault: ProtofitError, batch: int | None, working: Sequence[int]) -> str:
    message = f"this edit would break the net: {fault.message}"
    if batch and working:
        message += f". The nearest batches that work: {_nearest(batch, working)}"
    return message


def in_an_idle_net(fault: ProtofitError, phase: str, stages: Iterable[str]) -> str:
    name = f"the {phase.upper()} phase" + "".join(f", stage '{stage}'" for stage in stages)
    return f"{fault.message} (in {name}, which is in the file but is not run here)"


def growth_not_counted(rule: Rule, is_crop: bool, unverified: str, was_asked: bool) -> str:
    """`was_asked` if Caffe has already been asked for the shapes of the Python layers."""
    option, value = ("crop", "--crop-size") if is_crop else ("batch", "--batch-size")
    if rule.is_written_out:
        cure = "Give the input's real size with --data-shape C,H,W"
    elif rule.python_module and was_asked:
        cure = "Caffe did not show its shapes: `fit` without that option says why"
    elif rule.python_module:
        cure = "Let `fit` learn its shapes: give any Caffe with --caffe, and no --no-verify"
    else:
        cure = "Run `fit` where Caffe can test-run the model"
    return (
        f"--max-{option} cannot tell how much fits: {rule.layer} cannot be counted, and "
        f"{unverified}. {cure}. Or choose yourself, with `protofit set {value} N`"
    )


def _nearest(wanted: int, allowed: Iterable[int]) -> str:
    """The allowed values on either side of `wanted`."""
    values = list(allowed)
    below = max((value for value in values if value < wanted), default=None)
    above = min((value for value in values if value > wanted), default=None)
    return " and ".join(str(value) for value in (below, above) if value is not None) or "none"


# A batch that the solver or the cards rule out.

NO_TEST_NET = "there is no test net, so there is no test batch to set"
COUNTS_TOO_LARGE = f"iter_size and test_iter cannot pass {INT_MAX:,}"


def not_shared_equally(effective: int, cards: int) -> str:
    return (
        f"an effective batch of {effective} cannot be shared equally by {cards} cards; choose "
        "another with --effective-batch"
    )


def uneven_batch(size: int, allowed: Iterable[int], is_shared: bool, is_test: bool = False) -> str:
    other = "the samples scored by a test net that shares its batch" if is_shared else "the cards"
    return (
        f"a {'test ' * is_test}batch of {size} does not go evenly with {other}; the nearest that "
        f"do are {_nearest(size, allowed)}"
    )


def no_divisor(size: int, allowed: Iterable[int], effective: int, cards: int, multiple: int) -> str:
    return (
        f"a batch of {size} does not divide the effective batch of {effective}"
        f"{f' on {cards} cards' * (cards > 1)}, so training would change. The nearest that do are "
        f"{_nearest(size, allowed)}; --effective-batch {multiple} allows it all the same"
    )


def no_test_divisor(size: int, allowed: Iterable[int], samples: int, has_solver: bool) -> str:
    what = f"the {samples} samples that a test scores" if has_solver else samples
    return (
        f"a test batch of {size} does not divide {what}; the nearest that do are "
        f"{_nearest(size, allowed)}"
    )


def lacks_iter_size(effective: int, whole_batch: int | None) -> str:
    keeping = f", and so does --batch-size {whole_batch}" * bool(whole_batch)
    return (
        f"this Caffe has no iter_size, and would refuse the solver. --effective-batch {effective}, "
        f"which changes training, does without it{keeping}"
    )


# A batch that a layer rules out.

NO_BATCH = "this net has no batch that could be changed"


def empty_batch(layer: Layer) -> str:
    return f"{layer} has a batch of 0; write a real batch there first"


def holds_both_batches(layer: Layer) -> str:
    return (
        f"{layer} holds the batch of both the training and the test net, so --batch-size sets both"
    )


def no_whole_number(layer: Layer, value: int, old: int | None, new: Fraction) -> str:
    return (
        f"{layer} has {value} where the batch is {old}, and at a batch of {new} that is no whole "
        "number"
    )


def cuts_a_group(layer: Layer, groups: int | Fraction, old: int | None, new: Fraction) -> str:
    return (
        f"{layer} makes {groups} group(s) of a batch of {old}, and a batch of {new} would cut "
        "through a group"
    )


def mixed_sizes(layer: Layer, batch: int, takes_new_size: bool) -> str:
    resizing = ", or with new_height and new_width" * takes_new_size
    return (
        f"{layer} reads images of several sizes, and Caffe stops at the first batch that mixes "
        f"them. Keep its batch of {batch}, or give the images one size with --crop-size{resizing}"
    )


def batch_not_checked(layer: Layer) -> str:
    return (
        f"{layer} may work only at the current batch, and the shape of '{layer.bottoms[0]}' is not "
        "known; give it with --data-shape"
    )


def batch_in_one_net(layer: Layer) -> str:
    return (
        f"{layer} has a number that is the batch in one net but not in another; give each phase or "
        "stage a layer of its own"
    )


def weights_follow_the_batch(layer: Layer) -> str:
    return (
        f"{layer} has weights whose shape depends on the batch, so another batch would be another "
        "model"
    )


# A crop or a size. The first three end a sentence that starts with the layer's name.

ONLY_SQUARES = "can only give squares"


def no_size_left(size: int) -> str:
    return f"would be left with a size of {size}"


def some_images_too_small(crop: Shape, side: int) -> str:
    return f"cannot cut {show(crop)} out of all its images: some have a side of {side}"


def no_size_to_change(layer: Layer) -> str:
    return f"{layer} has no crop or size in the files that could be changed"


def may_have_to_line_up(layer: Layer) -> str:
    return f"{layer} may have to line up with the images; give both shapes with --data-shape"


def random_crops_apart(one: Layer, other: Layer) -> str:
    return (
        f"{one} and {other} would each crop at a random place of their own, so their maps (an "
        "image and its label map, say) would no longer line up; store smaller samples instead"
    )


def size_is_tied(blob: str) -> str:
    return f"'{blob}' cannot have another size than the other inputs"


def crop_not_accepted(size: int, fault: ProtofitError, accepted: Iterable[int]) -> str:
    return (
        f"the net does not accept a crop of {size}: {fault.message}. The nearest that it accepts: "
        f"{_nearest(size, accepted)}"
    )


def size_not_accepted(sides: Shape, fault: ProtofitError) -> str:
    return f"the net does not accept a size of {show(sides)}: {fault.message}"


def nearest_size(shape: Shape, by_data_shape: bool, by_fit: bool) -> str:
    """Follows `size_not_accepted`. `shape` is that of one sample."""
    ways = [f"--data-shape {','.join(map(str, shape))}"] * by_data_shape
    ways += [f"`protofit fit` with a --min-crop of {min(shape[-2:])} or less"] * by_fit
    cure = f": use {', or '.join(ways)}" * bool(ways)
    return f". The nearest below it is {show(shape[-2:])}{cure}"


def size_is_written_elsewhere(fault: ProtofitError, sides: Shape, by_fit: bool) -> str:
    return (
        f"{fault.message}. Other layers have the input's old size written in them, and "
        f"--data-shape alone leaves those. `protofit set --crop-size {sides[0]}x{sides[1]}` "
        f"changes them too{', and so does `protofit fit` with --min-crop N' * by_fit}"
    )


def given_size_loses_weights(given: Shape, written: Shape, names: Sequence[str]) -> str:
    return (
        f"at a size of {show(given)}, {_would_not_load(names)}. They are for {show(written)}, so "
        "leave out --data-shape, or name weights for the new size with --weights"
    )


def crop_loses_weights(lost: Notice) -> str:
    return f"{lost.message}, or leave out --weights"


def no_crop_left(
    limit: int, current: int, nearest: int, uncounted: Layer | None, lost: Sequence[str]
) -> str:
    why = _would_not_load(lost) if lost else "the net accepts no size near it"
    if uncounted:
        why = f"the shapes of {uncounted} are not known there"
    return (
        f"--{'min' if limit > current else 'max'}-crop {limit} leaves no crop: {why}. The nearest "
        f"crop that works is {nearest}"
    )


def _would_not_load(names: Sequence[str]) -> str:
    return f"the trained weights of {listed(map(repr, names))} would not load"


# Freezing.


def weights_not_known(layer: Layer) -> str:
    return (
        f"the weights of {layer} are not known, so it cannot be frozen; give the input's size with "
        "--data-shape"
    )


def shares_with_the_head(layer: Layer, weights: str, last: str) -> str:
    return (
        f"{layer} shares the weights '{weights}' with a layer after '{last}'; give --freeze-to a "
        "layer after both"
    )


def nothing_would_learn(last: str) -> str:
    return f"no layer after '{last}' has weights, so nothing would learn"
