"""The advice of a plan: the cures that would make more fit, and remarks on the choice."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple

from protofit.layers import show
from protofit.machine import shell
from protofit.memory import Estimate
from protofit.notices import listed
from protofit.sizes import MIB, format_size
from protofit.wording.phrases import Chosen

_OTHER_BUILDS = {"cudnn": "a cuDNN build of Caffe", "caffe": "a Caffe built without cuDNN"}
_TILES = "Cut a larger image into tiles that overlap, and run them one by one."


class Advice(NamedTuple):
    """A cure `is_unsure` after a test-run that died, since that gives no figure."""

    kind: str
    facts: Mapping[str, object]
    is_unsure: bool = False

    def __str__(self) -> str:
        if self.kind in _CURES:
            return _CURES[self.kind]("may" if self.is_unsure else "would", **self.facts)
        return _REMARKS[self.kind](**self.facts)

    @property
    def is_an_aside(self) -> bool:
        """Whether it asks nothing of the user."""
        return self.kind in ("card", "fixed_costs")


def tip(kind: str, **facts: object) -> Advice:
    return Advice(kind, facts)


def _at(settings: Chosen) -> str:
    batch = f", at {_a_batch(settings)}" if settings.batch_sizes[0] else ""
    return batch or ", with engine: CAFFE" * bool(settings.plain_layers)


def _a_batch(settings: Chosen) -> str:
    engine = " with engine: CAFFE" * bool(settings.plain_layers)
    return f"a batch of {settings.batch_sizes[0] or 1}{engine}"


def _steady_batch(freeze_to: str, tests: int | None, crop: bool, engine: str | None) -> str:
    ways = [f"--freeze-to {shell.quoted(freeze_to)}, if you fine-tune"]
    ways += [f"--tests skip, which frees {format_size(tests or 0)}"] * bool(tests)
    ways += ["--prefer crop with --min-crop N"] * crop
    ways += [f"{_OTHER_BUILDS[engine]}, which needs less"] if engine else []
    return f"For steadier BatchNorm, try {'; or '.join(ways)}."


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


_CURES: Mapping[str, Callable[..., str]] = {
    "other_build": lambda would, engine, settings, may_have_it: (
        f"It {would} fit with {_OTHER_BUILDS[engine]}{_at(settings)}"
        + (
            f". If yours is one, add --engine {engine}."
            if may_have_it
            else f" (--engine {engine})."
        )
    ),
    "squeeze": lambda would, settings: f"It {would} fit with --squeeze{_at(settings)}.",
    "min_batch": lambda would, batch: f"It {would} fit with --min-batch {batch}.",
    "without_iter_size": lambda would, effective: (
        f"It {would} fit with --effective-batch {effective}, which changes training: this Caffe "
        "has no iter_size."
    ),
    "min_crop": lambda would, crop, trains, tiles, engine: (
        f"It {would} fit with "
        + (f"{_OTHER_BUILDS[engine]} (--engine {engine}) and " if engine else "")
        + f"--min-crop {crop}, which "
        + ("changes what the model learns." if trains else "makes the input smaller.")
        + f" {_TILES}" * tiles
    ),
    "cudnn_3d": lambda would, settings, need, fits: (
        f"It {would} {'fit' if fits else 'need less'} with a Caffe whose cuDNN convolution works "
        f"in 3D, such as faustomilletari/3D-Caffe: about {format_size(need)}{_at(settings)}."
    ),
    "regions": lambda would, words, need: (
        f"It {would} fit, in {format_size(need)}, if you add this to py-faster-rcnn's command. It "
        f"changes the results: `--set {words}`"
    ),
    "skip_tests": lambda would, settings: (
        f"It {would} fit with --tests skip{_at(settings)}. You then score snapshots yourself."
    ),
    "effective_batch": lambda would, effective, old, settings: (
        f"--effective-batch {effective}, in place of {old}, {would} allow {_a_batch(settings)}. "
        "That changes training."
    ),
    "freeze": lambda would, layer: (
        f"It {would} fit with --freeze-to {shell.quoted(layer)}, if you fine-tune. The layers up "
        "to there then do not learn."
    ),
    "no_headroom": lambda would, settings: (
        f"It {would} fit with --headroom 0{_at(settings)}, if nothing else uses the memory."
    ),
}

_REMARKS: Mapping[str, Callable[..., str]] = {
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
    "other_build_least": lambda engine, least, memory: (
        f"With {_OTHER_BUILDS[engine]} (--engine {engine}) the least is "
        f"{format_size(least.total_bytes)}, of which {format_size(least.overhead_bytes)} is "
        f"overhead: --memory {memory // MIB}MiB."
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
