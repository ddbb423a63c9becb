"""The snapshots of earlier runs: the one to resume from, and how to keep them all.

No snapshot is moved, since each names its weights by their path. A run that would replace some,
or whose prefix is in use, takes the next free one instead: PREFIX_run2, PREFIX_run3 and so on.
"""

from __future__ import annotations

import glob
import re
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Callable, Iterator

from protofit.errors import FileError
from protofit.files import exists, short
from protofit.model import Model, Solver
from protofit.notices import Notice
from protofit.run.hazards import is_saved, possible_prefixes, snapshot_files
from protofit.tools.train.claims import claimed
from protofit.tools.train.snapshots import Snapshot, read_snapshot, skipping_notice

_RUN = re.compile(r"_run([1-9]\d*)_iter_")


class EarlierRuns:
    def __init__(self, model: Model, solver: Solver, warn: Callable[[Notice], None]) -> None:
        self._root, self._solver, self._warn = model.root, solver, warn
        self._as_written = possible_prefixes(model, solver)
        self._first_prefix = self._as_written[0]
        self._look()
        self._damaged: set[tuple[str, int]] = set()

    def latest(self) -> Path:
        """The furthest whole snapshot of the last run that has one."""
        for prefix in reversed(list(self._files)):
            for state in self._states(prefix):
                try:
                    return read_snapshot(state, self._root).path
                except FileError as error:
                    self._damaged.add((prefix, self._files[prefix][state]))
                    self._warn(skipping_notice(error.message))
        names = (f"{short(Path(prefix + '_iter_N'))}.solverstate" for prefix in self._as_written)
        raise FileError(
            f"--snapshot latest finds no whole {' or '.join(names)}; leave --snapshot out to start "
            "from the beginning"
        )

    @contextmanager
    def free_prefix(self, start: Snapshot | None) -> Iterator[str]:
        """Where a run from `start` can save without replacing anything, and be the last run.

        No other run takes it until the block ends.
        """
        prefix = self._prefix_of(start)
        with claimed(*self._as_written if prefix == self._first_prefix else [prefix]) as is_ours:
            self._look()  # Another run may have saved since the last look.
            if is_ours and self._can_go_on(prefix, start.iteration if start else 0):
                yield prefix
                return
        for number in count(self._last_number + 1):
            free = f"{self._first_prefix}_run{number}"
            with claimed(free) as is_free:
                # Caffes differ on a folder.
                if is_free and not exists(Path(free)) and not snapshot_files(free):
                    self._warn(self._kept(free, start, in_use=not is_ours))
                    yield free
                    return

    def _look(self) -> None:
        first = self._first_prefix
        paths = glob.glob(glob.escape(first) + "_run*_iter_*")  # noqa: PTH207
        numbers = {int(match[1]) for path in paths if (match := _RUN.match(path, len(first)))}
        self._last_number = max(numbers, default=1)
        later = (f"{first}_run{number}" for number in sorted(numbers))
        self._files = {first: snapshot_files(*self._as_written)}
        self._files.update((prefix, files) for prefix in later if (files := snapshot_files(prefix)))

    def _can_go_on(self, prefix: str, begun: int) -> bool:
        files = self._files.setdefault(prefix, {})
        doomed = any(
            iteration > begun
            and is_saved(iteration, self._solver)
            and (prefix, iteration) not in self._damaged
            for iteration in files.values()
        )
        # Ctrl-C saves at any iteration, so any whole snapshot further on is at risk too.
        further, latest = next(self._whole_states(prefix, begun), None), self._latest_whole()
        return not (doomed or further or (latest and latest not in files))

    def _kept(self, free: str, start: Snapshot | None, *, in_use: bool) -> Notice:
        saves = f"this run saves {short(Path(free))}_iter_N"
        if in_use:
            message = f"another run is training with this snapshot_prefix now, so {saves}"
            return Notice("snapshots_kept", message)
        message, latest = f"an earlier run's snapshots are kept, and {saves}", self._latest_whole()
        if latest and not (start and short(start.path) == short(latest)):
            message += f"; to resume the earlier run instead, give --snapshot {short(latest)}"
        return Notice("snapshots_kept", message)

    def _latest_whole(self) -> Path | None:
        whole = (state for run in reversed(list(self._files)) for state in self._whole_states(run))
        return next(whole, None)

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
