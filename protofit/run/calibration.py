"""`calibrate`: a few small runs measure the profile of this card and this Caffe.

Each run differs from an earlier one in one term of the profile. docs/calibrate.md has the method.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

from protofit.arguments import as_card_numbers, as_listener, as_path, as_seconds
from protofit.errors import CaffeError, FileError, GpuError, Notice, OptionError
from protofit.layers import small_nets
from protofit.machine import Caffe, Cards, Gpu, PathLike, Target, find_target, gpus
from protofit.machine.profile_choice import keep_profile, matching_profile
from protofit.machine.quiet import QuietCard, quiet_card
from protofit.memory import PROFILES, Estimate, Profile, estimate
from protofit.model import load
from protofit.model.files import exists
from protofit.model.schema import message_class
from protofit.run.process import scratch_folder
from protofit.run.trial import run_trial
from protofit.sizes import GIB, MIB, format_size

SIZES = ("context", "thread", "cudnn", "handle", "stream")
TERMS = (*SIZES, "workspace")

_SOLVER = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 1\n'
_DATABASES = ("first", "second")
_BLOCK = 2 * MIB  # CUDA's memory grows in these steps.
_NOISE = 3 * _BLOCK
_FEWEST_HANDLES, _MOST_HANDLES = 3, 384
_DEAREST_HANDLE = 32 * MIB  # Three times what any stack is known to take.
_POSSIBLE = {
    "context": range(8 * MIB, 4 * GIB),
    "thread": range(GIB),
    "cudnn": range(4 * GIB),
    "handle": range(128 * MIB),
    "stream": range(128 * MIB),
}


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
        bench = _Bench(target, folder, quiet, seconds, tell)
        measuring = _Measuring(bench, built_in, card.name)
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


class _Run(NamedTuple):
    need: Estimate
    peak: int

    def unexplained(self, profile: Profile) -> int:
        return self.peak - self.need.under(profile).total_bytes


class _Rejected(CaffeError):
    """Caffe ended with an error of its own."""


class _Bench:
    """Runs small nets, one after the other, on a card that must stay quiet."""

    def __init__(
        self,
        target: Target,
        folder: Path,
        quiet: QuietCard,
        timeout: float | None,
        progress: Callable[[str], None],
    ) -> None:
        self.target, self.folder = target, folder
        self._quiet, self._timeout, self._progress = quiet, timeout, progress
        self.runs = 0
        self.warnings: list[Notice] = []

    def run(self, what: str, net: str) -> _Run:
        def tick(_text: str) -> None:
            self._progress(f"run {self.runs} of at most {len(TERMS)}: measuring {what}")
            self._quiet.during_a_run()

        self.runs += 1
        (self.folder / "net.prototxt").write_text(net)
        (self.folder / "solver.prototxt").write_text(_SOLVER)
        model = load(self.folder / "solver.prototxt", root=self.folder)
        trial = run_trial(model, self.target, timeout=self._timeout, progress=tick, one_step=True)
        notices = {notice.code: notice for notice in trial.warnings}
        self._quiet.after_a_run(by_process="whole_card_measured" not in notices)
        if trial.survived and trial.peak_bytes and "may_have_spilled" not in notices:
            self.warnings += filter(None, [notices.get("whole_card_measured")])
            return _Run(estimate(model, self.target.engine or "cudnn"), trial.peak_bytes)
        if trial.outcome == "out_of_memory" or "may_have_spilled" in notices:
            raise self.too_full(what)
        if trial.survived:
            raise GpuError(f"Caffe ran, but the driver showed no memory on {self.target.card}")
        failure = _Rejected if trial.outcome == "error" else CaffeError
        raise failure(f"Caffe failed in the run that measures {what}: {trial.message}")

    def too_full(self, what: str) -> GpuError:
        return GpuError(
            f"only {format_size(self.target.room_bytes)} is free on {self.target.card}, which is "
            f"too little to measure {what}; close other programs, and try again"
        )


class _Measuring:
    """Turns a built-in profile into a measured one, term by term."""

    def __init__(self, bench: _Bench, built_in: Profile, name: str) -> None:
        self._bench, self._built_in = bench, built_in
        self.profile = replace(built_in, name=name, basis="calibrated")
        self.unmeasured: dict[str, str] = {}  # Each term, with the reason.
        self._has_handles = False

    def measure(self) -> None:
        bare = self._bench.run("the context", small_nets.bare())
        self._solve("context", bare)
        self._require_physical(bare)
        self._measure_thread(bare)
        if self._bench.target.engine == "caffe":
            self._skip("this Caffe has no cuDNN", "cudnn", "handle", "stream", "workspace")
            return
        first = self._bench.run("cuDNN's own code", small_nets.with_handles())
        if self.profile.workspace == "shared":
            self._solve("cudnn", first, bare)
            self._require_physical(first)
            self._skip("this fork shares them among its layers", "handle", "stream", "workspace")
            return
        self._measure_handles(bare, first)
        if self.profile.workspace == "pooled":
            self._skip("this fork has a pool for it", "workspace")
        elif self._has_handles or self._bench.target.engine:
            self._measure_workspace()
        else:
            self.profile = replace(self.profile, algorithm="winograd")
            self.unmeasured["workspace"] = "no cuDNN was seen, so the smallest kind is used"

    def warnings(self) -> Iterator[Notice]:
        for reason in dict.fromkeys(self.unmeasured.values()):
            terms = ", ".join(term for term, why in self.unmeasured.items() if why == reason)
            yield Notice("not_calibrated", f"not measured: {terms}; {reason}")
        if self._bench.target.engine is None:
            engine = "cudnn" if self._has_handles else "caffe"
            yield Notice(
                "library_not_read",
                "Caffe's library could not be read, so calibrate again yourself when it changes. "
                f"The runs show {'a' if self._has_handles else 'no'} cost for cuDNN; give "
                f"--engine {engine} to plan for that build alone",
            )

    def _measure_thread(self, bare: _Run) -> None:
        for name in _DATABASES:
            _write_database(self._bench.folder / name)
        try:
            reading = self._bench.run("a prefetching thread", small_nets.reading(_DATABASES))
        except _Rejected as error:
            self._skip(f"this Caffe may have no LMDB ({error})", "thread")
        else:
            self._solve("thread", reading, bare)
            self._require_physical(reading)

    def _measure_handles(self, bare: _Run, first: _Run) -> None:
        """What the runs so far have shown decides how many handles the next one can afford."""
        each = min((first.peak - bare.peak + _BLOCK) // first.need.cudnn_handles, _DEAREST_HANDLE)
        count = self._affordable(first, each)
        plain = self._bench.run("a cuDNN handle", small_nets.with_handles(plain=count))
        self._solve("handle", plain, first)
        count = self._affordable(first, self.profile.handle * 5 // 4 + _BLOCK // 2)
        streams = self._bench.run("a stream", small_nets.with_handles(with_streams=count))
        self._solve("stream", streams, first)
        if (
            not self.profile.stream
        ):  # Then both runs measure a handle, and this one is sized better.
            self._solve("handle", streams, first)
        self._solve("cudnn", first, bare)
        self._require_physical(first, plain, streams)
        self._has_handles = streams.peak - bare.peak > _NOISE

    def _affordable(self, base: _Run, each: int) -> int:
        room = min((self._bench.target.room_bytes - base.peak) // 2, GIB)
        count = min(room // max(each, 1), _MOST_HANDLES)
        if count < _FEWEST_HANDLES:
            raise self._bench.too_full("a cuDNN handle")
        return count

    def _measure_workspace(self) -> None:
        run, expected = self._bench.run("the workspace", small_nets.with_workspaces()), self.profile
        laws = [
            replace(expected, algorithm="copies"),
            replace(expected, algorithm="winograd"),
            replace(expected, algorithm="copies", workspace="uncapped"),  # A port without the mark.
        ]
        best = min(laws, key=lambda law: abs(run.unexplained(law)))
        predicted = run.need.under(best).overhead_parts["workspace"]
        if run.unexplained(best) > 2 * predicted + 8 * _NOISE:
            raise self._impossible()
        # cuDNN may take less for one shape than it does as a rule. More is never set aside.
        if abs(run.unexplained(best)) <= _NOISE + predicted // 4 or run.unexplained(expected) > 0:
            self.profile = best
        else:
            self._skip("the run took less than expected, and matched no known kind", "workspace")

    def _solve(self, term: str, run: _Run, base: _Run | None = None) -> None:
        """Give `term` the size that explains what `run` took more than `base`."""

        def sized(size: int) -> Profile:
            change: dict[str, Any] = {term: size}
            return replace(self.profile, **change)

        def gap(size: int) -> int:
            return run.unexplained(sized(size)) - (base.unexplained(sized(size)) if base else 0)

        self.profile = sized(max(0, gap(0) // (gap(0) - gap(1))))

    def _require_physical(self, *runs: _Run) -> None:
        """A size below zero was raised to zero, and then the profile does not explain its run."""
        possible = all(getattr(self.profile, term) in _POSSIBLE[term] for term in SIZES)
        misses = (abs(run.unexplained(self.profile)) - run.peak // 50 for run in runs)
        if not possible or max(misses) > _NOISE:
            raise self._impossible()

    def _impossible(self) -> GpuError:
        return GpuError(
            f"the runs on {self._bench.target.card} gave figures that cannot be right; close "
            "other programs that use the card, and try again"
        )

    def _skip(self, reason: str, *terms: str) -> None:
        told = f"{reason}, so the built-in profile {self._built_in.name} is used instead"
        self.unmeasured.update(dict.fromkeys(terms, told))


def _write_database(path: Path) -> None:
    """An LMDB of one pixel."""
    import lmdb

    pixel = message_class("Datum")(channels=1, height=1, width=1, data=b"\0", label=0)
    # From py-lmdb 3 on, a new database is in a format that Caffe's LMDB cannot read.
    old_format: dict[str, Any] = (
        {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}
    )
    try:
        with lmdb.open(
            str(path), map_size=MIB, lock=False, **old_format
        ) as database, database.begin(write=True) as writing:
            writing.put(b"0", pixel.SerializeToString())
    except lmdb.Error as error:
        raise FileError(f"cannot write a small database for the runs: {error}") from None
