"""What a user should know about an estimate."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from protofit.errors import Notice
from protofit.layers import INT_MAX, Rule
from protofit.memory import forks
from protofit.memory.graph import Graph
from protofit.model import Model
from protofit.sizes import format_size

_MANY_HANDLES = 200
_NAMES_SHOWN = 6


def caveats(model: Model, graphs: Sequence[Graph]) -> Iterator[Notice]:
    rules = [rule for graph in graphs for rule in graph.rules]
    yield from (notice for rule in rules for notice in rule.warnings)
    largest = max(rules, key=lambda rule: rule.largest_count)
    if largest.largest_count > INT_MAX:
        yield Notice(
            "blob_too_large",
            f"{largest.layer} needs a blob of {largest.largest_count:,} values. Caffe stops at "
            f"{INT_MAX:,} (`blob size exceeds INT_MAX`), however large the card",
        )
    yield from _derived(rules)
    yield from forks.notices(graphs[0])
    foreign = [node.name for rule in rules for node in rule.unknown_fields()]
    if foreign:
        yield Notice(
            "foreign_fields",
            f"stock Caffe does not know the settings {listed(foreign)}; they are kept, and "
            "assumed not to change memory",
        )
    if model.mode == "train" and not model.solver:
        yield Notice(
            "no_solver",
            "there is no solver, so plain SGD is assumed; Adam and AdaDelta keep one more copy "
            "of the weights",
        )


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def many_handles(handles: int, size: int) -> Iterator[Notice]:
    if handles >= _MANY_HANDLES:
        yield Notice(
            "many_handles",
            f"a cuDNN build makes {handles:,} handles, which take {format_size(size)} at any batch "
            "size. A layer with `engine: CAFFE` makes none, and `fit` adds that where it helps",
        )


def _derived(rules: list[Rule]) -> Iterator[Notice]:
    by_source: dict[str, list[str]] = {}
    for rule in rules:
        source = rule.derived_from()
        if source:
            by_source.setdefault(source, []).append(rule.layer.type)
    if by_source:
        types = "; ".join(f"{listed(types)} ({source})" for source, types in by_source.items())
        yield Notice(
            "derived_rule",
            "these layers are counted by rules derived from source code, which no measured "
            f"figure checks: {types}",
        )
