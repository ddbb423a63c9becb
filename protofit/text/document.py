"""One file's bytes together with its fields."""

from __future__ import annotations

import codecs
from typing import Sequence

from protofit.errors import EditError, ParseError
from protofit.sizes import MIB, format_size
from protofit.text.edits import Edit, apply_to_tree, same_fields
from protofit.text.layout import Splice, splice, splices_for
from protofit.text.nodes import Flaw, Node, Source
from protofit.text.scanner import scan

MAX_BYTES = 64 * MIB


class Document:
    """It never changes. It is no dataclass, so that `asdict` does not walk through every node."""

    def __init__(self, root: Node, flaws: tuple[Flaw, ...] = ()) -> None:
        self.root = root
        self.flaws = flaws

    def __deepcopy__(self, memo: object) -> Document:
        return self

    @classmethod
    def parse(cls, data: bytes, name: str) -> Document:
        """Scan `data`. Only UTF-16 is not kept byte for byte: it becomes UTF-8, noted as a flaw."""
        if len(data) > MAX_BYTES:
            raise ParseError(
                f"{name} is larger than {format_size(MAX_BYTES)}, which is protofit's limit"
            )
        encoding = _utf16_encoding(data)
        if encoding is None:
            return cls(*scan(Source(name, data)))
        try:
            root, flaws = scan(Source(name, data.decode(encoding).encode()))
        except UnicodeError:
            raise ParseError(f"{name} is not text, or is UTF-16 that has been cut short") from None
        return cls(root, (Flaw(0, 0, b"", "UTF-16 text"), *flaws))

    @property
    def source(self) -> Source:
        return self.root.source

    @property
    def data(self) -> bytes:
        return self.source.data

    def mended(self) -> Document:
        """The document without its flaws. Every field stays on its line."""
        if not self.flaws:
            return self
        mends = (Splice(flaw.start, flaw.end, flaw.mended) for flaw in self.flaws)
        return Document(*scan(Source(self.source.name, splice(self.data, mends))))

    def previewed(self, edits: Sequence[Edit]) -> Document:
        """The edited fields over the old bytes: quick, and only for looking at."""
        return Document(apply_to_tree(self.root, edits), self.flaws) if edits else self

    def edited(self, edits: Sequence[Edit]) -> Document:
        """The edited document, scanned again and proven to differ in the intended fields alone."""
        if not edits:
            return self
        intended = apply_to_tree(self.root, edits)
        data = splice(self.data, splices_for(self.root, edits))
        try:
            result = Document(*scan(Source(self.source.name, data)))
        except ParseError as error:
            raise EditError(
                f"the edit would leave a broken file: {error.message}", error.location
            ) from None
        if not same_fields(result.root, intended):
            raise EditError("the edit would change more than was asked", edits[0].node.location)
        return result


def _utf16_encoding(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(data) < 2 or (data[0] == 0) == (data[1] == 0):
        return None
    return "utf-16-le" if data[0] else "utf-16-be"
