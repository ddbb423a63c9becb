"""Where a blob holds the samples of a batch, and how a layer can depend on the batch's split."""

from __future__ import annotations

from enum import Enum
from functools import reduce
from math import gcd, prod
from typing import Iterator, NamedTuple, Sequence, Union

from protofit.model import Shape
from protofit.notices import Code, Training


class Dependence(NamedTuple):
    """`reason` ends a sentence that starts with the layer's name.

    `fit` keeps the batch at `least_batch` or more (None: the whole of it), and leaves it alone
    where training would be `changed`. With `only_below_least`, batches from there up all train
    alike. With `per_pass`, the passes in an update matter even if the batch stays the same.
    """

    training: Training
    code: Code
    reason: str
    least_batch: int | None = 1
    only_below_least: bool = False
    per_pass: bool = False


MIXES_SAMPLES = Dependence(
    "approximate",
    "mixes_samples",
    "works across the samples of a batch, so its result depends on which of them come together",
)
NO_RULE = Dependence(
    "unknown",
    "unknown_training",
    "may depend on the batch in a way that protofit has no rule for",
    per_pass=True,
)
LIVE_STATISTICS = Dependence(
    "approximate",
    "batch_norm",
    "takes its mean and variance from one batch at a time, which iter_size cannot make up for",
    least_batch=8,
)
LAST_PASS = Dependence(
    "approximate",
    "overwritten_gradient",
    "has its gradient overwritten by each pass, so it learns from only the last part of a split "
    "batch",
    least_batch=None,
    per_pass=True,
)


MOST_RUNS = 1024  # Samples that are scattered further are not followed.


class Samples(NamedTuple):
    """The blob's `axis` is made of `runs` of rows, and each run goes once through the batch.

    A batch of 16 is one run of 16, its pairs are one run of 8, and two batches that Concat
    stacks are two runs of 16. Half the batch gives half of each run, and nothing else changes.
    """

    axis: int
    runs: tuple[int, ...]

    @property
    def length(self) -> int:
        return sum(self.runs)

    @property
    def parts(self) -> int:
        """The most equal parts that the batch can be split into."""
        return reduce(gcd, self.runs)

    @property
    def pattern(self) -> tuple[int, ...]:
        """Blobs of one pattern meet row by row in the same way at every batch."""
        parts = self.parts
        return tuple(run // parts for run in self.runs)

    def repeated(self, times: int) -> Samples | None:
        fits = len(self.runs) * times <= MOST_RUNS
        return Samples(self.axis, self.runs * times) if fits else None

    def cut(self, points: Sequence[int]) -> list[Samples] | None:
        """The pieces between these places on the axis. None if one lies inside a run."""
        pieces: list[list[int]] = [[]]
        place = 0
        for run in self.runs:
            if place in points:
                pieces.append([])
            pieces[-1].append(run)
            place += run
        whole = len(pieces) == len(points) + 1 and all(pieces)
        return [Samples(self.axis, tuple(runs)) for runs in pieces] if whole else None

    def reshaped(self, old: Shape, new: Shape) -> Iterator[Samples]:
        """Each axis of `new` that can hold them, when the values keep their order."""
        repeated = self.repeated(prod(old[: self.axis]))
        if repeated is None or not prod(new):
            return
        values = [run * prod(old[self.axis + 1 :]) for run in repeated.runs]
        for axis in range(len(new)):
            outer, inner = prod(new[:axis]), prod(new[axis + 1 :])
            period = values[: len(values) // outer]
            if period and period * outer == values and not any(run % inner for run in period):
                yield Samples(axis, tuple(run // inner for run in period))


class Total(Enum):
    """A figure for the whole batch."""

    MEAN = "mean"
    SUM = "sum"


Layout = Union[Samples, Total, None]
"""None is a constant: a blob that has nothing of the samples in it."""
