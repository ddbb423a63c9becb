"""`protofit train`: run the real training, and carry it through crashes."""

from __future__ import annotations

import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable, Iterator

import click

from protofit.cli import options, output
from protofit.cli.output import Exit
from protofit.errors import Notice
from protofit.model import Model
from protofit.model.locating import short
from protofit.sizes import format_size
from protofit.train import Progress, TrainingRun, train

_ENDINGS = {
    "finished": ("Finished", "bold green", Exit.DONE),
    "stopped": ("Stopped", "bold yellow", 128 + signal.SIGINT),
    "out_of_memory": ("Out of memory", "bold red", Exit.DOES_NOT_FIT),
    "error": ("Failed", "bold red", Exit.CAFFE_FAILED),
}
_ACTIVITIES = {"setup": "setting up", "test": "testing"}
_BAR_WIDTH = 20
_SECONDS_BETWEEN_LINES = 30


@click.command(short_help="Run the real training, and carry it through crashes.")
@options.model
@options.weights
@click.option(
    "--snapshot", type=options.PATH, metavar="FILE", help="The .solverstate to resume from."
)
@options.gpu
@options.device
@options.memory
@options.headroom
@options.caffe
@options.profile
@click.option(
    "--log",
    type=options.PATH,
    metavar="FILE",
    help="Where Caffe's log is appended. Default: the snapshot prefix with .log.",
)
@options.as_json
def command(model: Model, as_json: bool, **how: Any) -> None:
    """Train the solver FILE to its max_iter, with a progress bar.

    After a crash it resumes from the newest whole snapshot. After running out of memory it first
    refits the batch, on a copy, keeping the effective batch. Ctrl-C takes a snapshot and stops.

    \b
    Example:
      protofit train solver.prototxt --weights imagenet.caffemodel
    """
    if as_json:
        run = train(model, **how)
        output.print_json({**vars(run), "warnings": output.notices_json(run.warnings)})
    else:
        with _display(how["device"]) as (progress, notify):
            run = train(model, progress=progress, notify=notify, **how)
        _report(run)
    click.get_current_context().exit(_ENDINGS[run.outcome][2])


@contextmanager
def _display(device: str) -> Iterator[tuple[Callable[[Progress], None], Callable[[Notice], None]]]:
    """A bar that stays below the warnings on a terminal. A pipe gets a line now and then."""
    from rich.live import Live

    console = output.console()
    next_line = 0.0

    def progress(state: Progress) -> None:
        nonlocal next_line
        if console.is_terminal:
            bar = output.bar(state.iteration / max(state.max_iter, 1), _BAR_WIDTH, "green")
            live.update(output.for_console(bar, f" {_figures(state, device)}"))
        elif state.loss is not None and time.monotonic() >= next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            output.line(f"iteration {_figures(state, device)}")

    def notify(notice: Notice) -> None:
        pieces = output.styled("warning: ", "yellow"), output.styled(notice.message)
        console.print(output.for_console(*pieces), soft_wrap=True)

    with Live(console=console, transient=True) as live:
        yield progress, notify


def _figures(state: Progress, device: str) -> str:
    figures = [f"{state.iteration}/{state.max_iter}"]
    if state.loss is not None:
        figures.append(f"loss {state.loss:.4g}")
    if state.seconds_left is not None:
        figures.append(f"{timedelta(seconds=round(state.seconds_left))} left")
    if state.used_bytes is not None:
        figures.append(f"{'GPU' if device == 'gpu' else 'host'} {format_size(state.used_bytes)}")
    if state.phase in _ACTIVITIES:
        figures.append(_ACTIVITIES[state.phase])
    return "  ".join(figures)


def _report(run: TrainingRun) -> None:
    ending, style, _ = _ENDINGS[run.outcome]
    restarts = f", after {run.restarts} restart{'s' * (run.restarts > 1)}" * bool(run.restarts)
    output.line(
        f"{ending} at iteration {run.iteration}, on the {run.device.upper()}{restarts}.", style
    )
    if run.outcome in ("out_of_memory", "error"):
        output.line(run.message)
    output.line(f"Log: {short(run.log)}")
    if run.snapshot and run.outcome == "finished":
        output.line(f"Last snapshot: {short(run.snapshot)}")
    elif run.snapshot:
        output.line(f"To go on: {output.shell(_resuming(run.solver, run.snapshot))}")


def _resuming(solver: Path, snapshot: Path) -> list[str]:
    """The command as it was given, but for the solver and what it starts from."""
    context = click.get_current_context()
    given = dict(context.params)
    given["define"] = tuple(f"{name}={value}" for name, value in given["define"].items())
    replaced = ["file", "weights", "snapshot"]
    if solver != given["file"]:
        replaced += ["net", "test_net"]
    words = ["protofit", "train", str(short(solver)), "--snapshot", str(short(snapshot))]
    for option in context.command.params:
        value = given.get(option.name or "")
        if value and value != option.default and option.name not in replaced:
            for each in value if isinstance(value, tuple) else [value]:
                words += [option.opts[0], str(each)]
    return words
