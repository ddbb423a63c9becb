"""Ways in which a layer's result can depend on how the batch is split."""

from __future__ import annotations

from typing import NamedTuple

from protofit.notices import Code, Training


class Dependence(NamedTuple):
    """`reason` ends a sentence that starts with the layer's name.

    `fit` keeps the batch at `least_batch` or more, and leaves it alone where training would be
    `changed`. With `only_below_least`, batches from there up all train alike. With `per_pass`,
    the number of passes in an update matters even if the batch stays the same.
    """

    training: Training
    code: Code
    reason: str
    least_batch: int = 1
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
    least_batch=2,
)
