"""The parts of sentences that name settings, builds, profiles and changes."""

from __future__ import annotations

import re
from collections import Counter
from typing import Iterable, Protocol, Sequence

from protofit.memory import Estimate, Profile
from protofit.model import Change

BUILDS = {"caffe": "without cuDNN", "cudnn": "with cuDNN"}

_BASES = {
    "calibrated": "measured on this machine",
    "measured": "measured on another machine",
    "fitted": "fitted to figures measured on other machines",
    "reported": "only reported by users, and not measured",
}
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


class Chosen(Protocol):
    """What a sentence needs of `Settings`."""

    @property
    def batch_sizes(self) -> Sequence[int | None]: ...

    @property
    def plain_layers(self) -> Sequence[str]: ...


def printable(text: str) -> str:
    """`text` with terminal codes spelled out."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0])[1:-1], text)


def conditions(estimate: Estimate) -> str:
    """What the figures hold for."""
    if estimate.profile is None:
        return "on the CPU"
    return f"{BUILDS[estimate.engine]}, profile {estimate.profile.name}"


def batches(estimate: Estimate) -> str:
    """Those that the files hold, which may be none."""
    first, *others = (net.batch_size for net in estimate.nets)
    tests = ", ".join(str(size or "?") for size in others)
    return ", ".join([f"batch {first}"] * bool(first) + [f"test {tests}"] * any(others))


def at_its_batches(estimate: Estimate) -> str:
    return f", at {named}" if (named := batches(estimate)) else ""


def batch_sizes(settings: Chosen) -> str:
    return " / ".join(str(size or "?") for size in settings.batch_sizes)


def changes(made: Iterable[Change]) -> str:
    """In one line, however many layers get the same."""
    counts = Counter(
        f"{each.field} {each.new}" if each.old is None else f"{each.field} {each.old} to {each.new}"
        for each in made
    )
    return ", ".join(text + f" ({count} times)" * (count > 1) for text, count in counts.items())


def profile(used: Profile) -> str:
    return f"{used.name}, {_BASES[used.basis]}"
