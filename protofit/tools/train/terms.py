"""The choices that hold for a whole training, through every restart."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from protofit.machine import Target
from protofit.notices import Notice
from protofit.tools.train.results import Progress


@dataclass(frozen=True)
class Terms:
    target: Target
    weights: Path | None
    log: Path
    progress: Callable[[Progress], None]
    warn: Callable[[Notice], None]


def warn_safely(warn: Callable[[Notice], None], notice: Notice) -> None:
    """For where a listener that fails, or exits, could cost a snapshot."""
    with suppress(Exception, SystemExit):
        warn(notice)
