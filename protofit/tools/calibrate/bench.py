"""Runs small nets on a card, and reads what Caffe alone took for each."""

from __future__ import annotations

import time
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from protofit.errors import CaffeError, FileError, GpuError
from protofit.files import load
from protofit.machine import Target
from protofit.machine.cards import Gpu, open_driver, rereading
from protofit.memory import Estimate, Profile, predict
from protofit.model import Model
from protofit.model.schema import message_class
from protofit.notices import Notice
from protofit.run.trial import Trial, run_trial
from protofit.sizes import MIB, format_size

SIZES = ("context", "thread", "cudnn", "handle", "stream")
TERMS = (*SIZES, "workspace")

_SOLVER = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 1\n'
_DRIFT = 4 * MIB  # Two of CUDA's blocks.
_PATIENCE = 2.0  # The driver needs a moment to take back what a run held.


class Reading(NamedTuple):
    need: Estimate
    peak: int

    def unexplained(self, profile: Profile) -> int:
        return self.peak - self.need.under(profile).total_bytes


class Rejected(CaffeError):
    """Caffe ended with an error of its own."""


class Bench:
    """Runs nets one after the other. Raises GpuError if another program could spoil a figure."""

    def __init__(self, target: Target, card: Gpu, folder: Path) -> None:
        self.target, self.card, self.folder = target, card, folder
        self.runs = 0
        self.warnings: list[Notice] = []

    def run(self, what: str, net: str) -> Reading:
        self._refuse_company(own=0)
        self.runs += 1
        (self.folder / "net.prototxt").write_text(net)
        (self.folder / "solver.prototxt").write_text(_SOLVER)
        model = load(self.folder / "solver.prototxt", root=self.folder)
        trial = self._undisturbed_trial(model, what)
        if trial.outcome == "out_of_memory" and not trial.survived:
            raise self.too_full(what)
        if not trial.survived:
            failure = Rejected if trial.outcome == "error" else CaffeError
            raise failure(f"Caffe failed in the run that measures {what}: {trial.message}")
        if not trial.peak_bytes:
            raise GpuError(f"the run that measures {what} gave no figure: {trial.message}")
        self.warnings += _of_the_whole_card(trial)
        return Reading(predict(model, self.target.engine or "cudnn"), trial.peak_bytes)

    def too_full(self, what: str) -> GpuError:
        return GpuError(
            f"only {format_size(self.target.room_bytes)} is free on {self.card}, which is "
            f"too little to measure {what}; close other programs, and try again"
        )

    def _undisturbed_trial(self, model: Model, what: str) -> Trial:
        options, in_use = self.target.options, [0]

        def tick(_text: str) -> None:
            options.progress(f"run {self.runs} of at most {len(TERMS)}: measuring {what}")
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


def write_database(path: Path) -> None:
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
