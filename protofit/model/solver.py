"""A solver, and the nets that it names."""

from __future__ import annotations

from typing import Any

from protofit.errors import NetError
from protofit.model.filling import Defines
from protofit.model.schema import fields_of
from protofit.model.section import Section
from protofit.text import Node

NET_PATHS = ("net", "train_net", "test_net")
TRAIN_NETS = ("net", "net_param", "train_net", "train_net_param")
INLINE_NETS = ("net_param", "train_net_param", "test_net_param")

SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")  # As the old enum.


def is_net(root: Node) -> bool:
    return any(node.name in ("layer", "layers", "input") for node in root.children)


def is_solver(root: Node) -> bool:
    return not is_net(root) and any(
        node.name in fields_of("SolverParameter") for node in root.children
    )


class Solver(Section):
    def __init__(self, node: Node, defines: Defines) -> None:
        super().__init__("SolverParameter", node, node, defines, skip=INLINE_NETS)

    @property
    def type(self) -> str:
        legacy = self.param.HasField("solver_type")
        return SOLVER_TYPES[self.param.solver_type] if legacy else str(self.param.type)

    @property
    def iter_size(self) -> int:
        return self.count(self.find("iter_size"))

    @property
    def device_ids(self) -> list[int]:
        return self.integers("device_id") or [0]

    @property
    def net_paths(self) -> list[Node]:
        return [node for node in self.node.children if node.name in NET_PATHS]

    @property
    def inline_nets(self) -> list[Node]:
        return [node for node in self.node.children if node.name in INLINE_NETS]

    def count(self, node: Node | None) -> int:
        """The value of an `iter_size` or `test_iter`."""
        value = self.read_integer(node) if node else 1
        if node and (value < 0 or (value == 0 and node.name == "iter_size")):
            raise NetError(f"{node.name} cannot be {value}", node.location)
        return value

    def train_net(self) -> Node:
        """The field that names or holds the training net."""
        nodes = [node for node in self.node.children if node.name in TRAIN_NETS]
        if len(nodes) != 1:
            raise NetError(
                f"a solver needs exactly one of {', '.join(TRAIN_NETS)}",
                (nodes[-1] if nodes else self.node).location,
            )
        return nodes[0]

    def test_nets(self) -> list[tuple[Node, Any, Node]]:
        """Each test net's field, state and `test_iter`, in Caffe's order."""
        nodes = self.find_all("test_net_param") + self.find_all("test_net")
        iters = self.find_all("test_iter")
        shared = self.find("net_param") or self.find("net")
        if shared:
            nodes += [shared] * (len(iters) - len(nodes))
        if len(iters) != len(nodes):
            raise NetError(
                f"each test net needs one test_iter, but there are {len(iters)} for {len(nodes)}",
                (iters or nodes)[-1].location,
            )
        states = list(self.param.test_state) or [None] * len(nodes)
        if len(states) != len(nodes):
            raise NetError(
                f"give each test net a test_state or none, but there are {len(states)} for "
                f"{len(nodes)}",
                self.find_all("test_state")[-1].location,
            )
        return list(zip(nodes, states, iters))
