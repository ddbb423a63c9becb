"""The user's copy of Caffe's log. It is only written, and nothing that befalls it stops a run."""

from __future__ import annotations

import errno
import os
import re
import select
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator

from protofit.errors import FileError, OptionError
from protofit.files import exists
from protofit.layers import rules_of, source_fields
from protofit.model import Model
from protofit.notices import Notice
from protofit.run.log import without_prefix

_FLAGS = (
    os.O_WRONLY
    | os.O_APPEND
    | os.O_CREAT
    | getattr(os, "O_NONBLOCK", 0)  # For a pipe that no one reads.
    | getattr(os, "O_BINARY", 0)
)
_PATIENCE = 5.0
_FIRST_BYTES = 4096
_QUOTES = re.compile("['\"]")
_WORD = re.compile(r"[^\s'\",:;=(){}\[\]]+")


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
        with suppress(Exception, SystemExit):  # Caffe may be saving, and must not be cut off.
            self._warn(Notice("log_lost", message))


@contextmanager
def open_log(path: Path, warn: Callable[[Notice], None]) -> Iterator[KeptLog]:
    try:
        descriptor = os.open(path, _FLAGS, 0o666)
    except OSError as error:
        is_unread = error.errno == errno.ENXIO and path.is_fifo()
        why = "nothing reads this pipe" if is_unread else error.strerror
        raise FileError(f"cannot write the log {path}: {why}") from None
    try:
        yield KeptLog(path, descriptor, warn)
    finally:
        os.close(descriptor)


def require_own_file(log: Path, model: Model, others: list[Path]) -> None:
    """Refuse a log that would spoil a file. A Python layer may read any, named or not."""
    if exists(log) and not log.is_file():
        return
    folder = Path(os.path.realpath(log)).parent
    sources = (
        model.path(str(rule.layer.read(node)))
        for net in model.nets
        for rule in rules_of(model, net)
        for node in source_fields(rule)
    )
    if any(_same(folder, source) for source in sources) or (
        exists(log) and any(_same(log, path) for path in (*others, *_named_files(model)))
    ):
        raise OptionError(f"--log {log} would write into one of the model's own files")
    if exists(log) and os.access(log, os.R_OK) and not _may_be_a_log(log):
        raise OptionError(f"--log {log} holds something other than a log of Caffe; name a new file")


def _named_files(model: Model) -> Iterator[Path]:
    """Its own, and whatever a string may name: whole, or in a part as a `param_str` does."""
    yield from (file.path for file in model.files)
    texts = {
        str(section.read(node))
        for section in model.sections
        for node in section.view.walk()
        if node.is_string
    }
    for text in texts:
        yield from map(model.path, {text, *_QUOTES.split(text), *_WORD.findall(text)})


def _may_be_a_log(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(_FIRST_BYTES).decode(errors="replace")
    if "\0" in start:
        return False
    # A run that died early, or the user's script, may have left other lines than Caffe's.
    if not start or Path(os.path.realpath(path)).suffix == ".log" or _is_our_output(path):
        return True
    return any(without_prefix(line) != line for line in start.splitlines())


def _is_our_output(path: Path) -> bool:
    """As /dev/stdout is, in a job whose output goes to a file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False


def _same(one: Path, other: Path) -> bool:
    return exists(one) and exists(other) and one.samefile(other)
