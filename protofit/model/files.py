"""A prototxt file, from the disk or from a script."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Sequence, Union, cast

from google.protobuf.message import Message

from protofit.errors import FileError
from protofit.model.journal import wait_for_writers
from protofit.model.load_options import wrong_type
from protofit.text import Document, Edit
from protofit.text.document import MAX_BYTES

Input = Union[str, bytes, "os.PathLike[str]", Message, "File", Any]
"""A path, prototxt text, a `caffe_pb2` message, a `NetSpec`, or a file that was read before."""

_LOOKS_LIKE_TEXT = r"""\n|\w\s*\{\s|\w:\s*["']|\w: +\d"""


@dataclass(frozen=True, eq=False)
class File:
    """`original` is what the disk held when the file was read, or None if it never lay there.

    `first_text` is the text that diffs start from.
    """

    path: Path
    document: Document = field(repr=False)
    original: bytes | None = field(repr=False)
    first_text: bytes = field(repr=False)

    @classmethod
    def read(cls, source: Input, default_name: str | os.PathLike[str] | None = None) -> File:
        """`default_name` is for a source that is not on the disk: `net.prototxt` if not given."""
        check_source(source, "source")
        if default_name is not None and not isinstance(default_name, (str, os.PathLike)):
            raise wrong_type("default_name", "a file's name", default_name)
        if isinstance(source, File):
            return source
        if isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_text(source)):
            path = Path(os.fsdecode(source))
            data = _read_bytes(path)
            document = Document.parse(data, str(path))
            return cls(path, document, data, document.data)
        if _is_net_spec(source):
            source = cast(Any, source).to_proto()
        if not isinstance(source, (bytes, bytearray)):
            source = str(source).encode(errors="surrogateescape")
        name = os.fsdecode(default_name or "net.prototxt")
        document = Document.parse(bytes(source), name)
        return cls(Path(name), document, None, document.data)

    @property
    def data(self) -> bytes:
        return self.document.data

    def own(self, edits: Sequence[Edit]) -> list[Edit]:
        return [edit for edit in edits if edit.node.source is self.document.source]

    def edited(self, edits: Sequence[Edit]) -> File:
        return replace(self, document=self.document.edited(self.own(edits)))

    def previewed(self, edits: Sequence[Edit]) -> File:
        return replace(self, document=self.document.previewed(self.own(edits)))


def check_source(source: object, argument: str) -> None:
    kinds = (str, bytes, bytearray, os.PathLike, Message, File)
    if not isinstance(source, kinds) and not _is_net_spec(source):
        raise wrong_type(argument, "a path, prototxt text, a message or a NetSpec", source)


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


def exists(path: str | Path) -> bool:
    """`Path.exists` raises for a name that is too long or a folder that is closed."""
    return os.path.exists(path)  # noqa: PTH110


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
