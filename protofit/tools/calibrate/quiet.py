"""Makes sure that what is measured on a card is Caffe's memory alone."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Callable, Iterator

from protofit.errors import GpuError
from protofit.machine.cards import rereading
from protofit.machine.nvml import Gpu, open_driver
from protofit.sizes import MIB, format_size

_DRIFT = 4 * MIB  # Two of CUDA's blocks.
_PATIENCE = 2.0  # The driver needs a moment to take back what a run held.


class QuietCard:
    """Each method raises GpuError if another program could spoil the figures."""

    def __init__(self, card: Gpu, read_card: Callable[[], Gpu | None]) -> None:
        self._card, self._read_card = card, read_card
        self._highest = self._fall = 0
        self._refuse_company(runs=0)

    def during_a_run(self) -> None:
        self._refuse_company(runs=1)
        used = self._used()
        self._highest = max(self._highest, used)
        self._fall = max(self._fall, self._highest - used)  # Caffe itself gives nothing back.

    def after_a_run(self, by_process: bool) -> None:
        """What others hold matters only if the driver gave no figure `by_process`."""

        def change() -> int:
            return 0 if by_process else abs(self._used() - (self._card.used_bytes or 0))

        deadline = time.monotonic() + _PATIENCE
        while (_computing(self._card) or change() > _DRIFT) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._refuse_company(runs=0)
        drift = max(change(), 0 if by_process else self._fall)
        self._highest = self._fall = 0
        if drift > _DRIFT:
            raise GpuError(
                f"the memory of other programs on {self._card} changed by {format_size(drift)}, "
                "and the driver gives no figure for Caffe alone; close them, and try again"
            )

    def _used(self) -> int:
        return (self._read_card() or self._card).used_bytes or 0

    def _refuse_company(self, runs: int) -> None:
        """They are counted, because in a container Caffe goes by another number."""
        pids = _computing(self._card)
        if len(pids) > runs:
            processes = (self._read_card() or self._card).processes
            names = ", ".join(str(process) for process in processes if process.pid in pids)
            raise GpuError(
                f"{self._card} is busy with {names or 'another program'}; try again when nothing "
                "else computes on it"
            )


@contextmanager
def quiet_card(card: Gpu) -> Iterator[QuietCard]:
    with rereading(card) as read_card:
        yield QuietCard(card, read_card)


def _computing(card: Gpu) -> set[int]:
    if card.shares_host_memory:  # No driver lists its processes.
        return set()
    with open_driver() as driver:
        return driver.computing(card.index)
