"""One file's bytes together with its fields."""

from __future__ import annotations

from typing import Sequence

from protofit.errors import EditError, ParseError
from protofit.sizes import MIB, format_size
from protofit.text.edits import Edit, Splice, apply_to_tree, same_fields, splice, splices_for
from protofit.text.nodes import Flaw, Node, Source
from protofit.text.scanner import scan
from protofit.text.values import is_utf16, text_of

MAX_BYTES = 64 * MIB


class Document:
    """It never changes. It is no dataclass, so that `asdict` does not walk through every node."""

    def __init__(self, source: Source, root: Node, flaws: tuple[Flaw, ...]) -> None:
        self.source = source
        self.root = root
        self.flaws = flaws

    def __deepcopy__(self, memo: object) -> Document:
        return self

    @classmethod
    def parse(cls, data: bytes, name: str) -> Document:
        """Scan `data`. It is kept byte for byte, unless it must be converted to be scanned."""
        if len(data) > MAX_BYTES:
            raise ParseError(
                f"{name} is larger than {format_size(MAX_BYTES)}, which is protofit's limit"
            )
        converted = []
        if is_utf16(data):
            data = text_of(data).encode()
            converted.append("UTF-16 text")
        if b"#" in data and b"\r" in data.rstrip() and b"\n" not in data.rstrip():
            data = b"\n".join(data.splitlines()) + b"\n"  # Or the first comment would never end.
            converted.append("comments in lines that end in CR alone")
        source = Source(name, data)
        root, flaws = scan(source)
        return cls(source, root, (*(Flaw(0, 0, b"", what) for what in converted), *flaws))

    @property
    def data(self) -> bytes:
        return self.source.data

    def mended(self) -> Document:
        """The document without its flaws. Every field stays on its line."""
        if not self.flaws:
            return self
        mends = (Splice(flaw.start, flaw.end, flaw.mended) for flaw in self.flaws)
        return self.parse(splice(self.data, mends), self.source.name)

    def previewed(self, edits: Sequence[Edit]) -> Document:
        """The edited fields over the old bytes: quick, and only for looking at."""
        return Document(self.source, apply_to_tree(self.root, edits), self.flaws)

    def edited(self, edits: Sequence[Edit]) -> Document:
        """The edited document, proven to differ in the intended fields alone."""
        if not edits:
            return self
        source = Source(self.source.name, splice(self.data, splices_for(self.root, edits)))
        try:
            result = Document(source, *scan(source))
        except ParseError as error:
            raise EditError(
                f"the edit would leave a broken file: {error.message}", error.location
            ) from None
        if not same_fields(result.root, apply_to_tree(self.root, edits)):
            raise EditError("the edit would change more than was asked", edits[0].node.location)
        return result
