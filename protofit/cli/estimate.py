"""`protofit estimate`."""

from __future__ import annotations

from dataclasses import replace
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
def command(model: Model, plot: Path | None, verbose: bool, as_json: bool, **how: Any) -> None:
    """Say how much memory a model needs, and where it goes.

    FILE is a solver, or a net alone. The figures are a prediction; nothing is run.

    \b
    Example:
      protofit estimate solver.prototxt --engine cudnn --plot memory.png
    """
    target = find_target(Options.of(how), model, "estimate")
    found = estimate_on(model, target)
    if plot:
        found = replace(found, warnings=(*found.warnings, *protofit.plot(model, plot, **how)))
    if as_json:
        output.print_json(report.estimate_json(found))
        return
    report.show_estimate(found)
    if found.is_whole and (target.memory_given or (plot and target.memory_bytes)):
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
