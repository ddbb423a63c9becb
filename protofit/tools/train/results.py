"""What `train` tells its caller, along the way and at the end."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from protofit.notices import Notice
from protofit.options import Device
from protofit.run.log import RunPhase, Score

Ending = Literal["finished", "stopped", "out_of_memory", "error"]

STOPPED = "it was stopped"


@dataclass(frozen=True)
class Progress:
    """`iteration` and `loss` are the last that Caffe displayed. What is not known yet is None."""

    phase: RunPhase
    iteration: int
    max_iter: int
    loss: float | None
    seconds_left: float | None
    used_bytes: int | None


@dataclass(frozen=True)
class TrainingRun:
    """To go on from here, train `solver` from `snapshot`, the newest whole one.

    `solver` is the one that was given, or its refitted copy. `scores` are the last that each test
    net gave in this run.
    """

    outcome: Ending
    device: Device
    iteration: int
    message: str
    solver: Path
    snapshot: Path | None
    log: Path
    restarts: int
    warnings: tuple[Notice, ...]
    scores: tuple[Score, ...] = ()
