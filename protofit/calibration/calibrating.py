"""`calibrate`: a few small runs measure the profile of this card and this Caffe."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from protofit.arguments import as_card_numbers, as_listener, as_path, as_seconds
from protofit.calibration.bench import TERMS, Bench
from protofit.calibration.measuring import Measuring
from protofit.calibration.quiet import quiet_card
from protofit.errors import GpuError, Notice, OptionError
from protofit.machine import Caffe, Cards, Gpu, PathLike, Target, find_target, gpus
from protofit.machine.profile_choice import keep_profile, matching_profile
from protofit.memory import PROFILES, Profile
from protofit.model.files import exists
from protofit.run.process import scratch_folder


@dataclass(frozen=True)
class Calibration:
    """The profile is kept at `path`. Its `unmeasured` terms are those of a built-in profile."""

    profile: Profile
    path: Path
    runs: int
    unmeasured: tuple[str, ...]
    warnings: tuple[Notice, ...]


def calibrate(
    *,
    caffe: PathLike | None = None,
    gpu: Cards | None = None,
    output: PathLike | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Calibration:
    """Measure this card and this Caffe in six small runs at most, and keep their profile.

    `output` gets a copy. A busy card raises GpuError, and after any error nothing is written.
    """
    copy = None if output is None else Path(as_path("--output", output))
    if copy and exists(copy) and not copy.is_file():
        raise OptionError(f"--output names {copy}, which is not a file")
    seconds, tell = as_seconds("--timeout", timeout), as_listener("progress", progress)
    target, card, found = _machine(caffe, gpu)
    built_in = matching_profile(card, found.build) or target.profile
    with scratch_folder() as folder, quiet_card(card) as quiet:
        bench = Bench(target, folder, quiet, seconds, tell)
        measuring = Measuring(bench, built_in, card.name)
        measuring.measure()
    warnings = (*target.card_warnings, *bench.warnings, *measuring.warnings())
    return Calibration(
        profile=measuring.profile,
        path=keep_profile(measuring.profile, card, found, copy),
        runs=bench.runs,
        unmeasured=tuple(term for term in TERMS if term in measuring.unmeasured),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _machine(caffe: PathLike | None, gpu: Cards | None) -> tuple[Target, Gpu, Caffe]:
    if len(as_card_numbers(gpu)) > 1:
        raise OptionError("calibrate measures one card at a time; give --gpu one number")
    # With a profile named, the kept one is not read. It may be damaged.
    target = find_target(None, "estimate", gpu=gpu, caffe=caffe, profile=PROFILES["pascal"])
    if target.caffe and target.caffe.identity.cpu_only:
        raise GpuError(f"{target.why_not_runnable()}; give --caffe a GPU build")
    if target.card is None:
        gpus()  # It raises if there is no card at all.
        raise GpuError(target.card_warnings[0].message)
    if target.card.free_bytes is None:
        raise GpuError(f"the driver does not say what is in use on {target.card}")
    return target, target.card, target.require_caffe()
