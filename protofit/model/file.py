"""A prototxt file, from the disk or from a script."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Sequence

from protofit.text import Document, Edit


@dataclass(frozen=True, eq=False)
class File:
    """`original` is what the disk held when the file was read, or None if it never lay there.

    `first_text` is the text that diffs start from.
    """

    path: Path
    document: Document = field(repr=False)
    original: bytes | None = field(repr=False)
    first_text: bytes = field(repr=False)

    @property
    def data(self) -> bytes:
        return self.document.data

    def own(self, edits: Sequence[Edit]) -> list[Edit]:
        return [edit for edit in edits if edit.node.source is self.document.source]

    def edited(self, edits: Sequence[Edit]) -> File:
        return replace(self, document=self.document.edited(edits))

    def previewed(self, edits: Sequence[Edit]) -> File:
        return replace(self, document=self.document.previewed(edits))


def portable_path(written: str) -> Path:
    """A path from a prototxt, which may have been written on Windows."""
    return Path(written.replace("\\", "/"))
