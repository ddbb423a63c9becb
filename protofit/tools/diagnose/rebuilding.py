"""Makes a `Model` out of what Caffe printed, and holds it against the shapes in the log."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Iterable, Iterator

from protofit.errors import NetError
from protofit.files import load
from protofit.layers import Rule, show, writes_its_shapes
from protofit.memory import build_nets
from protofit.model import Model, Shape
from protofit.options import Mode
from protofit.tools.diagnose.printout import Entry, Printed, read_printout, values

# The printed nets are those that these fields led to, with their states already applied.
_NET_FIELDS = re.compile(r"(?:train_|test_)?net(?:_param)?\b|(?:train|test)_state\b|test_iter\b")
# The paths in a log may be those of another machine, so nothing is read from them.
_DATA_PATH = re.compile(rb'(?m)^((?:source|mean_?file): )".*"$')
_OTHER_PHASE = {"phase: TRAIN": "phase: TEST", "phase: TEST": "phase: TRAIN"}


@dataclass(frozen=True)
class Rebuilt:
    """The first `known_tests` test nets are the log's. Any others are like the training net.

    `shapes` are the log's for the layers with no rule, where a guess would be wrong.
    """

    model: Model
    known_tests: int
    shapes: dict[str, Shape]

    @property
    def assumes_tests(self) -> bool:
        return len(self.model.nets) > 1 + self.known_tests


def rebuild(printout: str, mode: Mode | None = None, fork: str | None = None) -> Rebuilt:
    """Raises a ProtofitError that says what the log lacks."""
    solver, nets = read_printout(printout)
    if not solver:  # The last training net with the nets after it, or else the last net.
        training = [number for number, net in enumerate(nets) if net.is_in("TRAIN")]
        nets = nets[training[-1] if training else -1 :]
    if not nets:
        raise NetError("it does not have the net")
    if not _is_complete(nets[0]):
        raise NetError("it lacks a part of the net (Caffe prints only 30,000 characters of one)")
    if mode == "train" and nets[0].is_in("TEST"):
        raise NetError("it lacks the training net")
    if solver and not solver.whole:
        raise NetError("it does not have all of the solver")
    test_iters = solver.values("test_iter") if solver else []
    nets = list(takewhile(_is_complete, nets[: 1 + len(test_iters)] if solver else nets))
    assumed = [_as_test_net(nets[0])] * (1 + len(test_iters) - len(nets))

    shapes: dict[str, Shape] = {}
    first, *tests = (_net_text(net, number, shapes) for number, net in enumerate(nets + assumed))
    if solver:
        settings = [entry for entry in solver.entries if not _NET_FIELDS.match(entry[0])]
        settings += [[f"test_iter: {count}"] for count in test_iters]
        model = load(_text(settings), net=first, test_net=tests, data_shape=shapes)
    else:
        model = load(first, test_net=tests, data_shape=shapes, mode=_mode(nets[0]))
    model = replace(model, fork=fork or model.fork)
    corrected = dict(_wrong_guesses(model, nets[0]))
    model = replace(model, data_shapes={**model.data_shapes, **corrected})
    _require_agreement(model, nets)
    return Rebuilt(model, len(nets) - 1, corrected)


def handles_made(nets: list[Printed]) -> int:
    """The cuDNN handles of the layers that were both printed and set up."""
    made = 0
    for net in nets:
        names = {step.name for step in (net.steps if net.built else net.steps[:-1])}
        if names and net.layers:
            shapes: dict[str, Shape] = {}
            model = load(_net_text(net, 0, shapes), data_shape=shapes, mode=_mode(net))
            rules = build_nets(model, cudnn=True)[0].rules
            made += sum(rule.handles for rule in rules if rule.layer.name in names)
    return made


def _is_complete(net: Printed) -> bool:
    return (net.whole or net.built) and not net.lacks_layers


def _mode(net: Printed) -> Mode:
    return "train" if net.is_in("TRAIN") else "inference"


def _as_test_net(training: Printed) -> Printed:
    entries = [[_OTHER_PHASE.get(line, line) for line in entry] for entry in training.entries]
    return replace(training, entries=entries)


def _net_text(net: Printed, number: int, shapes: dict[str, Shape]) -> bytes:
    """Adds the net's samples to `shapes`, under a new name where another net's differ."""
    if not all(values(layer, "type") for layer in net.layers):
        raise NetError("the type of a layer cannot be read in it")
    text = _DATA_PATH.sub(rb'\1""', _text(net.entries))
    for name, sample in _samples(net):
        if shapes.setdefault(name, sample) != sample:
            shapes[f"{name} #{number}"] = sample
            for side in ("top", "bottom"):
                text = text.replace(
                    _text([[f'{side}: "{name}"']]), _text([[f'{side}: "{name} #{number}"']])
                )
    return text


def _samples(net: Printed) -> Iterator[tuple[str, Shape]]:
    read = {
        top
        for layer in net.layers
        if not any(map(writes_its_shapes, values(layer, "type")))
        for top in values(layer, "top")
    }
    for step in net.steps:
        for name, shape in zip(step.tops, step.shapes or [step.announced]):
            if shape and not step.bottoms and name in read:
                yield name, shape[1:]


def _text(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{line}\n" for entry in entries for line in entry).encode(errors="replace")


def _wrong_guesses(model: Model, net: Printed) -> Iterator[tuple[str, Shape]]:
    logged = {step.name: step.shapes for step in net.steps}
    for rule in build_nets(model, guess=True)[0].rules:
        if rule.layer.bottoms and not rule.complete:
            for name, top, shape in zip(rule.layer.tops, rule.top, logged.get(rule.layer.name, ())):
                if shape[1:] and shape[1:] != top.shape[1:]:
                    yield name, shape[1:]


def _require_agreement(model: Model, nets: list[Printed]) -> None:
    """The log's own shapes show whether text was lost or misread."""
    for graph, net in zip(build_nets(model, guess=True), nets):
        logged = {step.name: step.shapes for step in net.steps if not step.is_split}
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
