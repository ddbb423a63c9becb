"""`protofit set`."""

from __future__ import annotations

from typing import Any

import click

from protofit.cli import options, outcome, report
from protofit.errors import OptionError
from protofit.model import Model
from protofit.plan import Plan, set_values

_NO_EDITS = ("weights", "engine", "profile", "overhead", "caffe")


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
@outcome.delivered
def command(model: list[Model], **values: Any) -> tuple[Plan, outcome.Headline]:
    """Set a batch or crop, with all that must change along with it.

    FILE is a solver, several solvers of one net, or a net alone. Without -o or --in-place, only
    the diff is shown.

    \b
    Example:
      protofit set solver.prototxt --batch-size 32 --in-place
    """
    if all(it is None or it is False for name, it in values.items() if name not in _NO_EDITS):
        raise OptionError(
            "nothing to set: give --batch-size, --test-batch-size, --crop-size, "
            "--effective-batch, --trained-on, --tests, --freeze-to, --freeze-norm or --fold"
        )
    plan = set_values(model, **values)
    headline = "New values" if plan.changes else "The files have these values already"
    conditions = report.conditions(plan.after or plan.before)
    basis = f"The memory is a prediction for {conditions}." if plan.before.is_whole else ""
    return plan, outcome.Headline(headline, basis=basis)
