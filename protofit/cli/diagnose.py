"""`protofit diagnose`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from protofit.cli import options, output, report
from protofit.errors import FileError
from protofit.memory import Estimate
from protofit.sizes import format_size
from protofit.tools.diagnose import Diagnosis, diagnose

_CAUSES = {
    "gpu_memory": "out of GPU memory",
    "host_memory": "out of host memory",
    "blob_too_large": "one blob is too large",
    "setup": "the installation or environment",
    "model": "the model or its script",
    "ambiguous": "ambiguous: it may be memory, or something else",
    "none": "none",
}
_FRAMEWORKS = {"caffe": "Caffe", "pytorch": "PyTorch", "nnabla": "NNabla", "chainer": "Chainer"}
_PHASES = {"setup": "set-up", "train": "training", "test": "test or validation"}


@click.command("diagnose", short_help="Say why a run died, from its log, and what to do.")
@click.argument("log", type=click.Path(allow_dash=True))
@options.memory
@options.headroom
@options.overhead
@options.engine
@options.profile
@options.gpu
@options.verbose
@options.as_json
def command(log: str, verbose: bool, as_json: bool, **given: Any) -> None:
    """Say why a run died and what to do, from a log of Caffe, PyTorch, NNabla or Chainer.

    LOG may be - for standard input. With --memory or a GPU, a Caffe log is enough to give the
    settings that would fit.

    \b
    Examples:
      protofit diagnose train.log --memory 2GiB
      python train.py 2>&1 | protofit diagnose -
    """
    if log == "-" and sys.stdin is None:
        raise FileError("standard input is closed")
    diagnosis = diagnose(click.open_file("-", "rb") if log == "-" else Path(log), **given)
    if as_json:
        output.print_json(_as_json(diagnosis))
    else:
        _show(diagnosis, verbose)


def _show(diagnosis: Diagnosis, verbose: bool) -> None:
    requested, estimate = diagnosis.requested_bytes, _estimate(diagnosis)
    is_inference = diagnosis.mode == "inference" and diagnosis.phase != "setup"
    facts = {
        "cause": _CAUSES[diagnosis.cause],
        "framework": _FRAMEWORKS.get(diagnosis.framework or ""),
        "phase": "inference" if is_inference else _PHASES.get(diagnosis.phase or ""),
        "asked for": requested and format_size(requested),
        "line": diagnosis.line,
        "predicted": estimate and f"for {report.conditions(estimate)}",
    }
    for label, fact in facts.items():
        if fact:
            output.line(f"{label:<11}{fact}", "bold" if label == "cause" else "")
    output.line()
    output.paragraph(diagnosis.summary)
    if diagnosis.advice:
        output.line()
    for number, (text, command) in enumerate(diagnosis.hints, 1):
        output.paragraph(f"{text}:" if command else text, "bold", label=f"{number}. ")
        if command:
            output.line(f"  {command}", "cyan")
    warnings = [each for each in diagnosis.warnings if verbose or each.gravity != "note"]
    if warnings:
        output.line()
    report.if_known(warnings)
    output.warnings(warnings)


def _estimate(diagnosis: Diagnosis) -> Estimate | None:
    """That of the advised settings, if there are any: the worst profile depends on them."""
    return (diagnosis.plan and diagnosis.plan.after) or diagnosis.estimate


def _as_json(diagnosis: Diagnosis) -> dict[str, object]:
    plan, estimate = diagnosis.plan, diagnosis.estimate
    basis = _estimate(diagnosis)
    profile = basis.profile if basis and "given" not in basis.overhead_parts else None
    settings = plan.settings if plan and plan.after else None
    return {
        "cause": diagnosis.cause,
        "framework": diagnosis.framework,
        "phase": diagnosis.phase,
        "mode": diagnosis.mode,
        "requested_bytes": diagnosis.requested_bytes,
        "line": diagnosis.line,
        "summary": diagnosis.summary,
        "advice": list(diagnosis.advice),
        "estimated_bytes": estimate.total_bytes if estimate and estimate.complete else None,
        "profile": profile and profile.name,
        "fits": plan.fits if plan else None,
        "settings": report.settings_json(settings) if settings else None,
        "warnings": output.notices_json(diagnosis.warnings),
    }
