"""One file's bytes together with its fields."""

from __future__ import annotations

from typing import Sequence, Tuple

from protofit.errors import EditError, ParseError
from protofit.sizes import MIB, format_size
from protofit.text.edits import Edit, Replace, apply_to_tree, same_fields
from protofit.text.layout import Splice, splice, splices_for
from protofit.text.nodes import Flaw, Node, Source
from protofit.text.scanner import MAX_VALUE_BYTES, scan
from protofit.text.values import is_utf16, text_of

_Scanned = Tuple[Node, Tuple[Flaw, ...]]

MAX_BYTES = 64 * MIB


class Document:
    """It never changes. It is no dataclass, so that `asdict` does not walk through every node."""

    def __init__(self, source: Source, scanned: _Scanned | None = None) -> None:
        """Text that is known to be sound may come without its fields, until they are needed."""
        self.source = source
        self._scanned = scanned

    def __deepcopy__(self, memo: object) -> Document:
        return self

    @classmethod
    def parse(cls, data: bytes, name: str) -> Document:
        """Scan `data`. Only UTF-16 is not kept byte for byte: it becomes UTF-8, noted as a flaw."""
        if len(data) > MAX_BYTES:
            raise ParseError(
                f"{name} is larger than {format_size(MAX_BYTES)}, which is protofit's limit"
            )
        if not is_utf16(data):
            return cls._of(Source(name, data))
        source = Source(name, text_of(data).encode())
        root, flaws = scan(source)
        return cls(source, (root, (Flaw(0, 0, b"", "UTF-16 text"), *flaws)))

    @property
    def root(self) -> Node:
        return self._scan()[0]

    @property
    def flaws(self) -> tuple[Flaw, ...]:
        return self._scan()[1]

    @property
    def data(self) -> bytes:
        return self.source.data

    def mended(self) -> Document:
        """The document without its flaws. Every field stays on its line."""
        if not self.flaws:
            return self
        mends = (Splice(flaw.start, flaw.end, flaw.mended) for flaw in self.flaws)
        return self._of(Source(self.source.name, splice(self.data, mends)))

    def previewed(self, edits: Sequence[Edit]) -> Document:
        """The edited fields over the old bytes: quick, and only for looking at."""
        return (
            Document(self.source, (apply_to_tree(self.root, edits), self.flaws)) if edits else self
        )

    def edited(self, edits: Sequence[Edit]) -> Document:
        """The edited document, proven to differ in the intended fields alone."""
        if not edits:
            return self
        source = Source(self.source.name, splice(self.data, splices_for(self.root, edits)))
        if _only_swap_digits(edits, self.source):
            return Document(source)
        try:
            result = self._of(source)
        except ParseError as error:
            raise EditError(
                f"the edit would leave a broken file: {error.message}", error.location
            ) from None
        if not same_fields(result.root, apply_to_tree(self.root, edits)):
            raise EditError("the edit would change more than was asked", edits[0].node.location)
        return result

    @classmethod
    def _of(cls, source: Source) -> Document:
        return cls(source, scan(source))

    def _scan(self) -> _Scanned:
        self._scanned = self._scanned or scan(self.source)
        return self._scanned


def _only_swap_digits(edits: Sequence[Edit], source: Source) -> bool:
    """Digits in place of a value's digits leave every token as it was, so no scan can differ."""
    swapped = {
        edit.node.value_start
        for edit in edits
        if isinstance(edit, Replace) and edit.node.source is source and edit.node.text.isdigit()
        if edit.raw.isdigit() and len(edit.raw) <= MAX_VALUE_BYTES
    }
    return len(swapped) == len(edits)
