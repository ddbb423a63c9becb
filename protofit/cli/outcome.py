"""What `fit` and `set` share: writing a plan where the user asked, and telling them about it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Iterator

import click

from protofit.arguments import as_card_numbers, as_file
from protofit.cli import options, output, report
from protofit.cli.report import Row
from protofit.errors import Notice, OptionError
from protofit.machine import Caffe, find_caffe
from protofit.memory import Estimate
from protofit.model import Model, Written, changes
from protofit.model.locating import short
from protofit.plan import Plan, wording

_TRAINING = {
    "identical": ("green", "the same weights, up to rounding and random draws."),
    "approximate": ("yellow", "the same effective batch, but see the warnings."),
    "changed": ("red", "the model will learn something else; see the warnings."),
    "unknown": ("yellow", "protofit cannot vouch for it; see the warnings."),
}
_DIFF_STYLES = {"---": "bold", "+++": "bold", "@@": "cyan", "-": "red", "+": "green"}


def destination(command: options.Command) -> options.Command:
    in_place = click.option(
        "--in-place", is_flag=True, help="Overwrite the files, and keep backups."
    )
    folder = click.option(
        "-o",
        "--output",
        "folder",
        type=options.PATH,
        metavar="DIR",
        help="Write the whole set of files here.",
    )
    return folder(in_place(command))


def check_destination(folder: Path | None, in_place: bool) -> None:
    if folder and in_place:
        raise OptionError("-o and --in-place contradict each other")


def write(plan: Plan, folder: Path | None, in_place: bool) -> Written | None:
    if plan.fits is False:
        return None
    if folder:
        return plan.write(folder)
    return plan.write_in_place() if in_place else None


def as_json(plan: Plan, written: Written | None) -> dict[str, Any]:
    return {
        "changes": [
            dataclasses.asdict(change)
            for change in (*plan.changes, *(written.changes if written else ()))
        ],
        "before": report.as_json(plan.before),
        "after": plan.after and report.as_json(plan.after),
        "training": plan.training,
        "warnings": output.notices_json(
            (*_warnings(plan, written), *(Notice("advice", each) for each in plan.advice))
        ),
        "settings": dataclasses.asdict(plan.settings),
        "written": list(written.paths) if written else [],
        "backups": list(written.backups) if written else [],
    }


def show_changes(plan: Plan, written: Written | None, verbose: bool) -> None:
    """The diff, the memory, and what it means."""
    files = (written or plan).model.files
    if plan.brief and not verbose:
        versions = zip(files, plan.model.files, plan.brief.files)
        files = tuple(
            file if whole.data == brief.data else brief for file, whole, brief in versions
        )
    diff = changes.diff(files)
    for line in diff.replace("\r\n", "\n").splitlines():
        styles = (style for start, style in _DIFF_STYLES.items() if line.startswith(start))
        output.line(line, next(styles, ""))
    if plan.brief and not verbose:
        more = len(plan.settings.plain_layers) - 1
        output.line(f"... and engine: CAFFE in {more} more layers. -v shows them.", "green")
    if diff:
        output.line()
    _show_memory(plan)
    if plan.changes and plan.model.mode == "train":
        style, meaning = _TRAINING[plan.training]
        output.paragraph(meaning, style, label=f"Training is {plan.training}: ")
    output.warnings(_warnings(plan, written))


def show_ending(plan: Plan, written: Written | None) -> None:
    """The plain values, where the files are, and the command that trains them."""
    if plan.changes:
        output.paragraph(", ".join(_plain_values(plan)), "bold", label="Values: ")
    if written is None:
        if plan.diff():
            output.line("Nothing was written: add -o DIR or --in-place.")
        return
    if written.backups:
        output.paragraph(
            ", ".join(map(str, written.backups)), "bold", label="Changed in place, with backups: "
        )
    elif written.paths != tuple(file.path for file in plan.model.files):
        output.paragraph(", ".join(map(str, written.paths)), "bold", label="Wrote: ")
    if plan.model.solver and plan.model.mode == "train":
        how = "Fill its placeholders, then train" if plan.model.defines else "Train"
        output.line(f"{how} it with:", "bold")
        output.line(f"  {_train_command(plan.model, written.paths[0])}")


def _warnings(plan: Plan, written: Written | None) -> tuple[Notice, ...]:
    return plan.warnings + written.warnings if written else plan.warnings


def _show_memory(plan: Plan) -> None:
    budget = plan.budget_bytes

    def row(label: str, estimate: Estimate) -> Row:
        style = "cyan" if budget is None else "green" if estimate.total_bytes <= budget else "red"
        return Row(label, estimate.total_bytes, wording.batches(estimate), style)

    if plan.changes and plan.after:
        rows = [row("before", plan.before), row("after", plan.after)]
    else:
        rows = [row("needs", plan.before)]
    if plan.peak_bytes:
        rows.append(
            Row("peak", plan.peak_bytes, f"measured on the {str(plan.verified).upper()}", "green")
        )
    if budget is not None:
        rows.append(Row("budget", budget, "memory less headroom", "blue"))
    output.line(
        "Predicted memory" + ("" if plan.before.complete else " (incomplete: lower bounds)"), "bold"
    )
    report.bars(rows, max(row.size for row in rows), label_width=6)
    output.line()
    report.basis(plan.after or plan.before)


def _plain_values(plan: Plan) -> Iterator[str]:
    settings, model = plan.settings, plan.model
    factor = "" if model.solver else "×"
    if settings.batch_size:
        yield f"batch_size {settings.batch_size}"
    if model.mode == "train":
        yield f"iter_size {factor}{settings.iter_size}"
    for size, count in zip(settings.test_batch_sizes, settings.test_iters):
        yield f"test batch_size {size or '?'} with test_iter {factor}{count}"
    if settings.crop_size and plan.training == "changed":
        yield f"crop_size {settings.crop_size}"
    others = (
        change
        for change in plan.changes
        if change.field in ("clip_gradients", "loss_weight", "prefetch")
    )
    yield from dict.fromkeys(f"{change.field} {change.new}" for change in others)


def _train_command(model: Model, solver: Path) -> str:
    given = click.get_current_context().params
    weights = as_file("--weights", given["weights"], model.root)
    caffe = find_caffe(given["caffe"], model.root) or Caffe(Path("caffe"))
    from_root = short(solver, model.root), weights and short(weights, model.root)
    words = caffe.train_command(*from_root, as_card_numbers(given["gpu"]))
    level = model.nets[0].state.level
    if level and caffe.binary:  # The binary overrides the solver's level with its own option.
        words += ["--level", str(level)]
    here = model.root == Path.cwd().resolve()
    return " && ".join(map(output.shell, [words] if here else [["cd", str(model.root)], words]))
