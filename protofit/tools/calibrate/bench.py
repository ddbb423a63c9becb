"""Runs small nets on a card, and reads what each took."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, NamedTuple

from protofit.errors import CaffeError, FileError, GpuError
from protofit.files import load
from protofit.machine import Target
from protofit.memory import Estimate, Profile, predict
from protofit.model.schema import message_class
from protofit.notices import Notice
from protofit.run.trial import run_trial
from protofit.sizes import MIB, format_size
from protofit.tools.calibrate.quiet import QuietCard

SIZES = ("context", "thread", "cudnn", "handle", "stream")
TERMS = (*SIZES, "workspace")

_SOLVER = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 1\n'
_DATABASES = ("first", "second")


class Reading(NamedTuple):
    need: Estimate
    peak: int

    def unexplained(self, profile: Profile) -> int:
        return self.peak - self.need.under(profile).total_bytes


class Rejected(CaffeError):
    """Caffe ended with an error of its own."""


class Bench:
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

    def run(self, what: str, net: str) -> Reading:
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
            return Reading(predict(model, self.target.engine or "cudnn"), trial.peak_bytes)
        if trial.outcome == "out_of_memory" or "may_have_spilled" in notices:
            raise self.too_full(what)
        if trial.survived:
            raise GpuError(f"Caffe ran, but the driver showed no memory on {self.target.card}")
        failure = Rejected if trial.outcome == "error" else CaffeError
        raise failure(f"Caffe failed in the run that measures {what}: {trial.message}")

    def write_databases(self) -> tuple[str, ...]:
        for name in _DATABASES:
            _write_database(self.folder / name)
        return _DATABASES

    def too_full(self, what: str) -> GpuError:
        return GpuError(
            f"only {format_size(self.target.room_bytes)} is free on {self.target.card}, which is "
            f"too little to measure {what}; close other programs, and try again"
        )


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
