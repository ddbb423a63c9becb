"""Makes a `Model` out of what Caffe prints as it sets up, and holds it against the log's shapes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Iterable, Iterator, List

from protofit.errors import NetError
from protofit.files import load
from protofit.layers import Rule, show, writes_its_shapes
from protofit.memory import build_nets
from protofit.model import Model, Shape
from protofit.options import Mode
from protofit.tools.diagnose.reading import GLOG
from protofit.tools.diagnose.scanning import NET_STARTS, SOLVER_STARTS

Entry = List[str]
"""One field of a message: `name: value`, or a block's lines from `name {` to `}`."""

_RECORD = re.compile(rf"{GLOG} +\w+ +[\w.]+:\d+\] ?")
# Each value has a form of its own, so fields are found among time stamps and without line breaks.
_FIELD = re.compile(
    r'[a-z_]\w{0,80}(?: \{|: (?:"(?:\\.|[^"\\\n]){0,4000}"|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\d:-])'
    r"|[A-Z][A-Za-z\d_]*\b(?![:\d]| \{)|[A-Z][A-Z\d_]*|true|false|-?inf|nan))|\}"
)
_CURLY = re.compile(r'(?<=: )[“”„]([^"“”„\n]{0,4000})[“”]')
# What people put in place of the lines that they leave out.
_GAP = re.compile(r"(?im)^[^\w\n]{0,8}(?:\.\.\.|…|snip|omitted|[省中]略)[^\w\n]{0,80}$")
_LONGEST_MESSAGE = 29_800  # glog cuts a message, with its prefix, at 30,000 characters.
_STEP = re.compile(
    r"Creat(?:ing|ed) Layer (?P<name>\S+)|.{1,200}? <- (?P<bottom>\S+)|.{1,200}? -> (?P<top>\S+)"
    r"|(?:Top shape:|\w+ Top shape for layer \d+ '.{0,200}?') (?P<shape>(?:\d{1,10} +){0,32})\("
    r"|.{0,40}?[Oo]utput data size: (?P<size>\d{1,10}(?:, ?\d{1,10}){3})"
)
# The printed nets are those that these fields led to, with their states already applied.
_NET_FIELDS = re.compile(r"(?:train_|test_)?net(?:_param)?\b|(?:train|test)_state\b|test_iter\b")
# The paths in a log may be those of another machine, so nothing is read from them.
_DATA_PATH = re.compile(rb'(?m)^((?:source|mean_?file): )".*"$')
_OTHER_PHASE = {"phase: TRAIN": "phase: TEST", "phase: TEST": "phase: TRAIN"}


@dataclass
class Step:
    """A layer as Caffe built it."""

    name: str
    bottoms: list[str] = field(default_factory=list)
    tops: list[str] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    announced: Shape = ()  # A data layer gives its first shape before it allocates.

    @property
    def is_split(self) -> bool:
        """Caffe adds these itself."""
        return self.name.endswith("_split") and len(self.bottoms) == 1


@dataclass
class Printed:
    """A solver or net. It is `whole` unless its text was cut, and `built` once it is made."""

    entries: list[Entry]
    whole: bool
    steps: list[Step] = field(default_factory=list)
    built: bool = False

    def values(self, name: str) -> list[str]:
        return values([entry[0] for entry in self.entries], name)

    @property
    def layers(self) -> list[Entry]:
        return [entry for entry in self.entries if entry[0] in ("layer {", "layers {")]

    @property
    def lacks_layers(self) -> bool:
        """Whether Caffe set up more layers than the text has."""
        return sum(not step.is_split for step in self.steps) > len(self.layers)

    def is_in(self, phase: str) -> bool:
        return any(entry[0] == "state {" and f"phase: {phase}" in entry for entry in self.entries)


def values(lines: list[str], name: str) -> list[str]:
    return [line[len(name) + 2 :].strip('"') for line in lines if line.startswith(f"{name}: ")]


def read_printout(text: str) -> tuple[Printed | None, list[Printed]]:
    """The solver, and the nets in the order in which they were made."""
    solver, nets = None, []
    building: list[Printed] = []
    records = _RECORD.split(text)
    for number, (previous, record) in enumerate(zip(["", *records], records), 1):
        if record.startswith(SOLVER_STARTS):
            solver = _printed(record, ended=number < len(records))
        elif record.startswith(NET_STARTS):
            building.append(_printed(record, ended=number < len(records)))
            if not previous.startswith("Initializing recurrent layer"):  # Its inner net follows.
                nets.append(building[-1])
        elif building and record.startswith("Network initialization done"):
            building.pop().built = True
        elif building:
            _add_step(building[-1].steps, record)
    return solver, nets


def _printed(record: str, *, ended: bool) -> Printed:
    entries: list[Entry] = []
    depth = length = 0
    text, *after_gaps = _GAP.split(_CURLY.sub(r'"\1"', record.partition("from parameters:")[2]))
    ended = ended and not any(map(_FIELD.search, after_gaps))
    for line in _FIELD.findall(text):
        if line == "}" and not depth:
            continue
        if not depth:
            entries.append([])
        entries[-1].append(line)
        length += 2 * (depth - (line == "}")) + len(line) + 1
        depth += line.endswith("{") - (line == "}")
    whole = ended and not depth and length < _LONGEST_MESSAGE
    return Printed(entries[:-1] if depth else entries, whole)


def _add_step(steps: list[Step], record: str) -> None:
    match = _STEP.match(record)
    if match and match["name"]:
        steps.append(Step(match["name"]))
    elif match and steps:
        step = steps[-1]
        step.bottoms += filter(None, [match["bottom"]])
        step.tops += filter(None, [match["top"]])
        if match["shape"] is not None:
            step.shapes.append(tuple(map(int, match["shape"].split())))
        if match["size"]:
            step.announced = tuple(map(int, match["size"].split(",")))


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
            rules = build_nets(model)[0].rules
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
