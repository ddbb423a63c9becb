"""Estimates as JSON, and as tables and bars."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Iterable, NamedTuple, Sequence

from protofit.cli import output
from protofit.edit import Settings
from protofit.layers import show
from protofit.memory import BUILDS, Estimate
from protofit.memory.notices import Guessed
from protofit.notices import Notice, printable
from protofit.sizes import format_size

_BAR_WIDTH = 24
_LARGEST_LAYERS = 5
_LONGEST_LABEL = 24
_PARTS = {
    "weights": ("weights", ""),
    "gradients": ("gradients", "of the weights"),
    "history": ("solver history", ""),
    "activations": ("activations", "and their gradients"),
    "scratch": ("scratch", "inside the layers"),
    "prefetch": ("prefetch", "batches in waiting"),
    "test_nets": ("test nets", ""),
}


class Row(NamedTuple):
    label: str
    size: int
    note: str = ""
    style: str = "cyan"


def estimate_json(estimate: Estimate) -> dict[str, Any]:
    other = estimate.other_engine
    return {
        "buffer_bytes": estimate.buffer_bytes,
        "cudnn_handles": estimate.cudnn_handles,
        "overhead_bytes": estimate.overhead_bytes,
        "total_bytes": estimate.total_bytes,
        "host_bytes": estimate.host_bytes,
        "complete": estimate.complete,
        "guessed": estimate.guessed,
        "engine": estimate.engine,
        "profile": estimate.profile and estimate.profile.name,
        "profile_basis": estimate.profile and estimate.profile.basis,
        "other_engine": other and {"engine": other.engine, "total_bytes": other.total_bytes},
        "parts": dict(estimate.parts),
        "overhead_parts": dict(estimate.overhead_parts),
        "nets": [
            {"phase": net.phase, "batch_size": net.batch_size, "blobs": dict(net.blobs)}
            for net in estimate.nets
        ],
        "warnings": output.notices_json(estimate.warnings),
    }


def settings_json(settings: Settings) -> dict[str, Any]:
    return {
        **asdict(settings),
        "savings": [{"saving": step.saving, "layer": step.layer} for step in settings.savings],
        "prefetch": settings.prefetch,
        "plain_layers": settings.plain_layers,
    }


def show_estimate(estimate: Estimate) -> None:
    if not estimate.is_whole:
        output.paragraph("The memory cannot be predicted. See below.", "bold")
        return
    batches = f", at {named}" if (named := estimate.named_batches()) else ""
    bound = "" if estimate.complete else ", with guesses"
    output.paragraph(f"Predicted memory{batches}{bound}", "bold")
    rows = [
        Row(label, estimate.parts[kind], note)
        for kind, (label, note) in _PARTS.items()
        if estimate.parts[kind]
    ]
    rows += [
        Row("overhead", estimate.overhead_bytes, "beyond the buffers", "yellow"),
        Row("total", estimate.total_bytes, style="bold"),
    ]
    largest = estimate.layer_sizes().most_common(_LARGEST_LAYERS)
    layers = [Row(name, size, kind) for (name, kind), size in largest if size]
    width = max(output.cells(row.label) for row in rows + layers)
    bars(rows, estimate.total_bytes, width)
    if layers:
        output.line()
        output.line("Largest layers, over all nets", "bold")
        bars(layers, estimate.total_bytes, width)
    output.line()
    allowed = ", ".join(
        f"{name} {format_size(size)}" for name, size in estimate.overhead_parts.items() if size
    )
    if "given" not in estimate.overhead_parts:
        output.paragraph(f"{allowed}.", label="Overhead: ")
    output.paragraph(f"about {format_size(estimate.host_bytes)}.", label="Host memory: ")
    output.paragraph(f"This is a prediction for {conditions(estimate)}.{assumed_data(estimate)}")
    guesses(estimate.warnings)
    if_known(estimate.warnings)


def conditions(estimate: Estimate) -> str:
    """The machine that the figures are for."""
    if estimate.profile is None:
        return "the CPU"
    build = BUILDS[estimate.engine]
    if estimate.is_worst_case:
        return f"the worst card and build ({estimate.profile.name}, {build})"
    if estimate.other_engine:
        build = "with or without cuDNN"
    if "given" in estimate.overhead_parts:
        return f"the given overhead, {build}"
    return f"{estimate.profile}, {build}"


def assumed_data(estimate: Estimate) -> str:
    """A sentence, with a space before it, where the samples' shape rests on the net alone."""
    sample = next((shape[1:] for shape in estimate.nets[0].blobs.values() if len(shape) > 1), None)
    if sample and any(notice.code == "assumed_shape" for notice in estimate.warnings):
        return f" The data is not here, so samples of {show(sample)} are assumed."
    return ""


def guesses(warnings: Iterable[Notice]) -> None:
    for notice in warnings:
        if isinstance(notice, Guessed):
            output.paragraph(f"{notice.message[0].upper()}{notice.message[1:]}.", "yellow")


def others(warnings: Iterable[Notice], verbose: bool) -> None:
    """Those that the lines above have not shown."""
    shown = ("assumed_profile",) if verbose else ("assumed_profile", "assumed_shape")
    rest = (it for it in warnings if not (isinstance(it, Guessed) or it.code in shown))
    output.warnings(rest, verbose)


def if_known(warnings: Iterable[Notice]) -> None:
    for notice in warnings:
        if notice.code == "assumed_profile":
            for line in f"{notice.message}.".splitlines():
                output.paragraph(line)


def bars(rows: Sequence[Row], whole: int, label_width: int) -> None:
    width = min(label_width, _LONGEST_LABEL)
    for row in rows:
        output.echo(
            f"  {_label(row.label, width)} {format_size(row.size):>9}  ",
            output.bar(row.size / whole if whole else 0, _BAR_WIDTH, row.style),
            output.styled(f"  {row.note}" if row.note else "", "dim"),
        )


def _label(name: str, width: int) -> str:
    """Exactly `width` cells. A long name loses its start, since names differ at their ends."""
    label = printable(name).replace("\n", " ").replace("\t", " ")
    if output.cells(label) > width:
        label = label[-width:]
        while output.cells(label) > width - 2:
            label = label[1:]
        label = f"..{label}"
    return label + " " * (width - output.cells(label))
