"""The three edits: the tree that they are meant to give, and the bytes that give it."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left
from collections import defaultdict
from functools import lru_cache
from typing import Iterable, Iterator, NamedTuple, Sequence, Union

from protofit.text.nodes import Node, Source
from protofit.text.scanner import scan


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

    @classmethod
    def nested(cls, block: Node, names: Sequence[str], raw: bytes, after: Node | None) -> Add:
        """Add the last of `names`, inside new blocks that have the others."""
        for name in reversed(names[1:]):
            raw = b"{ %s%s %s }" % (name.encode(), b"" if raw.startswith(b"{") else b":", raw)
        return cls(block, names[0], raw, after)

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


_SEPARATOR = re.compile(rb"\s*(?:#[^\n]*\n\s*){0,1000}([;,])")
_REST_OF_LINE = re.compile(rb"[ \t]*(?P<comment>#[^\n]*)?\r?(?:\n|\Z)")
_COLON = re.compile(rb"\w+([ \t]*:[ \t]?)")
_NEWLINE = re.compile(rb"\r?\n")
_SPACES = re.compile(rb"[ \t]*")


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
    from_lists: dict[int, set[int]] = {}
    # What goes last comes after what follows the last field.
    for edit in sorted(edits, key=lambda edit: isinstance(edit, Add) and edit.after is None):
        if isinstance(edit, Replace):
            yield Splice(edit.node.value_start, edit.node.value_end, edit.raw)
        elif isinstance(edit, Add):
            yield _addition(edit)
        elif isinstance(edit, Remove) and edit.node.in_list:
            from_lists.setdefault(edit.node.start, set()).add(edit.node.value_start)
        else:
            yield _removal(edit.node)
    lists: dict[int, list[Node]] = {start: [] for start in from_lists}
    for node in root.walk() if lists else ():
        if node.start in lists:
            lists[node.start].append(node)
    for start, removed in from_lists.items():
        yield from _removals_from_list(lists[start], removed)


def _removal(node: Node) -> Splice:
    source = node.source
    end, _ = _past_separator(source, node.end)
    rest = _REST_OF_LINE.match(source.data, end)
    if _indent(node) is None:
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
        field, indent = field + separator, _indent(neighbour)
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
    indent = _indent(node)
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


def _indent(node: Node) -> bytes | None:
    """What stands before the node on its line, if that is only white space."""
    before = node.source.data[node.source.line_start(node.start) : node.start]
    return None if before.strip() else before


def _past_separator(source: Source, offset: int) -> tuple[int, bytes]:
    match = _SEPARATOR.match(source.data, offset)
    return (match.end(), match[1]) if match else (offset, b"")


def _spaces_at(source: Source, offset: int) -> bytes:
    match = _SPACES.match(source.data, offset)
    return match[0] if match else b""
