"""The snapshots of earlier runs: the one to resume from, and how to keep them all.

No snapshot is moved, since each names its weights by their path. A run that would replace some
takes the next free prefix instead: PREFIX_run2, PREFIX_run3 and so on.
"""

from __future__ import annotations

import glob
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Callable, Iterator

from protofit.errors import FileError, Notice
from protofit.model import Model, Solver
from protofit.model.files import exists
from protofit.model.locating import short
from protofit.run.hazards import is_saved, possible_prefixes, snapshot_files
from protofit.train.snapshots import Snapshot, read_snapshot

_RUN = re.compile(r"_run([1-9]\d*)_iter_")


class EarlierRuns:
    def __init__(self, model: Model, solver: Solver, warn: Callable[[Notice], None]) -> None:
        self._root, self._solver, self._warn = model.root, solver, warn
        self._as_written = possible_prefixes(model, solver)
        self._first_prefix = first = self._as_written[0]
        paths = glob.glob(glob.escape(first) + "_run*_iter_*")  # noqa: PTH207
        numbers = {int(match[1]) for path in paths if (match := _RUN.match(path, len(first)))}
        self._last_number = max(numbers, default=1)
        later = (f"{first}_run{number}" for number in sorted(numbers))
        self._files = {first: snapshot_files(*self._as_written)}
        self._files.update((prefix, files) for prefix in later if (files := snapshot_files(prefix)))
        self._damaged: set[tuple[str, int]] = set()

    def latest(self) -> Path:
        """The furthest whole snapshot of the last run that has one."""
        for prefix in reversed(list(self._files)):
            for state in self._states(prefix):
                try:
                    return read_snapshot(state, self._root).path
                except FileError as error:
                    self._damaged.add((prefix, self._files[prefix][state]))
                    message = f"{error.message}, so that snapshot is skipped"
                    self._warn(Notice("snapshot_skipped", message))
        names = (f"{short(Path(prefix + '_iter_N'))}.solverstate" for prefix in self._as_written)
        raise FileError(
            f"--snapshot latest finds no whole {' or '.join(names)}; leave --snapshot out to start "
            "from the beginning"
        )

    def free_prefix(self, start: Snapshot | None) -> str:
        """Where a run from `start` can save without replacing anything, and be the last run."""
        prefix, begun = self._prefix_of(start), start.iteration if start else 0
        doomed = any(
            iteration > begun
            and is_saved(iteration, self._solver)
            and (prefix, iteration) not in self._damaged
            for iteration in self._files[prefix].values()
        )
        # Ctrl-C saves at any iteration, so any whole snapshot further on is at risk too.
        further = next(self._whole_states(prefix, begun), None)
        whole = (state for run in reversed(list(self._files)) for state in self._whole_states(run))
        latest = next(whole, None)
        if not (doomed or further or (latest and latest not in self._files[prefix])):
            return prefix
        later = (f"{self._first_prefix}_run{number}" for number in count(self._last_number + 1))
        free = next(name for name in later if not exists(Path(name)))  # Caffes differ on a folder.
        message = (
            f"an earlier run's snapshots are kept, and this run saves {short(Path(free))}_iter_N"
        )
        if latest and not (start and short(start.path) == short(latest)):
            message += f"; to resume the earlier run instead, give --snapshot {short(latest)}"
        self._warn(Notice("snapshots_kept", message))
        return free

    def _prefix_of(self, start: Snapshot | None) -> str:
        for prefix, files in self._files.items():
            if start and short(start.path) in map(short, files):
                return prefix
        return self._first_prefix

    def _states(self, prefix: str) -> list[Path]:
        """The furthest first."""
        files = self._files[prefix]
        states = (path for path in files if ".solverstate" in path.suffixes[-2:])
        return sorted(states, key=lambda path: -files[path])

    def _whole_states(self, prefix: str, after: int = -1) -> Iterator[Path]:
        for state in self._states(prefix):
            if self._files[prefix][state] > after:
                with suppress(FileError):
                    yield read_snapshot(state, self._root).path
