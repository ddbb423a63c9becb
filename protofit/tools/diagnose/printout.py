"""Reads the solver, the nets and the shapes out of what Caffe prints while it sets up."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import List

from protofit.model import Shape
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
