"""How a training is doing: its pace, its loss, and the other programs on its card."""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Callable, Iterator

from protofit.notices import Notice
from protofit.run.log import Display, RunPhase
from protofit.run.monitor import CardMeter
from protofit.sizes import MIB, format_size

NOTABLE = 32 * MIB
_LASTING = 5  # Displays in a row. One bad batch may do no harm.
_SATURATED = 87.3365  # -log(FLT_MIN): what SoftmaxWithLoss makes of NaN on a GPU.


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


class Divergence:
    """`sound_at` is the last iteration with a sound loss, and `bad` has the displays since."""

    def __init__(self, first: int, notify: Callable[[Notice], None]) -> None:
        self.sound_at = first
        self.bad: list[Display] = []
        self._notify = notify
        self._sum_is_stuck = False

    @property
    def is_lasting(self) -> bool:
        return len(self.bad) >= _LASTING

    def read(self, displays: deque[Display], is_complete: bool) -> None:
        """Takes them out. Until the log is complete, the last may still get more parts."""
        while len(displays) > (0 if is_complete else 1):
            display = displays.popleft()
            # After one NaN, the sum that Caffe smooths stays NaN. So its parts have the last word.
            if not display.parts and self._sum_is_stuck:
                continue
            if all(map(_is_sound, display.parts or [display.loss])):
                self.sound_at, self.bad = display.iteration, []
                self._sum_is_stuck = not math.isfinite(display.loss)
            else:
                self.bad.append(display)
                message = (
                    f"the loss has diverged; if it stays so for {_LASTING} displays, training stops"
                )
                self._notify(Notice("diverged", message))


def _is_sound(loss: float) -> bool:
    return math.isfinite(loss) and not math.isclose(loss, _SATURATED, rel_tol=1e-5)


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
