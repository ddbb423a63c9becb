"""`protofit set`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from protofit.cli import options, outcome, output, report
from protofit.errors import OptionError
from protofit.model import Model
from protofit.plan import set_values

_VALUES = (
    "batch_size",
    "test_batch_size",
    "crop_size",
    "effective_batch",
    "trained_on",
    "gpu",
    "tests",
    "freeze_to",
    "freeze_norm",
    "fold",
)


@click.command("set")
@click.option("--batch-size", type=int, metavar="N", help="The training batch; iter_size follows.")
@click.option("--test-batch-size", type=int, metavar="N", help="The test batch; test_iter follows.")
@click.option(
    "--crop-size",
    metavar="N|HxW",
    help="The crop or the input's size, in the training, test and deploy nets.",
)
@options.effective_batch
@options.tests
@options.savings
@outcome.destination
@options.solvers
@options.gpu
@options.trained_on
@options.weights
@options.engine
@options.profile
@options.overhead
@options.caffe
@click.option(
    "--no-verify", is_flag=True, expose_value=False, help="As for fit; set never test-runs."
)
@options.verbose
@options.as_json
def command(
    model: list[Model],
    folder: Path | None,
    in_place: bool,
    verbose: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Set a batch or crop, with all that must change along with it.

    FILE is a solver, several solvers of one net, or a net alone. Without -o or --in-place, only
    the diff is shown.

    \b
    Example:
      protofit set solver.prototxt --batch-size 32 --in-place
    """
    outcome.check_destination(folder, in_place, values["fold"])
    if all(values[name] is None or values[name] is False for name in _VALUES):
        raise OptionError(
            "nothing to set: give --batch-size, --test-batch-size, --crop-size, "
            "--effective-batch, --trained-on, --tests, --freeze-to, --freeze-norm or --fold"
        )
    plan = set_values(model, **values)
    written = outcome.write(plan, folder, in_place)
    if as_json:
        output.print_json(outcome.plan_json(plan, written))
        return
    headline = "New values" if plan.changes else "The files have these values already"
    conditions = report.conditions(plan.after or plan.before)
    basis = f"The memory is a prediction for {conditions}." if plan.before.is_whole else ""
    outcome.show_plan(model, plan, written, verbose, outcome.Headline(headline, basis=basis))
