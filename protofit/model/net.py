"""Layers, the nets that hold them, and Caffe's choice of layers by phase, stage and level."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Dict, Iterator, Literal, Sequence, Tuple

from protofit.errors import EditError, NetError
from protofit.model import dialects
from protofit.model.schema import message_class
from protofit.model.section import Section
from protofit.model.templates import Defines
from protofit.text import Edit, Node, Value
from protofit.text.edits import apply_to_tree

Phase = Literal["train", "test"]
LayerCache = Dict[int, Tuple[Node, "Layer"]]

PHASES: tuple[Phase, Phase] = ("train", "test")  # In the order of Caffe's enum.


class Layer(Section):
    loss_weights: tuple[float, ...] = ()
    propagate_down: tuple[bool, ...] = ()
    specs: tuple[Any, ...] = ()  # One for each of its weights.
    has_rules = False

    def __init__(self, node: Node, view: Node, dialect: dialects.Dialect, defines: Defines) -> None:
        super().__init__("LayerParameter", node, view, defines)
        self.dialect = dialect
        param, written = self.param, {child.name for child in view.children}
        self.name: str = param.name
        self.type: str = param.type
        # A slice is quicker than iterating, which protobuf ends with an exception.
        self.bottoms: tuple[str, ...] = tuple(param.bottom[:])
        self.tops: tuple[str, ...] = tuple(param.top[:])
        if not written.isdisjoint(("loss_weight", "propagate_down", "param", "include", "exclude")):
            self.loss_weights = tuple(param.loss_weight[:])
            self.propagate_down = tuple(param.propagate_down[:])
            self.specs = tuple(param.param[:])
            self.has_rules = bool(param.include or param.exclude)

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
        if self.dialect != "current":
            view = (
                dialects.view_of_v1(node)
                if self.dialect == "V1"
                else apply_to_tree(self.view, edits)
            )
        return Layer(node, view, self.dialect, self.defines)

    def moved_to(self, node: Node) -> Layer | None:
        """The layer at another node with the same text. None if it must be read again."""
        if self.dialect != "current" or self.foreign or self.placeholders or self.mends:
            return None
        twin = object.__new__(Layer)
        vars(twin).update(vars(self), node=node, view=node)
        return twin

    def belongs_to(self, state: Any) -> bool:
        include, exclude = self.param.include, self.param.exclude
        if include and exclude:
            raise NetError(f"{self} has both include and exclude rules", self.location)
        if include:
            return any(_meets(state, rule) for rule in include)
        return not any(_meets(state, rule) for rule in exclude)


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
        keys = (None, merged.level, *merged.stage)
        places = {place for key in keys for place in self._places.get(key, ())}
        chosen = [place for place in places if self.layers[place].belongs_to(merged)]
        layers = tuple(map(self.layers.__getitem__, sorted(self._in_every_net + chosen)))
        return Net(PHASES[merged.phase], layers, self, merged, test_iter)

    @cached_property
    def _in_every_net(self) -> list[int]:
        return [place for place, layer in enumerate(self.layers) if not layer.has_rules]

    @cached_property
    def _places(self) -> dict[str | int | None, list[int]]:
        """The others, by a stage or level that they need, so that no net looks at them all."""
        places: dict[str | int | None, list[int]] = {}
        for place, layer in enumerate(self.layers):
            if layer.has_rules:
                for key in [None] if layer.param.exclude else map(_needed_by, layer.param.include):
                    places.setdefault(key, []).append(place)
        return places

    def _layers(self, cache: LayerCache) -> Iterator[Layer]:
        inputs = dialects.view_of_inputs(self.node)
        if inputs:
            yield Layer(inputs, inputs, self.dialect, self.defines)
        nodes = self.node.find_all("layer" if self.dialect == "current" else "layers")
        if self.dialect == "V0":
            yield from (
                Layer(node, view, "V0", self.defines) for node, view in dialects.views_of_v0(nodes)
            )
            return
        for node in nodes:
            known = cache.get(id(node))
            if known is None:
                view = dialects.view_of_v1(node) if self.dialect == "V1" else node
                known = cache[id(node)] = node, Layer(node, view, self.dialect, self.defines)
            yield known[1]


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


def _needed_by(rule: Any) -> str | int | None:
    """The last stage that a rule names, or else the one level that it allows."""
    if rule.stage:
        return str(rule.stage[-1])
    is_bounded = rule.HasField("min_level") and rule.HasField("max_level")
    return int(rule.min_level) if is_bounded and rule.min_level == rule.max_level else None


def _meets(state: Any, rule: Any) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )
