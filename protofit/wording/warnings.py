"""The warnings about an estimate or a plan, each made from its code and its facts."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Callable, Mapping, Sequence

from protofit.errors import ProtofitError
from protofit.layers import show
from protofit.machine import shell
from protofit.memory import Estimate
from protofit.model import Layer
from protofit.notices import Code, Notice, listed
from protofit.sizes import format_size
from protofit.wording.phrases import Chosen, batch_sizes


def notice(code: Code, **facts: object) -> Notice:
    """A code without a sentence here is a layer's own, and comes with its reason."""
    return Notice(code, _WARNINGS.get(code, _layers_reason)(**facts))


def _named(layers: Sequence[Layer]) -> str:
    if len(layers) == 1:
        return str(layers[0])
    names = listed(f"'{layer.name}'" for layer in layers)
    return f"each of the {listed(layer.type for layer in layers)} layers {names}"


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


def _sibling_solver(file: Path, needs: Sequence[tuple[str, Fraction | float]]) -> str:
    def value(needed: Fraction | float) -> str:
        if isinstance(needed, float):
            return f"{needed:g}"
        return f"{'about ' * (needed.denominator != 1)}{round(needed)}"

    fields = ", ".join(f"{name}: {value(needed)}" for name, needed in needs)
    return f"{file} names a net that was changed, and now needs {fields}"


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


def _squeezed_engine(settings: Chosen, saved: int) -> str:
    count = len(settings.plain_layers)
    return (
        f"engine: CAFFE in {count} layer{'s' * (count != 1)} saves {format_size(saved)}. Results "
        f"change only by rounding, and the speed may go up or down"
    )


def _tests_skipped(
    net: Path | None, program: Path, options: Sequence[str], modules: Sequence[Path]
) -> str:
    if net is None:
        return "a test net was written inside the solver, so only the old solver can run it"
    words = [program, "test", "--model", net, "--weights", "SNAPSHOT.caffemodel", *options]
    command = shell.importing_from(modules) + shell.quoted(*words)
    return f"training no longer runs the tests. To score a snapshot: `{command}`"


def _size(size: int | tuple[int, int]) -> str:
    return str(size) if isinstance(size, int) else show(size)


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
    "small_batch_norm": lambda batch, steady: (
        f"live batch statistics are noisy under {steady} samples, and the batch is now {batch}"
    ),
    "loss_weight": lambda layers: (
        f"{_named(layers)} gives a loss that is a sum over the batch, so its loss_weight is scaled"
    ),
    "results_depend_on_batch": lambda layers, reason: (
        f"scores and outputs change with the batch: {_named(layers)} {reason}"
    ),
    "solver_factors": _solver_factors,
    "effective_batch": _effective_batch,
    "no_iter_size": lambda caffe, effective, is_inferred=False: (
        f"{caffe}{', for which this net is written,' * is_inferred} has no iter_size and will "
        "refuse this solver; " + _WITHOUT_ITER_SIZE.format(effective)
    ),
    "old_dialect": lambda dialect, effective: (
        f"this is a {dialect} net, so its Caffe may be too old for iter_size; "
        + _WITHOUT_ITER_SIZE.format(effective)
    ),
    "sibling_solver": _sibling_solver,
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
