"""The tree that the scanner builds."""

from __future__ import annotations

import re
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Iterator, NamedTuple

from protofit.errors import Location


@dataclass(frozen=True, eq=False)
class Source:
    """The bytes of one file, under the name that messages give it."""

    name: str
    data: bytes = field(repr=False)

    def __deepcopy__(self, memo: object) -> Source:
        return self  # Edits find their file by this very object.

    def line(self, offset: int) -> int:
        return bisect_left(self._line_ends, offset) + 1

    def line_start(self, offset: int) -> int:
        return self.data.rfind(b"\n", 0, offset) + 1

    def next_line_start(self, offset: int) -> int:
        return self.data.find(b"\n", offset) + 1 or len(self.data)

    def locate(self, offset: int) -> Location:
        start, end = self.line_start(offset), self.next_line_start(offset)
        return Location(
            file=self.name,
            line=self.line(offset),
            column=len(self.data[start:offset].decode(errors="replace")) + 1,
            text=self.data[start:end].decode(errors="replace").rstrip("\r\n"),
        )

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer(b"\n", self.data)]


class Node(NamedTuple):
    """One value of one field: a scalar with its `raw` text, or a block with its `children`.

    `dim: [1, 2]` gives two nodes, which share `start` and `end`. `value_start` tells a node from
    every other in its source. `dim: []` gives no child, and is among the block's `empty_lists`.
    """

    name: str
    raw: bytes | None
    children: tuple[Node, ...]
    source: Source
    start: int
    value_start: int
    value_end: int
    end: int
    empty_lists: tuple[Node, ...] = ()

    @property
    def is_block(self) -> bool:
        return self.raw is None

    @property
    def is_string(self) -> bool:
        return self.raw is not None and self.raw.startswith((b'"', b"'"))

    @property
    def in_list(self) -> bool:
        return self.end != self.value_end

    @property
    def indent(self) -> bytes | None:
        """What stands before it on its line, if that is only white space."""
        before = self.source.data[self.source.line_start(self.start) : self.start]
        return None if before.strip() else before

    @property
    def location(self) -> Location:
        return self.source.locate(self.value_start if self.in_list else self.start)

    def find_all(self, path: str) -> list[Node]:
        """Every node at a dotted path such as `input_param.shape.dim`, in the file's order."""
        found = [self]
        for name in path.split("."):
            found = [child for node in found for child in node.children if child.name == name]
        return found

    def find(self, path: str) -> Node | None:
        name, _, rest = path.partition(".")
        for child in self.children:
            if child.name == name and (found := child.find(rest) if rest else child):
                return found
        return None

    def walk(self) -> Iterator[Node]:
        """Every node below this one."""
        for child in self.children:
            yield child
            yield from child.walk()


class Flaw(NamedTuple):
    """Bytes that Caffe rejects but that can mean only one thing."""

    start: int
    end: int
    mended: bytes
    what: str
