"""Shows V1 and V0 layers, and a net's own `input` fields, as current layers.

The views are made of the file's own nodes, renamed and regrouped, so an edit of a view's field
lands on the bytes of the old dialect.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Iterable, Literal

from protofit.errors import NetError, ParseError
from protofit.text import Node, Word, decode, encode

Dialect = Literal["current", "V1", "V0"]

_V1_BY_NUMBER = """
    NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA
    HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS
    POOLING RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER
    SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA SLICE MVN
    ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION
""".split()  # noqa: SIM905
# Any other old name becomes the current one by CamelCase.
_IRREGULAR_TYPES = {
    "absval": "AbsVal",
    "argmax": "ArgMax",
    "bn": "BN",
    "bnll": "BNLL",
    "conv": "Convolution",
    "hdf5_data": "HDF5Data",
    "hdf5_output": "HDF5Output",
    "im2col": "Im2col",
    "images": "ImageData",
    "innerproduct": "InnerProduct",
    "lrn": "LRN",
    "mvn": "MVN",
    "pool": "Pooling",
    "prelu": "PReLU",
    "relu": "ReLU",
    "softmax_loss": "SoftmaxWithLoss",
    "tanh": "TanH",
}
_PER_WEIGHT = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_DATA_BLOCKS = ("data_param", "image_data_param", "window_data_param")
_TRANSFORMS = ("scale", "mean_file", "crop_size", "mirror")
_V0_COMMON = ("name", "type", "blobs", "blobs_lr", "weight_decay")
_V0_NAMES = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "det_bg_threshold": "bg_threshold",
    "det_context_pad": "context_pad",
    "det_crop_mode": "crop_mode",
    "det_fg_fraction": "fg_fraction",
    "det_fg_threshold": "fg_threshold",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_V0_BLOCKS = {
    "conv": "convolution",
    "images": "image_data",
    "innerproduct": "inner_product",
    "pool": "pooling",
}


def dialect_of(net: Node) -> Dialect:
    old = net.find("layers")
    if old is None:
        return "current"
    if net.find("layer"):
        raise NetError(
            "this net has both `layer` and `layers`, and Caffe takes one kind only", old.location
        )
    return "V0" if net.find("layers.layer") else "V1"


def view_of_v1(layer: Node) -> Node:
    fields = [node for node in layer.children if node.name not in _PER_WEIGHT]
    per_weight = (
        [node._replace(name=new) for node in layer.find_all(old)]
        for old, new in _PER_WEIGHT.items()
    )
    specs = [_block("param", filter(None, nodes), layer) for nodes in zip_longest(*per_weight)]
    overriding = [
        node
        for block in _DATA_BLOCKS
        for name in _TRANSFORMS
        for node in layer.find_all(f"{block}.{name}")
    ]
    if overriding:
        names = {node.name for node in overriding}
        kept = [
            node
            for block in layer.find_all("transform_param")
            for node in block.children
            if node.name not in names
        ]
        fields = [node for node in fields if node.name != "transform_param"]
        fields.append(_block("transform_param", [*kept, *overriding], layer))
    return layer._replace(
        children=(*(_type(node) if node.name == "type" else node for node in fields), *specs)
    )


def views_of_v0(layers: list[Node]) -> list[tuple[Node, Node]]:
    """Each layer and its view. A `padding` layer becomes the `pad` of the layer that reads it."""
    paddings: dict[bytes | None, Node] = {}
    views = []
    for layer in layers:
        kind = _text(layer.find("layer.type"))
        if kind == "padding":
            paddings.update((top.raw, layer) for top in layer.find_all("top"))
            continue
        own = [node for block in layer.find_all("layer") for node in block.children]
        fields = layer.find_all("top")
        for bottom in layer.find_all("bottom"):
            padding = paddings.get(bottom.raw)
            fields += padding.find_all("bottom") if padding else [bottom]
            own += padding.find_all("layer.pad") if padding else []
        views.append(
            (layer, view_of_v1(layer._replace(children=(*fields, *_regrouped(kind, own, layer)))))
        )
    return views


def view_of_inputs(net: Node) -> Node | None:
    """The Input layer that `input` with `input_dim` or `input_shape` stands for."""
    inputs = net.find_all("input")
    if not inputs:
        return None
    anchor = inputs[0]
    dims = [node._replace(name="dim") for node in net.find_all("input_dim")]
    shapes = [node._replace(name="shape") for node in net.find_all("input_shape")]
    if not shapes and not dims and not _reads_unmade(net, inputs):
        return None  # Caffe drops an `input` that has no shape at all.
    if len(shapes) < len(inputs) and (shapes or len(dims) < 4 * len(inputs)):
        raise NetError("each `input` needs an `input_shape`, or four `input_dim`", anchor.location)
    shapes = shapes or [
        _block("shape", dims[first : first + 4], anchor) for first in range(0, len(dims), 4)
    ]
    fields = [
        anchor._replace(name="name", raw=b'"input"'),
        anchor._replace(name="type", raw=b'"Input"'),
        *(node._replace(name="top") for node in inputs),
        _block("input_param", shapes[: len(inputs)], anchor),
    ]
    return _block("layer", fields, anchor)


def _reads_unmade(net: Node, blobs: list[Node]) -> bool:
    """Whether a layer reads one of `blobs` before any layer has made it."""
    unmade = set(map(_text, blobs))
    for layer in net.find_all("layer") or net.find_all("layers"):
        if not unmade.isdisjoint(map(_text, layer.find_all("bottom"))):
            return True
        unmade.difference_update(map(_text, layer.find_all("top")))
    return False


def _regrouped(kind: str, nodes: list[Node], layer: Node) -> list[Node]:
    """V0 keeps all settings in one flat block; sort them into V1's."""
    nodes = [node._replace(name=_V0_NAMES.get(node.name, node.name)) for node in nodes]
    common = [
        node
        for node in nodes
        if node.name in _V0_COMMON or (node.is_block and node.name.endswith("_param"))
    ]
    transforms = [node for node in nodes if node.name in _TRANSFORMS]
    taken = {node.name for node in common + transforms}
    blocks = {
        "transform_param": transforms,
        f"{_V0_BLOCKS.get(kind, kind)}_param": [n for n in nodes if n.name not in taken],
    }
    common = [
        node._replace(raw=encode(Word(kind))) if node.name == "type" else node for node in common
    ]
    return common + [_block(name, children, layer) for name, children in blocks.items() if children]


def _type(node: Node) -> Node:
    old = decode(node.raw or b"''")
    if type(old) is int and old in range(len(_V1_BY_NUMBER)):
        old = Word(_V1_BY_NUMBER[old])
    if not isinstance(old, Word):
        raise ParseError(
            "in `layers` a type is a bare word such as CONVOLUTION; a quoted one belongs in "
            "`layer`",
            node.location,
        )
    return node._replace(raw=encode(current_type(old)))


def current_type(old: str) -> str:
    """What a V1 or V0 layer's type is called now."""
    return _IRREGULAR_TYPES.get(old.lower(), old.title().replace("_", ""))


def _text(node: Node | None) -> str:
    return str(decode(node.raw)) if node and node.raw else ""


def _block(name: str, children: Iterable[Node], anchor: Node) -> Node:
    return anchor._replace(name=name, raw=None, children=tuple(children), empty_lists=())
