"""Reads a prototxt file, from the disk or from a script."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Union, cast

from google.protobuf.message import Message

from protofit.errors import FileError
from protofit.files.journal import wait_for_writers
from protofit.files.locating import exists
from protofit.model import File
from protofit.options import refuse
from protofit.text import Document
from protofit.text.document import MAX_BYTES

Input = Union[str, bytes, "os.PathLike[str]", Message, "File", Any]
"""A path, prototxt text, a `caffe_pb2` message, a `NetSpec`, or a file that was read before."""

_LOOKS_LIKE_TEXT = r"""\n|\w\s*\{\s|\w:\s*["']|\w: +\d"""


def read_file(source: Input, default_name: str = "net.prototxt") -> File:
    """`default_name` is for a source that is not on the disk."""
    check_source(source, "source")
    if isinstance(source, File):
        return source
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_text(source)):
        path = Path(os.fsdecode(source))
        data = _read_bytes(path)
        document = Document.parse(data, str(path))
        return File(path, document, data, document.data)
    if _is_net_spec(source):
        source = cast(Any, source).to_proto()
    if not isinstance(source, (bytes, bytearray)):
        source = str(source).encode(errors="surrogateescape")
    document = Document.parse(bytes(source), default_name)
    return File(Path(default_name), document, None, document.data)


def check_source(source: object, argument: str) -> Input:
    kinds = (str, bytes, bytearray, os.PathLike, Message, File)
    if not isinstance(source, kinds) and not _is_net_spec(source):
        refuse(argument, "a path, prototxt text, a message or a NetSpec", source)
    return source


def check_unchanged(file: File) -> None:
    if file.original is None:
        raise FileError(
            f"{file.path} was not read from a file, so it has no place to be written back to"
        )
    try:
        unchanged = file.path.read_bytes() == file.original
    except OSError as error:
        raise FileError(
            f"cannot read {file.path} again: {error.strerror}; nothing was written"
        ) from None
    if not unchanged:
        raise FileError(f"{file.path} has changed since it was read; nothing was written")


def _is_net_spec(source: object) -> bool:
    return hasattr(type(source), "to_proto")  # A NetSpec itself would look for a top of that name.


def _is_text(source: str) -> bool:
    return bool(re.search(_LOOKS_LIKE_TEXT, source)) and not exists(source)


def _read_bytes(path: Path) -> bytes:
    try:
        wait_for_writers(path)
        with path.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise FileError(f"{str(path)!r} is not a file's name") from None
