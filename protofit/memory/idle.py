"""Test nets that are set up and then never run."""

from __future__ import annotations

from protofit.layers import rules_of
from protofit.model import Model, Net
from protofit.model.flavour import is_nvcaffe

_SCHEDULE = ("max_iter", "test_interval", "test_initialization")


def is_idle(model: Model, net: Net) -> bool:
    """A script usually drives a model that has Python layers, and may run the tests itself."""
    return model.tests != "run" and never_scheduled(model, net) and not has_python_layers(model)


def never_scheduled(model: Model, net: Net) -> bool:
    """Whether the solver, left to itself, would never run this net."""
    solver = model.solver
    if solver is None or model.mode != "train" or net.test_iter is None:
        return False
    if any(node.name in _SCHEDULE for node in solver.placeholders):
        return False
    param = solver.param
    too_late = 0 < param.max_iter < param.test_interval and not param.test_initialization
    return solver.count(net.test_iter) == 0 or (too_late and not is_nvcaffe(model))


def has_python_layers(model: Model) -> bool:
    return any(rule.python_module for net in model.nets for rule in rules_of(model, net))
