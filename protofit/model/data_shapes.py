"""The shapes of samples, as the user gives them."""

from __future__ import annotations

import re
from typing import Iterable, Mapping, Sequence, Union

from protofit.errors import OptionError
from protofit.model.data_files import Shape
from protofit.model.load_options import as_list, is_integer, wrong_type

DataShape = Union[str, Iterable[int], Iterable[str], Mapping[str, Union[str, Sequence[int]]]]

_DIMS = r"[1-9]\d{0,8}(?:[,x][1-9]\d{0,8})*"


def parse_data_shapes(given: DataShape | None) -> dict[str, Shape]:
    """Shapes by the name of their blob. The empty name stands for the net's first input."""
    shapes: dict[str, Shape] = {}
    for text in _as_texts(given):
        name, _, dims = text.rpartition("=")
        is_one_number = bool(name) and not dims  # As a label is.
        if not is_one_number and not re.fullmatch(_DIMS, dims.replace(" ", "")):
            raise OptionError(
                f"{text!r} is not a sample's shape: write C,H,W as in 3,256,256, or BLOB=C,H,W"
            )
        shape = tuple(map(int, re.findall(r"\d+", dims.replace(" ", ""))))
        if shapes.setdefault(name, shape) != shape:
            raise OptionError(
                f"--data-shape gives {name or 'the input'} two shapes; name each blob, as in "
                "label=1,64,64"
            )
    return shapes


def _as_texts(given: DataShape | None) -> list[str]:
    if isinstance(given, Mapping):
        for name in given:
            if not isinstance(name, str):
                raise wrong_type("data_shape", "a blob's name as each key", name)
        return [f"{name}={_joined(dims)}" for name, dims in given.items() if dims is not None]
    has_sizes_in_a_set = isinstance(given, (set, frozenset)) and any(map(is_integer, given))
    items = as_list(given, "data_shape", order_matters=has_sizes_in_a_set)
    return items if all(isinstance(each, str) for each in items) else [_joined(items)]


def _joined(dims: object) -> str:
    sizes = as_list(dims, "data_shape", order_matters=True)
    for size in sizes:
        if not is_integer(size) and not isinstance(size, str):
            raise wrong_type("data_shape", "whole numbers such as (3, 256, 256)", size)
    return ",".join(map(str, sizes))
