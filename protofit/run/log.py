"""Where a run stands, from the lines that Caffe writes."""

from __future__ import annotations

import json
import math
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from protofit.model import Shape
from protofit.model.forks import FORKS, Fork, fork_in_log

RunPhase = Literal["setup", "train", "test"]
ACTIVITIES = {"setup": "setting up", "train": "training", "test": "running a test net"}

_LINES_KEPT = 500
_SCORES_KEPT = 1000  # For each test net. One without a loss may put out millions of numbers.
_PHASE_STARTS: dict[RunPhase, re.Pattern[str]] = {
    "setup": re.compile(r"(?:Finetuning|Resuming) from |Restoring previous solver"),
    "test": re.compile(r"Iteration \d+, Testing net"),
    "train": re.compile(
        r"Solver scaffolding done|Starting Optimization|Solving |Iteration \d| *Test net output"
        r"|(?:\[MultiGPU\] )?Initial Test completed"
    ),
}
_GLOG_PREFIX = re.compile(r"[IWEF]\d{4,8} [\d:.]+ +(\w+) \S+:\d+\] ")
_TAG = re.compile("|".join(fork.line_tag for fork in FORKS if fork.line_tag))
_LAST_LINE = re.compile("|".join(dict.fromkeys(fork.last_line for fork in FORKS)))
_ITERATION = re.compile(r"Iteration (\d+)(?:.*\bloss = (\S+))?(?:, Testing net \(#(\d+)\))?")
_INITIAL_TEST = re.compile(r"(?:\[MultiGPU\] )?Initial Test (started|completed)")
_SCORE = re.compile(r" *Test net output (?:mAP )?#(\d+): (.*?) = (\S+)")
_LOSS_PART = re.compile(r" *Train net output #\d+: .*? = (\S+) \(\* ")
_SHAPES = re.compile(r"protofit: shapes (.*)")
_IDLE = re.compile(r"protofit: idle with (\d+) bytes resident and (\d+) allocated")


class Idle(NamedTuple):
    """The host memory of a Caffe that does nothing. Only pycaffe can say what it has allocated."""

    resident_bytes: int
    allocated_bytes: int | None = None


class Display(NamedTuple):
    """The smoothed loss that the solver showed, and the last batch's losses that it is made of."""

    iteration: int
    loss: float
    parts: list[float]


@dataclass(frozen=True)
class Score:
    """One number that a test net put out. Test nets are counted from 0, as in Caffe's log."""

    test_net: int
    iteration: int
    name: str
    value: float


class RunLog:
    """`test_net` is the last one started.

    `scores` has the latest of each test net. `fork` is the fork that the log has shown. `thread`
    wrote its first line; on Linux that is Caffe's pid. `shapes` are from `shape_probe`.
    """

    def __init__(self) -> None:
        self.phase: RunPhase = "setup"
        self.fork: Fork | None = None
        self.thread: int | None = None
        self.iteration: int | None = None
        self.displays: deque[Display] = deque(maxlen=_LINES_KEPT)
        self.shapes: list[tuple[Shape, ...]] = []
        self.loss: float | None = None
        self.test_net: int | None = None
        self.tested_after_a_step: set[int] = set()
        self.scores: dict[int, list[Score]] = {}
        self.idle: Idle | None = None
        self.restoring = False
        self.chose_cpu = False
        self.cannot_snapshot = False
        self.stopped_early = False
        self.done = False
        self.is_lost = False  # Its disk has been full, so lines may be missing.
        self.tail: deque[str] = deque(maxlen=_LINES_KEPT)
        # NVCaffe tries one batch of each test net first, and may give that a later iteration.
        self._in_initial_test = False

    def read(self, line: str) -> None:
        self.tail.append(line)
        if self.loss is None and (shown := fork_in_log(line)):
            self.fork = min(shown, self.fork or shown, key=FORKS.index)
        if self.thread is None and (prefix := _GLOG_PREFIX.match(line)) and prefix[1].isdecimal():
            self.thread = int(prefix[1])
        text = without_prefix(line)
        text = text[tag.end() :] if (tag := _TAG.match(text)) else text
        for phase, start in _PHASE_STARTS.items():
            if start.match(text):
                self.phase = phase
                self.restoring = text.startswith("Res")
                break
        if match := _ITERATION.match(text):
            self._read_iteration(match)
        elif match := _SCORE.match(text):
            self._read_score(match)
        elif match := _LOSS_PART.match(text):
            if self.displays and len(self.displays[-1].parts) < _SCORES_KEPT:
                with suppress(ValueError):
                    self.displays[-1].parts.append(_number(match[1]))
        elif match := _SHAPES.match(text):
            self.shapes.append(tuple(map(tuple, json.loads(match[1]))))
        elif match := _INITIAL_TEST.match(text):
            self._in_initial_test = match[1] == "started"
            self.scores.clear()  # 0.16 does not say when it starts.
        elif match := _IDLE.match(text):
            self.idle = Idle(int(match[1]), int(match[2]))
        elif text == "Use CPU.":
            self.chose_cpu = True
        elif text == "protofit: this pycaffe has no Solver.snapshot":
            self.cannot_snapshot = True
        elif text.strip() == "Optimization stopped early.":
            self.stopped_early = True
        elif _LAST_LINE.fullmatch(text):
            self.done = True

    def _read_iteration(self, match: re.Match[str]) -> None:
        self.test_net = int(match[3]) if match[3] else self.test_net
        if self._in_initial_test:
            return
        self.iteration = int(match[1])
        if match[3] and self.iteration:
            self.tested_after_a_step.add(int(match[3]))
        with suppress(ValueError):
            self.loss = _number(match[2] or "")
            self.displays.append(Display(self.iteration, self.loss, []))

    def _read_score(self, match: re.Match[str]) -> None:
        if self.test_net is None or self._in_initial_test:
            return
        if match[1] == "0":
            self.scores[self.test_net] = []
        scores = self.scores.setdefault(self.test_net, [])
        if len(scores) < _SCORES_KEPT:
            with suppress(ValueError):
                value = _number(match[3])
                scores.append(Score(self.test_net, self.iteration or 0, match[2], value))


def _number(text: str) -> float:
    """Windows writes `-nan(ind)`, `1.#QNAN`, `-1.#IND` and `1.#INF`."""
    if "#INF" in text:
        return -math.inf if text.startswith("-") else math.inf
    return math.nan if "1.#" in text or "nan(" in text else float(text)


def without_prefix(line: str) -> str:
    """The line without glog's time, thread and source file."""
    prefix = _GLOG_PREFIX.match(line)
    return line[prefix.end() :] if prefix else line
