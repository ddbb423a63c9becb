"""Layers, the nets that hold them, and Caffe's choice of layers by phase, stage and level."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Dict, Iterator, Literal, Sequence

from protofit.errors import EditError, NetError
from protofit.model import dialects
from protofit.model.filling import Defines
from protofit.model.schema import message_class
from protofit.model.section import Section
from protofit.text import Edit, Node, Value
from protofit.text.document import apply_to_tree

Phase = Literal["train", "test"]

PHASES: tuple[Phase, Phase] = ("train", "test")  # In the order of Caffe's enum.


class Layer(Section):
    def __init__(self, node: Node, view: Node, dialect: dialects.Dialect, defines: Defines) -> None:
        super().__init__("LayerParameter", node, view, defines)
        param = self.param
        self.dialect = dialect
        self.name: str = param.name
        self.type: str = param.type
        self.bottoms: tuple[str, ...] = tuple(param.bottom)
        self.tops: tuple[str, ...] = tuple(param.top)
        self.loss_weights: tuple[float, ...] = tuple(param.loss_weight)
        self.propagate_down: tuple[bool, ...] = tuple(param.propagate_down)
        self.specs: tuple[Any, ...] = tuple(param.param)  # One for each of its weights.
        self.includes: tuple[Any, ...] = tuple(param.include)
        self.excludes: tuple[Any, ...] = tuple(param.exclude)

    def __str__(self) -> str:
        return f"{self.type} layer '{self.name}'"

    @property
    def is_loss(self) -> bool:
        return any(self.loss_weights) if self.loss_weights else "Loss" in self.type

    def assign(self, path: str, value: Value | os.PathLike[str], after: str = "") -> list[Edit]:
        if self.dialect == "V0" and not self.find(path):
            raise EditError(f"{self} needs {path}, which a V0 net cannot express", self.location)
        return super().assign(path, value, after)

    def previewed(self, edits: Sequence[Edit]) -> Layer:
        """The layer with its fields changed, but not its text."""
        node = view = apply_to_tree(self.node, edits)
        if self.dialect == "V1":
            view = dialects.view_of_v1(node)
        elif self.dialect == "V0":
            view = apply_to_tree(self.view, edits)
        return Layer(node, view, self.dialect, self.defines)

    def belongs_to(self, state: Any) -> bool:
        if not self.excludes:
            return not self.includes or any(_meets(state, rule) for rule in self.includes)
        if self.includes:
            raise NetError(f"{self} has both include and exclude rules", self.location)
        return not any(_meets(state, rule) for rule in self.excludes)


class LayerCache(Dict[int, Layer]):
    """Layers by the address of their node, so that a preview reads only those that it changes."""

    def __reduce__(self) -> tuple[type[LayerCache], tuple[()]]:
        return LayerCache, ()  # The nodes of a copy have other addresses.


class NetDefinition(Section):
    """A net as written, in a file or inside a solver, with the layers of every phase."""

    def __init__(self, node: Node, defines: Defines, cache: LayerCache) -> None:
        super().__init__("NetParameter", node, node, defines, skip=("layer", "layers"))
        self.dialect = dialects.dialect_of(node)
        self.layers = tuple(self._layers(cache))

    def select(self, phase: Phase, state: Any = None, test_iter: Node | None = None) -> Net:
        """The net that Caffe builds in `phase`, under the net's own state and then `state`."""
        merged = message_class("NetState")(phase=PHASES.index(phase))
        merged.MergeFrom(self.param.state)
        if state is not None:
            merged.MergeFrom(state)
        layers = tuple(layer for layer in self.layers if layer.belongs_to(merged))
        return Net(PHASES[merged.phase], layers, self, merged, test_iter)

    @cached_property
    def stages(self) -> list[str]:
        """Those that its layers' rules name."""
        rules = (rule for layer in self.layers for rule in (*layer.includes, *layer.excludes))
        return list(dict.fromkeys(name for it in rules for name in (*it.stage, *it.not_stage)))

    def _layers(self, cache: LayerCache) -> Iterator[Layer]:
        inputs = dialects.view_of_inputs(self.node)
        if inputs:
            yield Layer(inputs, inputs, self.dialect, self.defines)
        nodes = self.node.find_all("layer" if self.dialect == "current" else "layers")
        if self.dialect == "V0":
            for node, view in dialects.views_of_v0(nodes):
                yield Layer(node, view, "V0", self.defines)
            return
        for node in nodes:
            if id(node) not in cache:
                view = dialects.view_of_v1(node) if self.dialect == "V1" else node
                cache[id(node)] = Layer(node, view, self.dialect, self.defines)
            yield cache[id(node)]


@dataclass(frozen=True, eq=False, repr=False)
class Net:
    """The layers that Caffe runs together. `test_iter` is the solver's field for a test net."""

    phase: Phase
    layers: tuple[Layer, ...]
    definition: NetDefinition
    state: Any
    test_iter: Node | None = None

    @cached_property
    def data_layers(self) -> list[Layer]:
        """The mode and the nets are chosen by these, before any rule can be asked."""
        return [
            layer
            for layer in self.layers
            if layer.tops and not layer.bottoms and layer.type != "Parameter"
        ]

    @property
    def is_fragment(self) -> bool:
        return not any(layer.bottoms for layer in self.layers)

    def phase_of(self, layer: Layer) -> Phase:
        return PHASES[int(layer.param.phase)] if layer.param.HasField("phase") else self.phase


def _meets(state: Any, rule: Any) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )
