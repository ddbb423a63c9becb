"""Where a run stands, from the lines that Caffe writes."""

from __future__ import annotations

import re
from collections import deque
from contextlib import suppress
from typing import Literal, NamedTuple

RunPhase = Literal["setup", "train", "test"]

_LINES_KEPT = 500
_PHASE_STARTS: dict[RunPhase, re.Pattern[str]] = {
    "setup": re.compile(r"(?:Finetuning|Resuming) from |Restoring previous solver"),
    "test": re.compile(r"Iteration \d+, Testing net"),
    "train": re.compile(
        r"Solver scaffolding done|Starting Optimization|Solving |Iteration \d| *Test net output"
    ),
}
_GLOG_PREFIX = re.compile(r"[IWEF]\d{4,8} [\d:.]+ +\d+ \S+:\d+\] ")
_ITERATION = re.compile(r"Iteration (\d+)(?:.*\bloss = (\S+))?(?:, Testing net \(#(\d+)\))?")
_SNAPSHOT = re.compile(r"Snapshotting solver state to (?:(?:binary proto|HDF5) file )?(.+)")
_IDLE = re.compile(r"protofit: idle with (\d+) bytes resident and (\d+) allocated")


class Idle(NamedTuple):
    """The host memory of a Caffe that does nothing. Only pycaffe can say what it has allocated."""

    resident_bytes: int
    allocated_bytes: int | None = None


class RunLog:
    """`test_net` is the last one started; `snapshots` are the solver states that were begun."""

    def __init__(self) -> None:
        self.phase: RunPhase = "setup"
        self.iteration: int | None = None
        self.loss: float | None = None
        self.test_net: int | None = None
        self.snapshots: list[str] = []
        self.idle: Idle | None = None
        self.restoring = False
        self.chose_cpu = False
        self.stopped_early = False
        self.done = False
        self.tail: deque[str] = deque(maxlen=_LINES_KEPT)

    def read(self, line: str) -> None:
        self.tail.append(line)
        text = without_prefix(line)
        for phase, start in _PHASE_STARTS.items():
            if start.match(text):
                self.phase = phase
                self.restoring = text.startswith("Res")
                break
        if match := _ITERATION.match(text):
            self.iteration = int(match[1])
            self.test_net = int(match[3]) if match[3] else self.test_net
            with suppress(TypeError, ValueError):
                self.loss = float(match[2])
        elif match := _SNAPSHOT.match(text):
            self.snapshots.append(match[1])
        elif match := _IDLE.match(text):
            self.idle = Idle(int(match[1]), int(match[2]))
        elif text == "Use CPU.":
            self.chose_cpu = True
        elif text == "Optimization stopped early.":
            self.stopped_early = True
        elif text == "Optimization Done.":
            self.done = True


def without_prefix(line: str) -> str:
    """The line without glog's time, thread and source file."""
    prefix = _GLOG_PREFIX.match(line)
    return line[prefix.end() :] if prefix else line
