"""The phases and stages that are in the files, but that the solver doesn't run."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from typing import Any, Collection, Iterable, Iterator, NamedTuple, Sequence

from protofit.errors import EditError, NetError, ProtofitError
from protofit.layers import Context
from protofit.memory import Graph
from protofit.memory.graph import Adapt
from protofit.memory.samples import training_clues
from protofit.model import Layer, Model, Net
from protofit.model.net import PHASES
from protofit.model.schema import message_class


class IdleNet(NamedTuple):
    """It is written with the model's net number `beside`, and `state` selects it."""

    beside: int
    state: Any
    context: Context

    def select(self, model: Model) -> Net:
        return model.nets[self.beside].definition.select(PHASES[self.state.phase], self.state)

    def build(self, model: Model, adapt: Adapt | None = None) -> Graph:
        return Graph(replace(self.context, net=self.select(model)), adapt)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Says which net an error is about, since the user may not have it in mind."""
        try:
            yield
        except (NetError, EditError) as error:
            stages = "".join(f", stage '{stage}'" for stage in self.state.stage)
            is_usual = self.state.level == self.context.net.state.level
            level = "" if is_usual else f", level {self.state.level}"
            name = f"the {PHASES[self.state.phase].upper()} phase{stages}{level}"
            message = f"{error.message} (in {name}, which must change with the others)"
            raise NetError(message, error.location) from None


def idle_nets(
    model: Model, graphs: Sequence[Graph], holders: Collection[Layer]
) -> Iterator[tuple[IdleNet, Graph]]:
    """Those that have a layer of their own, and that Caffe can build as they are.

    None are needed if none of them has a layer among the `holders` of a number that may change.
    """
    used = {layer for net in model.nets for layer in net.layers}
    places = {net.definition: index for index, net in enumerate(model.nets)}
    found: dict[tuple[Layer, ...], IdleNet] = {}
    for definition, index in places.items():
        states = states_for(layer for layer in definition.layers if layer not in used)
        # A stage that names no phase is taken for the one that is not run here.
        for state in sorted(states, key=lambda it: PHASES[it.phase] == model.nets[0].phase):
            context = graphs[index].context
            clues = {**context.clues, **dict(training_clues(graphs[0]))}
            net = IdleNet(index, state, replace(context, clues=clues))
            with suppress(NetError):
                layers = net.select(model).layers
                if not used.issuperset(layers):
                    found.setdefault(layers, net)
    names = {layer.name for layer in holders}  # Nets share weights by these.
    if any(layer.name in names for layers in found for layer in layers):
        yield from _built(model, found.values())


def at_level_0(model: Model, training: Graph) -> Iterator[tuple[IdleNet, Graph]]:
    """The training net of a plain `caffe train`, which sets the level, if it is another net."""
    state = copy(training.net.state)
    state.level = 0
    net = IdleNet(0, state, training.context)
    if model.solver and model.mode == "train" and net.select(model).layers != training.net.layers:
        yield from _built(model, [net])


def _built(model: Model, nets: Iterable[IdleNet]) -> Iterator[tuple[IdleNet, Graph]]:
    for net in nets:
        try:
            graph = net.build(model)
            _ = graph.batch_size
        except ProtofitError:
            continue
        yield net, graph


def states_for(layers: Iterable[Layer]) -> Iterable[Any]:
    """The plainest states that may have one of these layers, each once."""
    return {it.SerializeToString(): it for layer in layers for it in _states_of(layer)}.values()


def _states_of(layer: Layer) -> Iterator[Any]:
    state = message_class("NetState")
    for rule in layer.param.include:
        level = rule.min_level if rule.HasField("min_level") else min(rule.max_level, 0)
        for phase in [rule.phase] if rule.HasField("phase") else range(len(PHASES)):
            yield state(phase=phase, stage=rule.stage, level=level)
    for rule in layer.param.exclude:
        for phase in range(len(PHASES)):
            yield state(phase=phase)
            yield state(phase=phase, stage=rule.not_stage)
