"""Every sentence about an estimate or a plan. The rest of `plan` and `edit` gives only facts."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from protofit.edit import Effect, Settings
from protofit.edit.learning import STEADY_STATISTICS
from protofit.errors import Notice, ProtofitError
from protofit.layers import show
from protofit.memory import Estimate, Profile
from protofit.memory.caveats import listed
from protofit.model import Change, Layer
from protofit.sizes import MIB, format_size

BUILDS = {"caffe": "without cuDNN", "cudnn": "with cuDNN"}
NO_SQUEEZE_HINT = ". --no-squeeze forbids this"

_OTHER_BUILDS = {"cudnn": "a cuDNN build of Caffe", "caffe": "a Caffe built without cuDNN"}
_BASES = {
    "calibrated": "measured on this machine",
    "measured": "measured on another machine",
    "fitted": "fitted to figures measured on other machines",
    "reported": "only reported by users, and not measured",
}
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


class Advice(NamedTuple):
    kind: str
    facts: Mapping[str, object]
    is_unsure: bool = False

    @property
    def is_an_aside(self) -> bool:
        """Whether it asks nothing of the user."""
        return self.kind in ("card", "fixed_costs")


def tip(kind: str, **facts: object) -> Advice:
    return Advice(kind, facts)


def notice(effect: Effect) -> Notice:
    """A code without a sentence here is a layer's own, and comes with its reason."""
    return Notice(effect.code, _WARNINGS.get(effect.code, _layers_reason)(**effect.facts))


def advice(tip: Advice) -> str:
    text = _ADVICE[tip.kind](**tip.facts)
    return text.replace(" would ", " may ", 1) if tip.is_unsure else text


def printable(text: str) -> str:
    """`text` with terminal codes spelled out."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0])[1:-1], text)


def conditions(estimate: Estimate) -> str:
    """What the figures hold for."""
    if estimate.profile is None:
        return "on the CPU"
    return f"{BUILDS[estimate.engine]}, profile {estimate.profile.name}"


def batches(estimate: Estimate) -> str:
    """Those that the files hold, which may be none."""
    first, *others = (net.batch_size for net in estimate.nets)
    tests = ", ".join(str(size or "?") for size in others)
    return ", ".join([f"batch {first}"] * bool(first) + [f"test {tests}"] * any(others))


def at_its_batches(estimate: Estimate) -> str:
    return f", at {named}" if (named := batches(estimate)) else ""


def batch_sizes(settings: Settings) -> str:
    return " / ".join(str(size or "?") for size in settings.batch_sizes)


def changes(made: Iterable[Change]) -> str:
    """In one line, however many layers get the same."""
    counts = Counter(
        f"{each.field} {each.new}" if each.old is None else f"{each.field} {each.old} to {each.new}"
        for each in made
    )
    return ", ".join(text + f" ({count} times)" * (count > 1) for text, count in counts.items())


def profile(used: Profile) -> str:
    return f"{used.name}, {_BASES[used.basis]}"


def nearest(wanted: int, allowed: Iterable[int]) -> str:
    """The allowed values on either side of `wanted`."""
    values = list(allowed)
    below = max((value for value in values if value < wanted), default=None)
    above = min((value for value in values if value > wanted), default=None)
    return " and ".join(str(value) for value in (below, above) if value is not None) or "none"


def _named(layers: Sequence[Layer]) -> str:
    if len(layers) == 1:
        return str(layers[0])
    names = listed(f"'{layer.name}'" for layer in layers)
    return f"each of the {listed(layer.type for layer in layers)} layers {names}"


def _at(settings: Settings) -> str:
    batch = f", at {_a_batch(settings)}" if settings.batch_size else ""
    return batch or ", with engine: CAFFE" * bool(settings.plain_layers)


def _a_batch(settings: Settings) -> str:
    return f"a batch of {settings.batch_size or 1}" + " with engine: CAFFE" * bool(
        settings.plain_layers
    )


def _layers_reason(layers: Sequence[Layer], reason: str) -> str:
    return f"{_named(layers)} {reason}"


def _several_cards(cards: int | None, divided: bool) -> str:
    if cards is None:
        return "under NVCaffe each card now runs another share of the batch"
    if divided:
        return f"NVCaffe divides each batch among the {cards} cards, and the figures are for one"
    return (
        f"the solver lists {cards} cards, and the figures are for each of them; --gpu 0 moves the "
        "recipe to one"
    )


def _solver_factors(iter_size: int | None, test_iters: Sequence[Fraction]) -> str:
    if iter_size is None:
        return f"to score as many samples, multiply test_iter (or -iterations) by {test_iters[0]}"
    factors = [f"iter_size (and clip_gradients, if it is set) by {iter_size}"] * (iter_size != 1)
    factors += (f"test_iter by {count}" for count in test_iters)
    return f"no solver was given: in yours, multiply {' and '.join(factors)}"


def _effective_batch(old: int, new: int, base_lr: float | None, max_iter: int | None) -> str:
    ratio = new / old
    rate = f" to {base_lr * ratio:.3g}" if base_lr else ""
    steps = f" (max_iter to {round(max_iter / ratio)})" if max_iter else ""
    return (
        f"the effective batch goes from {old} to {new}, which changes training. A common start is "
        f"to multiply base_lr by {ratio:.3g}{rate}, and to divide max_iter and the steps of the "
        f"schedule by the same{steps}, so that as many samples are seen. They are left as they are"
    )


def _weights_reshaped(
    size: int | tuple[int, int], names: Sequence[str], file: Path | None, kept: tuple[int, int]
) -> str:
    quoted = listed(f"'{name}'" for name in names)
    renamed = listed(
        f"'{name}' to '{name}_{size if isinstance(size, int) else size[0]}'" for name in names
    )
    return (
        f"at a crop of {_size(size)}, the weights of {quoted} have another shape, so Caffe will "
        f"not load {file or 'a .caffemodel trained at the old size'}. Crops from {kept[0]} to "
        f"{kept[1]} keep them. To load the other layers and train these from the start, rename "
        f"{renamed}"
    )


def _reshaped_by_a_given_size(
    given: tuple[int, int], written: tuple[int, int], names: Sequence[str], set_keeps_them: bool
) -> str:
    return (
        f"at the {show(given)} of --data-shape, the weights of {listed(map(repr, names))} have "
        f"another shape, so Caffe will not load a .caffemodel trained at {show(written)}. "
    ) + (
        f"`protofit set --crop-size {given[0]}x{given[1]}` changes the other layers too, and keeps "
        "the weights. So does `protofit fit` with --min-crop N"
        if set_keeps_them
        else f"To use that file, resize the images to {show(written)}"
    )


def _crop_impossible(
    obstacle: ProtofitError | None = None,
    uncounted: Layer | None = None,
    left_behind: Sequence[str] = (),
) -> str:
    if uncounted:
        return (
            f"the size cannot go further: Caffe showed the shapes of {uncounted}, but they do not "
            "hold for other sizes. To try one, write it with `protofit set --crop-size N`, and "
            "fit that file"
        )
    if left_behind:
        return (
            f"the size of {listed(map(repr, left_behind))} cannot change: --min-crop and "
            "--max-crop change only the first input, and those that must follow it"
        )
    if obstacle:
        return f"the crop cannot change: {obstacle.message}"
    return "the crop cannot change until the images' size is known: give --data-shape"


def _host_memory(estimate: Estimate, ram: int) -> str:
    text = (
        f"Caffe will hold {format_size(estimate.host_bytes)} in RAM, and this machine has "
        f"{format_size(ram)}"
    )
    file, size = estimate.largest_hdf5 or ("", 0)
    if size * 4 > estimate.host_bytes:
        text += (
            f". It loads {file} whole, as {format_size(size)} of floats, whatever the batch; "
            "`protofit split-hdf5` cuts it into parts"
        )
    return text


def _squeezed_engine(settings: Settings, saved: int) -> str:
    count = len(settings.plain_layers)
    return (
        f"engine: CAFFE in {count} layer{'s' * (count != 1)} saves {format_size(saved)}. Results "
        "change only by rounding, and the speed may go up or down" + NO_SQUEEZE_HINT
    )


def _tests_skipped(net: Path | None, program: Sequence[str], options: Sequence[str]) -> str:
    if net is None:
        return "a test net was written inside the solver, so only the old solver can run it"
    words = [*program, "test", "--model", str(net), "--weights", "SNAPSHOT.caffemodel", *options]
    return f"training no longer runs the tests. To score a snapshot: `{shlex.join(words)}`"


def _steady_batch(freeze_to: str, tests: int | None, crop: bool, engine: str | None) -> str:
    ways = [f"--freeze-to {shlex.quote(freeze_to)}, if you fine-tune"]
    ways += [f"--tests skip, which frees {format_size(tests or 0)}"] * bool(tests)
    ways += ["--prefer crop with --min-crop N"] * crop
    ways += [f"{_OTHER_BUILDS[engine]}, which needs less"] if engine else []
    return f"For steadier BatchNorm, try {'; or '.join(ways)}."


def _size(size: int | tuple[int, int]) -> str:
    return str(size) if isinstance(size, int) else show(size)


def _fixed_costs(least: Estimate) -> str:
    fixed = {
        "weights": least.parts["weights"],
        "their gradients": least.parts["gradients"],
        "solver history": least.parts["history"],
        "overhead": least.overhead_bytes,
    }
    sizes = ", ".join(f"{name} {format_size(size)}" for name, size in fixed.items() if size)
    return f"What does not shrink with the batch: {sizes or 'nothing'}."


def _card(gib: int | None, largest: int, exact: bool) -> str:
    if gib is None:
        return f"Unchanged, it would not run on any common card, up to {largest} GiB."
    verb = "run on a card of" if exact else "need a card of at least"
    return f"Unchanged, it would {verb} {gib} GiB."


_TILES = "Cut a larger image into tiles that overlap, and run them one by one."
_WITHOUT_ITER_SIZE = "--effective-batch {} does without it, but changes training"

_WARNINGS: Mapping[str, Callable[..., str]] = {
    "assumed_profile": lambda other, need: (
        f"the card is not known. With CUDA 12 or newer (--profile {other.name}) this needs "
        f"{format_size(need)}"
    ),
    "frozen": lambda layer, has_weights: (
        f"the layers up to '{layer}' no longer learn"
        + ("" if has_weights else ". They need trained weights, so train with --weights FILE")
    ),
    "weights_missing": lambda file, layers: (
        f"{_named(layers)} is frozen and is not in {file}, so it never gets trained weights"
        if layers
        else f"no layer of this net is in {file}, so Caffe loads nothing from it"
    ),
    "test_coverage": lambda scored, stored, right: (
        f"a test scores {scored:,} samples, but its data has {stored:,}, so it "
        + ("leaves some out" if scored < stored else "scores each several times")
        + f". To go through it once, set test_iter: {right}"
    ),
    "tests_skipped": _tests_skipped,
    "host_memory": _host_memory,
    "several_cards": _several_cards,
    # The batch.
    "small_batch_norm": lambda batch: (
        f"live batch statistics are noisy under {STEADY_STATISTICS} samples, and the batch is now "
        f"{batch}"
    ),
    "loss_weight": lambda layers: (
        f"{_named(layers)} gives a loss that is a sum over the batch, so its loss_weight is scaled"
    ),
    "results_depend_on_batch": lambda layers, reason: (
        f"scores and outputs change with the batch: {_named(layers)} {reason}"
    ),
    "solver_factors": _solver_factors,
    "effective_batch": _effective_batch,
    "no_iter_size": lambda caffe, effective: (
        f"{caffe} has no iter_size and will refuse this solver; "
        + _WITHOUT_ITER_SIZE.format(effective)
    ),
    "old_dialect": lambda dialect, effective: (
        f"this is a {dialect} net, so its Caffe may be too old for iter_size; "
        + _WITHOUT_ITER_SIZE.format(effective)
    ),
    "fed_by_script": lambda passes: (
        f"a script fills this net's input, and must now fill it again for each of the {passes} "
        "passes of a step"
    ),
    # The crop.
    "crop_cuts": lambda size: (
        f"a crop cuts a window and does not resize: the net now sees "
        f"{show(size if isinstance(size, tuple) else (size, size))} "
        "of each image, at the same scale"
    ),
    "resized": lambda old, new: f"the input's size goes from {old} to {_size(new)}",
    "scales_differ": lambda layer: (
        f"one net cuts its images and another resizes them ({layer}), so training and testing now "
        "see things at different scales"
    ),
    "output_size": lambda blob, size: (
        f"'{blob}' had the input's height and width, and at {_size(size)} it no longer has"
    ),
    "crop_unchecked": lambda: (
        "some shapes are unknown, so the new size could not be followed and checked through every "
        "layer"
    ),
    "deploy_kept": lambda file: (
        f"{file} keeps its size, which is not the crop and is not fixed by its weights"
    ),
    "deploy_not_given": lambda files: (
        f"{listed(files)} keeps the old size; name it with --deploy to change it too"
    ),
    "weights_reshaped": lambda **facts: (
        _reshaped_by_a_given_size if "given" in facts else _weights_reshaped
    )(**facts),
    "crop_impossible": _crop_impossible,
    # The savings, and the test-runs.
    "squeezed_prefetch": lambda prefetch, saved: (
        f"prefetch: {prefetch} saves {format_size(saved)}. It needs a Caffe from 2017 or later"
        + ", and loading no longer overlaps with computing" * (prefetch == 1)
    ),
    "squeezed_engine": _squeezed_engine,
    "try_squeeze": lambda batch=None, crop=None: (
        f"--squeeze would {f'allow a size of {crop}' if crop else f'keep a batch of {batch}'} "
        "without changing the mathematics"
    ),
    "trial_failed": lambda settings, trial: (
        f"a test-run with a batch of {batch_sizes(settings)} did not fit: {trial.message}"
    ),
}

_ADVICE: Mapping[str, Callable[..., str]] = {
    # When nothing fits.
    "fixed_costs": _fixed_costs,
    "blob_too_large": lambda: (
        "As it is, one blob passes Caffe's limit (INT_MAX) even at the smallest batch."
    ),
    "died_at_smallest": lambda settings: (
        f"A test-run ran out of memory even at {_a_batch(settings)}, so the real need is not known."
    ),
    "least": lambda settings, need, exact, memory: (
        f"The least that would do is {format_size(need)}{'' if exact else ' or more'}"
        f"{_at(settings)}. With the headroom, that is --memory {memory // MIB}MiB."
    ),
    "fixed_batch": lambda layer, reason: f"The batch is left alone, because {layer} {reason}.",
    "long_shot": lambda: "Only the overhead stands in the way, so a test-run may still pass.",
    "other_build": lambda engine, settings, may_have_it: (
        f"It would fit with {_OTHER_BUILDS[engine]}{_at(settings)}"
        + (
            f". If yours is one, add --engine {engine}."
            if may_have_it
            else f" (--engine {engine})."
        )
    ),
    "other_build_least": lambda engine, least, memory: (
        f"With {_OTHER_BUILDS[engine]} (--engine {engine}) the least is "
        f"{format_size(least.total_bytes)}, of which {format_size(least.overhead_bytes)} is "
        f"overhead: --memory {memory // MIB}MiB."
    ),
    "squeeze": lambda settings: f"It would fit with --squeeze{_at(settings)}.",
    "min_batch": lambda batch: f"It would fit with --min-batch {batch}.",
    "without_iter_size": lambda effective: (
        f"It would fit with --effective-batch {effective}, which changes training: this Caffe has "
        "no iter_size."
    ),
    "min_crop": lambda crop, trains, tiles, engine: (
        f"It would fit with {f'{_OTHER_BUILDS[engine]} (--engine {engine}) and ' if engine else ''}"
        f"--min-crop {crop}, which "
        + ("changes what the model learns." if trains else "makes the input smaller.")
        + f" {_TILES}" * tiles
    ),
    "cudnn_3d": lambda settings, need, fits: (
        f"It would {'fit' if fits else 'need less'} with a Caffe whose cuDNN convolution works in "
        f"3D, such as faustomilletari/3D-Caffe: about {format_size(need)}{_at(settings)}."
    ),
    "regions": lambda words, need: (
        f"It would fit, in {format_size(need)}, if you add this to py-faster-rcnn's command. It "
        f"changes the results: `--set {words}`"
    ),
    "skip_tests": lambda settings: (
        f"It would fit with --tests skip{_at(settings)}. You then score snapshots yourself."
    ),
    "effective_batch": lambda effective, old, settings: (
        f"--effective-batch {effective}, in place of {old}, would allow {_a_batch(settings)}. That "
        "changes training."
    ),
    "freeze": lambda layer: (
        f"It would fit with --freeze-to {shlex.quote(layer)}, if you fine-tune. The layers up to "
        "there then do not learn."
    ),
    "no_headroom": lambda settings: (
        f"It would fit with --headroom 0{_at(settings)}, if nothing else uses the memory."
    ),
    # When it fits.
    "steady_batch": _steady_batch,
    "example_size": lambda shape: (
        f"This is for the input in the file, {show(shape)}. If your images have another size, give "
        "--data-shape C,H,W."
    ),
    "weights_limit": lambda crop, names: (
        f"The size stops at {crop}: past it, the trained weights of {listed(map(repr, names))} "
        "would not load."
    ),
    "tiles": lambda: _TILES,
    "mixed_sizes": lambda: (
        "The batch cannot grow: the images may have several sizes, and Caffe stops at a batch that "
        "mixes them. Crop or resize them first."
    ),
    "card": _card,
    "room_for_batch": lambda batch, effective: (
        f"There is room for a batch of {batch}: protofit set --batch-size {batch}"
        + (f" --effective-batch {effective}, which changes training." if effective else ".")
    ),
    "room_for_crop": lambda crop, trains: (
        f"There is room for a crop of {crop} at this batch: protofit set --crop-size {crop}"
        f"{', which changes training' * trains}."
    ),
    "light_run": lambda settings, overhead, on_card: (
        f"The test-run took less than was predicted, so {_a_batch(settings)} may fit too: try "
        + ("`protofit calibrate`." if on_card else f"--overhead {-(-overhead // MIB)}MiB.")
    ),
}
