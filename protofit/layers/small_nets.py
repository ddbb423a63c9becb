"""The nets that protofit writes for a trial, and what it changes in the layers of a model.

Each net for `calibrate` is the bare net and one thing more, in the dialect that old and new Caffes
both read.
"""

from __future__ import annotations

import re
from typing import Sequence

from protofit.errors import EditError
from protofit.layers.convolution import STREAMS_PER_GROUP
from protofit.layers.rule import Rule
from protofit.model import Layer, Net, Phase, Shape
from protofit.text import Add, Edit, Node, Word, encode

_LABEL_FIELDS = ("label_map_file", "name_size_file")
_OUTPUT_FIELD = r"(?:out|output|save|dump)_?(?:dir|directory|folder|file|path|prefix)"
_FOLDER_ENDINGS = ("dir", "directory", "folder")

IDLE_NET = (
    b'layers { name: "idle" type: DUMMY_DATA top: "idle" '
    b"dummy_data_param { num: 1 channels: 1 height: 1 width: 1 } }\n"
)
"""A net that does nothing, in the dialect that old and new Caffes both read."""

LEAST_TRAINING_NET = IDLE_NET + (
    b'layers { name: "protofit_weight" type: INNER_PRODUCT bottom: "idle" top: "out" '
    b"loss_weight: 1 inner_product_param { num_output: 1 } }\n"
)
"""NVCaffe 0.16 waits for ever for the update of a net without weights."""

WARM_UP_NET = (
    'input: "x" input_dim: 512 input_dim: 512 input_dim: 1 input_dim: 1 '
    'layers { type: INNER_PRODUCT bottom: "x" top: "y" inner_product_param { num_output: 512 } }'
)
"""A net that makes the BLAS take its buffers."""


def bare() -> str:
    """It makes no cuDNN handle and no thread."""
    return _net((1, 1, 1))


def reading(databases: Sequence[str]) -> str:
    """A prefetching thread for each LMDB."""
    return bare() + "".join(
        f'layers {{ name: "{name}" type: DATA top: "{name}" '
        f'data_param {{ source: "{name}" backend: LMDB batch_size: 1 }} }}\n'
        for name in databases
    )


def with_handles(plain: int = 0, with_streams: int = 0) -> str:
    """A convolution too small for a workspace, which loads cuDNN's code, and more handles."""
    convolutions = [_convolution(1, 1)] * (1 + with_streams // STREAMS_PER_GROUP)
    return _net((1, 1, 1), *convolutions, *["type: RELU"] * plain)


def with_workspaces() -> str:
    """Usual shapes, for which each kind of workspace has a size of its own.

    The 3×3 convolutions are under stock Caffe's cap, and the 1×1 one is over it.
    """
    return _net((16, 192, 14), _convolution(192, 3), _convolution(192, 3), _convolution(576, 1))


def around_python_layer(layer: Layer, phase: Phase, bottoms: Sequence[Shape], module: str) -> bytes:
    """The layer, as `users_layer` of `module`, between zeros and that module's `Probe`.

    It has no loss weight, so nothing runs backward.
    """
    zeros = [
        b'layer { name: "zeros%d" type: "DummyData" top: %s dummy_data_param { shape { %s } } }'
        % (place, encode(name), b" ".join(b"dim: %d" % dim for dim in shape))
        for place, (name, shape) in enumerate(dict(zip(layer.bottoms, bottoms)).items())
    ]
    written = layer.find_all("python_param.param_str")
    settings = [
        b'%s layer: "users_layer"' % _fields(b"module", [module]),
        *(b" param_str: %s\n" % (node.raw or b"") for node in written),
    ]
    own = b'layer { name: %s type: "Python" phase: %s %s %s python_param { %s } }' % (
        encode(layer.name),
        phase.upper().encode(),
        _fields(b"bottom", layer.bottoms),
        _fields(b"top", layer.tops),
        b"".join(settings),
    )
    watcher = b'layer { name: "probe" type: "Python" %s python_param { %s layer: "Probe" } }' % (
        _fields(b"bottom", layer.tops),
        _fields(b"module", [module]),
    )
    return b"\n".join([*zeros, own, watcher])


def python_only(module: str) -> bytes:
    """A net with only that module's `Probe`, for an idle Caffe that has started its Python."""
    settings = b'%s layer: "Probe"' % _fields(b"module", [module])
    return b'layer { name: "probe" type: "Python" python_param { %s } }\n' % settings


def python_class(layer: Layer) -> str:
    """What `users_layer` stands for, as `module:Class`."""
    return f"{layer.param.python_param.module}:{layer.param.python_param.layer}"


def _fields(name: bytes, values: Sequence[str]) -> bytes:
    return b" ".join(b"%s: %s" % (name, encode(value)) for value in values)


def _convolution(outputs: int, kernel: int) -> str:
    settings = f"num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2}"
    return f"type: CONVOLUTION convolution_param {{ {settings} }}"


def _net(shape: tuple[int, int, int], *middle: str) -> str:
    """`shape` is the input's batch, channels and side."""
    batch, channels, side = shape
    chain = [*middle, "type: INNER_PRODUCT inner_product_param { num_output: 1 }"]
    layers = [
        _zeros("x0", batch, channels, side),
        _zeros("label", batch, 1, 1),
        *(f'name: "x{n + 1}" bottom: "x{n}" top: "x{n + 1}" {it}' for n, it in enumerate(chain)),
        f'name: "loss" type: EUCLIDEAN_LOSS bottom: "x{len(chain)}" bottom: "label" top: "loss"',
    ]
    return "".join(f"layers {{ {layer} }}\n" for layer in layers)


def _zeros(name: str, batch: int, channels: int, side: int) -> str:
    shape = f"num: {batch} channels: {channels} height: {side} width: {side}"
    return f'name: "{name}" type: DUMMY_DATA top: "{name}" dummy_data_param {{ {shape} }}'


def stand_in_edits(layer: Layer, shapes: Sequence[Shape], values: Sequence[int] = ()) -> list[Edit]:
    """Make a data layer give `values`, by top, or else zeros, which are valid labels too.

    The layer's other fields do no harm. Raises EditError in a V0 net.
    """
    dims = (" ".join(f"dim: {dim}" for dim in shape) for shape in shapes)
    block = " ".join(f"shape {{ {text} }}" for text in dims)
    block += "".join(f" data_filler {{ value: {value} }}" for value in values[: len(shapes)])
    if layer.dialect == "V0":
        raise EditError(f"{layer} cannot be given stand-in data in a V0 net", layer.location)
    return [
        *layer.assign("type", Word("DUMMY_DATA") if layer.dialect == "V1" else "DummyData"),
        Add(layer.node, "dummy_data_param", f"{{ {block} }}".encode()),
    ]


def silencer(net: Net) -> bytes:
    """Text to append to a net, after which it has no outputs. A V0 net has no such layer."""
    outputs: dict[str, None] = {}
    for layer in net.layers:
        for bottom in layer.bottoms:
            outputs.pop(bottom, None)
        outputs.update(dict.fromkeys(layer.tops))
    if not outputs or net.definition.dialect == "V0":
        return b""
    is_old = net.definition.dialect == "V1"
    start = b"layers { type: SILENCE" if is_old else b'layer { type: "Silence"'
    bottoms = b" ".join(b"bottom: " + encode(name) for name in outputs)
    return b'\n%s name: "protofit_silence" %s }\n' % (start, bottoms)


def label_fields(layer: Layer) -> list[Node]:
    """SSD's lists of classes and image sizes. They come with the data, and it runs without them."""
    return [node for node in layer.view.walk() if node.name in _LABEL_FIELDS]


def output_fields(rule: Rule) -> list[tuple[Node, bool]]:
    """The fields that name a place where the layer writes, and whether each is a folder."""
    known = rule.layer.find_all(rule.output_field) if rule.output_field else []
    named = [node for node in rule.layer.view.walk() if re.fullmatch(_OUTPUT_FIELD, node.name)]
    return [(it, it.name.endswith(_FOLDER_ENDINGS)) for it in known + named if it.is_string]
