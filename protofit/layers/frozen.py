"""Layers that do not learn: how to make one, and which would stay all zero."""

from __future__ import annotations

from typing import Iterable, Iterator

from protofit.errors import EditError
from protofit.layers.dependence import LIVE_STATISTICS
from protofit.layers.forks.batch_norm import RunningBn
from protofit.layers.rule import Rule
from protofit.text import Add, Edit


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


def needs_trained_weights(rule: Rule) -> bool:
    """Whether it is frozen, though no filler gives it useful weights and it shares none."""
    specs = rule.layer.specs
    is_frozen = bool(specs) and specs[0].lr_mult == 0 and not specs[0].name
    return is_frozen and bool(rule.filler_block) and rule.usual_filler != "bilinear"


def freezing_edits(rule: Rule) -> Iterator[Edit]:
    """The edits after which a layer learns nothing, and keeps the statistics that it has."""
    layer = rule.layer
    count = len(rule.weights) or len(layer.specs)
    if count and layer.dialect == "V0":
        raise EditError(f"{layer} cannot be frozen in a V0 net", layer.location)
    is_v1 = layer.dialect == "V1"
    written = layer.node.find_all("blobs_lr" if is_v1 else "param")
    for node in written:
        rate = node if is_v1 else node.find("lr_mult")
        yield from layer.replace(rate, 0) if rate else [Add(node, "lr_mult", b"0")]
    if len(written) < count:
        name, raw = ("blobs_lr", b"0") if is_v1 else ("param", b"{ lr_mult: 0 }")
        before = written or layer.node.find_all("top")
        for _ in range(len(written), count):
            yield Add(layer.node, name, raw, before[-1] if before else None)
    dependence = rule.dependence()
    if dependence and dependence.code == LIVE_STATISTICS.code:
        if isinstance(rule, RunningBn):
            yield from layer.assign("bn_param.frozen", True)
        elif layer.type == "BatchNorm":
            yield from layer.assign("batch_norm_param.use_global_stats", True)
