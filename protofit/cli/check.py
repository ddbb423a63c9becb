"""`protofit check`: test-run a model as it is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from protofit.cli import options, output
from protofit.cli.output import Exit
from protofit.model import Model
from protofit.plan.checking import check, check_command
from protofit.run import Trial
from protofit.sizes import format_size

_VERDICTS = {
    "fits": ("Fits", "bold green", Exit.DONE),
    "out_of_memory": ("Out of memory", "bold red", Exit.DOES_NOT_FIT),
    "unmeasured": ("It is not known whether it fits. It ran", "bold yellow", Exit.CAFFE_FAILED),
    "error": ("Failed", "bold red", Exit.CAFFE_FAILED),
    "timeout": ("Timed out", "bold red", Exit.CAFFE_FAILED),
}
_PHASES = {None: "", "setup": " during set-up", "train": " in training", "test": " in a test net"}
_FOR_COMMANDS = ("memory", "headroom", "gpu", "device", "caffe", "timeout", "verbose", "as_json")
_BAR_WIDTH = 40


class _FileOrCommand(click.Command):
    """What follows `--` is a command to run in place of FILE."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" not in args:
            return super().parse_args(ctx, args)
        split = args.index("--")
        ctx.meta["command"] = args[split + 1 :]
        if not ctx.meta["command"]:
            ctx.fail("a command must follow --")
        shared = [param for param in self.params if param.name in _FOR_COMMANDS]
        return click.Command(self.name, params=shared, help=self.help).parse_args(ctx, args[:split])

    def invoke(self, ctx: click.Context) -> Any:
        if "command" not in ctx.meta:
            return super().invoke(ctx)
        how = dict(ctx.params)
        verbose, as_json = how.pop("verbose"), how.pop("as_json")
        with output.progress() as progress:
            trial = check_command(ctx.meta["command"], progress=progress, **how)
        return _report(trial, verbose, as_json)


@click.command(cls=_FileOrCommand, short_help="Test-run a model as it is.")
@options.model
@options.memory
@options.headroom
@options.gpu
@options.device
@options.caffe
@options.profile
@options.weights
@options.tests
@options.timeout
@options.verbose
@options.as_json
def command(model: Model, weights: Path | None, verbose: bool, as_json: bool, **how: Any) -> None:
    """Test-run FILE with real Caffe: one training step, then every test net.

    None of your files change. For a model that only a script can start, give the script's command
    after -- in place of FILE; it runs as it is, for 60 seconds or --timeout.

    \b
    Examples:
      protofit check solver.prototxt
      protofit check solver.prototxt --device cpu --memory 1GiB
      protofit check --timeout 120 -- python solve.py
    """
    with output.progress() as progress:
        trial = check(model, weights=weights, progress=progress, **how)
    _report(trial, verbose, as_json)


def _report(trial: Trial, verbose: bool, as_json: bool) -> None:
    verdict, style, status = _VERDICTS[trial.outcome]
    is_real = all(notice.code != "not_real_size" for notice in trial.warnings)
    if trial.outcome == "fits" and not is_real:
        verdict, style, _ = _VERDICTS["unmeasured"]
    if as_json:
        output.print_json({**vars(trial), "warnings": output.notices_json(trial.warnings)})
    else:
        output.line(f"{verdict}{_PHASES[trial.phase]}, on the {trial.device.upper()}.", style)
        for line in trial.message.splitlines():
            output.line(line)
        if is_real:
            _show_peak(trial)
        if trial.outcome == "out_of_memory":
            output.paragraph("`protofit fit` finds the settings that fit.")
        if trial.outcome == "fits" and trial.device == "cpu":
            output.paragraph("This was host memory. A run on the CPU is no proof for a GPU.")
        output.warnings(trial.warnings, verbose)
    click.get_current_context().exit(status)


def _show_peak(trial: Trial) -> None:
    if trial.peak_bytes is None or not trial.budget_bytes or not trial.survived:
        return
    share = trial.peak_bytes / trial.budget_bytes
    bar = output.bar(share, _BAR_WIDTH, "green" if share <= 1 else "red")
    output.echo(bar, f" {share:.0%} of {format_size(trial.budget_bytes)}")
