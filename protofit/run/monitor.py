"""Watches a running Caffe: its log, the memory that it holds, and why it died."""

from __future__ import annotations

import math
import re
import signal
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple, Sequence

from protofit.machine import Caffe, Gpu, GpuProcess, Target
from protofit.machine.cards import rereading
from protofit.notices import Notice
from protofit.options import Device
from protofit.run.log import Idle, RunLog
from protofit.run.process import Job, Process, environment, scratch_folder
from protofit.run.signatures import Cause, find_failure
from protofit.run.trial_files import idle_solver
from protofit.sizes import KIB, format_size

if TYPE_CHECKING:
    import psutil

_HIGHEST_RESIDENT = re.compile(rb"VmHWM:\s*(\d+) kB")
_IDLE_PATIENCE = 60
_KILLED = -9
_FULL, _NEARLY_FULL = 0.03, 0.1  # The share of a card that is free.


class Death(NamedTuple):
    """It is `certain` if the line names a fault in the model or the installation."""

    out_of_memory: bool
    cause: Cause
    message: str
    certain: bool = False


class Meter:
    """Both figures are None until something has been measured."""

    used_bytes: int | None = None
    peak_bytes: int | None = None
    has_host_memory = False

    def sample(self, family: Sequence[psutil.Process], log: RunLog) -> None:
        raise NotImplementedError

    def was_full(self, share_free: float) -> bool:
        """Whether less than this share of a card was left at the peak."""
        return False

    def warnings(self) -> Iterator[Notice]:
        """What to know about the figure of a run that survived."""
        return iter(())


class HostMeter(Meter):
    """What the largest process holds beyond `idle`, which pycaffe reports in its log.

    Not the sum: workers that a Python layer forks share most of their pages with it.
    """

    def __init__(self, idle: Idle | None) -> None:
        self._idle = idle

    def sample(self, family: Sequence[psutil.Process], log: RunLog) -> None:
        import psutil

        idle = self._idle or log.idle
        if idle is None:
            return
        readings = []
        for process in family:
            with suppress(psutil.Error):
                readings.append(_growth(process, idle))
        if readings:
            self.used_bytes = max(now for now, _ in readings)
            self.peak_bytes = max(self.peak_bytes or 0, *(highest for _, highest in readings))


class CardMeter(Meter):
    """What the driver counts for the run's processes.

    Windows counts nothing by process, and a container's processes go by other numbers. There it
    is the growth of all that the card holds.
    """

    def __init__(self, read_card: Callable[[], Gpu | None]) -> None:
        self._read_card = read_card
        self.first = self.latest = read_card()
        self.sees_the_run = self.by_process = False
        self.others: tuple[GpuProcess, ...] = ()

    def sample(self, family: Sequence[psutil.Process], log: RunLog) -> None:
        card = self._read_card() if family else None
        if card is None:
            return
        pids = {member.pid for member in family}
        own = sum(process.used_bytes or 0 for process in card.processes if process.pid in pids)
        self.latest = card
        self.others = tuple(process for process in card.processes if process.pid not in pids)
        self.sees_the_run |= len(self.others) < len(card.processes)
        if own and not self.by_process:
            self.by_process, self.peak_bytes = True, None
        if self.by_process:
            self.used_bytes = own
        elif self.first and self.first.used_bytes is not None and card.used_bytes is not None:
            self.used_bytes = max(0, card.used_bytes - self.first.used_bytes)
        if self.used_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, self.used_bytes)

    def was_full(self, share_free: float) -> bool:
        card = self.first
        if card is None or card.free_bytes is None or card.total_bytes is None:
            return False
        return card.free_bytes - (self.peak_bytes or 0) < card.total_bytes * share_free

    def warnings(self) -> Iterator[Notice]:
        if self.by_process or self.peak_bytes is None:
            return
        yield Notice(
            "whole_card_measured",
            "the driver gave no figure for Caffe alone, so the peak is the growth of all that the "
            "card holds, other programs included",
        )
        if self.sees_the_run and self.was_full(_FULL):
            yield Notice(
                "may_have_spilled",
                "the card was full. Windows then uses host memory instead of failing, so the model "
                "may need more than this peak",
            )


class SharedMeter(CardMeter):
    """A Jetson has one memory, and no count by process of what its GPU holds.

    So it is the growth of all that the machine holds, with what that has pushed into swap.
    """

    has_host_memory = True

    def __init__(self, read_card: Callable[[], Gpu | None]) -> None:
        super().__init__(read_card)
        self._first_swap = _swapped()

    def sample(self, family: Sequence[psutil.Process], log: RunLog) -> None:
        super().sample(family, log)
        if family and self.used_bytes is not None:
            self.used_bytes += max(0, _swapped() - self._first_swap)
            self.peak_bytes = max(self.peak_bytes or 0, self.used_bytes)

    def warnings(self) -> Iterator[Notice]:
        yield Notice(
            "whole_card_measured",
            "a Jetson has one memory, so the peak is the growth of all that the machine holds: "
            "Caffe's part on the GPU and on the host, swap, and other programs",
        )


class Watch:
    """The run has `ended` once the process is gone and all of its log has been read."""

    def __init__(self, process: Process, meter: Meter) -> None:
        self.process = process
        self.meter = meter
        self.log = RunLog()
        self.ended = False
        self._unread: deque[str] = deque()  # So that Ctrl-C in the midst of reading loses none.

    def ticks(self, seconds: float = math.inf, interval: float = 0.02) -> Iterator[None]:
        """Yield after each look at the run, until it has ended or `seconds` have passed."""
        deadline = time.monotonic() + seconds
        while True:
            late = time.monotonic() > deadline
            # Memory first: the log then names the phase that took it, not the one before.
            self.sample()
            self._unread += self.process.new_lines()
            while self._unread:
                self.log.read(self._unread.popleft())
            self.ended = self.process.is_over
            yield
            if self.ended or late:
                return
            self.process.wait(interval)

    def sample(self) -> None:
        self.meter.sample(self.process.family(), self.log)

    def exceeds(self, limit: int | None) -> bool:
        return limit is not None and (self.meter.peak_bytes or 0) > limit

    def death(self, device: Device, is_caffe: bool = True) -> Death:
        """Why it ended by itself. It is out of memory only if that is the memory of `device`."""
        failure = find_failure(self.log.tail)
        if failure is None:
            # Linux kills a process when the host's memory is gone.
            starved = self.meter.has_host_memory and self.process.status == _KILLED
            last = next(filter(None, map(str.strip, reversed(self.log.tail))), None)
            who = "Caffe" if is_caffe else "the command"
            message = f"{who} {how_it_ended(self.process.status or 0, last)}"
            return Death(starved and self.meter.was_full(_NEARLY_FULL), "none", message)
        if failure.cause == "ambiguous":
            return Death(self.meter.was_full(_NEARLY_FULL), failure.cause, failure.line)
        if failure.cause == "host_memory" and device == "gpu" and not self.meter.has_host_memory:
            message = f"the host's memory ran out, not the card's: {failure.line}"
            return Death(False, failure.cause, message)
        if failure.cause in ("gpu_memory", "host_memory"):
            return Death(True, failure.cause, failure.line)
        return Death(False, failure.cause, failure.line, failure.signature.evidence != "generic")


def how_it_ended(status: int, last_line: str | None = None) -> str:
    if status >= 0:
        said = f"; its last line was: {last_line}" if last_line else ""
        return f"ended with status {status}{said}"
    names = {int(member): member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def over_the_cap(cap: int) -> Death:
    return Death(True, "host_memory", f"it was stopped at the cap of {format_size(cap)}")


@contextmanager
def metering(target: Target, runs_a_job: bool = True) -> Iterator[Meter]:
    """The meter for what is about to run: a `Job`, or else the user's own command."""
    caffe = target.caffe
    if target.card:
        with rereading(target.card) as read_card:
            yield (SharedMeter if target.shares_host_memory else CardMeter)(read_card)
    elif caffe is None:
        yield HostMeter(Idle(0))
    else:
        reports_itself = runs_a_job and caffe.identity.is_python and sys.platform == "linux"
        yield HostMeter(None if reports_itself else _measure_idle(caffe))


@lru_cache(maxsize=None)
def _measure_idle(caffe: Caffe) -> Idle:
    """The host memory of a Caffe that runs next to nothing."""
    with scratch_folder() as folder:
        command = Job(idle_solver(folder)).command(caffe)
        with Process(command, Path.cwd(), environment(), folder / "log") as process:
            watch = Watch(process, HostMeter(Idle(0)))
            for _ in watch.ticks(_IDLE_PATIENCE):
                if watch.log.test_net is not None:
                    break
            watch.sample()
            return Idle(watch.meter.used_bytes or 0)


def _swapped() -> int:
    import psutil

    return psutil.swap_memory().used


def _growth(process: psutil.Process, idle: Idle) -> tuple[int, int]:
    """Now and at its highest. Mapped files, such as code and databases, do not count.

    A blob of zeros is allocated without being resident, and the cap counts it all the same.
    """
    memory = process.memory_info()
    highest = getattr(memory, "peak_wset", memory.rss)
    with suppress(OSError):
        match = _HIGHEST_RESIDENT.search(Path(f"/proc/{process.pid}/status").read_bytes())
        highest = max(highest, int(match[1]) * KIB if match else 0)
    uncounted = getattr(memory, "shared", 0) + idle.resident_bytes
    allocated = getattr(memory, "data", 0) - idle.allocated_bytes if idle.allocated_bytes else 0
    now = max(0, allocated, memory.rss - uncounted)
    return now, max(now, highest - uncounted)
