"""What the Input layers of a net say of it."""

from __future__ import annotations

from functools import lru_cache

from protofit.model import Model, Net
from protofit.model.schema import message_class


@lru_cache(maxsize=1)  # Each input of a net asks.
def input_tops(net: Net) -> frozenset[str]:
    inputs = (layer for layer in net.data_layers if layer.type == "Input")
    return frozenset(top for layer in inputs for top in layer.tops)


def staged_deploys(model: Model) -> tuple[Net, ...]:
    """In an all-in-one net, what the stage of an Input layer selects that no net here has."""
    definition = model.nets[0].definition
    used = {layer for net in model.nets for layer in net.layers}
    inputs = (each for each in definition.layers if each.type == "Input" and each not in used)
    stages = dict.fromkeys(tuple(rule.stage) for layer in inputs for rule in layer.param.include)
    state = message_class("NetState")
    return tuple(definition.select("test", state(stage=each)) for each in stages if each)
