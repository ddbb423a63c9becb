"""Reads a py-faster-rcnn configuration. Its YAML is parsed into nodes, and never evaluated."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Iterator, Mapping

from protofit.errors import ParseError
from protofit.files.reading import read_bytes
from protofit.text import Source, text_of

FILE = "file"
"""The key under which a configuration names its own file."""

DEFAULTS: Mapping[str, object] = {
    "TRAIN.SCALES": (600,),
    "TRAIN.MAX_SIZE": 1000,
    "TRAIN.IMS_PER_BATCH": 2,
    "TRAIN.ASPECT_GROUPING": True,
    "TRAIN.BATCH_SIZE": 128,
    "TRAIN.RPN_PRE_NMS_TOP_N": 12000,
    "TRAIN.RPN_POST_NMS_TOP_N": 2000,
    "TEST.SCALES": (600,),
    "TEST.MAX_SIZE": 1000,
    "TEST.RPN_PRE_NMS_TOP_N": 6000,
    "TEST.RPN_POST_NMS_TOP_N": 300,
    "USE_GPU_NMS": True,
}
"""The settings that bear on memory, by the names that its `--set` takes."""

_SECTIONS = ("TRAIN", "TEST")
_MAY_BE_UNLIMITED = ("BATCH_SIZE", "TOP_N")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_COUNT = r"\+?[1-9]\d{0,8}"


def read_config(name: str) -> dict[str, object]:
    """What the file says of the settings in `DEFAULTS`."""
    import yaml

    # YAML takes no stray byte, even in a comment.
    text = text_of(read_bytes(Path(name))).encode(errors="replace").decode()
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        return {FILE: name, **dict(_settings(root) if root else ())}
    except _Misfit as misfit:
        problem, place = misfit.args[0], misfit.args[1].start_mark.index
    except yaml.MarkedYAMLError as error:
        problem = f"this is not valid YAML: {error.problem}"
        place = error.problem_mark.index if error.problem_mark else 0
    except (yaml.YAMLError, RecursionError) as error:
        problem, place = "this is not valid YAML", getattr(error, "position", 0)
    raise ParseError(problem, Source(name, text.encode()).locate(len(text[:place].encode())))


class _Misfit(Exception):
    """A complaint, and the YAML node that it is about."""


def _settings(node: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    if node.id != "mapping":
        example = f"{prefix[:-1]} needs" if prefix else "a configuration has TRAIN and TEST with"
        raise _Misfit(f"{example} indented settings below, such as `MAX_SIZE: 1000`", node)
    for name, value in node.value:
        key = f"{prefix}{name.value}" if name.id == "scalar" else ""
        if key in _SECTIONS:
            yield from _settings(value, f"{key}.")
        elif key == f"{prefix}<<":
            for merged in value.value if value.id == "sequence" else [value]:
                yield from _settings(merged, prefix)
        elif not prefix and ("." in key or f"TRAIN.{key}" in DEFAULTS):
            raise _Misfit(f"write {key.rpartition('.')[2]} indented below TRAIN: or TEST:", name)
        elif key in DEFAULTS:
            yield key, _value(key, value)


def _value(key: str, node: Any) -> object:
    if isinstance(DEFAULTS[key], tuple):
        if node.id != "sequence" or not node.value:
            raise _Misfit(f"{key} takes a list of sizes, such as [600]", node)
        return tuple(_count(key, each) for each in node.value)
    if isinstance(DEFAULTS[key], bool):
        if _word(node).lower() not in _FLAGS:
            raise _Misfit(f"{key} takes True or False", node)
        return _FLAGS[_word(node).lower()]
    return -1 if key.endswith(_MAY_BE_UNLIMITED) and _word(node) == "-1" else _count(key, node)


def _count(key: str, node: Any) -> int:
    if not re.fullmatch(_COUNT, _word(node)):
        raise _Misfit(f"{key} takes a whole number above zero", node)
    return int(node.value)


def _word(node: Any) -> str:
    return str(node.value) if node.id == "scalar" and not node.style else ""
