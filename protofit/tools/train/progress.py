"""How a training is doing: its pace, and the other programs on its card."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Iterator

from protofit.notices import Notice
from protofit.run.log import RunPhase
from protofit.run.monitor import CardMeter
from protofit.sizes import MIB, format_size

NOTABLE = 32 * MIB


@dataclass(frozen=True)
class Progress:
    """`iteration` and `loss` are the last that Caffe displayed. What is not known yet is None."""

    phase: RunPhase
    iteration: int
    max_iter: int
    loss: float | None
    seconds_left: float | None
    used_bytes: int | None


class Pace:
    def __init__(self, max_iter: int) -> None:
        self.max_iter = max_iter
        self._first = self._last = (0, 0.0)

    def seconds_left(self, iteration: int | None) -> float | None:
        if iteration is None:
            return None
        now = time.monotonic()
        if not self._first[1]:
            self._first = self._last = (iteration, now)
        elif iteration > self._last[0]:
            self._last = (iteration, now)
        done, took = self._last[0] - self._first[0], self._last[1] - self._first[1]
        return (self.max_iter - iteration) * took / done if done else None


class Neighbours:
    """Each program is named once: when it has grown, and less than the headroom is free."""

    def __init__(self, meter: CardMeter, headroom_bytes: int) -> None:
        self._meter = meter
        self._headroom = headroom_bytes
        before = meter.first.processes if meter.first else ()
        self._before = {process.pid: process.used_bytes or 0 for process in before}
        self._named: set[int | None] = set()

    def warnings(self) -> Iterator[Notice]:
        card = self._meter.latest
        if card is None or card.free_bytes is None or card.free_bytes >= self._headroom:
            return
        left = f"only {format_size(card.free_bytes)} is left, and training may run out of memory"
        for pid, what in self._culprits():
            if pid not in self._named:
                self._named.add(pid)
                yield Notice("headroom_taken", f"{what}; {left}")

    def _culprits(self) -> Iterator[tuple[int | None, str]]:
        meter = self._meter
        if not meter.sees_the_run:
            # In a container Caffe goes by another number, and would be taken for a newcomer.
            yield None, "the card is nearly full"
            return
        for process in meter.others:
            growth = (process.used_bytes or 0) - self._before.get(process.pid, 0)
            if growth >= NOTABLE:
                yield process.pid, f"{process} has taken {format_size(growth)} of the card"
            elif process.used_bytes is None and process.pid not in self._before:
                yield process.pid, f"{process} has started to use the card"
