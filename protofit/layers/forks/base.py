"""What the rules for forks' layers have in common."""

from __future__ import annotations

from typing import Callable, ClassVar, Sequence

from protofit.errors import ParseError, PlaceholderError
from protofit.layers.data import Images
from protofit.layers.rule import MANY, RULES, Rule, Sizes
from protofit.text import Edit, Node, Word


def has_field(*names: str) -> Callable[[Rule], object]:
    """Whether a layer has one of these fields, which the stock schema lacks."""
    return lambda rule: any(it.name in names for it in rule.layer.foreign)


class ForkRule(Rule):
    """Its settings are in `block`, and have no schema."""

    block: ClassVar[str] = ""
    needs: ClassVar[tuple[str, ...]] = ()  # A layer with none of these fields is another fork's.

    def matches(self) -> bool:
        layer = self.layer
        if not issubclass(RULES[layer.type], ForkRule):
            return True  # It is a reading of a stock type.
        other_settings = any(node.is_block and layer.find(node.name) for node in layer.foreign)
        most_tops = MANY if isinstance(self, Images) else self.top_range[1]  # They add labels.
        return (
            self.bottom_range[0] <= len(layer.bottoms) <= self.bottom_range[1]
            and self.top_range[0] <= max(len(layer.tops), self.is_loss) <= most_tops
            and (not other_settings or bool(layer.find(self.block)))
            and (not self.needs or any(map(self.has, self.needs)))
        )

    def unknown_fields(self) -> Sequence[Node]:
        return ()

    def path(self, name: str) -> str:
        return f"{self.block}.{name}"

    def has(self, name: str) -> bool:
        return bool(self.layer.find(self.path(name)))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.layer.flag(self.path(name), default)

    def integer(self, name: str, default: int = 0) -> int:
        return self.layer.integer(self.path(name), default)

    def positive(self, name: str, default: int = 0) -> int:
        value = self.integer(name, default)
        self.require(value > 0, f"needs {self.path(name)} above zero")
        return value

    def number(self, node: Node) -> float:
        value = self.layer.read(node)
        if isinstance(value, Word):
            raise PlaceholderError(f"{node.name} is {value}, not a number", node.location)
        if isinstance(value, (bool, str)) or not abs(value) < float("inf"):
            raise ParseError(f"{node.name} takes a number", node.location)
        return value

    def numbers(self, name: str) -> list[float]:
        return [self.number(node) for node in self.layer.find_all(self.path(name))]

    def choice(self, name: str, options: Sequence[str], default: int = 0) -> str:
        """An enum's value, written as its name or, as `default` is, as its place in `options`."""
        node = self.layer.find(self.path(name))
        if node is None:
            return options[default]
        value = self.layer.read(node)
        for place, option in enumerate(options):
            if value in (place, option):
                return option
        raise ParseError(f"{node.name} takes one of {', '.join(options)}", node.location)

    def follow_literal(self, height: str, width: str, sizes: Sizes) -> list[Edit]:
        """Two fields that repeat the size of an earlier map go wherever that map goes."""
        nodes = [node for side in (height, width) for node in self.layer.find_all(self.path(side))]
        slots = [self.slot(node) for node in nodes]
        new_map = sizes.get(tuple(slot.value for slot in slots), ())
        return [edit for slot, side in zip(slots, new_map) for edit in slot.write(side)]
