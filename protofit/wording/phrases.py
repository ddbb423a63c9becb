"""The parts of sentences that name settings, builds, profiles and changes."""

from __future__ import annotations

from collections import Counter
from typing import Iterable, Protocol, Sequence

from protofit.files import Change
from protofit.memory import Estimate

BUILDS = {"caffe": "without cuDNN", "cudnn": "with cuDNN"}


class Chosen(Protocol):
    """What a sentence needs of `Settings`."""

    @property
    def batch_sizes(self) -> Sequence[int | None]: ...

    @property
    def plain_layers(self) -> Sequence[str]: ...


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
