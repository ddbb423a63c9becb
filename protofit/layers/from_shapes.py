"""What can be said of a layer in a log: its likeliest settings, going by its name and shapes."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple, Sequence

from protofit.layers.dense import Parameter
from protofit.layers.inputs import Literal
from protofit.layers.rule import RULES
from protofit.model import Shape
from protofit.model.dialects import current_type

_KERNEL = re.compile(r"([1-9])x\1(?!.reduce)")
_SAME_SHAPE = {
    "relu": "ReLU",
    "drop": "Dropout",
    "scale": "Scale",
    "bn": "BatchNorm",
    "prob": "Softmax",
}
_RESHAPING = ("Convolution", "Deconvolution", "InnerProduct", "Pooling")


class Reported(NamedTuple):
    """A layer as Caffe reported it while setting it up. `shape` is its first top's."""

    name: str
    inputs: Sequence[Shape]
    shape: Shape
    is_loss: bool
    in_place: bool


class Kin(NamedTuple):
    """A layer with a like name: the first value of each field, and its text without any names."""

    fields: Mapping[str, str]
    settings: str

    def number(self, name: str) -> int:
        value = self.fields.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 10 else 0


def writes_its_shapes(written_type: str) -> bool:
    """Whether the net's text has the shapes of a layer of this type that has no bottoms."""
    kind = RULES.get(written_type) or RULES.get(current_type(written_type))
    return kind is not None and issubclass(kind, (Literal, Parameter))


def likely_settings(reported: Reported, kin: Kin) -> str | None:
    """The text of its type and parameters, if there is a guess."""
    inputs, source, shape = reported.inputs, reported.inputs[0], reported.shape
    kind, name = kin.fields.get("type", ""), reported.name.lower()
    if reported.is_loss:
        return f'type: "{"EuclideanLoss" if inputs[-1] == source else "SoftmaxWithLoss"}"'
    if kind and kind not in _RESHAPING:
        return kin.settings
    if len(inputs) > 1:
        merges = "Eltwise" if set(inputs) == {shape} else "Scale" if shape == source else "Concat"
        return f'type: "{merges if shape else "Accuracy"}"'
    named = next((each for word, each in _SAME_SHAPE.items() if word in name), None)
    if shape == source and (named or reported.in_place):
        return f'type: "{named or "ReLU"}"'
    if len(shape) == 2:
        return f'type: "InnerProduct" inner_product_param {{ num_output: {shape[1]} }}'
    if len(shape) == len(source) == 4 and min(*shape, *source):
        pools = shape[1] == source[1] and (kind == "Pooling" or (not kind and "pool" in name))
        return _pooling(source, shape) if pools else _convolution(name, source, shape, kin)
    return None


def _pooling(source: Shape, shape: Shape) -> str:
    if shape[2:] == (1, 1):
        return 'type: "Pooling" pooling_param { pool: AVE global_pooling: true }'
    stride = max(1, source[2] // shape[2])
    height, width = (source[axis] - (shape[axis] - 1) * stride for axis in (2, 3))
    return (
        f'type: "Pooling" pooling_param {{ kernel_h: {height} kernel_w: {width} stride: {stride} }}'
    )


def _convolution(name: str, source: Shape, shape: Shape, kin: Kin) -> str:
    kind = "Deconvolution" if shape[2] > source[2] else "Convolution"
    small, large = sorted((source, shape), key=lambda each: each[2])
    stride = round(large[2] / small[2])
    written = _KERNEL.search(name)
    kernel = kin.number("kernel_size") or (int(written[1]) if written else 3)
    sides = []
    for side, axis in (("h", 2), ("w", 3)):
        # The kernel and padding that give exactly the shape that Caffe printed.
        exact = large[axis] - (small[axis] - 1) * stride
        pad = max(0, (kernel - exact + (kind == "Convolution" and stride > 1)) // 2)
        size = (
            kernel
            if 0 <= exact + 2 * pad - kernel < stride and kind == "Convolution"
            else exact + 2 * pad
        )
        sides.append(f"kernel_{side}: {size} pad_{side}: {pad}")
    group = kin.number("group") or 1
    group = shape[1] if group > 1 and group == kin.number("num_output") else group
    return (
        f'type: "{kind}" convolution_param {{ num_output: {shape[1]} stride: {stride} '
        f"group: {group} {' '.join(sides)} }}"
    )
