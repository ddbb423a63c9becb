"""The first guess at the tops that no rule gives, from the layer's own fields and its readers."""

from __future__ import annotations

import re
from contextlib import suppress
from math import prod
from typing import Mapping, Sequence

from protofit.errors import FileError
from protofit.layers.forks.faster_rcnn import REGION, regions_read_by
from protofit.layers.rule import Rule
from protofit.layers.unknown import Classifier, Unknown, UnknownData, count_in
from protofit.model import Layer, Shape

Trained = Mapping[str, Sequence[Shape]]
"""The shapes in a `.caffemodel`, by layer."""

_CLASSES = 1000
_REGIONS = {"train": 128, "test": 300}  # For one image. These three are Faster R-CNN's.
_IMAGE_FOR_REGIONS, _REGION_SIDES = (600, 1000), (7, 7)
_SETTING = re.compile(r"""\b([A-Za-z]\w*)['"]?[\s:=]+(?:[\w.]+\()?[\[('"]*(\d[\d., ]*)""")
_SIZE = "^((im|img|image|in|input|new|out|output|target|data|re)_?)?(size|shape|dim)$"


def first_guess(
    rule: Rule, first: Shape | None, later: Sequence[Layer], trained: Trained
) -> list[Shape] | None:
    """A shape for each top, and the layer gets its weights. `first` is its first top, if known."""
    layer, net = rule.layer, rule.context.net
    readers = [each for each in later if not set(layer.tops).isdisjoint(each.bottoms)]
    if not rule.bottom:
        if not first and isinstance(rule, UnknownData) and rule.top:
            is_label = readers and all(each.bottoms[0] not in layer.tops for each in readers)
            first = _images(rule) or (rule.batch() if is_label else None)
        if not first:
            return None
        shapes = [first, *[first[:1]] * len(rule.top)]  # Most further tops are labels.
    elif not readers and (layer.is_loss or len(rule.bottom) > 1):
        if rule.may_be_a_loss() and rule.training and not layer.loss_weights:
            rule.top = rule.top or [rule.new_top()]
            rule.loss_weights = [1.0] * len(rule.top)
        return [()] * len(rule.top)
    else:
        shape = rule.shape
        if isinstance(rule, Unknown):
            shape = _output(rule, first, trained.get(layer.name, ()))
        for reader in (each for each in readers if each.bottoms == layer.tops[:1]):
            shape = _as_trained(shape, reader, trained.get(reader.name, ()))
        shapes = [shape] * len(rule.top)
    regions = set(map(regions_read_by, readers))
    maps = (shape for shape in shapes if prod(shape[2:]) > 1)
    boxes = next(maps, (1,))[0] * _REGIONS[net.phase], REGION
    return [boxes if name in regions else shape for name, shape in zip(layer.tops, shapes)]


class _Fields:
    """The whole numbers in a layer's settings or param_str, found by what forks call them."""

    def __init__(self, layer: Layer) -> None:
        written = _SETTING.findall(layer.text("python_param.param_str"))
        pairs = [(name, value) for name, values in written for value in re.split("[, ]", values)]
        for block in (node for node in layer.view.children if node.name.endswith("_param")):
            pairs += ((node.name, layer.read(node)) for node in block.walk() if not node.is_block)
        self._numbers: dict[str, list[int]] = {}
        for name, value in pairs:
            if (whole := count_in(str(value).partition(".")[0])) is not None:
                self._numbers.setdefault(name.lower(), []).append(whole)

    def all(self, pattern: str) -> list[int]:
        return next((it for name, it in self._numbers.items() if re.search(pattern, name)), [])

    def first(self, pattern: str, default: int = 0) -> int:
        return next(filter(None, self.all(pattern)), default)

    def sides(self, stem: str, square: str) -> Shape:
        """A height and a width whose names start as `stem`, or else what matches `square`."""
        ends = r"(height|(\b|_)(h|y|rows))$", r"(width|(\b|_)(w|x|cols))$"
        pair = tuple(self.first(f"^(?={stem}).*{end}") for end in ends)
        sides = pair if all(pair) else tuple(filter(None, self.all(square)))
        ends_in_channels = len(sides) == 3 and sides[2] <= 4
        return (sides[:2] if ends_in_channels else sides * 2)[-2:]


def _images(rule: Rule) -> Shape | None:
    fields, clue = _Fields(rule.layer), rule.context.clues.get(rule.layer.tops[0])
    stored = clue.shape if clue else (3,)
    with suppress(FileError):
        stored = rule.context.data.mean(rule.layer.text("transform_param.mean_file"))
    crop = fields.sides(".*(crop|patch)", "(crop|patch)_?(size|dim|shape|sz)?s?$")
    size = crop or fields.sides("", _SIZE) or stored[1:]
    if not size and any(map(regions_read_by, rule.context.net.layers)):
        size = _IMAGE_FOR_REGIONS
    means = len(fields.all("mean"))
    colors = 3 if rule.layer.flag("image_data_param.is_color", True) else 1
    frames = fields.first("(new|clip)_length|frames$", 1) * fields.first("segments$", 1)
    channels = fields.first("channels$", means if means > 1 else min(stored[0], colors))
    batch = next((slot.value for slot in rule.batch_slots()), fields.first("batch", 1))
    return (batch, channels if means > 4 else channels * frames, *size) if size else None


def _output(rule: Rule, known: Shape | None, trained: Sequence[Shape]) -> Shape:
    """The first bottom's shape, unless its fields or its `trained` weights say otherwise."""
    fields, shape = _Fields(rule.layer), rule.shape
    if len(shape) < 2:
        return shape
    if prod(shape[2:]) == 1:  # It may be one factor for each channel of another bottom.
        shape = max((blob.shape for blob in rule.bottom if blob.shape[:2] == shape[:2]), key=prod)
    if sorted(order := fields.all("order")) == list(range(len(shape))):
        return tuple(shape[axis] for axis in order)
    rows, channels, sides = shape[0], shape[1], shape[2:]
    outputs = fields.first("num_output|output_dim|out_channels")
    if isinstance(rule, Classifier):
        outputs = known[-1] if known else trained[0][0] if trained else _CLASSES
    kernel, stride = fields.first("kernel"), fields.first("^stride", 1)
    weights: Sequence[Shape] = [(channels,)] * len(rule.layer.specs)
    if regions_read_by(rule.layer):
        rows = rule.bottom[1].count // REGION
        sides = fields.sides("pooled", "_size$") or _REGION_SIDES
    elif kernel:
        room = 2 * fields.first("^pad") - fields.first("dilation|hole", 1) * (kernel - 1) - 1
        sides = tuple(max((side + room) // stride + 1, 1) for side in sides)
        if outputs:
            weights = [(outputs, channels // fields.first("^group$", 1), *[kernel] * len(sides))]
    elif outputs:
        weights, sides = [(outputs, prod(shape[1:]))], ()
    elif len(sides) == 2:
        bare = fields.first("^(scale|factor)$", 1)  # A large one multiplies values, not sides.
        up = fields.first(
            "(zoom|up_?sample|up_?scale)$|(zoom|up.*|scale)_(factor|ratio)", bare if bare < 9 else 1
        )
        scaled = tuple(-(-side * up // fields.first("shrink|down", stride)) for side in sides)
        channels, sides = channels * stride**2, fields.sides("(?!pad|st|scale)", "^$") or scaled
    if weights and not outputs:  # A normalisation keeps a copy for the backward pass.
        rule.scratch(rule.count)
    rule.add_weights(*(trained or weights))
    return (rows, outputs or channels, *sides)


def _as_trained(shape: Shape, reader: Layer, trained: Sequence[Shape]) -> Shape:
    """With as many channels or values as the reader's `trained` weights take."""
    if trained and reader.type == "Convolution" and len(trained[0]) == len(shape):
        return (shape[0], trained[0][1] * reader.param.convolution_param.group, *shape[2:])
    if trained and reader.type == "InnerProduct" and prod(shape[1:]) != trained[0][-1]:
        return (*shape[:1], trained[0][-1])
    return shape
