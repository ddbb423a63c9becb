"""The files that a layer reads and writes, found mostly by the names of its fields."""

from __future__ import annotations

import re
from typing import NamedTuple

from protofit.layers.rule import Rule
from protofit.text import Node

_LABEL_FIELDS = ("label_map_file", "name_size_file")
_OUTPUT_FIELD = r"(?:out|output|save|dump)_?(?:dir|directory|folder|file|path|prefix)"
_FOLDER_ENDINGS = ("dir", "directory", "folder")


class OutputField(NamedTuple):
    node: Node
    is_folder: bool


def source_fields(rule: Rule) -> list[Node]:
    """The fields that may name a database."""
    nodes = rule.layer.view.walk()
    return [node for node in nodes if node.is_string and node.name.endswith("source")]


def label_fields(rule: Rule) -> list[Node]:
    """SSD's lists of classes and image sizes. They come with the data, and it runs without them."""
    return [node for node in rule.layer.view.walk() if node.name in _LABEL_FIELDS]


def output_fields(rule: Rule) -> list[OutputField]:
    """The fields that name a place where the layer writes."""
    known = rule.layer.find_all(rule.output_field) if rule.output_field else []
    named = [node for node in rule.layer.view.walk() if re.fullmatch(_OUTPUT_FIELD, node.name)]
    return [
        OutputField(node, node.name.endswith(_FOLDER_ENDINGS))
        for node in known + named
        if node.is_string
    ]
