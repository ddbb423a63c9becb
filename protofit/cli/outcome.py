"""What `fit` and `set` share: writing a plan where the user asked, and telling them about it."""

from __future__ import annotations

import os
from dataclasses import asdict, replace
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import click

from protofit.cli import next_steps, options, output, report
from protofit.cli.output import Exit
from protofit.cli.report import Row
from protofit.edit.siblings import SolversLeftBehind
from protofit.errors import EditError, OptionError
from protofit.files import Written, changes
from protofit.machine import shell
from protofit.memory import Estimate
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Options
from protofit.plan import Plan

_TRAINING = {
    "identical": ("green", "the same weights, up to rounding and random draws."),
    "approximate": ("yellow", "the same effective batch, but see below."),
    "changed": ("red", "the model will learn something else. See below."),
    "unknown": ("yellow", "protofit cannot tell if it stays the same. See below."),
}
_VERDICT = ("fits", "budget_bytes", "verified", "trials", "peak_bytes")  # Of `fit` alone.
_SUGGESTED_FOLDER = "fitted"
_ALSO_NAMED = ("clip_gradients", "loss_weight")
_RESIZED = ("crop_cuts", "resized")
_LONG_DIFF, _HUNKS_SHOWN = 50, 3
_DIFF_STYLES = {"---": "bold", "+++": "bold", "@@": "cyan", "-": "red", "+": "green"}


class Headline(NamedTuple):
    """The first words of the answer, and what it rests on."""

    words: str
    style: str = "bold"
    basis: str = ""


def delivered(command: Callable[..., tuple[Plan, Headline]]) -> options.Command:
    """Adds the options that say where the command's plan goes, and writes and shows that plan."""

    @click.option(
        "-o",
        "--output",
        "folder",
        type=options.PATH,
        metavar="DIR",
        help="Write the whole set of files here.",
    )
    @click.option("--in-place", is_flag=True, help="Overwrite the files, and keep backups.")
    @options.verbose
    @options.as_json
    @wraps(command)
    def deliver(
        folder: Path | None, in_place: bool, verbose: bool, as_json: bool, **how: Any
    ) -> None:
        if folder and in_place:
            raise OptionError("-o and --in-place contradict each other")
        if how["fold"] and in_place:
            raise OptionError("--fold writes new weights, so it needs -o DIR and not --in-place")
        plan, headline = command(**how)
        written = _write(plan, folder, in_place)
        if as_json:
            output.print_json(_as_json(plan, written))
        else:
            _show(how["model"], plan, written, verbose, headline)
        click.get_current_context().exit(Exit.DOES_NOT_FIT if plan.fits is False else Exit.DONE)

    return deliver


def _write(plan: Plan, folder: Path | None, in_place: bool) -> Written | None:
    if plan.fits is False:
        return None
    if folder:
        return plan.write(folder)
    try:
        return plan.write_in_place() if in_place else None
    except SolversLeftBehind as error:
        named = [each.model.files[0].path for each in (plan, *plan.others) if each.model.solver]
        context = click.get_current_context()
        words = [*named, *error.solvers, *Options.of(context.params, plan.model.root).words()]
        if context.params.get("no_verify"):
            words.append("--no-verify")
        command = shell.quoted("protofit", context.info_name, *words, "--in-place")
        raise EditError(f"{error.message}:\n  {command}") from None


def _as_json(plan: Plan, written: Written | None) -> dict[str, Any]:
    verdict = () if plan.budget_bytes is None else _VERDICT
    return {
        "changes": [
            asdict(change) for change in (*plan.changes, *(written.changes if written else ()))
        ],
        "before": report.estimate_json(plan.before),
        "after": plan.after and report.estimate_json(plan.after),
        "training": plan.training,
        "warnings": output.notices_json(
            (*_warnings(plan, written), *(Notice("advice", each) for each in plan.advice))
        ),
        "settings": report.settings_json(plan.settings),
        "others": [
            {"solver": each.model.files[0].path, "settings": report.settings_json(each.settings)}
            for each in plan.others
        ],
        "written": list(written.paths) if written else [],
        "backups": list(written.backups) if written else [],
        **{key: getattr(plan, key) for key in verdict},
    }


def _show(
    given: Sequence[Model], plan: Plan, written: Written | None, verbose: bool, headline: Headline
) -> None:
    """The diff, the answer, the next command, and then what asks something of the user."""
    _show_diff(plan, written, verbose)
    values = f": {', '.join(_values(plan))}" if plan.changes else ""
    output.paragraph(f"{values}.", headline.style, headline.words)
    for other in plan.others if plan.changes else ():
        output.paragraph(f"{', '.join(_values(other))}.", label=f"{other.model.files[0].path}: ")
    if headline.basis:
        output.paragraph(headline.basis + report.assumed_data(plan.after or plan.before))
    report.guesses(plan.warnings)
    if plan.fits is False:
        report.if_known(plan.warnings)
        output.items(plan.advice)
    _show_memory(plan)
    if plan.changes and plan.model.mode == "train":
        style, meaning = _TRAINING[plan.training]
        output.paragraph(meaning, style, label=f"Training is {plan.training}: ")
    if plan.fits is not False:
        report.if_known(plan.warnings)
        _show_next_steps(given, plan, written)
        output.items(plan.advice)
    report.others(_warnings(plan, written), verbose)


def _show_diff(plan: Plan, written: Written | None, verbose: bool) -> None:
    models = [*(each.model for each in plan.others), (written or plan).model]
    files = {file.path.resolve(): file for model in models[::-1] for file in model.files}
    diffs = [changes.diff([file]) for file in files.values()]
    if plan.fits is False or not any(diffs):
        return
    for diff in diffs:
        lines = diff.replace("\r\n", "\n").splitlines()
        hunks = [place for place, line in enumerate(lines) if line.startswith("@@")]
        end = len(lines)
        if end > _LONG_DIFF and not verbose:
            end = min([*hunks[_HUNKS_SHOWN:], _LONG_DIFF])
        for line in lines[:end]:
            styles = (style for start, style in _DIFF_STYLES.items() if line.startswith(start))
            output.line(line, next(styles, ""))
        if more := sum(line.startswith(("+", "-")) for line in lines[end:]):
            output.line(f"... and {more} more changed lines. -v shows them.", "green")
    output.line()


def _show_memory(plan: Plan) -> None:
    budget, last = plan.budget_bytes, plan.after or plan.before

    def row(label: str, estimate: Estimate) -> Row:
        style = "cyan" if budget is None else "green" if estimate.total_bytes <= budget else "red"
        notes = "" if estimate.complete else "a guess", estimate.named_batches()
        return Row(label, estimate.total_bytes, "; ".join(filter(None, notes)), style)

    rows = (
        [row("before", plan.before), row("after", last)] if plan.changes else [row("needs", last)]
    )
    rows = rows if last.is_whole else []
    if plan.peak_bytes:
        device = str(plan.verified).upper()
        rows.append(Row("peak", plan.peak_bytes, f"measured on the {device}", "green"))
    if rows and budget is not None:
        rows.append(Row("budget", budget, "memory less headroom", "blue"))
    if rows:
        report.bars(rows, max(row.size for row in rows), label_width=6)


def _show_next_steps(given: Sequence[Model], plan: Plan, written: Written | None) -> None:
    first = (written or plan).model  # Once a folded net is written, it has other weights.
    models = [first, *(replace(each.model, weights=first.weights) for each in plan.others)]
    paths = [model.files[0].path for model in given]
    pending = not written and any(it.data != it.first_text for each in models for it in each.files)
    if written:
        files = list(written.solvers)
    else:
        files = [Path(_SUGGESTED_FOLDER, path.name) for path in paths] if pending else paths
    lacks_weights = pending and first.reweighing
    ways = f"-o {_SUGGESTED_FOLDER}" + ("" if lacks_weights else " (or --in-place)")
    said = [f"Nothing was written: add {ways}."] if pending else []
    if written and files[0] != paths[0]:
        said.append(f"Wrote {files[0].parent}{os.sep}.")
    if written and written.backups:
        said.append(f"Backups: {', '.join(map(str, written.backups))}.")
    if written and written.backups and files[0] == paths[0] and plan.fits:
        said.append("To fit with other options, put them back first.")

    steps: dict[str, list[str]] = {}
    has_no_size = any(notice.code == "stand_in_size" for notice in plan.warnings)
    if plan.budget_bytes is not None and not (plan.verified or has_no_size or lacks_weights):
        checks = map(next_steps.command_to_check, given, models, files)
        steps["then confirm it" if pending else "confirm it"] = list(dict.fromkeys(checks))
    if written and plan.model.solver and plan.model.mode == "train":
        pairs = list(zip(models, files))
        for place, (model, file) in enumerate(pairs):
            command = next_steps.how_to_train(model, file, pairs[:place])
            if isinstance(command, str):
                steps.setdefault("train it", []).append(command)
            elif command.reason not in said:
                said.append(command.reason)
    if steps:
        said.append(f"{', then '.join(steps).capitalize()} with:")
    if said:
        output.paragraph(" ".join(said), "bold")
    for command in chain(*steps.values()):
        output.line(f"  {command}")


def _warnings(plan: Plan, written: Written | None) -> tuple[Notice, ...]:
    """Writing tells some of them again, with the new paths."""
    later = written.warnings if written else ()
    told_again = {notice.code for notice in later}
    return (*(notice for notice in plan.warnings if notice.code not in told_again), *later)


def _values(plan: Plan) -> Iterator[str]:
    settings, model = plan.settings, plan.model
    factor = "" if model.solver else "×"
    if model.mode == "train" and model.is_digits:
        yield f"Batch size {settings.batch_size}, Batch Accumulation {settings.iter_size}"
    else:
        if settings.batch_size:
            yield f"batch_size {settings.batch_size}"
        if settings.batch_size and model.mode == "train":
            yield f"iter_size {factor}{settings.iter_size}"
        for size, count in zip(settings.test_batch_sizes, settings.test_iters):
            yield from [f"test batch_size {size}, test_iter {factor}{count}"] if size else ()
    if settings.crop_size and plan.after and any(each.code in _RESIZED for each in plan.warnings):
        image = next(shape for shape in plan.after.nets[0].blobs.values() if len(shape) > 2)
        yield f"input size {image[-2]}×{image[-1]}"
    yield from plan.savings
    others = (change for change in plan.changes if change.field in _ALSO_NAMED)
    yield from dict.fromkeys(f"{change.field} {change.new}" for change in others)
