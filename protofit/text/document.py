"""One file's bytes with its fields, and the three edits that can be made of them.

Each edit is made twice, of the tree and of the bytes, and the two must agree.
"""

from __future__ import annotations

import re
import sys
from bisect import bisect_left
from collections import defaultdict
from functools import lru_cache
from typing import Iterable, Iterator, NamedTuple, Sequence, Union

from protofit.errors import EditError, ParseError
from protofit.sizes import MIB, format_size
from protofit.text.nodes import Flaw, Node, Source
from protofit.text.scanner import scan
from protofit.text.values import is_utf16, text_of

MAX_BYTES = 64 * MIB

_SEPARATOR = re.compile(rb"\s*(?:#[^\n]*\n\s*){0,1000}([;,])")
_REST_OF_LINE = re.compile(rb"[ \t]*(?P<comment>#[^\n]*)?\r?(?:\n|\Z)")
_COLON = re.compile(rb"\w+([ \t]*:[ \t]?)")
_NEWLINE = re.compile(rb"\r?\n")
_SPACES = re.compile(rb"[ \t]*")


class Replace(NamedTuple):
    """Give the scalar `node` the text `raw`."""

    node: Node
    raw: bytes


class Remove(NamedTuple):
    node: Node


class Add(NamedTuple):
    """Add a field to the block `node`: after its child `after`, or `first`, or last.

    `raw` is a scalar's text, or a block's with its braces.
    """

    node: Node
    name: str
    raw: bytes
    after: Node | None = None
    first: bool = False

    def parsed(self) -> tuple[Node, ...]:
        """The new field, as it scans by itself."""
        return _scanned(self.node.source.name, b"%s: %s" % (self.name.encode(), self.raw))


Edit = Union[Replace, Remove, Add]


@lru_cache(maxsize=64)  # Hundreds of layers may get the same field.
def _scanned(file: str, text: bytes) -> tuple[Node, ...]:
    return scan(Source(file, text))[0].children


def apply_to_tree(root: Node, edits: Sequence[Edit]) -> Node:
    """The tree with the edits made. It shares every untouched node, and keeps the old offsets."""
    by_offset: dict[int, list[Edit]] = defaultdict(list)
    for edit in edits:
        by_offset[edit.node.value_start].append(edit)
    offsets = [*sorted(by_offset), sys.maxsize]

    def rewrite(node: Node) -> Node | None:
        """None if it is removed."""
        if offsets[bisect_left(offsets, node.value_start)] >= node.value_end:
            return node
        if node.source is not root.source:
            return node
        own = by_offset.get(node.value_start, ())
        if any(isinstance(edit, Remove) for edit in own):
            return None
        replaced = [edit.raw for edit in own if isinstance(edit, Replace)]
        if replaced:
            return node._replace(raw=replaced[-1])
        children = list(map(rewrite, node.children))
        if own:
            children = _with_additions(node, children, own)
        return node._replace(children=tuple(filter(None, children)))

    return rewrite(root) or root


def _with_additions(
    block: Node, children: list[Node | None], edits: Sequence[Edit]
) -> list[Node | None]:
    """`children` has an entry for each that `block` had. The items of a list stay together."""
    places = {child.end: index + 1 for index, child in enumerate(block.children)}
    added: dict[int, list[Node]] = defaultdict(list)
    last: list[Node] = []
    for edit in edits:
        if isinstance(edit, Add):
            place = 0 if edit.first else places.get(edit.after.end) if edit.after else None
            (last if place is None else added[place]).extend(edit.parsed())
    result = [*children, *last]
    for place in sorted(added, reverse=True):
        result[place:place] = added[place]
    return result


def same_fields(one: Node, other: Node) -> bool:
    """Whether two trees hold the same fields and values, however they are laid out."""
    if one.name != other.name or one.raw != other.raw or len(one.children) != len(other.children):
        return False
    return not one.children or all(map(same_fields, one.children, other.children))


def distinct(edits: Iterable[Edit]) -> list[Edit]:
    """Each edit once. Nets that share a layer ask for the same edits of it."""
    found: dict[tuple[object, ...], Edit] = {}
    for edit in edits:
        addition = (edit.name, edit.raw) if isinstance(edit, Add) else ()
        found[edit.node.source, edit.node.value_start, type(edit), addition] = edit
    return list(found.values())


class Splice(NamedTuple):
    start: int
    end: int
    data: bytes


def splice(data: bytes, splices: Iterable[Splice]) -> bytes:
    pieces = []
    position = 0
    for start, end, new in sorted(splices, key=lambda item: (item.start, item.end)):
        pieces += [data[position:start], new]
        position = max(position, end)
    return b"".join([*pieces, data[position:]])


def splices_for(root: Node, edits: Sequence[Edit]) -> Iterator[Splice]:
    # What goes last comes after what follows the last field.
    for edit in sorted(edits, key=lambda edit: isinstance(edit, Add) and edit.after is None):
        if isinstance(edit, Replace):
            yield Splice(edit.node.value_start, edit.node.value_end, edit.raw)
        elif isinstance(edit, Add):
            yield _addition(edit)
        elif not edit.node.in_list:
            yield _removal(edit.node)
    listed = [edit.node for edit in edits if isinstance(edit, Remove) and edit.node.in_list]
    for start in {node.start for node in listed}:
        items = [node for node in root.walk() if node.start == start]
        yield from _removals_from_list(items, {node.value_start for node in listed})


def _removal(node: Node) -> Splice:
    source = node.source
    end, _ = _past_separator(source, node.end)
    rest = _REST_OF_LINE.match(source.data, end)
    if node.indent is None:
        before = source.data[source.line_start(node.start) : node.start]
        followed_by_space = source.data[end : end + 1].isspace()
        spaces = len(before) - len(before.rstrip(b" \t")) if followed_by_space else 0
        return Splice(node.start - spaces, end, b"")
    if rest and not rest["comment"]:
        return Splice(source.line_start(node.start), rest.end(), b"")
    return Splice(node.start, end + len(_spaces_at(source, end)), b"")


def _removals_from_list(items: list[Node], removed: set[int]) -> Iterator[Splice]:
    kept = [index for index, item in enumerate(items) if item.value_start not in removed]
    if not kept:
        yield _removal(items[0])
        return
    for index, item in enumerate(items):
        if index > kept[-1]:
            yield Splice(items[index - 1].value_end, item.value_end, b"")
        elif item.value_start in removed:
            yield Splice(item.value_start, items[index + 1].value_start, b"")


def _addition(edit: Add) -> Splice:
    block, source = edit.node, edit.node.source
    newline = b"\r\n" if source.data[: source.next_line_start(0)].endswith(b"\r\n") else b"\n"
    if edit.first and block.children:
        return _addition_before(block.children[0], edit, newline)
    neighbour = edit.after or (block.children[-1] if block.children else None)
    field = edit.name.encode() + _colon(edit, neighbour) + edit.raw
    if neighbour:
        position, separator = _past_separator(source, neighbour.end)
        field, indent = field + separator, neighbour.indent
    elif block.name:
        position = block.value_start + 1
        indent = _spaces_at(source, source.line_start(block.start)) + b"  "
    else:
        position, indent = len(source.data), b""
    lines = _NEWLINE.split(field)
    rest = _REST_OF_LINE.match(source.data, position)
    if indent is None or rest is None:
        closes_at_once = source.data[position : position + 1] in b"}>" and not neighbour
        touches_next = source.data[position : position + 1].isalpha()
        tail = b" " if closes_at_once or touches_next else b""
        return Splice(position, position, b" " + newline.join(lines) + tail)
    text = newline.join(indent + line if line else line for line in lines)
    ends_line = source.data[rest.end() - 1 : rest.end()] in (b"\n", b"")
    return Splice(rest.end(), rest.end(), text + newline if ends_line else newline + text)


def _addition_before(node: Node, edit: Add, newline: bytes) -> Splice:
    lines = _NEWLINE.split(edit.name.encode() + _colon(edit, node) + edit.raw)
    indent = node.indent
    if indent is None:
        return Splice(node.start, node.start, newline.join(lines) + b" ")
    start = node.source.line_start(node.start)
    return Splice(start, start, b"".join((line and indent + line) + newline for line in lines))


def _colon(edit: Add, neighbour: Node | None) -> bytes:
    if edit.raw.startswith(b"{"):
        return b" "
    scalars = [node for node in (neighbour, *edit.node.children) if node and not node.is_block]
    match = _COLON.match(edit.node.source.data, scalars[0].start) if scalars else None
    return match[1] if match else b": "


def _past_separator(source: Source, offset: int) -> tuple[int, bytes]:
    match = _SEPARATOR.match(source.data, offset)
    return (match.end(), match[1]) if match else (offset, b"")


def _spaces_at(source: Source, offset: int) -> bytes:
    match = _SPACES.match(source.data, offset)
    return match[0] if match else b""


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
