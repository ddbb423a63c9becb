"""The picture of an estimate: memory by layer, and total memory against the batch."""

from __future__ import annotations

import io
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from protofit.edit import Editor
from protofit.edit.resizing import LONGEST_GAP
from protofit.errors import OptionError
from protofit.files import Input, load, replace_files
from protofit.files.writing import replaced_notices
from protofit.machine import find_target
from protofit.memory import BUILDS, Estimate, Profile
from protofit.model import Model
from protofit.notices import Notice, printable
from protofit.options import Cards, Device, Engine, Options, PathLike, Tests, as_path
from protofit.plan.predictor import Predictor
from protofit.sizes import MIB, Size, format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 8
_CROP_SHARES = (0.75, 0.5)
_LAYERS_SHOWN = 14
_LONGEST_NAME = 26
_GROUPS = {
    "weights, gradients, history": ("#0072b2", ("weights", "gradients", "history")),
    "activations": ("#e69f00", ("activations",)),
    "scratch and prefetch": ("#009e73", ("scratch", "prefetch")),
    "test nets": ("#999999", ("test",)),
}


def plot(
    model: Model | Input,
    path: PathLike,
    *,
    memory: Size | None = None,
    headroom: Size = "10%",
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    overhead: Size | None = None,
    gpu: Cards | None = None,
    device: Device = "gpu",
    caffe: PathLike | None = None,
    tests: Tests | None = None,
    freeze_to: str | None = None,
    freeze_norm: bool = False,
    fold: bool = False,
) -> tuple[Notice, ...]:
    """Draw a model's estimate into a PNG or SVG file, with the budget if there is one.

    A different file of that name is kept as a backup, which the warning that is returned names.
    """
    options, model = Options.of(locals()), load(model)
    target = find_target(options, model, "estimate")
    predictor = Predictor(Editor(target.reading(model), options), target)
    path = Path(as_path("--plot", path))
    kind = path.suffix.lower()[1:]
    if kind not in ("png", "svg"):
        raise OptionError(f"--plot writes a .png or an .svg file, not {path.name}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OptionError("--plot needs matplotlib: pip install matplotlib") from None
    estimate = predictor.before
    crops = _crops(predictor.editor)
    figure = Figure(figsize=(11, 4.8), dpi=100, constrained_layout=True)
    panels = 2 if crops else 1
    _by_layer(figure.add_subplot(1, panels, 1), estimate)
    if crops:
        _by_batch(figure.add_subplot(1, panels, 2), predictor, crops)
    bound = "" if estimate.complete else "a guess of " if estimate.guessed else "at least "
    build = (
        f"{BUILDS[estimate.engine]}, profile {estimate.profile.name}" if estimate.profile else ""
    )
    facts = (format_size(estimate.total_bytes), estimate.named_batches(), build or "on the CPU")
    case = " for the worst card and build" if estimate.is_worst_case else ""
    figure.suptitle(f"Predicted{case}: {bound}{', '.join(filter(None, facts))}")
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name in a script that the font lacks.
        figure.savefig(picture, format=kind)
    return replaced_notices(replace_files({path: picture.getvalue()}))


def _crops(editor: Editor) -> list[int | None]:
    """The current crop, then smaller ones that the net accepts. Empty without a batch."""
    current = editor.current.crop_size
    if editor.current.batch_size is None:
        return []
    if not current or editor.crop.obstacle:
        return [current]
    downwards = (range(int(current * share), 0, -1)[:LONGEST_GAP] for share in _CROP_SHARES)
    smaller = (next(filter(editor.crop.accepts, sizes), current) for sizes in downwards)
    return list(dict.fromkeys([current, *smaller]))


def _by_layer(axes: Axes, estimate: Estimate) -> None:
    parts: dict[tuple[str, str], Counter[str]] = {
        layer: Counter() for layer, _ in estimate.layer_sizes().most_common(_LAYERS_SHOWN)
    }
    for index, net in enumerate(estimate.nets):
        for layer in net.layers:
            parts.get((layer.name, layer.type), Counter()).update(
                {"test": layer.buffer_bytes} if index else layer.parts
            )
    rows, left = range(len(parts)), [0.0] * len(parts)
    for label, (colour, kinds) in _GROUPS.items():
        widths = [sum(sizes[kind] for kind in kinds) / MIB for sizes in parts.values()]
        if any(widths):
            axes.barh(rows, widths, left=left, color=colour, label=label)
            left = [start + width for start, width in zip(left, widths)]
    axes.set_yticks(rows)
    axes.set_yticklabels(
        [printable(name)[-_LONGEST_NAME:].replace("$", r"\$") for name, _ in parts]
    )
    axes.invert_yaxis()
    axes.set(title="Largest layers", xlabel="MiB", xlim=(0, max(left) * 1.05 or 1))
    if any(left):
        axes.legend(loc="lower right", frameon=False)


def _by_batch(axes: Axes, predictor: Predictor, crops: Sequence[int | None]) -> None:
    """One curve for each crop, by the first net's batch. The test batches stay as they are."""
    editor, estimate, target = predictor.editor, predictor.before, predictor.target
    current = editor.current.batch_size or 1
    steps = (max(current, _POINTS) * step // _POINTS for step in range(1, _POINTS + 1))
    batches = [editor.settings({0: size}) for size in sorted({1, current, *steps})]
    for crop in crops:
        shown = list(filter(predictor.accepts, (replace(it, crop_size=crop) for it in batches)))
        totals = [predictor.estimate(each).total_bytes / MIB for each in shown]
        label = f"crop {crop}" if crop else "total"
        axes.plot([each.batch_size or 0 for each in shown], totals, marker=".", label=label)
    axes.plot(
        [estimate.nets[0].batch_size or 0], [estimate.total_bytes / MIB], "ko", label="as it is"
    )
    if target.memory_bytes:
        budget = target.budget_bytes
        axes.axhline(
            budget / MIB, color="#d00000", linestyle="--", label=f"budget, {format_size(budget)}"
        )
    axes.set(
        title="Total, by batch", xlabel="batch_size", ylabel="MiB", xlim=(0, None), ylim=(0, None)
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", framealpha=0.9)
