"""`calibrate`: a few small runs measure the profile of this card and this Caffe.

Each run differs from an earlier one in one term of the profile. docs/gpu.md has the method.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from protofit.errors import CaffeError, FileError, GpuError, OptionError
from protofit.files import exists, load, replace_files, replaced_notices
from protofit.layers import small_nets
from protofit.machine import Caffe, Gpu, Target, find_target, gpus
from protofit.machine.cards import open_driver, rereading
from protofit.machine.profile_choice import kept_path, possible_profiles, profile_text
from protofit.memory import Estimate, Profile, predict
from protofit.model import Model
from protofit.model.schema import message_class
from protofit.notices import Notice
from protofit.options import Cards, Options, PathLike, as_path
from protofit.run.process import scratch_folder
from protofit.run.trial import Trial, run_trial
from protofit.sizes import GIB, MIB, format_size

SIZES = ("context", "thread", "cudnn", "handle", "stream")
_TERMS = (*SIZES, "workspace")

_SOLVER = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 1\n'
_DRIFT = 4 * MIB  # Two of CUDA's blocks.
_PATIENCE = 2.0  # The driver needs a moment to take back what a run held.
_DATABASES = ("first", "second")
_BLOCK = 2 * MIB  # CUDA's memory grows in these steps.
_NOISE = 3 * _BLOCK
_FEWEST_HANDLES, _MOST_HANDLES = 3, 384
_DEAREST_HANDLE = 32 * MIB  # Three times what any stack is known to take.
_PHYSICAL = {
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
    target, card, found = _machine(Options.of(locals()))
    with scratch_folder() as folder:
        bench = _Bench(target, card, folder)
        measuring = _Measuring(bench, possible_profiles(card, found.build))
        measuring.measure()
    path, text = kept_path(card, found), profile_text(measuring.profile, card, found)
    backups = replace_files(dict.fromkeys(filter(None, (path, copy)), text))
    replaced = replaced_notices({file: kept for file, kept in backups.items() if file == copy})
    warnings = (*target.card_warnings, *bench.warnings, *measuring.warnings(), *replaced)
    unmeasured = tuple(term for term in _TERMS if term in measuring.unmeasured)
    return Calibration(
        measuring.profile, path, bench.runs, unmeasured, tuple(dict.fromkeys(warnings))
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


class _Reading(NamedTuple):
    need: Estimate
    peak: int

    def unexplained(self, profile: Profile) -> int:
        return self.peak - self.need.under(profile).total_bytes


class _Rejected(CaffeError):
    """Caffe ended with an error of its own."""


class _Bench:
    """Runs nets one after the other. Raises GpuError if another program could spoil a figure."""

    def __init__(self, target: Target, card: Gpu, folder: Path) -> None:
        self.target, self.card, self.folder = target, card, folder
        self.runs = 0
        self.warnings: list[Notice] = []

    def run(self, what: str, net: str) -> _Reading:
        self._refuse_company(own=0)
        self.runs += 1
        (self.folder / "net.prototxt").write_text(net)
        (self.folder / "solver.prototxt").write_text(_SOLVER)
        model = load(self.folder / "solver.prototxt", root=self.folder)
        trial = self._undisturbed_trial(model, what)
        if trial.outcome == "out_of_memory" and not trial.survived:
            raise self.too_full(what)
        if not trial.survived:
            failure = _Rejected if trial.outcome == "error" else CaffeError
            raise failure(f"Caffe failed in the run that measures {what}: {trial.message}")
        if not trial.peak_bytes:
            raise GpuError(f"the run that measures {what} gave no figure: {trial.message}")
        self.warnings += _of_the_whole_card(trial)
        return _Reading(predict(model, self.target.engine or "cudnn"), trial.peak_bytes)

    def too_full(self, what: str) -> GpuError:
        return GpuError(
            f"only {format_size(self.target.room_bytes)} is free on {self.card}, which is "
            f"too little to measure {what}; close other programs, and try again"
        )

    def _undisturbed_trial(self, model: Model, what: str) -> Trial:
        options, in_use = self.target.options, [0]

        def tick(_text: str) -> None:
            options.progress(f"run {self.runs} of at most {len(_TERMS)}: measuring {what}")
            self._refuse_company(own=1)
            in_use.append(self._now().used_bytes or 0)

        def drift() -> int:
            """What others hold matters only if the driver gave no figure for Caffe alone."""
            if not _of_the_whole_card(trial):
                return 0
            # Caffe itself gives nothing back until it ends.
            fall = max(most - used for most, used in zip(accumulate(in_use, max), in_use))
            return max(fall, abs((self._now().used_bytes or 0) - (self.card.used_bytes or 0)))

        watched = replace(self.target, options=replace(options, progress=tick))
        trial = run_trial(model, watched, one_step=True)
        deadline = time.monotonic() + _PATIENCE
        while (self._computing() or drift() > _DRIFT) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._refuse_company(own=0)
        if (change := drift()) > _DRIFT:
            raise GpuError(
                f"the memory of other programs on {self.card} changed by {format_size(change)}, "
                "and the driver gives no figure for Caffe alone; close them, and try again"
            )
        return trial

    def _refuse_company(self, own: int) -> None:
        """They are counted, because in a container Caffe goes by another number."""
        if len(pids := self._computing()) > own:
            names = ", ".join(str(each) for each in self._now().processes if each.pid in pids)
            raise GpuError(
                f"{self.card} is busy with {names or 'another program'}; try again when nothing "
                "else computes on it"
            )

    def _now(self) -> Gpu:
        with rereading(self.card) as read:
            return read() or self.card

    def _computing(self) -> set[int]:
        if self.card.shares_host_memory:  # No driver lists its processes.
            return set()
        with open_driver() as driver:
            return driver.computing(self.card.index)


def _of_the_whole_card(trial: Trial) -> list[Notice]:
    return [notice for notice in trial.warnings if notice.code == "whole_card_measured"]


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


class _Measuring:
    """Starts from the worst of the profiles that are `possible`, and measures term by term."""

    def __init__(self, bench: _Bench, possible: Sequence[Profile]) -> None:
        self._bench, self._possible = bench, possible
        sizes: dict[str, Any] = {term: max(getattr(it, term) for it in possible) for term in SIZES}
        self.profile = replace(possible[-1], name=bench.card.name, basis="calibrated", **sizes)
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
            self.profile = replace(self.profile, algorithm="winograd", workspace="capped")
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

    def _measure_thread(self, bare: _Reading) -> None:
        for name in _DATABASES:
            _write_database(self._bench.folder / name)
        try:
            reading = self._bench.run("a prefetching thread", small_nets.reading(_DATABASES))
        except _Rejected as error:
            self._skip(f"this Caffe may have no LMDB ({error})", "thread")
        else:
            self._solve("thread", reading, bare)
            self._require_physical(reading)

    def _measure_handles(self, bare: _Reading, first: _Reading) -> None:
        """What the runs so far have shown decides how many handles the next one can afford."""
        each = min((first.peak - bare.peak + _BLOCK) // first.need.cudnn_handles, _DEAREST_HANDLE)
        count = self._affordable(first, each)
        plain = self._bench.run("a cuDNN handle", small_nets.with_handles(plain=count))
        self._solve("handle", plain, first)
        count = self._affordable(first, self.profile.handle * 5 // 4 + _BLOCK // 2)
        streams = self._bench.run("a stream", small_nets.with_handles(with_streams=count))
        self._solve("stream", streams, first)
        if not self.profile.stream:  # Both runs measure a handle, and this one is sized better.
            self._solve("handle", streams, first)
        self._solve("cudnn", first, bare)
        self._require_physical(first, plain, streams)
        self._has_handles = streams.peak - bare.peak > _NOISE

    def _affordable(self, base: _Reading, each: int) -> int:
        room = min((self._bench.target.room_bytes - base.peak) // 2, GIB)
        count = min(room // max(each, 1), _MOST_HANDLES)
        if count < _FEWEST_HANDLES:
            raise self._bench.too_full("a cuDNN handle")
        return count

    def _measure_workspace(self) -> None:
        run, expected = self._bench.run("the workspace", small_nets.with_workspaces()), self.profile
        kind = self._possible[0].workspace
        laws = [
            replace(expected, algorithm="copies", workspace=kind),
            replace(expected, algorithm="winograd", workspace=kind),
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

    def _solve(self, term: str, run: _Reading, base: _Reading | None = None) -> None:
        """Give `term` the size that explains what `run` took more than `base`."""

        def sized(size: int) -> Profile:
            change: dict[str, Any] = {term: size}
            return replace(self.profile, **change)

        def gap(size: int) -> int:
            return run.unexplained(sized(size)) - (base.unexplained(sized(size)) if base else 0)

        self.profile = sized(max(0, gap(0) // (gap(0) - gap(1))))

    def _require_physical(self, *runs: _Reading) -> None:
        """A size below zero was raised to zero, and then the profile does not explain its run."""
        possible = all(getattr(self.profile, term) in _PHYSICAL[term] for term in SIZES)
        misses = (abs(run.unexplained(self.profile)) - run.peak // 50 for run in runs)
        if not possible or max(misses) > _NOISE:
            raise self._impossible()

    def _impossible(self) -> GpuError:
        return GpuError(
            f"the runs on {self._bench.card} gave figures that cannot be right; close "
            "other programs that use the card, and try again"
        )

    def _skip(self, reason: str, *terms: str) -> None:
        self.unmeasured.update(dict.fromkeys(terms, f"{reason}, so built-in figures are used"))
