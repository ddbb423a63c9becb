"""Finds a number in a Python layer's `param_str`. The text is parsed, and never evaluated."""

from __future__ import annotations

import ast
import re
import warnings
from typing import Any

from protofit.text import decode

_LONGEST = 1 << 16


def setting(text: str, key: str) -> object:
    """The value of a top-level `key` in JSON, YAML, a Python literal or `dict(key=…)`, or None."""
    if key not in text or len(text) > _LONGEST:
        return None
    found = _in_python(text, key)
    return _in_yaml(text, key) if found is None else found


def with_setting(raw: bytes, key: str, value: int) -> bytes | None:
    """The prototxt string `raw` with only the digits of `key` changed, if they can be found."""
    for digits in re.finditer(rb"\d+", raw):
        changed = b"%s%d%s" % (raw[: digits.start()], value, raw[digits.end() :])
        if count_in(setting(str(decode(changed)), key)) == value:
            return changed
    return None


def count_in(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 11 else None


def _in_python(text: str, key: str) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Odd escapes in someone's path are not our concern.
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    pairs: list[tuple[object, ast.expr]] = []
    if isinstance(tree, ast.Dict):
        pairs = [
            (getattr(name, "value", None), value) for name, value in zip(tree.keys, tree.values)
        ]
    elif isinstance(tree, ast.Call):
        pairs = [(keyword.arg, keyword.value) for keyword in tree.keywords]
    found = dict(pairs).get(key)
    return found.value if isinstance(found, ast.Constant) else found and "an expression"


def _in_yaml(text: str, key: str) -> object:
    import yaml

    try:
        tree: Any = yaml.compose(text, Loader=yaml.SafeLoader)  # Nodes only: no tag is acted on.
    except (yaml.YAMLError, RecursionError):
        return None
    pairs = tree.value if isinstance(tree, yaml.MappingNode) else []
    return next((value.value for name, value in reversed(pairs) if name.value == key), None)
