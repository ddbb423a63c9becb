"""What the Input layers of a net say of it."""

from __future__ import annotations

from protofit.model import Model, Net
from protofit.model.schema import message_class


def staged_deploys(model: Model) -> tuple[Net, ...]:
    """In an all-in-one net, what the stage of an Input layer selects that no net here has."""
    definition = model.nets[0].definition
    used = {layer for net in model.nets for layer in net.layers}
    inputs = (each for each in definition.layers if each.type == "Input" and each not in used)
    stages = dict.fromkeys(tuple(rule.stage) for layer in inputs for rule in layer.param.include)
    state = message_class("NetState")
    return tuple(definition.select("test", state(stage=each)) for each in stages if each)
