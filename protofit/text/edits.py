"""The three edits: the tree that they are meant to give, and the bytes that give it."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections import defaultdict
from typing import Iterable, NamedTuple, Sequence, Union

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
        root, _ = scan(Source(self.node.source.name, b"%s: %s" % (self.name.encode(), self.raw)))
        return root.children


Edit = Union[Replace, Remove, Add]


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
