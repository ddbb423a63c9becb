"""Edits as the user is told of them: a list of changes, and a diff."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable, Iterator, Sequence

from protofit.files.diffs import unified_diff
from protofit.model import File
from protofit.text import Add, Edit, Node, Replace, Value, decode

_NAME = re.compile(rb"\w+")


@dataclass(frozen=True)
class Change:
    """One field. `old` is None for a field that was added, and `new` for one that was removed.

    `line` counts in the file as it was; an added field has the line that it takes there.
    """

    file: str
    line: int
    field: str
    old: Value | None
    new: Value | None


def describe(edits: Sequence[Edit]) -> tuple[Change, ...]:
    return tuple(
        sorted(
            (change for edit in edits for change in _changes(edit)), key=lambda c: (c.file, c.line)
        )
    )


def diff(files: Iterable[File]) -> str:
    """A unified diff of each file against its text when it was read."""
    return "".join(unified_diff(str(file.path), file.first_text, file.data) for file in files)


def _changes(edit: Edit) -> Iterator[Change]:
    node, source = edit.node, edit.node.source
    if isinstance(edit, Add):
        neighbour = edit.after or (node.children[-1] if node.children else None)
        last = source.line(neighbour.end - 1 if neighbour else max(node.value_start, 0))
        shares_line = bool(
            neighbour and source.data[source.line_start(neighbour.start) : neighbour.start].strip()
        )
        for added in edit.parsed():
            for leaf in (leaf for leaf in (added, *added.walk()) if leaf.raw):
                yield Change(
                    source.name, last + (not shares_line), leaf.name, None, _value(leaf.raw)
                )
    else:
        new = _value(edit.raw) if isinstance(edit, Replace) else None
        line = source.line(node.value_start)
        yield Change(source.name, line, _written_name(node), _value(node.raw), new)


def _written_name(node: Node) -> str:
    """The name in the file's own dialect."""
    match = _NAME.match(node.source.data, node.start)
    return match[0].decode() if match else node.name


def _value(raw: bytes | None) -> Value | None:
    value = decode(raw) if raw else None
    return str(value) if isinstance(value, str) else value
