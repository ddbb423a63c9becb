"""Finds a file's fields by paths such as `input_param.shape.dim[0]`, and its layers by name."""

from __future__ import annotations

import re
from typing import Iterator

from protofit.errors import EditError, OptionError
from protofit.model.net import PHASES, Phase
from protofit.model.schema import fields_of
from protofit.model.solver import INLINE_NETS
from protofit.options import refuse
from protofit.text import Node, Value, decode

LAYER_FIELDS = ("layer", "layers")

_STEP = re.compile(r"([A-Za-z_]\w*)(?:\[(-?\d{1,9})\])?")


def steps_of(path: str) -> list[tuple[str, int | None]]:
    """Each name on the path, with its index if it has one."""
    if not isinstance(path, str):
        refuse("field", "a path such as input_param.shape.dim[0]", path)
    matches = [_STEP.fullmatch(step) for step in path.split(".")]
    if not all(matches):
        raise OptionError(f"{path!r} is not a path such as input_param.shape.dim[0]")
    return [(match[1], int(match[2]) if match[2] else None) for match in matches if match]


def select(start: Node, path: str) -> list[Node]:
    nodes = [start]
    for name, index in steps_of(path):
        nodes = [child for node in nodes for child in node.find_all(name)]
        if index is not None:
            nodes = [nodes[index]] if -len(nodes) <= index < len(nodes) else []
    return nodes


def select_one(start: Node, path: str) -> Node | None:
    nodes = select(start, path)
    if len(nodes) > 1:
        message = f"there are {len(nodes)} of {path}; choose one with an index such as [0]"
        raise EditError(message, nodes[0].location)
    return nodes[0] if nodes else None


def scalar(node: Node) -> Value:
    if node.raw is None:
        raise EditError(f"{node.name} is a block; name one of the fields in it", node.location)
    return decode(node.raw)


def layers_in(block: Node) -> Iterator[tuple[Node, Node]]:
    """Each layer of a net, or of the nets inside a solver, with the block that holds it."""
    for node in block.children:
        if node.name in LAYER_FIELDS:
            yield node, block
        elif node.name in INLINE_NETS:
            yield from layers_in(node)


def name_of(layer: Node) -> str:
    name = layer.find("name") or layer.find("layer.name")
    return str(scalar(name)) if name else ""


def check_phase(phase: object) -> None:
    if phase is not None and not (isinstance(phase, str) and phase.lower() in PHASES):
        raise OptionError(f"the phase is train or test, not {phase!r}")


def find_layer(root: Node, name: str, phase: Phase | None) -> tuple[Node, Node]:
    if not isinstance(name, str):
        refuse("layer", "a layer's name", name)
    found = [pair for pair in layers_in(root) if name_of(pair[0]) == name]
    if phase:
        found = [pair for pair in found if phase.upper() in _phases_of(pair[0])]
    if not found:
        where = f" in the {phase} phase" if phase else ""
        raise EditError(f"{root.source.name} has no layer '{name}'{where}")
    if len(found) > 1:
        message = (
            f"{len(found)} layers are called '{name}'; choose with phase=, or by a path such as "
            "layer[0]"
        )
        raise EditError(message, found[1][0].location)
    return found[0]


def stock_kind(path: str) -> str | None:
    """The kind of field that a path leads to from a stock layer, net or solver, if to any."""
    names = [name for name, _ in steps_of(path)]
    kinds = (
        _kind_in(each, names) for each in ("LayerParameter", "NetParameter", "SolverParameter")
    )
    return next(filter(None, kinds), None)


def _kind_in(message: str, names: list[str]) -> str | None:
    field = fields_of(message).get(names[0])
    if field is None or len(names) == 1:
        return field.kind if field else None
    return _kind_in(field.message, names[1:]) if field.kind == "message" else None


def _phases_of(layer: Node) -> set[str]:
    included, excluded = (
        {str(scalar(node)) for node in layer.find_all(path)}
        for path in ("include.phase", "exclude.phase")
    )
    return included or {"TRAIN", "TEST"} - excluded
