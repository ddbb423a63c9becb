"""The snapshots of one run, and which of them can be resumed from."""

from __future__ import annotations

import glob
import os
import re
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Callable, Iterable, Iterator, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message

from protofit.errors import FileError
from protofit.files import exists, short
from protofit.files.locks import held_if_free
from protofit.model import Model, Solver
from protofit.model.schema import message_class
from protofit.notices import Notice

_ITERATION = re.compile(r"_iter_(\d+)\.solverstate")
_SNAPSHOT_NAME = re.compile(r"_iter_(\d+)\.(?:caffemodel|solverstate)(?:\.h5)?$")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 96


class Snapshot(NamedTuple):
    path: Path
    iteration: int


class Snapshots:
    """Only those that this run began, or started from: an older run's may lie among them."""

    def __init__(self, root: Path, first: Path | None, warn: Callable[[Notice], None]) -> None:
        self._root = root
        self._warn = warn
        self._paths = [first] if first else []
        self.first = read_snapshot(first, root) if first else None

    def add(self, written: Iterable[str]) -> None:
        self._paths += (self._root / path for path in written)

    def newest(self) -> Snapshot | None:
        while self._paths:
            try:
                return read_snapshot(self._paths[-1], self._root)
            except FileError as error:
                self.skip(self._paths[-1], error.message)
        return None

    def skip(self, path: Path, reason: str) -> None:
        self._paths = [other for other in self._paths if other != path]
        self._warn(skipping_notice(reason))


def skipping_notice(reason: str) -> Notice:
    return Notice("snapshot_skipped", f"{reason}, so that snapshot is skipped")


def read_snapshot(path: Path, root: Path) -> Snapshot:
    """Raises FileError unless both the state and its weights are whole.

    HDF5 is not parsed: only the lengths of the state, and of the weights beside it, are checked.
    """
    if path.suffix == ".h5":
        _require_whole_hdf5(path)
        if exists(weights := path.with_suffix("").with_suffix(".caffemodel.h5")):
            _require_whole_hdf5(weights)
        named = _ITERATION.search(path.name)
        return Snapshot(path, int(named[1]) if named else 0)
    state = message_class("SolverState")()
    _parse(path, state)
    if not (state.HasField("iter") and state.learned_net):
        raise FileError(f"{short(path)} is not a solver's state; --snapshot takes a .solverstate")
    _parse(root / os.fsdecode(state.learned_net), Empty())
    return Snapshot(path, state.iter)


def _parse(path: Path, message: Message) -> None:
    data, _ = _read(path)
    with suppress(DecodeError):
        if data and message.MergeFromString(data) == len(data):
            return
    raise _damaged(path)


def _require_whole_hdf5(path: Path) -> None:
    """Its superblock says where it ends, and is only brought up to date when the file is closed."""
    block, size = _read(path, _SUPERBLOCK_BYTES)
    if len(block) < _SUPERBLOCK_BYTES or not block.startswith(_HDF5):
        raise _damaged(path)
    version = block[len(_HDF5)]
    width, addresses = (block[13], 24 + 4 * version) if version < 2 else (block[9], 12)
    if int.from_bytes(block[addresses + 2 * width :][:width], "little") != size:  # The third.
        raise _damaged(path)


def _read(path: Path, most: int = -1) -> tuple[bytes, int]:
    """Its first bytes, or all, and its size."""
    try:
        with path.open("rb") as stream:
            return stream.read(most), os.fstat(stream.fileno()).st_size
    except OSError as error:
        raise FileError(f"cannot read {short(path)}: {error.strerror}") from None


def _damaged(path: Path) -> FileError:
    return FileError(f"{short(path)} was cut short or is damaged")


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


_ENDING = ".protofit-lock"


@contextmanager
def claimed(*prefixes: str) -> Iterator[bool]:
    """Whether they are all ours until the block ends. If not, none is held."""
    with ExitStack() as locks:
        if all(locks.enter_context(held_if_free(Path(it + _ENDING))) for it in prefixes):
            yield True
            return
    yield False


def others_are_training(first: str, own: str) -> bool:
    """Under `first`, or a later run's prefix. Looking also removes what killed runs have left."""
    later = glob.glob(f"{glob.escape(first)}_run*{_ENDING}")  # noqa: PTH207
    found = False
    for prefix in {first, *(path[: -len(_ENDING)] for path in later)} - {own}:
        with claimed(prefix) as is_free:
            found |= not is_free
    return found


def snapshot_prefix(model: Model, solver: Solver) -> str:
    """A prefix that is not a folder, from which to name other files."""
    return possible_prefixes(model, solver)[0]


def possible_prefixes(model: Model, solver: Solver) -> list[str]:
    """What may stand before `_iter_` in a snapshot's whole path.

    Given a folder, Caffes after 1.0 add the solver's name. The others take it as it is written.
    """
    file = model.files[0].path
    if solver.find("snapshot_prefix"):
        prefix = _whole_prefix(model, solver.text("snapshot_prefix"))
    else:
        prefix = str(file.absolute().with_suffix(""))
    is_folder = exists(Path(prefix)) and Path(prefix).is_dir()
    return [str(Path(prefix, file.stem)), prefix] if is_folder else [prefix]


def _whole_prefix(model: Model, written: str) -> str:
    return str(model.path(written + "_"))[:-1]  # A Path would drop a last slash or dot.


def snapshot_files(*prefixes: str) -> dict[Path, int]:
    """The weights and solver states under these prefixes, each with its iteration."""
    return {
        Path(path): int(match[1])
        for prefix in prefixes
        for path in sorted(glob.glob(glob.escape(prefix) + "_iter_*"))  # noqa: PTH207
        if (match := _SNAPSHOT_NAME.match(path, len(prefix)))
    }


def is_saved(iteration: int, solver: Solver) -> bool:
    """Whether training from the start takes a snapshot at this iteration."""
    interval, last = solver.param.snapshot, solver.param.max_iter
    at_the_end = iteration == last and solver.param.snapshot_after_train
    return bool(at_the_end or (interval and iteration % interval == 0 and 0 < iteration <= last))
