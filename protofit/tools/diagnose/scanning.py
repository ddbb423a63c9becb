"""One pass over a log, which keeps the failure that matters and what stands around it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import islice
from typing import Iterable

from protofit.run.signatures import Failure, failures_in, vocabulary
from protofit.sizes import KIB, MIB

SOLVER_STARTS = "Initializing solver from parameters"
NET_STARTS = "Initializing net from parameters"

_SET_UP_ENDS = "Solver scaffolding done"
_CONTEXT = 64 * KIB
_PREAMBLE = 8 * KIB
_LONGEST_PRINTOUT = 8 * MIB
# The first words of a solver, of `caffe test` on a card and on the CPU, and of pycaffe.
_RUN_STARTS = (SOLVER_STARTS, "Use GPU with device ID", "] Use CPU.", "before InitGoogleLogging")
_BEFORE_A_RUN = re.compile(f"(?={'|'.join(map(re.escape, _RUN_STARTS))})")
_PROGRESS = re.compile(
    r"(?i)(?:\b(?:loss|cost|acc)\w{0,9}[ =:]{1,3}\d+\.\d|it/s"
    r"|\b(?:iteration|epoch)[ :\[]{1,3}\d).{0,80}"
)
_STEPS_THAT_TELL = 3  # A progress bar, or another worker, may print a step or two after a crash.
_FINISHED = re.compile(
    rb"(?i)Optimization Done|training (?:is |has )?(?:complete|finished|done)|finished training"
)


@dataclass
class Startup:
    """What Caffe prints while it sets up: the solver, the nets and their shapes.

    `preamble` has the lines just before the solver, which name the build and the cards.
    """

    preamble: str = ""
    printout: str = ""
    ended: bool = False

    def record(self, text: str) -> None:
        if not self.ended and (self.printout or SOLVER_STARTS in text or NET_STARTS in text):
            text, end, _ = text.partition(_SET_UP_ENDS)
            self.printout += text
            self.ended = bool(end) or len(self.printout) > _LONGEST_PRINTOUT


@dataclass
class Scene:
    """A failure in its place. `after` starts where it matched, and `steps` counts training's."""

    failure: Failure
    startup: Startup
    before: str
    after: str = ""
    steps: int = 0
    finished: bool = False
    restarted: bool = False

    @property
    def around(self) -> str:
        return self.before + self.after

    @property
    def own_run(self) -> str:
        """As `around`, without what earlier runs wrote."""
        return _BEFORE_A_RUN.split(self.before)[-1] + self.after

    @property
    def survived(self) -> bool:
        """Training that ended well, or that went on after a mere warning or exception."""
        if self.went_on and (self.finished or self.failure.is_exception):
            return True
        # A shell script may print its last words after a traceback and a redrawn progress bar.
        crashed = "Traceback" in self.before and not self.restarted
        return self.steps > 0 and (self.failure.handled or (self.finished and not crashed))

    @property
    def went_on(self) -> bool:
        return self.steps >= _STEPS_THAT_TELL

    def follow(self, text: str) -> None:
        if not self.restarted:
            self.after += text[: _CONTEXT - len(self.after)]
        self.steps += len(list(islice(_PROGRESS.finditer(text), _STEPS_THAT_TELL - self.steps)))
        self.finished = self.finished or bool(_FINISHED.search(vocabulary(text)))

    def yields_to(self, later: Failure) -> bool:
        if self.restarted or self.survived:
            return self.survived or not later.handled
        wins_ties = self.went_on or (self.failure.is_exception and not later.is_exception)
        return later.weight + wins_ties > self.failure.weight


class Scan:
    """`scene` is the last run's reason to die. `head` and `tail` are the ends of the log."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self.scene: Scene | None = None
        self.head = self.tail = ""
        self._startup = Startup()
        for block in blocks:
            position = 0
            for start, failure in failures_in(block):
                self._read(block[position:start])
                position = start
                if self.scene is None or self.scene.yields_to(failure):
                    self.scene = Scene(failure, self._startup, self.tail)
            self._read(block[position:])

    def _read(self, text: str) -> None:
        has_a_start = any(start in text for start in _RUN_STARTS)
        first, *new_runs = _BEFORE_A_RUN.split(text) if has_a_start else [text]
        self._follow(first)
        for part in new_runs:
            self._startup = Startup(self.tail[-_PREAMBLE:])
            if self.scene:
                self.scene.restarted = True
            self._follow(part)

    def _follow(self, text: str) -> None:
        self._startup.record(text)
        self.head += text[: _CONTEXT - len(self.head)]
        self.tail = (self.tail + text[-_CONTEXT:])[-_CONTEXT:]
        if self.scene:
            self.scene.follow(text)
