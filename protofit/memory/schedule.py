"""Which passes a model is counted with, where that is not a step and then every test net."""

from __future__ import annotations

from typing import Iterator

from protofit.layers import python_rules, rules_of
from protofit.model import Model, Net
from protofit.model.forks import is_nvcaffe
from protofit.notices import Notice

_SCHEDULE = ("max_iter", "test_interval", "test_initialization")


def is_idle(model: Model, net: Net) -> bool:
    """A script usually drives a model that has Python layers, and may run the tests itself."""
    return model.tests != "run" and _never_scheduled(model, net) and not has_python_layers(model)


def lacks_loss(model: Model) -> bool:
    """Whether a deploy net is to be counted as if it trained."""
    net = model.nets[0]
    if model.mode != "train" or model.solver or net.is_fragment:
        return False
    if any(layer.is_loss for layer in net.layers):
        return False
    return not any(rule.is_loss or rule.may_be_a_loss() for rule in rules_of(model, net))


def assumptions(model: Model) -> Iterator[Notice]:
    if lacks_loss(model):
        yield Notice(
            "assumed_loss",
            "this net has no loss, so it is counted as if its outputs had one. For exact "
            "figures, give the net that trains",
        )
    if model.tests != "run" and _never_scheduled(model, *model.nets[1:]):
        yield Notice(
            "idle_test_net",
            "the solver never runs a test net, but a script may, so it is counted. If none "
            "does, give --tests skip"
            if has_python_layers(model)
            else "the solver never runs a test net, so only its set-up is counted. If a script "
            "runs it, give --tests run",
        )


def _never_scheduled(model: Model, *nets: Net) -> bool:
    """Whether the solver, left to itself, would never run one of these nets."""
    solver, counts = model.solver, [net.test_iter for net in nets if net.test_iter]
    if solver is None or model.mode != "train" or not counts:
        return False
    if any(node.name in _SCHEDULE for node in solver.placeholders):
        return False
    param = solver.param
    too_late = 0 < param.max_iter < param.test_interval and not param.test_initialization
    return 0 in map(solver.count, counts) or (too_late and not is_nvcaffe(model))


def has_python_layers(model: Model) -> bool:
    return bool(python_rules(model))
