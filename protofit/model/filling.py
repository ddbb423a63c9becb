"""Fills protobuf messages from scanned nodes, and placeholders with what `--define` gives them."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, Collection, Mapping, NamedTuple, NoReturn

from protofit.errors import ParseError
from protofit.model.schema import Field, fields_of, message_class, near_miss
from protofit.text import Node, Replace, Value, Word, decode, encode

Defines = Mapping[str, str]

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)|@(\w+)@|\{\{ *(\w+) *\}\}")


def value_of(node: Node, defines: Defines) -> Value:
    """A scalar's value, with the placeholders filled that can be."""
    value = decode(node.raw or b"''")
    if not defines or not isinstance(value, str):
        return value
    filled = _PLACEHOLDER.sub(lambda match: defines.get(_name(match), match[0]), value)
    if not isinstance(value, Word):
        return filled
    filled = defines.get(value, filled)
    try:
        return decode(filled.encode(errors="surrogateescape"))
    except ValueError:
        return Word(filled)


def placeholder_names(value: Value) -> list[str]:
    return [_name(match) for match in _PLACEHOLDER.finditer(str(value))]


def how_to_define(value: str) -> str:
    return " ".join(f"--define {name}=…" for name in placeholder_names(value) or [value])


def _name(match: re.Match[str]) -> str:
    return match[match.lastindex or 0]


_RANGES = {"int32": range(-(2**31), 2**31), "uint32": range(2**32), "int64": range(-(2**63), 2**63)}
_BOOLEANS: dict[Value, bool] = {0: False, 1: True, "f": False, "t": True}
_OCTAL_OR_HEX = rb"(?<![^\s-])0[\dxX][\da-fA-F]*\Z"
_FLOAT32_MAX = 3.4e38
_REPEATED_IN_FORKS = {
    ("SolverParameter", "device_id"),
    ("PoolingParameter", "kernel_size"),
    ("PoolingParameter", "pad"),
    ("PoolingParameter", "stride"),
}
# No estimate is possible without these, so their near misses are errors with any Caffe.
_SIZES = ("batch_size", "crop_size", "iter_size", "kernel_size", "num_output", "test_iter")
# Forks add choices that look like stock ones, such as ADAMW, so likeness tells nothing here.
MEANT_CHOICES = {("pool", word): "AVE" for word in ("AVG", "AVERAGE", "MEAN")}
_PATHS = {
    "file_name",
    "mean_file",
    "net",
    "root_folder",
    "snapshot_prefix",
    "source",
    "test_net",
    "train_net",
    "weights",
}


class Lack(NamedTuple):
    """A field or an enum's value that a Caffe lacks, with the one that may have been meant."""

    node: Node
    what: str
    meant: str | None


class Filling:
    """The message for one block, and the nodes that did not go into it as they are.

    `slips` are the foreign nodes that are nearly stock ones.
    """

    def __init__(
        self, name: str, block: Node, defines: Defines, skip: Collection[str] = ()
    ) -> None:
        self.param: Any = message_class(name)()
        self.foreign: list[Node] = []
        self.slips: list[Lack] = []
        self.placeholders: list[Node] = []
        self.mends: list[Replace] = []
        self.defines = defines
        self._fill(self.param, name, block, skip)

    def _fill(self, message: Any, name: str, block: Node, skip: Collection[str] = ()) -> None:
        fields = fields_of(name)
        seen: dict[str, Node] = {}
        for node in block.empty_lists:
            if node.name in fields:
                _check_list(node, name, fields[node.name])
        for node in block.children:
            key, raw = node.name, node.raw
            field = fields.get(key)
            if field is None:
                if key not in skip:
                    self._check_spelling(node, name, block)
                    self.foreign.append(node)
                continue
            kind, repeated, inner, _ = field
            if not repeated and seen.setdefault(key, node) is not node:
                if (name, key) in _REPEATED_IN_FORKS:
                    continue
                first = seen[key].location.line
                raise ParseError(
                    f"{key} is already given on line {first}; keep one of them", node.location
                )
            if node.in_list:
                _check_list(node, name, field)
            if (kind == "message") != (raw is None):
                _reject(node, "a value" if raw is None else "a block in { }")
            if key in skip:
                continue
            if raw is None:
                child = getattr(message, key).add() if repeated else getattr(message, key)
                child.SetInParent()
                self._fill(child, inner, node)
                continue
            value = self._convert(node, field, value_of(node, self.defines))
            if value is not None and repeated:
                getattr(message, key).append(value)
            elif value is not None:
                setattr(message, key, value)

    def _check_spelling(self, node: Node, message: str, block: Node) -> None:
        """Tell a slip from a fork's field, which stands beside the stock one or is a new block."""
        meant = _stock_near_miss(message, node.name)
        if meant is None:
            return
        is_plain = not node.is_block and _squeezed(meant) == _squeezed(node.name)
        if not is_plain and block.find(meant) and not fields_of(message)[meant].repeated:
            return
        if is_plain or (meant in _SIZES and abs(len(meant) - len(node.name)) < 2):
            problem = f"Caffe has no field {node.name}; did you mean {meant}?"
            raise ParseError(problem, node.location)
        kind = block.find("type")
        own_blocks = ("transform", _squeezed(str(value_of(kind, {}))) if kind else "")
        if not node.name.endswith("_param") or _squeezed(meant) in own_blocks:
            self.slips.append(Lack(node, f"field {node.name}", meant))

    def _convert(self, node: Node, field: Field, value: Value) -> Value | None:
        if field.kind == "string":
            return _string(node, value)
        if isinstance(value, Word) and _is_placeholder(value, field):
            self.placeholders.append(node)
            return None
        if field.kind == "enum":
            return self._choice(node, field, value)
        if field.kind == "bool":
            if type(value) in (str, float) or value not in _BOOLEANS or _has_minus(node):
                _reject(node, "true or false")
            return _BOOLEANS[value]
        if isinstance(value, (bool, str)):
            _reject(node, "a number")
        if field.kind == "float":
            if isinstance(value, int) and re.search(_OCTAL_OR_HEX, node.raw or b""):
                _reject(node, "a decimal number, without 0 or 0x in front")
            return math.copysign(math.inf, value) if abs(value) > _FLOAT32_MAX else value
        return self._integer(node, _RANGES.get(field.kind, range(0)), value)

    def _integer(self, node: Node, allowed: range, value: float) -> int:
        if isinstance(value, float):
            if not value.is_integer():
                _reject(node, "a whole number")
            if isinstance(decode(node.raw or b""), float):
                self.mends.append(Replace(node, encode(int(value))))
        if int(value) not in allowed or (value == allowed.start == 0 and _has_minus(node)):
            _reject(node, f"a number from {allowed[0]} to {allowed[-1]}")
        return int(value)

    def _choice(self, node: Node, field: Field, value: Value) -> int | None:
        if type(value) is int and value in field.choices.values():
            return value
        if isinstance(value, Word):
            if value in field.choices:
                return field.choices[value]
            if node.name != "phase" and value.upper() not in field.choices:
                self.foreign.append(node)
                if meant := MEANT_CHOICES.get((node.name, value.upper())):
                    self.slips.append(Lack(node, f"{node.name} {value}", meant))
                return None
        return _reject(node, f"one of {', '.join(field.choices)}")


def _check_list(node: Node, message: str, field: Field) -> None:
    # A view of an old dialect renames a list's items, and gives each a block of its own.
    is_as_written = node.source.data.startswith(node.name.encode(), node.start)
    if not field.repeated and is_as_written and (message, node.name) not in _REPEATED_IN_FORKS:
        _reject(node, "one value, not a list in [ ]")
    if node.raw == b"[]" and field.kind != "message":
        _reject(node, "a colon before its list")


def _has_minus(node: Node) -> bool:
    """Where no sign is allowed, protobuf rejects even -0."""
    return (node.raw or b"").startswith(b"-")


def _is_placeholder(word: Word, field: Field) -> bool:
    return bool(placeholder_names(word)) or (field.kind in _RANGES and word.isidentifier())


def _string(node: Node, value: Value) -> str:
    if not node.is_string and not placeholder_names(decode(node.raw or b"")):
        _reject(node, "a string in quotes")
    text = str(value)
    if node.name in _PATHS and any(character < " " for character in text):
        raise ParseError(
            f"Caffe reads this path as {text!r}, with a control character in it; write / or \\\\ "
            "between the folders",
            node.location,
        )
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@lru_cache(maxsize=1024)  # Each of hundreds of layers may have a fork's field.
def _stock_near_miss(message: str, name: str) -> str | None:
    return near_miss(name, fields_of(message))


def _squeezed(name: str) -> str:
    return name.replace("_param", "").replace("_", "").lower()


def _reject(node: Node, wanted: str) -> NoReturn:
    raise ParseError(f"{node.name} takes {wanted}", node.source.locate(node.value_start))
