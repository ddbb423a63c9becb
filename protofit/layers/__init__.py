"""One small rule per layer type. Importing a module of rules is what registers them."""

from protofit.layers import (  # noqa: F401
    convolution,
    data,
    dense,
    forks,
    inputs,
    losses,
    neurons,
    normalization,
    pooling,
    recurrent,
    routing,
    scaling,
    shaping,
)
from protofit.layers.blob import INT_MAX, Blob, Buffer, Kind, touch
from protofit.layers.context import Context, Hint
from protofit.layers.custom import LayerNeeds, register_layer
from protofit.layers.dependence import Dependence, Training
from protofit.layers.rule import Convolved, EngineSlot, Rule, Sizes, Slot
from protofit.layers.unknown import rule_for

__all__ = [
    "INT_MAX",
    "Blob",
    "Buffer",
    "Context",
    "Convolved",
    "Dependence",
    "EngineSlot",
    "Hint",
    "Kind",
    "LayerNeeds",
    "Rule",
    "Sizes",
    "Slot",
    "Training",
    "register_layer",
    "rule_for",
    "touch",
]
