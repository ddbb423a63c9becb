"""The user's copy of Caffe's log. It is only written, and nothing that befalls it stops a run."""

from __future__ import annotations

import errno
import os
import select
import stat
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

from protofit.errors import FileError, Notice, OptionError
from protofit.layers import rules_of, source_fields
from protofit.model import Model
from protofit.model.files import exists

_FLAGS = (
    os.O_WRONLY
    | os.O_APPEND
    | os.O_CREAT
    | getattr(os, "O_NONBLOCK", 0)  # For a pipe that no one reads.
    | getattr(os, "O_BINARY", 0)
)
_PATIENCE = 5.0
_FIRST_BYTES = 1024
_LONGEST_LINE = 1 << 16


class KeptLog:
    def __init__(self, path: Path, descriptor: int, warn: Callable[[Notice], None]) -> None:
        self._path, self._descriptor, self._warn = path, descriptor, warn
        self._broken = False

    def write(self, output: bytes) -> None:
        while output and not self._broken:
            try:
                output = output[os.write(self._descriptor, output) :]
            except BlockingIOError:
                if not select.select([], [self._descriptor], [], _PATIENCE)[1]:
                    self._give_up("nothing reads it")
            except OSError as error:
                self._give_up(error.strerror)

    def _give_up(self, why: str | None) -> None:
        self._broken = True
        message = f"cannot write the log {self._path} ({why}); training goes on without it"
        self._warn(Notice("log_lost", message))


@contextmanager
def open_log(path: Path, warn: Callable[[Notice], None]) -> Iterator[KeptLog]:
    descriptor = _open(path)
    try:
        yield KeptLog(path, descriptor, warn)
    finally:
        os.close(descriptor)


def require_own_file(log: Path, model: Model, others: list[Path]) -> None:
    """Refuse a log that would spoil something that the model reads."""
    place = Path(os.path.realpath(log))
    if exists(log) and not log.is_file():
        return
    rules = [rule for net in model.nets for rule in rules_of(model, net)]
    sources = [
        model.data.path(str(rule.layer.read(node)))
        for rule in rules
        for node in source_fields(rule)
    ]
    named = [
        model.data.path(str(section.read(node)))
        for section in model.sections
        for node in section.view.walk()
        if node.is_string
    ]
    modules = {f"{rule.python_module}.py".split(".")[-2] for rule in rules if rule.python_module}
    is_read = any(_same(place.parent, source) for source in sources) or (
        exists(log)
        and (
            any(_same(log, it) for it in (*(file.path for file in model.files), *others, *named))
            or (place.suffix == ".py" and place.stem in modules)
            or any(_lists(source, place) for source in sources)
        )
    )
    if is_read:
        raise OptionError(f"--log {log} would write into one of the model's own files")
    if exists(log) and os.access(log, os.R_OK) and _is_binary(log):
        raise OptionError(f"--log {log} holds data and not text; name another file")


def _open(path: Path) -> int:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return os.open(path, _FLAGS, 0o666)
        except OSError as error:
            unread = error.errno == errno.ENXIO and stat.S_ISFIFO(path.stat().st_mode)
            if not unread or time.monotonic() > deadline:
                why = "nothing reads this pipe" if unread else error.strerror
                raise FileError(f"cannot write the log {path}: {why}") from None
        time.sleep(0.05)


def _same(one: Path, other: Path) -> bool:
    return exists(one) and exists(other) and one.samefile(other)


def _is_binary(path: Path) -> bool:
    with path.open("rb") as stream:
        return b"\0" in stream.read(_FIRST_BYTES)


def _lists(source: Path, place: Path) -> bool:
    """Whether a list of files has this one, under whatever folder its names start from."""
    if not (exists(source) and source.is_file()):
        return False
    name, whole = os.fsencode(place.name), os.fsencode(place.as_posix())
    with source.open("rb") as stream:
        lines = iter(lambda: stream.readline(_LONGEST_LINE), b"")
        words = (word for line in lines if name in line for word in line.split())
        return any(whole.endswith(b"/" + word.lstrip(b"./")) for word in words)
