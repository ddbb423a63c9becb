"""The snapshots of one run, and which of them can be resumed from."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message

from protofit.errors import FileError
from protofit.files import exists, short
from protofit.model.schema import message_class
from protofit.notices import Notice

_ITERATION = re.compile(r"_iter_(\d+)\.solverstate")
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
