"""Weights that start at zero and never learn."""

from __future__ import annotations

from typing import Iterable, Iterator

from protofit.layers.rule import Rule


def frozen_at_zero(rules: Iterable[Rule]) -> Iterator[tuple[Rule, str]]:
    """Those of a net's rules, each with the setting that would fill its weights."""
    shared: set[str] = set()
    for rule in rules:
        specs = rule.layer.specs
        borrows = bool(specs) and specs[0].name in shared
        shared.update(spec.name for spec in specs if spec.name)
        frozen = bool(specs) and specs[0].lr_mult == 0
        if rule.filler_block and frozen and not borrows and not rule.param.blobs:
            filler = getattr(rule.param, rule.filler_block).weight_filler
            if filler.type == "constant" and filler.value == 0:
                yield rule, f'weight_filler {{ type: "{rule.usual_filler}" }}'
