"""Watches a running Caffe: its log, the memory that it holds, and why it died."""

from __future__ import annotations

import math
import os
import re
import signal
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

import psutil

from protofit.errors import FileError
from protofit.layers import python_rules
from protofit.machine import Caffe, Gpu, GpuProcess, Target
from protofit.machine.cards import rereading
from protofit.machine.installation import module_folders
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Device
from protofit.run.log import Idle, RunLog
from protofit.run.process import Job, Process, is_full, scratch_folder
from protofit.run.signatures import Failure, find_failure
from protofit.run.trial_files import write_idle_solver
from protofit.sizes import KIB, MIB, format_size

_HIGHEST_RESIDENT = re.compile(rb"VmHWM:\s*(\d+) kB")
_IDLE_PATIENCE = 60
_DISK_INTERVAL = 1
_KILLED = (-9, 128 + 9)  # As Python tells it, and as a shell does.
_KERNEL_COUNTS = Path("/proc/vmstat")
_LAST_MOMENTS = 10  # The seconds that a killed process may take to go.
_NOISE = 64 * MIB  # What a desktop may give back to the card by itself.
_FULL, _NEARLY_FULL = 0.03, 0.1  # The share of a card that is free.


class Death(NamedTuple):
    """It is `certain` if the line names the fault.

    It was `killed` if it ended with no failure of its own in the log.
    """

    out_of_memory: bool
    message: str
    certain: bool = False
    killed: bool = False


class Meter:
    """Both figures are None until something has been measured."""

    used_bytes: int | None = None
    peak_bytes: int | None = None
    has_host_memory = False
    by_process = False

    def sample(self, family: Sequence[psutil.Process], log: RunLog) -> None:
        raise NotImplementedError

    def was_full(self, share_free: float) -> bool:
        """Whether less than this share of a card was left at the peak."""
        return False

    def why_too_low(self) -> str | None:
        """What was seen that may have hidden a part of the peak."""
        return None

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
    is the growth of all that the card holds, and on a Jetson of all that the machine holds.
    """

    def __init__(self, read_card: Callable[[], Gpu | None]) -> None:
        self._read_card = read_card
        self.first = self.latest = read_card()
        self.has_host_memory = bool(self.first and self.first.shares_host_memory)
        self.sees_the_run = self._others_shrank = False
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
            self.by_process, self.peak_bytes, self._others_shrank = True, None, False
        if self.by_process:
            self.used_bytes = own
        elif self.first and self.first.used_bytes is not None and card.used_bytes is not None:
            growth = card.used_bytes - self.first.used_bytes
            ended = {it.pid for it in self.first.processes} - {it.pid for it in card.processes}
            self._others_shrank |= bool(ended) or growth < -_NOISE
            self.used_bytes = max(0, growth)
        if self.used_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, self.used_bytes)

    def was_full(self, share_free: float) -> bool:
        card = self.first
        if card is None or card.free_bytes is None or card.total_bytes is None:
            return False
        return card.free_bytes - (self.peak_bytes or 0) < card.total_bytes * share_free

    def why_too_low(self) -> str | None:
        if self._others_shrank:
            return "another program gave back memory meanwhile. Try again"
        if self.sees_the_run and not self.by_process and self.was_full(_FULL):
            return "the card was full, and Windows then lends host memory instead of failing"
        return None

    def warnings(self) -> Iterator[Notice]:
        if self.by_process or self.peak_bytes is None:
            return
        if self.has_host_memory:
            why, whole = "a Jetson has one memory", "the machine and its swap hold"
        else:
            why, whole = "the driver gave no figure for Caffe alone", "the card holds"
        message = f"{why}, so the peak is the growth of all that {whole}, other programs included"
        yield Notice("whole_card_measured", message)


class Watch:
    """The run has `ended` once the process is gone and all of its log has been read.

    `caffe_pid` is known at once if the process `is_caffe`, and never if Caffe is no descendant.
    """

    def __init__(self, process: Process, meter: Meter, is_caffe: bool = False) -> None:
        self.process = process
        self.meter = meter
        self.log = RunLog()
        self.ended = False
        self.started = time.monotonic()
        self.caffe_pid = process.pid if is_caffe else None
        self._pids: set[int] = set()
        self._disk_seen = -math.inf
        self._kills, self._last_kill = _kills_for_memory(), -math.inf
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
            if self.caffe_pid is None and self.log.thread in self._pids:
                self.caffe_pid = self.log.thread
            self.ended = self.process.is_over
            self._look_at_the_disk()
            yield
            if self.ended or late:
                return
            self.process.wait(interval)

    def sample(self) -> None:
        family = self.process.family()
        self._pids.update(member.pid for member in family)
        self.meter.sample(family, self.log)
        if (kills := _kills_for_memory()) != self._kills:
            self._kills, self._last_kill = kills, time.monotonic()

    def _look_at_the_disk(self) -> None:
        """Caffe says nothing when it cannot log. Only a real training is of use without its log."""
        if self.ended or time.monotonic() - self._disk_seen > _DISK_INTERVAL:
            self._disk_seen = time.monotonic()
            self.log.is_lost |= is_full(self.process.scratch)
        if self.log.is_lost and not self.process.keep:
            folder = self.process.scratch.parent
            raise FileError(f"the disk of {folder} is full, so Caffe cannot write its log there")

    def hang_up(self) -> bool:
        """Whether SIGHUP could be sent to Caffe alone. A script around it would die of it."""
        if sys.platform != "win32" and self.caffe_pid and not self.ended:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.caffe_pid, signal.SIGHUP)
                return True
        return False

    def exceeds(self, limit: int | None) -> bool:
        return limit is not None and (self.meter.peak_bytes or 0) > limit

    def death(self, device: Device, is_caffe: bool = True) -> Death:
        """Why it ended by itself. It is out of memory only if that is the memory of `device`."""
        failure, status = find_failure(self.log.tail), self.process.status or 0
        if failure and failure.signature.name not in ("killed", "terminated"):
            return self._death_of(failure, device)
        who = "Caffe" if is_caffe else "the command"
        message = f"{who} ended with status {status}"
        if status < 0:
            names = {int(member): member.name for member in signal.Signals}
            message = f"{who} was killed by {names.get(-status, f'signal {-status}')}"
        elif last := next(filter(None, map(str.strip, reversed(self.log.tail))), None):
            message += f"; its last line was: {last}"
        if failure is None and 0 < status <= 128:
            return Death(False, message)
        self.sample()
        no_room = self.meter.has_host_memory and self.meter.was_full(_NEARLY_FULL)
        if time.monotonic() - self._last_kill < _LAST_MOMENTS or (no_room and status in _KILLED):
            return self._out_of_host_memory(message, device)._replace(killed=True)
        return Death(False, message, killed=True)

    def _death_of(self, failure: Failure, device: Device) -> Death:
        if failure.cause == "host_memory":
            return self._out_of_host_memory(failure.line, device)
        if failure.cause == "ambiguous":
            return Death(self.meter.was_full(_NEARLY_FULL), failure.line)
        return Death(failure.cause == "gpu_memory", failure.line, failure.signature.is_certain)

    def _out_of_host_memory(self, line: str, device: Device) -> Death:
        if device == "cpu" or self.meter.has_host_memory:
            return Death(True, line)
        return Death(False, f"the host's memory ran out, not the card's: {line}")


def over_the_cap(cap: int) -> Death:
    return Death(True, f"it was stopped at the cap of {format_size(cap)}")


@contextmanager
def running(job: Job, model: Model, target: Target, folder: Path) -> Iterator[Watch]:
    """Start Caffe in the model's root, and watch it. A test-run uses one card."""
    caffe = target.require_caffe()
    cards = target.cards if job.keep or not target.card else (target.card,)
    job = replace(job, level=model.nets[0].state.level, cards=cards, modules=module_folders(model))
    with metering(target, model) as meter, job.start(caffe, model.root, folder) as process:
        yield Watch(process, meter, is_caffe=not caffe.is_script)


@contextmanager
def metering(target: Target, model: Model | None = None) -> Iterator[Meter]:
    """The meter for what is about to run: a `Job` for the model, or else the user's own command."""
    caffe = target.caffe
    if target.card:
        with rereading(target.card) as read_card:
            yield CardMeter(read_card)
    elif caffe is None:
        yield HostMeter(Idle(0))
    elif model is None:
        yield HostMeter(_measure_idle(caffe, Path.cwd(), has_python=False))
    elif caffe.identity.is_python and sys.platform == "linux":
        yield HostMeter(None)
    else:
        yield HostMeter(_measure_idle(caffe, model.root, any(python_rules(model))))


@lru_cache(maxsize=None)
def _measure_idle(caffe: Caffe, root: Path, has_python: bool) -> Idle:
    """The host memory of a Caffe that runs next to nothing."""
    with scratch_folder(root, caffe) as folder:
        job = Job(write_idle_solver(folder, root, has_python))
        with job.start(caffe, root, folder) as process:
            watch = Watch(process, HostMeter(Idle(0)))
            for _ in watch.ticks(_IDLE_PATIENCE):
                if watch.log.test_net is not None:
                    break
            watch.sample()
            return Idle(watch.meter.used_bytes or 0)


def _kills_for_memory() -> list[str]:
    """Linux's count of the processes that it has killed for memory, in containers too."""
    with suppress(OSError):
        return re.findall(r"\boom_kill (\d+)", _KERNEL_COUNTS.read_text())
    return []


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
