"""`protofit calibrate`: measure this card and this Caffe."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from protofit.cli import options, output
from protofit.machine import shell
from protofit.sizes import MIB
from protofit.tools.calibrate import SIZES, Calibration, calibrate

_MEANINGS = {
    "context": "CUDA's context",
    "thread": "each prefetching data layer",
    "cudnn": "cuDNN's own code",
    "handle": "each cuDNN handle",
    "stream": "more for each handle of a convolution",
    "workspace": "how convolutions keep their workspace",
}


@click.command(short_help="Measure what this card and this Caffe cost.")
@options.caffe
@click.option("--gpu", metavar="ID", help="The card, numbered as Caffe does. Default: 0.")
@click.option(
    "-o",
    "--output",
    "copy",
    type=options.PATH,
    metavar="FILE",
    help="Also write a copy, to give to --profile on another machine.",
)
@options.timeout
@options.as_json
def command(copy: Path | None, as_json: bool, **how: Any) -> None:
    """Measure what this card and this Caffe cost beyond a model's buffers.

    It takes six small runs at most, and needs a card on which nothing else computes. The profile
    is kept, and the other commands use it from then on.

    \b
    Examples:
      protofit calibrate
      protofit calibrate --caffe ~/caffe --gpu 1 -o server.json
    """
    with output.progress() as progress:
        result = calibrate(output=copy, progress=progress, **how)
    if as_json:
        warnings = output.notices_json(result.warnings)
        output.print_json({**asdict(result), "output": copy, "warnings": warnings})
    else:
        _show(result, copy)


def _show(result: Calibration, copy: Path | None) -> None:
    profile = result.profile
    values = {term: f"{getattr(profile, term) / MIB:.2f} MiB" for term in SIZES}
    values["workspace"] = f"{profile.workspace}, {profile.algorithm}"
    width = max(map(len, values.values()))
    output.line(f"Measured {profile.name} in {result.runs} runs.", "bold green")
    for term, value in values.items():
        meaning = "not measured" if term in result.unmeasured else _MEANINGS[term]
        output.echo(f"  {term:<10} {value:>{width}}  ", output.styled(meaning, "dim"))
    output.line(f"Kept in {result.path}")
    output.paragraph("The other commands now use this profile for this card and this Caffe.")
    if copy:
        output.line(f"On another machine, give {shell.quoted('--profile', copy)}")
    output.warnings(result.warnings)
