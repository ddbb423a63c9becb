"""Turns a log, as people save and paste it, into blocks of plain lines."""

from __future__ import annotations

import io
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, ContextManager, Iterator, Union

from protofit.errors import FileError, OptionError
from protofit.sizes import KIB, MIB
from protofit.text import texts_of

Log = Union[str, bytes, "os.PathLike[str]", IO[Any]]
"""A path, the log's own text (a string with a line break, or bytes), or an open file."""

GLOG = r"[IWEF]\d{4}(?:\d{4})? +\d\d:\d\d:\d\d\.\d{1,9}"

BLOCK_BYTES = MIB
_LONGEST_LINE = 64 * KIB
_RUN_ON = 400  # A mean length of lines that shows their breaks are lost.
_COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\u001b|[\\#]033|[←␛�])\[[\d;?]{0,40}[A-Za-z]|\[[\d;]{1,12}m"
)
_GLOG = re.compile(GLOG)
_LINE_START = re.compile(
    rf"{GLOG}|Traceback(?<!Original Traceback) \(most|File \"|\*\*\* [A-Z]|@ +0x|Aborted \("
)
_AFTER_FRAME = re.compile(
    r'^(File "[^"\n]{1,400}", line \d+.{0,400}?)'
    r"(?<![\"'A-Z.])((?:(?:torch|cupy|numpy)[\w.]{0,40}\.)?_?[A-Z][A-Za-z]{0,40}Error(?::| *$))",
    re.MULTILINE,
)
# A Windows console folds lines at 80 or 120 columns, in the middle of a word.
_FOLDED_FATAL = re.compile(r"^(?=F\d{4})(?:(?:.{79,80}|.{119,120})\n(?!\s))+", re.MULTILINE)
# Control characters that a terminal has no use for. Any binary format has some in its first bytes.
_NOT_TEXT = re.compile(r"[\x01-\x06\x10-\x1a\x1c-\x1f]")
_START, _STRAYS = 256, 2


def blocks(log: Log) -> Iterator[str]:
    """The text in pieces of bounded size, each of which ends where a line does."""
    pending = ""
    for text in _texts(log):
        end = _last_break(pending) if len(pending) + len(text) > BLOCK_BYTES else 0
        if end:
            block = _plain(pending[:end])
            # Looking for lost breaks is slow, so only the end of a long log always gets it.
            yield _rebroken(block) if len(block) > _RUN_ON * block.count("\n") else block
        pending = pending[end:] + text
    unfolded = _FOLDED_FATAL.sub(lambda lines: lines[0].replace("\n", ""), _plain(pending))
    yield _rebroken(unfolded) + "\n"


def legible(text: str) -> str:
    """`text` with a mark in place of the bytes that were not UTF-8."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _texts(log: Log) -> Iterator[str]:
    # A rotated log has holes of NULs, and PowerShell appends UTF-16 to other text.
    texts = (text.replace("\0", "") for text in texts_of(_chunks(log)))
    first = next(texts, "")
    if len(_NOT_TEXT.findall(first[:_START])) > _STRAYS:
        raise FileError(
            "the log is not text; give the file with what the run printed. If it is compressed, "
            "unpack it, or pipe it into `protofit diagnose -`"
        )
    yield first
    yield from texts


def _chunks(log: Log) -> Iterator[bytes]:
    try:
        with _opened(log) as stream:
            while chunk := stream.read(BLOCK_BYTES):
                yield chunk if isinstance(chunk, bytes) else chunk.encode(errors="replace")
    except (OSError, ValueError) as error:
        name = log if isinstance(log, (str, os.PathLike)) else "the log"
        raise FileError(
            f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _opened(log: Log) -> ContextManager[IO[Any]]:
    if isinstance(log, bytes):
        return io.BytesIO(log)
    if isinstance(log, str) and "\n" in log:
        return io.StringIO(log)
    if isinstance(log, (str, os.PathLike)):
        return Path(os.fsdecode(log)).open("rb")
    if isinstance(log, type) or not callable(getattr(log, "read", None)):
        raise OptionError(f"expected a path, a log's text or a file, not {type(log).__name__}")
    return nullcontext(log)


def _last_break(text: str) -> int:
    """Where to end a block: after a line, or else before one whose break is lost."""
    start = max(0, len(text) - _LONGEST_LINE)
    end = text.rfind("\n", start) + 1 or text.rfind("\r", start, -1) + 1
    if end or not start:
        return end
    starts = [match.start() for match in _GLOG.finditer(text, start)]
    return starts[-1] if starts else text.rfind(" ", start) + 1 or len(text)


def _plain(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text or "[0m" in text or "[39m" in text:
        text = _COLOUR.sub("", text)
    return text.replace("\xa0", " ").replace("\u3000", " ")


def _rebroken(text: str) -> str:
    text = _LINE_START.sub(lambda start: "\n" + start[0], text).replace("\n\n", "\n")
    return _AFTER_FRAME.sub("\\1\n\\2", text)
