"""`protofit fit`."""

from __future__ import annotations

from typing import Any

import click

from protofit.cli import options, outcome, output, report
from protofit.cli.outcome import Headline
from protofit.model import Model
from protofit.notices import counted
from protofit.plan import Plan, fit


@click.command("fit", short_help="Choose the settings that fit, write them, and test-run them.")
@options.memory
@options.headroom
@click.option("--min-batch", type=int, metavar="N", help="Keep the training batch at N or more.")
@click.option(
    "--min-crop",
    type=int,
    metavar="N",
    help="Allow a smaller crop, down to N. This changes what is learned.",
)
@click.option("--max-batch", type=int, metavar="N", help="In inference, raise the batch up to N.")
@click.option(
    "--max-crop",
    type=int,
    metavar="N",
    help="In inference, raise the input's shorter side up to N.",
)
@click.option(
    "--prefer",
    type=click.Choice(["batch", "crop"]),
    default="batch",
    help="Which to lower first. Default: batch.",
)
@click.option(
    "--grow", is_flag=True, help="Move iter_size into the batch, as far as there is room."
)
@click.option(
    "--squeeze/--no-squeeze",
    default=None,
    help="Make the savings that change no result, such as engine: CAFFE, whenever they allow a "
    "larger batch, or never. Default: where they help much.",
)
@options.effective_batch
@options.tests
@options.savings
@options.solvers
@options.gpu
@options.trained_on
@options.engine
@options.profile
@options.overhead
@options.weights
@options.caffe
@options.device
@click.option("--no-verify", is_flag=True, help="Skip the test-run.")
@options.timeout
@outcome.delivered
def command(model: list[Model], no_verify: bool, **how: Any) -> tuple[Plan, Headline]:
    """Choose the settings that fit, rewrite the files, and test-run them.

    FILE is a solver, several solvers of one net, or a net alone. Without -o or --in-place, only
    the diff is shown.

    \b
    Example:
      protofit fit solver.prototxt --memory 2GiB -o fitted/
    """
    with output.progress() as progress:
        plan = fit(model, verify=not no_verify, progress=progress, **how)
    return plan, _headline(plan)


def _headline(plan: Plan) -> Headline:
    as_it_is = "" if plan.changes else " as it is"
    fits = f"It fits{as_it_is}"
    runs = counted(plan.trials, "test-run")
    predicted = f"This is a prediction for {report.conditions(plan.after or plan.before)}"
    if plan.fits is False:
        fits_some = any(notice.code == "assumed_profile" for notice in plan.warnings)
        is_measured = plan.trials and not plan.unverified
        basis = f"This was found in {runs}" if is_measured else predicted
        verb = "probably does" if plan.before.guessed and not is_measured else "does"
        words = f"It {verb} not fit on every card" if fits_some else f"It {verb} not fit"
        return Headline(words, "bold red", f"{basis}. Nothing was written.")
    if plan.verified == "gpu":
        return Headline(fits, "bold green", f"Confirmed on the GPU, in {runs}.")
    if plan.verified:
        basis = f"Confirmed under a cap on RAM, in {runs}. That is no proof for a GPU."
        return Headline(f"{fits}, on the CPU", "bold green", basis)
    if plan.fits:
        return Headline(fits, "bold green", f"{predicted}: {plan.unverified}.")
    if plan.after and plan.after.guessed:
        return Headline(f"It may fit{as_it_is}", "bold yellow", f"{predicted}: {plan.unverified}.")
    basis = f"Some of the model cannot be counted, and {plan.unverified}. See below."
    return Headline("It is not known whether it fits", "bold yellow", basis)
