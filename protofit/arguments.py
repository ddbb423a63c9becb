"""Checks what a script passes, so that a slip is an OptionError and never a wrong answer.

Arguments are named as their options are. None always stands for an argument that was not given.
"""

from __future__ import annotations

import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Callable, Iterable, NoReturn, TypeVar

from protofit.errors import FileError, OptionError

_T = TypeVar("_T")


def as_count(option: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 2**31:
        _refuse(option, f"a whole number from 1 to {2**31 - 1}", value)
    return int(value)


def as_size(option: str, value: Any) -> int | tuple[int, int] | None:
    """`224`, `"480x640"` or `(480, 640)`."""
    if isinstance(value, str):
        if not re.fullmatch(r"\d{1,10}(?:[x×X]\d{1,10})?", value):
            _refuse(option, "a number, or a height and a width as in 480x640", value)
        value = tuple(map(int, re.findall(r"\d+", value)))
        value = value if len(value) == 2 else value[0]
    if isinstance(value, (tuple, list)) and len(value) == 2 and None not in value:
        return as_count(option, value[0]) or 0, as_count(option, value[1]) or 0
    return as_count(option, value)


def as_name(option: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        _refuse(option, "a name", value)
    return value


def as_seconds(option: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        _refuse(option, "a number of seconds above 0", value)
    return float(value)


def as_choice(option: str, value: object, choices: tuple[_T, ...]) -> _T | None:
    if value is not None and not (isinstance(value, str) and value in choices):
        _refuse(option, " or ".join(map(str, choices)), value)
    return next((choice for choice in choices if choice == value), None)


def as_flag(option: str, value: object) -> bool | None:
    if isinstance(value, str) or str(value) not in ("None", "True", "False", "0", "1"):
        _refuse(option, "True or False", value)
    return None if value is None else bool(value)


def as_path(option: str, value: Any) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)) or "\0" in os.fsdecode(value):
        _refuse(option, "a path", value)
    return os.fsdecode(value)


def as_file(option: str, value: object, root: Path) -> Path | None:
    """The whole path of a file that the user named from here, or from the root as Caffe would."""
    if value is None:
        return None
    path = as_path(option, value)
    for place in (Path(path).absolute(), root / path):
        if os.path.isfile(place):  # noqa: PTH113  `is_file` raises for a name that is too long.
            return place
    raise FileError(f"{option} names {path}, which is not a file; check its path")


def as_listener(name: str, value: Callable[[_T], None] | None) -> Callable[[_T], None]:
    if value is not None and not callable(value):
        _refuse(name, "a function of one argument", value)
    return value or (lambda _news: None)


def as_card_numbers(value: Any) -> tuple[int, ...]:
    """`1`, `"0,1"` or `[0, 1]`."""
    if value is None:
        return ()
    parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    parts = parts.tolist() if hasattr(parts, "tolist") else parts  # NumPy's, of any rank.
    several = isinstance(parts, Iterable) and not isinstance(parts, bytes)
    texts = list(map(str, parts if several else [parts]))
    if not all(text.isdecimal() and len(text) < 5 for text in texts):
        _refuse("--gpu", "the cards' numbers, as in 0 or 0,1", value)
    numbers = tuple(map(int, texts))
    if not numbers or len(set(numbers)) < len(numbers):
        raise OptionError("--gpu names one card or more, and each of them once")
    return numbers


def _refuse(option: str, wanted: str, value: object) -> NoReturn:
    raise OptionError(f"{option} is {wanted}, not {value!r}")
