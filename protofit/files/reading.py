"""Finds the nets that a solver names, and reads a prototxt file from the disk or a script."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Iterable, Union, cast

from google.protobuf.message import Message

from protofit.errors import FileError, Location
from protofit.files.journal import real_place, wait_for_writers
from protofit.model import File, portable_path
from protofit.model.filling import how_to_define, placeholder_names
from protofit.notices import Notice
from protofit.options import refuse
from protofit.text import Document
from protofit.text.document import MAX_BYTES


def exists(path: str | Path) -> bool:
    """`Path.exists` raises for a name that is too long or a folder that is closed."""
    return os.path.exists(path)  # noqa: PTH110


class Locator:
    """Tries the roots that a solver's paths may start from, and keeps those that lead to nets."""

    def __init__(self, file: Path, root: Path | None) -> None:
        self.folder = file.absolute().parent
        if root is not None and not (exists(root) and root.is_dir()):
            raise FileError(f"the root {root} is not a folder")
        guesses = [Path.cwd(), self.folder.resolve(), *self.folder.resolve().parents]
        self.roots = [root.resolve()] if root else list(dict.fromkeys(guesses))
        self.warnings: list[Notice] = []

    def net(self, written: str, location: Location) -> Path:
        path = portable_path(written)
        roots = [root for root in self.roots if exists(root / path)]
        if roots:
            found = roots[0] / path
            others = [root for root in roots if not found.samefile(root / path)]
            if others:
                message = (
                    f"{location}: {written} is taken to be {found}, but {others[0] / path} exists "
                    "too; choose with --root"
                )
                self.warnings.append(Notice("ambiguous_net", message))
            self.roots = [root for root in roots if root not in others]
            return short(found)
        beside = self.folder / path.name
        if path.name and exists(beside):
            message = (
                f"{location}: {written} leads nowhere, so {short(beside)} is used; -o writes a "
                "solver whose paths lead to its nets"
            )
            self.warnings.append(Notice("net_path", message))
            return short(beside)
        tried = "".join(
            f"\n  {place}"
            for place in dict.fromkeys([*(root / path for root in self.roots), beside])
        )
        hint = "--root DIR (the folder that Caffe is started in), --net FILE or --test-net FILE"
        if placeholder_names(written):
            hint = f"{how_to_define(written)}, or {hint}"
        raise FileError(f"cannot find the net {written}. Tried:{tried}\nGive {hint}", location)

    def root(self, data_paths: Iterable[str]) -> Path:
        """The likeliest root that is left: the one from which most of the data is found."""
        paths = [
            path for path in map(portable_path, data_paths) if path.name and not path.is_absolute()
        ]
        return max(self.roots, key=lambda root: sum(exists(root / path) for path in paths))


def short(path: Path, start: Path | None = None) -> Path:
    """The path from `start` (the current folder) if it lies below it, else the whole path."""
    whole = real_place(path)  # `resolve` raises on a loop of links.
    try:
        return whole.relative_to((start or Path.cwd()).resolve())
    except ValueError:
        return whole


Input = Union[str, bytes, "os.PathLike[str]", Message, "File", Any]
"""A path, prototxt text, a `caffe_pb2` message, a `NetSpec`, or a file that was read before."""

_LOOKS_LIKE_TEXT = r"""\n|\w\s*\{\s|\w:\s*["']|\w: +\d"""


def read_file(source: Input, default_name: str = "net.prototxt", argument: str = "source") -> File:
    """`default_name` is for a source that is not on the disk, and `argument` is for errors."""
    if isinstance(source, File):
        return source
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_text(source)):
        path = Path(os.fsdecode(source))
        data = read_bytes(path)
        document = Document.parse(data, str(path))
        return File(path, document, data, document.data)
    if hasattr(type(source), "to_proto"):  # A NetSpec itself would look for a top of that name.
        source = cast(Any, source).to_proto()
    if isinstance(source, (str, Message)):
        source = str(source).encode(errors="surrogateescape")
    if not isinstance(source, (bytes, bytearray)):
        refuse(argument, "a path, prototxt text, a message or a NetSpec", source)
    document = Document.parse(bytes(source), default_name)
    return File(Path(default_name), document, None, document.data)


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


def _is_text(source: str) -> bool:
    return bool(re.search(_LOOKS_LIKE_TEXT, source)) and not exists(source)


def read_bytes(path: Path) -> bytes:
    """Of a text file. A longer one than `MAX_BYTES` is cut one byte after that."""
    try:
        wait_for_writers(path)
        with path.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise FileError(f"{str(path)!r} is not a file's name") from None
