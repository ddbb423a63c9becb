"""Holds a rebuilt model against the shapes in its log, which show if text was lost or misread."""

from __future__ import annotations

from typing import Iterator, Sequence

from protofit.errors import NetError
from protofit.layers import Rule, show
from protofit.memory import build_nets
from protofit.model import Model, Shape
from protofit.tools.diagnose.guessing import is_split
from protofit.tools.diagnose.printout import Step


def require_agreement(model: Model, nets: Sequence[Sequence[Step]]) -> None:
    for graph, steps in zip(build_nets(model), nets):
        logged = {step.name: step.shapes for step in steps if not is_split(step)}
        # If names repeat, several processes may have written at once.
        if len(logged) == sum(not is_split(step) for step in steps):
            for difference in _differences(graph.rules, logged):
                raise NetError(f"a part of the net is missing or misread, for {difference}")


def _differences(rules: list[Rule], logged: dict[str, list[Shape]]) -> Iterator[str]:
    """Shapes count only around layers with weights: others may change theirs after set-up."""
    names = {word for rule in rules for word in rule.layer.name.split()}
    yield from (f"the text has no '{it}'" for it in logged if it.isascii() and it not in names)
    if any(_difference(rule, logged) for rule in rules if not rule.bottom):
        return
    weighed = {blob for rule in rules if rule.weights for blob in rule.bottom}
    compared = (rule for rule in rules if rule.weights or weighed.intersection(rule.top))
    yield from filter(None, (_difference(rule, logged) for rule in compared))


def _difference(rule: Rule, logged: dict[str, list[Shape]]) -> str | None:
    """The batch is left out, since NVCaffe divides it and proposals vary in number."""
    for top, shape in zip(rule.top, logged.get(rule.layer.name, ())):
        if top.known and top.shape[1:] != shape[1:]:
            return f"'{rule.layer.name}' would give {show(top.shape)}, but gave {show(shape)}"
    return None
