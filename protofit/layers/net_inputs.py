"""The layers through which data enters a net."""

from __future__ import annotations

from functools import lru_cache

from protofit.model import Layer, Model, Net
from protofit.model.schema import message_class


@lru_cache(maxsize=1)  # Each input of a net may ask.
def data_layers(net: Net) -> tuple[Layer, ...]:
    return tuple(layer for layer in net.sources if layer.type != "Parameter")


@lru_cache(maxsize=1)
def input_tops(net: Net) -> frozenset[str]:
    return frozenset(top for layer in net.sources if layer.type == "Input" for top in layer.tops)


def staged_deploys(model: Model) -> tuple[Net, ...]:
    """In an all-in-one net, what the stage of an Input layer selects that no net here has."""
    definition = model.nets[0].definition
    used = {layer for net in model.nets for layer in net.sources}
    inputs = (each for each in definition.layers if each.type == "Input" and each not in used)
    stages = dict.fromkeys(tuple(rule.stage) for layer in inputs for rule in layer.param.include)
    state = message_class("NetState")
    return tuple(definition.select("test", state(stage=each)) for each in stages if each)
