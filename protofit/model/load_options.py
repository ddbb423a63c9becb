"""Takes what a script hands to `load`, or says which argument has the wrong type."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Set
from numbers import Integral
from typing import Any

from protofit.errors import OptionError


def wrong_type(argument: str, wanted: str, given: object) -> OptionError:
    found = "None" if given is None else type(given).__name__
    return OptionError(f"{argument}: expected {wanted}, not {found}")


def is_integer(given: object) -> bool:
    """NumPy's integers count, and True does not."""
    return isinstance(given, Integral) and not isinstance(given, bool)


def as_list(given: Any, argument: str, *, order_matters: bool = False) -> list[Any]:
    """The items of a collection or generator. Anything else is one item, and None is none."""
    if given is None:
        return []
    if isinstance(given, Set):
        if order_matters and len(given) > 1:
            raise OptionError(f"{argument}: the order matters, so give a list, not a set")
        return sorted(given, key=str)
    is_one = isinstance(given, (str, bytes, bytearray, Mapping, io.IOBase))
    if is_one or not hasattr(type(given), "__iter__"):
        return [given]
    try:
        items = iter(given)
    except TypeError:  # A NumPy array without axes.
        return [given]
    return list(items)


def as_root(given: Any) -> str | None:
    if given is not None and not isinstance(given, (str, bytes, os.PathLike)):
        raise wrong_type("root", "a folder's path", given)
    return None if given is None else os.fsdecode(given)


def as_level(given: Any) -> int | None:
    if given is None:
        return None
    if not is_integer(given):
        raise wrong_type("level", "a whole number", given)
    if abs(int(given)) >= 2**31:
        raise OptionError(f"a level has 32 bits, which {given} does not fit into")
    return int(given)


def as_stages(given: Any) -> tuple[str, ...]:
    stages = as_list(given, "stage")
    for stage in stages:
        if not isinstance(stage, str):
            raise wrong_type("stage", "a name or several", stage)
    return tuple(str(stage) for stage in stages if stage)


def as_defines(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping):
        if as_list(given, "define"):
            raise wrong_type("define", "a dict of names and values", given)
        return {}
    for name, value in given.items():
        if not isinstance(name, str):
            raise wrong_type("define", "a string as each name", name)
        if value is None:
            raise wrong_type("define", f"a value for {name}", value)
    return {
        str(name): os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)
        for name, value in given.items()
    }
