"""The layers that a test-run adds to a model, or puts in the place of its own."""

from __future__ import annotations

from typing import Sequence

from protofit.errors import EditError
from protofit.model import Layer, Net, Shape
from protofit.text import Add, Edit, Word, encode

IDLE_NET = (
    b'layers { name: "idle" type: DUMMY_DATA top: "idle" '
    b"dummy_data_param { num: 1 channels: 1 height: 1 width: 1 } }\n"
)
"""A net that does nothing, in the dialect that old and new Caffes both read."""

WARM_UP_NET = (
    'input: "x" input_dim: 512 input_dim: 512 input_dim: 1 input_dim: 1 '
    'layers { type: INNER_PRODUCT bottom: "x" top: "y" inner_product_param { num_output: 512 } }'
)
"""A net that makes the BLAS take its buffers."""


def stand_in_edits(layer: Layer, shapes: Sequence[Shape]) -> list[Edit]:
    """Make a data layer give zeros, which are valid labels too. Raises EditError in a V0 net.

    The layer's other fields do no harm.
    """
    dims = (" ".join(f"dim: {dim}" for dim in shape) for shape in shapes)
    block = " ".join(f"shape {{ {text} }}" for text in dims)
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
