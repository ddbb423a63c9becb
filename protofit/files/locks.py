"""A file that one process holds at a time, and that a killed process lets go of.

It is locked as an open file, because libraries that lock a path empty it or leave it behind.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Iterator

import portalocker

from protofit.errors import FileError

_PATIENCE_SECONDS = 10
_FLAGS = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)


@contextmanager
def held(path: Path) -> Iterator[IO[bytes]]:
    """The file, made if need be, and removed afterwards if it is left empty."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (stream := _take(path)) is None:
        if time.monotonic() > deadline:
            raise FileError(
                f"another run of protofit is writing in {path.parent}; try again when it has "
                f"ended. If there is none, check the files there, then delete {path}"
            )
        time.sleep(0.02)
    with _letting_go(path, stream):
        yield stream


@contextmanager
def held_if_free(path: Path) -> Iterator[bool]:
    """Like `held`, but does not wait. False if another process has the file."""
    try:
        stream = _take(path)
        is_free = stream is not None
    except OSError:  # Either it is another user's, or no one can make it.
        stream, is_free = None, not os.path.lexists(path)
    with _letting_go(path, stream) if stream else nullcontext():
        yield is_free


@contextmanager
def _letting_go(path: Path, stream: IO[bytes]) -> Iterator[None]:
    try:
        yield
    finally:
        with stream, suppress(OSError):
            if os.fstat(stream.fileno()).st_size == 0:
                # Windows removes no open file, so none that the next run has taken.
                if sys.platform == "win32":
                    stream.close()
                path.unlink()


def _take(path: Path) -> IO[bytes] | None:
    try:
        descriptor, is_new = os.open(path, _FLAGS | os.O_CREAT | os.O_EXCL, 0o666), True
    except FileExistsError:
        try:
            descriptor, is_new = os.open(path, _FLAGS), False
        except FileNotFoundError:
            return None
    stream = os.fdopen(descriptor, "r+b", buffering=0)
    try:
        portalocker.lock(stream, portalocker.LOCK_EX | portalocker.LOCK_NB)
        is_ours = os.path.samestat(os.fstat(descriptor), path.stat())  # Its holder may remove it.
    except (portalocker.AlreadyLocked, FileNotFoundError):
        is_ours = False
    except portalocker.LockException:  # On a disk without locks, it belongs to whoever made it.
        is_ours = is_new
    if not is_ours:
        stream.close()
    return stream if is_ours else None
