"""What a user should know about an estimate."""

from __future__ import annotations

from operator import attrgetter
from typing import Iterable, Iterator, NamedTuple, Sequence

from protofit.layers import CUDNN_3D, INT_MAX, Guess, LayerNotice, Rule
from protofit.model import Model
from protofit.model.forks import INTEL, NVCAFFE, TSN
from protofit.model.solver import SOLVER_TYPES
from protofit.notices import Notice, counted, listed
from protofit.options import Engine
from protofit.sizes import format_size

_MANY_HANDLES = 200
_FORKS = {
    NVCAFFE: "this model is written for NVCaffe, whose allocations are derived from its source "
    "and not measured. While it searches for cuDNN algorithms, it borrows up to half of the card "
    "if that is free",
    TSN: "this model is written for TSN's Caffe, which reuses the buffers of gradients in "
    "training. Its buffers were measured without cuDNN; the rest is derived from its source",
    INTEL: "this model asks for Intel's MKL engines, which run on the CPU. It is counted as on "
    "Caffe's own engine, without the copies that MKL keeps in layouts of its own",
}


class Guessed(Notice):
    """The one line on all that was guessed."""


class NetNotices(NamedTuple):
    """What one net adds to the notices. `derived` has a source and a layer's type."""

    of_layers: Sequence[LayerNotice]
    guesses: Sequence[Guess]
    largest_blob: tuple[int, str]  # Its values, and its layer.
    derived: Sequence[tuple[str, str]]
    foreign_fields: Sequence[str]

    @classmethod
    def of(cls, rules: Sequence[Rule]) -> NetNotices:
        largest = max(rules, key=attrgetter("largest_count"), default=None)
        return cls(
            of_layers=[notice for rule in rules for notice in rule.warnings],
            guesses=[rule.guess for rule in rules if rule.guess],
            largest_blob=(largest.largest_count, str(largest.layer)) if largest else (0, ""),
            derived=[
                (source, rule.layer.type) for rule in rules if (source := rule.derived_from())
            ],
            foreign_fields=[
                node.name
                for rule in rules
                if rule.layer.foreign
                for node in rule.unknown_fields()
                if all(node != it.node for it in rule.layer.slips)  # Those have their own warning.
            ],
        )


def estimate_notices(
    model: Model, nets: Sequence[NetNotices], fork: str | None, build: Engine
) -> Iterator[Notice]:
    yield from _guessed([guess for net in nets for guess in net.guesses])
    yield from _merged(nets, build)
    count, layer = max(net.largest_blob for net in nets)
    if count > INT_MAX:
        yield Notice(
            "blob_too_large",
            f"{layer} needs a blob of {count:,} values. Caffe stops at {INT_MAX:,} (`blob size "
            "exceeds INT_MAX`), however large the card",
        )
    yield from _derived(each for net in nets for each in net.derived)
    if fork and fork != CUDNN_3D:  # That one changes only convolutions, which are named as derived.
        yield Notice("fork", _FORKS[fork])
    foreign = [name for net in nets for name in net.foreign_fields]
    if foreign:
        yield Notice(
            "foreign_fields",
            f"stock Caffe does not know the settings {listed(foreign)}. They are kept, and "
            "assumed not to change memory",
        )
    if model.mode == "train" and not model.solver:
        yield Notice(
            "no_solver",
            "there is no solver, so the prediction is for Adam. SGD keeps one copy of the "
            "weights less. Give your solver in place of the net",
        )
    elif model.mode == "train" and model.solver and model.solver.type not in SOLVER_TYPES:
        yield Notice(
            "unknown_solver",
            f"stock Caffe has no solver type {model.solver.type!r}, only {listed(SOLVER_TYPES)}. "
            "It is counted as Adam, which needs the most memory of those",
        )


def many_handles(handles: int, size: int) -> Iterator[Notice]:
    if handles >= _MANY_HANDLES:
        yield Notice(
            "many_handles",
            f"a cuDNN build makes {handles:,} handles, which take {format_size(size)} at any batch "
            "size. A layer with `engine: CAFFE` makes none, and `fit` adds that where it helps",
        )


def _guessed(guesses: Sequence[Guess]) -> Iterator[Notice]:
    if guesses:
        _, code, what, hint = min(guesses, key=lambda guess: not guess.hint)
        others = len({guess.layer for guess in guesses}) - 1
        more = f", and for {counted(others, 'more layer')}" if others else ""
        how = f"{hint} or a test-run" if hint else "A test-run"
        yield Guessed(code, f"the figures rest on a guess for {what}{more}. {how} corrects it")


def _merged(nets: Sequence[NetNotices], build: Engine) -> Iterator[Notice]:
    """One notice for all the layers or blobs of which the same thing is said."""
    alike: dict[tuple[str, str], list[tuple[str, LayerNotice]]] = {}
    for index, net in enumerate(nets):
        for notice in (it for it in net.of_layers if it.build in (None, build)):
            group, name = alike.setdefault((notice.code, notice.point), []), f"'{notice.subject}'"
            is_namesake = index > 0 and bool(group) and group[0][0] == name
            group.append((f"{name} in the test net" if is_namesake else name, notice))
    for group in alike.values():
        # One that asks for a shape goes first. Once that is given, the next one shows.
        _, first = min(group, key=lambda each: not each[1].asks_for_shape)
        others = listed(name for name, notice in group if notice != first)
        message = f"{first.message}. The same is true of {others}" if others else first.message
        yield Notice(first.code, message)


def _derived(layers: Iterable[tuple[str, str]]) -> Iterator[Notice]:
    by_source: dict[str, list[str]] = {}
    for source, layer_type in layers:
        by_source.setdefault(source, []).append(layer_type)
    if by_source:
        types = "; ".join(f"{listed(types)} ({source})" for source, types in by_source.items())
        yield Notice(
            "derived_rule",
            f"the figures for these layers come from source code, and were not measured: {types}",
        )
