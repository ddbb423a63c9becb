"""`protofit fit`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from protofit.cli import options, outcome, output
from protofit.cli.output import Exit
from protofit.model import Model, Written
from protofit.plan import Plan, fit

# What `check` needs to be told again. The written solver leads to its nets by itself.
_FOR_CHECK = (
    "memory",
    "headroom",
    "gpu",
    "device",
    "weights",
    "mode",
    "define",
    "data_shape",
    "stage",
    "level",
)
_FOR_UNWRITTEN = ("net", "test_net")
_SUGGESTED_FOLDER = "fitted"


@click.command("fit", short_help="Choose the settings that fit, write them, and test-run them.")
@options.memory
@options.headroom
@outcome.destination
@click.option(
    "--min-batch",
    type=int,
    default=1,
    metavar="N",
    help="Keep the training batch at N or more.",
)
@click.option(
    "--min-crop",
    type=int,
    metavar="N",
    help="Allow a smaller crop, down to N. This changes what is learned.",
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
    help="Lower prefetch and give layers engine: CAFFE whenever that allows a larger batch, or "
    "never. Default: engine: CAFFE where it helps much.",
)
@options.effective_batch
@options.model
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
@options.verbose
@options.as_json
def command(
    model: Model,
    folder: Path | None,
    in_place: bool,
    no_verify: bool,
    verbose: bool,
    as_json: bool,
    **how: Any,
) -> None:
    """Choose the settings that fit, rewrite the files, and test-run them.

    FILE is a solver, or a net alone. Without -o or --in-place, only the diff is shown.

    \b
    Example:
      protofit fit solver.prototxt --memory 2GiB -o fitted/
    """
    outcome.check_destination(folder, in_place)
    with output.progress() as progress:
        plan = fit(model, verify=not no_verify, progress=progress, **how)
    written = outcome.write(plan, folder, in_place)
    if as_json:
        keys = ("fits", "budget_bytes", "verified", "trials", "peak_bytes")
        output.print_json(
            {**outcome.as_json(plan, written), **{key: getattr(plan, key) for key in keys}}
        )
    else:
        outcome.show_changes(plan, written, verbose)
        output.line()
        _show_verdict(plan, written)
    click.get_current_context().exit(Exit.DOES_NOT_FIT if plan.fits is False else Exit.DONE)


def _show_verdict(plan: Plan, written: Written | None) -> None:
    fits = "It fits" + ("" if plan.changes else " as it is")
    runs = f"{plan.trials} test-run{'s' * (plan.trials != 1)}"
    if plan.fits is False:
        basis = f"{runs.capitalize()} showed that" if plan.trials else "This is a prediction"
        output.paragraph(
            f"{basis}, and nothing was written.",
            "bold red",
            "It does not fit. ",
        )
    elif plan.verified == "gpu":
        output.paragraph(f"Confirmed on the GPU, in {runs}.", "bold green", f"{fits}. ")
    elif plan.verified:
        output.paragraph(
            f"Confirmed under a cap on host memory, in {runs}. That is no proof for a GPU.",
            "bold green",
            f"{fits}, on the CPU. ",
        )
    elif plan.fits:
        output.paragraph(f"This is a prediction: {plan.unverified}.", "bold green", f"{fits}. ")
    else:
        output.paragraph(
            f"The prediction is incomplete, and {plan.unverified}.",
            "bold yellow",
            "It is not known whether it fits. ",
        )
    for advice in plan.advice:
        output.paragraph(advice)
    if plan.fits is not False:
        if not plan.verified:
            _show_confirmation(plan, written)
        outcome.show_ending(plan, written)


def _show_confirmation(plan: Plan, written: Written | None) -> None:
    context = click.get_current_context()
    file = plan.model.files[0].path
    when = "Confirm it, where Caffe will run, with:"
    if written:
        file = written.paths[0]
    elif plan.changes:
        file = Path(_SUGGESTED_FOLDER, file.name)
        when = f"After -o {_SUGGESTED_FOLDER}, confirm it, where Caffe will run, with:"
    words: list[object] = ["protofit", "check", file]
    for parameter in context.command.params:
        name = str(parameter.name)
        wanted = name in _FOR_CHECK or (name in _FOR_UNWRITTEN and file == plan.model.files[0].path)
        if wanted and context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            for value in _as_typed(context.params[name]):
                words += parameter.opts[0], value
    if plan.model.root != Path.cwd().resolve():
        words += "--root", plan.model.root
    output.line(when)
    output.line(f"  {output.shell(words)}")


def _as_typed(value: object) -> list[object]:
    if isinstance(value, dict):
        return [f"{name}={text}" for name, text in value.items()]
    return list(value) if isinstance(value, tuple) else [value]
