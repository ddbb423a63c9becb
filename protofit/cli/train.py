"""`protofit train`: run the real training, and carry it through crashes."""

from __future__ import annotations

import math
import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, Iterator

import click
from rich.live import Live

from protofit.cli import next_steps, options, output
from protofit.cli.output import Exit
from protofit.files import short
from protofit.model import Model
from protofit.notices import Notice, counted
from protofit.sizes import format_size
from protofit.tools.train import Progress, Score, TrainingRun, train

_ENDINGS = {
    "finished": ("Finished", "bold green", Exit.DONE),
    "stopped": ("Stopped", "bold yellow", 128 + signal.SIGINT),
    "out_of_memory": ("Out of memory", "bold red", Exit.DOES_NOT_FIT),
    "error": ("Failed", "bold red", Exit.CAFFE_FAILED),
}
_ACTIVITIES = {"setup": "setting up", "test": "testing"}
_BAR_WIDTH = 20
_SCORES_SHOWN = 6
_SECONDS_BETWEEN_LINES = 30


@click.command(short_help="Run the real training, and carry it through crashes.")
@options.model
@options.weights
@click.option(
    "--snapshot",
    type=options.PATH,
    metavar="FILE|latest",
    help="The .solverstate to resume from, or the latest of this solver.",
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
@options.verbose
@options.as_json
def command(model: Model, verbose: bool, as_json: bool, **how: Any) -> None:
    """Train the solver FILE to its max_iter, with a progress bar.

    After a crash it resumes from the newest whole snapshot. After running out of memory it first
    refits the batch, on a copy, keeping the effective batch. Ctrl-C takes a snapshot and stops.
    No snapshot is ever replaced.

    \b
    Example:
      protofit train solver.prototxt --weights imagenet.caffemodel
    """
    with output.expendable(), _ending_as_by_ctrl_c(as_json):
        if as_json:
            run = train(model, **how)
            output.print_json(_as_json(run))
        else:
            with _display(how["device"], verbose) as listeners:
                run = train(model, **listeners, **how)
            _report(run, model, how["log"])
    click.get_current_context().exit(_ENDINGS[run.outcome][2])


@contextmanager
def _ending_as_by_ctrl_c(as_json: bool) -> Iterator[None]:
    """SIGTERM gets the same report as Ctrl-C does, with its own exit status."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A scheduler may say it twice, and the snapshot needs its time.
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:  # Before Caffe was started.
        if not received:
            raise
        if as_json:
            output.print_json({"error": "interrupted"})
    finally:
        signal.signal(signal.SIGTERM, before)
    if received:
        click.get_current_context().exit(128 + received[0])


def _as_json(run: TrainingRun) -> dict[str, Any]:
    scores = [
        {**vars(score), "value": score.value if math.isfinite(score.value) else None}
        for score in run.scores
    ]
    return {**vars(run), "warnings": output.notices_json(run.warnings), "scores": scores}


@contextmanager
def _display(device: str, verbose: bool) -> Iterator[dict[str, Any]]:
    """A bar that stays below the warnings on a terminal. A pipe gets a line now and then."""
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
        is_note = notice.gravity == "note"
        label = output.styled("note: ", "dim") if is_note else output.styled("warning: ", "yellow")
        if verbose or not is_note or notice.code == "resumed":  # That one is progress too.
            console.print(output.for_console(label, output.styled(notice.message)), soft_wrap=True)

    with Live(console=console, transient=True) as live:
        yield {"progress": progress, "notify": notify}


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


def _report(run: TrainingRun, model: Model, given_log: Path | None) -> None:
    ending, style, _ = _ENDINGS[run.outcome]
    restarts = f", after {counted(run.restarts, 'restart')}" if run.restarts else ""
    device = run.device.upper()
    output.line(f"{ending} at iteration {run.iteration}, on the {device}{restarts}.", style)
    if run.outcome != "finished":
        output.line(run.message)
    _show_scores(run.scores)
    output.line(f"Log: {short(run.log)}")
    if run.snapshot and run.outcome == "finished":
        output.line(f"Last snapshot: {short(run.snapshot)}")
    elif run.snapshot:
        command = next_steps.command_to_resume(model, run.solver, run.snapshot, given_log)
        output.line(f"To go on: {command}")


def _show_scores(scores: tuple[Score, ...]) -> None:
    nets = [list(group) for _, group in groupby(scores, lambda score: score.test_net)]
    for net in nets:
        which = f" #{net[0].test_net}" if len(nets) > 1 else ""
        shown = ", ".join(f"{score.name} {score.value:g}" for score in net[:_SCORES_SHOWN])
        more = ", and more in the log" if len(net) > _SCORES_SHOWN else ""
        output.line(f"Test{which} at iteration {net[0].iteration}: {shown}{more}")
