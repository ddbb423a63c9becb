"""What a data layer's whole source holds. These look through it, so ask only when it matters."""

from __future__ import annotations

from protofit.errors import FileError
from protofit.layers.data import DataLayer
from protofit.layers.rule import Rule
from protofit.layers.unknown import UnknownData


def mixes_sizes(rule: Rule) -> bool | None:
    """Whether a batch above 1 would hold samples of several sizes, at which Caffe stops.

    None if that cannot be told. The rule need not be set up.
    """
    if not isinstance(rule, DataLayer):
        return None if isinstance(rule, UnknownData) else False
    try:
        return rule.mixes_sizes()
    except FileError:
        return None


def count_samples(rule: Rule) -> int | None:
    """How many samples one round through the source gives. None if that is not cheap to tell."""
    try:
        return rule.count_samples() if isinstance(rule, DataLayer) else None
    except FileError:
        return None
