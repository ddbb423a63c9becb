"""`calibrate`: a few small runs measure the profile of this card and this Caffe."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable

from protofit.errors import GpuError, OptionError
from protofit.files import exists
from protofit.machine import Caffe, Gpu, Target, find_target, gpus
from protofit.machine.profile_choice import keep_profile, matching_profile
from protofit.memory import Profile
from protofit.notices import Notice
from protofit.options import Cards, Options, PathLike, as_path
from protofit.run.process import scratch_folder
from protofit.tools.calibrate.bench import TERMS, Bench
from protofit.tools.calibrate.measuring import Measuring
from protofit.tools.calibrate.quiet import quiet_card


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
    options = Options.of(locals())
    target, card, found = _machine(options)
    built_in = matching_profile(card, found.build) or target.profile
    with scratch_folder() as folder, quiet_card(card) as quiet:
        bench = Bench(target, folder, quiet, options.timeout, options.progress)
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


def _machine(options: Options) -> tuple[Target, Gpu, Caffe]:
    if len(options.gpu) > 1:
        raise OptionError("calibrate measures one card at a time; give --gpu one number")
    # With a profile named, the kept one is not read. It may be damaged.
    target = find_target(replace(options, profile="pascal"), purpose="estimate")
    if target.caffe and target.caffe.identity.cpu_only:
        raise GpuError(f"{target.why_not_runnable()}; give --caffe a GPU build")
    if target.card is None:
        gpus()  # It raises if there is no card at all.
        raise GpuError(target.card_warnings[0].message)
    if target.card.free_bytes is None:
        raise GpuError(f"the driver does not say what is in use on {target.card}")
    return target, target.card, target.require_caffe()
