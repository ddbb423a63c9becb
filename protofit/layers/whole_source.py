"""What a data layer's whole source holds. These look through it, so ask only when it matters."""

from __future__ import annotations

from protofit.layers.data_rule import DataRule
from protofit.layers.rule import Rule


def mixes_sizes(rule: Rule) -> bool | None:
    return rule.mixes_sizes() if isinstance(rule, DataRule) else False


def count_samples(rule: Rule) -> int | None:
    return rule.count_samples() if isinstance(rule, DataRule) else None
