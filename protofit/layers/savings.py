"""What the savings must know of layer types: how to freeze one, fold it, or run it in place."""

from __future__ import annotations

import re
from math import prod
from typing import Iterable, Iterator

from protofit.errors import EditError
from protofit.files.folded_weights import Affine
from protofit.layers.convolution import Convolution, Deconvolution
from protofit.layers.dense import InnerProduct
from protofit.layers.dependence import LIVE_STATISTICS
from protofit.layers.forks.batch_norm import RunningBn
from protofit.layers.forks.nvcaffe import ScaledBatchNorm
from protofit.layers.normalization import BatchNorm, LocalResponse
from protofit.layers.rule import Rule
from protofit.layers.scaling import Scale
from protofit.model import Layer
from protofit.text import Add, Edit, Node, Remove, Word

_NORM = r"BN\b|Batch_?(?:Re)?[Nn]orm"  # In the name of a type, of any fork.
_FROZEN = b"{ lr_mult: 0 }"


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
    if isinstance(rule, ScaledBatchNorm) and rule.always_learns:
        raise EditError(
            f"{layer} cannot be frozen: NVCaffe trains its scale and bias whatever lr_mult says. "
            "Give --freeze-to a layer before it",
            layer.location,
        )
    count = len(rule.weights) or len(layer.specs)
    if count and layer.dialect == "V0":
        raise EditError(f"{layer} cannot be frozen in a V0 net", layer.location)
    is_v1 = layer.dialect == "V1"
    written = layer.node.find_all("blobs_lr" if is_v1 else "param")
    for node in written:
        rate = node if is_v1 else node.find("lr_mult")
        yield from layer.replace(rate, 0) if rate else [Add(node, "lr_mult", b"0")]
    if len(written) < count:
        name, raw = ("blobs_lr", b"0") if is_v1 else ("param", _FROZEN)
        before = written or layer.node.find_all("top")
        for _ in range(len(written), count):
            yield Add(layer.node, name, raw, before[-1] if before else None)
    if has_live_statistics(rule) and (switch := statistics_switch(rule)):
        yield from layer.assign(switch, True)


def is_norm(layer: Layer) -> bool:
    return bool(re.search(_NORM, layer.type))


def has_live_statistics(rule: Rule) -> bool:
    dependence = rule.dependence() if is_norm(rule.layer) else None
    return dependence is not None and dependence.code == LIVE_STATISTICS.code


def statistics_switch(rule: Rule) -> str | None:
    """The field that makes a layer use its stored statistics, if it has one."""
    if isinstance(rule, RunningBn):
        return "bn_param.frozen"
    return "batch_norm_param.use_global_stats" if isinstance(rule, BatchNorm) else None


def needs_less_if_frozen(rule: Rule) -> bool:
    """Stock BatchNorm keeps the same buffers."""
    return isinstance(rule, RunningBn)


def is_a_forks(rule: Rule) -> bool:
    """Whether it is like a layer that can be folded, but may compute in another way."""
    layer = rule.layer
    is_alike = is_norm(layer) or re.search("Conv|Deconv|InnerProduct|^Scale$", layer.type)
    is_stock = type(rule) in (Convolution, Deconvolution, InnerProduct, BatchNorm, Scale)
    is_rewritten = is_norm(layer) and (rule.context.fork or layer.dialect != "current")
    return bool(is_alike and (layer.foreign or is_rewritten or not is_stock))


def as_affine(rule: Rule) -> Affine | None:
    """How its weights make each channel of its top, if that is all that it does."""
    layer, param = rule.layer, rule.param
    is_simple = len(layer.bottoms) == len(layer.tops) == 1
    has_more = layer.loss_weights or layer.placeholders or param.blobs
    if not is_simple or has_more or is_a_forks(rule):
        return None
    if isinstance(rule, (Convolution, InnerProduct)):
        settings = getattr(param, rule.filler_block)
        if isinstance(rule, Deconvolution):
            axis, groups = 1, settings.group
        else:
            axis, groups = -1 if param.inner_product_param.transpose else 0, 1
        if settings.axis == 1 and layer.tops != layer.bottoms:
            return Affine(layer.name, 1 + settings.bias_term, axis=axis, groups=groups)
    elif not all(layer.propagate_down):
        return None
    elif isinstance(rule, BatchNorm):
        return Affine(layer.name, 3, eps=param.batch_norm_param.eps)
    elif isinstance(rule, Scale) and rule.settings.axis == rule.settings.num_axes == 1:
        return Affine(layer.name, 1 + rule.settings.bias_term)
    return None


def absorbing_edits(rule: Rule) -> Iterator[Edit]:
    """The edits that give it a frozen factor and bias for each channel.

    A BatchNorm keeps its name, so Caffe refuses its three old blobs where there are now two.
    """
    layer = rule.layer
    if rule.filler_block:
        if not getattr(rule.param, rule.filler_block).bias_term:
            yield from layer.assign(f"{rule.filler_block}.bias_term", True)
            yield from (Add(layer.node, "param", _FROZEN, it) for it in layer.find_all("param"))
        return
    yield from layer.assign("type", "Scale")
    for name in ("param", "batch_norm_param", "scale_param"):
        yield from map(Remove, layer.find_all(name))
    for name, raw in (*[("param", _FROZEN)] * 2, ("scale_param", b"{ bias_term: true }")):
        yield Add(layer.node, name, raw, layer.find("top"))


def may_work_in_place(layer: Layer) -> bool:
    """Whether it is a ReLU whose top tells its backward pass as much as its bottom does."""
    has_more = layer.foreign or layer.placeholders or not all(layer.propagate_down)
    is_simple = len(layer.bottoms) == len(layer.tops) == 1 and not has_more
    return layer.type == "ReLU" and is_simple and layer.param.relu_param.negative_slope >= 0


def keeps_signs(layer: Layer) -> bool:
    """Of the values that get a gradient."""
    return layer.type == "Dropout"


def may_leave_cudnn(rule: Rule) -> bool:
    """Whether it makes a handle, and can be told not to."""
    return bool(rule.handles and rule.engine_block) and rule.layer.dialect != "V0"


def engine_rank(rule: Rule) -> int:
    """What it loses without cuDNN: 0 if it is no convolution, 1 for a 1×1, and 2 for any other."""
    return min(prod(rule.kernel), 2) if isinstance(rule, Convolution) else 0


def engine_edits(rule: Rule) -> list[Edit]:
    return rule.layer.assign(f"{rule.engine_block}.engine", Word("CAFFE"), after="group")


def needless_engine(rule: Rule) -> Node | None:
    """A written `engine: CAFFE` that costs a buffer, in a layer that any cuDNN build can run."""
    if type(rule) is Convolution and rule.weights:
        sides = zip(rule.windows, rule.map)
        is_usual = all(it.dilation == 1 and it.kernel <= size + 2 * it.pad for it, size in sides)
        can_run = is_usual and (rule.channel_axis, len(rule.map)) == (1, 2)
    else:  # Within a channel, cuDNN's LRN computes something else.
        can_run = isinstance(rule, LocalResponse) and not rule.param.lrn_param.norm_region
    node = rule.layer.find(f"{rule.engine_block}.engine")
    is_caffe = node and rule.layer.read(node) in ("CAFFE", 1)
    return node if can_run and is_caffe and not rule.layer.foreign else None
