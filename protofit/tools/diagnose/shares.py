"""NVCaffe divides each batch among its cards before it prints a net.

So a model that is rebuilt from its log is what one card held. That is right for the memory, but
the batch to write in the file is that of all the cards.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, NamedTuple

from protofit.edit import Settings
from protofit.model import Model
from protofit.model.forks import fork_of
from protofit.notices import Notice
from protofit.tools.diagnose.origin import Origin


class Shares(NamedTuple):
    """How many times the printed batches go into those of the file."""

    train: int
    test: int

    def in_file(self, settings: Settings) -> Settings:
        return replace(
            settings,
            batch_size=settings.batch_size and settings.batch_size * self.train,
            test_batch_sizes=tuple(size and size * self.test for size in settings.test_batch_sizes),
        )


def is_divided(model: Model) -> bool:
    """It divides `batch_size` fields, and leaves the shape of an input alone."""
    return (
        model.mode == "train"
        and fork_of(model).cards == "batch_divided"
        and any(b"batch_size:" in file.data for file in model.files)
    )


def shares_of(model: Model, origin: Origin) -> Shares:
    cards = len(origin.gpus) if origin.gpus and is_divided(model) else 1
    return Shares(cards, cards if fork_of(model).divides_tests else 1)


def share_warnings(model: Model, origin: Origin) -> Iterator[Notice]:
    if not is_divided(model):
        return
    if origin.gpus is None:
        yield Notice(
            "one_share",
            "NVCaffe prints one card's share of the batch, and the log does not say how many cards "
            "ran. If several did, multiply the advised batch_size by their number.",
        )
    elif len(origin.gpus) > 1:
        yield Notice(
            "several_cards",
            f"NVCaffe divided the batch among {len(origin.gpus)} cards, and the log shows one "
            "card's share. The settings to write are for your files. All other figures are for "
            "one card.",
        )
