"""`protofit estimate`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import protofit
from protofit.cli import options, output, report
from protofit.machine import find_target
from protofit.model import Model
from protofit.options import Options
from protofit.plan.estimating import estimate_on
from protofit.sizes import format_size


@click.command("estimate")
@options.model
@options.tests
@options.savings
@options.engine
@options.profile
@options.overhead
@options.memory
@options.headroom
@options.gpu
@options.device
@options.caffe
@click.option(
    "--plot", type=options.PATH, metavar="FILE", help="Draw it, as PNG or SVG. Needs matplotlib."
)
@options.verbose
@options.as_json
def command(
    model: Model,
    memory: str | None,
    headroom: str,
    plot: Path | None,
    verbose: bool,
    as_json: bool,
    **how: Any,
) -> None:
    """Say how much memory a model needs, and where it goes.

    FILE is a solver, or a net alone. The figures are a prediction; nothing is run.

    \b
    Example:
      protofit estimate solver.prototxt --engine cudnn --plot memory.png
    """
    given = Options.of({**how, "memory": memory, "headroom": headroom})
    target = find_target(given, model, "estimate")
    found = estimate_on(model, target)
    if plot:
        protofit.plot(model, plot, memory=memory, headroom=headroom, **how)
    if as_json:
        output.print_json(report.estimate_json(found))
        return
    report.show_estimate(found)
    if found.is_whole and (memory or (plot and target.memory_bytes)):
        budget = target.budget_bytes
        over = found.total_bytes - budget
        output.paragraph(
            f"{format_size(budget)}; this is {format_size(abs(over))} "
            f"{'over' if over > 0 else 'under'} it.",
            label="Budget: ",
        )
    report.others(found.warnings, verbose)
    if plot:
        output.line(f"Wrote {plot}")
