"""A block of a prototxt file, read through protobuf and edited through its nodes."""

from __future__ import annotations

import os
from typing import Collection

from protofit.errors import EditError, Location, ParseError, PlaceholderError
from protofit.model.filling import Defines, Filling, how_to_define, value_of
from protofit.text import Add, Edit, Node, Replace, Value, Word, decode, encode


class Section(Filling):
    """Stock fields are in `param`, with their defaults. Any field, a fork's too, has a path.

    `node` is the block as written; `view` is the same in the current dialect, over the same bytes.
    """

    def __init__(
        self, message: str, node: Node, view: Node, defines: Defines, skip: Collection[str] = ()
    ) -> None:
        super().__init__(message, view, defines, skip)
        self.node = node
        self.view = view

    @property
    def location(self) -> Location:
        return self.node.location

    def find(self, path: str) -> Node | None:
        return self.view.find(path)

    def find_all(self, path: str) -> list[Node]:
        return self.view.find_all(path)

    def read(self, node: Node) -> Value:
        return value_of(node, self.defines)

    def require_numbers(self) -> None:
        """Raise PlaceholderError if a stock field's value is still a placeholder."""
        for node in self.placeholders:
            self.read_integer(node)

    def read_integer(self, node: Node) -> int:
        value = self.read(node)
        if isinstance(value, Word):
            raise PlaceholderError(
                f"{node.name} is {value}, not a number; if that is a placeholder, fill it with "
                f"{how_to_define(value)}",
                node.location,
            )
        if isinstance(value, (bool, str)) or not float(value).is_integer():
            raise ParseError(f"{node.name} takes a whole number", node.location)
        return int(value)

    def value(self, path: str, default: Value | None = None) -> Value | None:
        node = self.find(path)
        return self.read(node) if node else default

    def values(self, path: str) -> list[Value]:
        return [self.read(node) for node in self.find_all(path)]

    def integer(self, path: str, default: int = 0) -> int:
        node = self.find(path)
        return self.read_integer(node) if node else default

    def integers(self, path: str) -> list[int]:
        return [self.read_integer(node) for node in self.find_all(path)]

    def text(self, path: str, default: str = "") -> str:
        return str(self.value(path, default))

    def flag(self, path: str, default: bool = False) -> bool:
        return self.value(path, default) in (True, "t")

    def replace(self, node: Node, value: Value | os.PathLike[str]) -> list[Edit]:
        """The edit that gives `node` this value: none if it has it already."""
        if self.read(node) == value:
            return []
        if isinstance(value, (int, float)) and isinstance(decode(node.raw or b""), Word):
            raise EditError(
                f"{node.name} would have to be {value}, but it is a placeholder, which stays as "
                "it is; write a number in its place first",
                node.location,
            )
        return [Replace(node, encode(value))]

    def assign(self, path: str, value: Value | os.PathLike[str], after: str = "") -> list[Edit]:
        """The edit that sets a field. A missing one is added, after its sibling `after` or last."""
        node = self.find(path)
        if node:
            return self.replace(node, value)
        block, names = self.node, path.split(".")
        while len(names) > 1 and (inner := block.find(names[0])):
            block, names = inner, names[1:]
        siblings = block.find_all(after)
        raw = encode(value)
        for name in reversed(names[1:]):
            raw = b"{ %s%s %s }" % (name.encode(), b"" if raw.startswith(b"{") else b":", raw)
        return [Add(block, names[0], raw, siblings[-1] if siblings else None)]
