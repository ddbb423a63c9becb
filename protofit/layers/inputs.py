"""Layers whose shapes are written out in the net. A script or a filler fills them on the host."""

from __future__ import annotations

from itertools import cycle
from typing import Sequence

from protofit.layers.blob import show
from protofit.layers.data import Batched
from protofit.layers.data_rule import DataRule
from protofit.layers.dense import Parameter
from protofit.layers.dependence import Dependence
from protofit.layers.rule import MANY, RULES, Rule, Slot, rule
from protofit.model import Model, Net, Shape
from protofit.model.dialects import current_type
from protofit.model.schema import message_class
from protofit.text import Node

_LEGACY_DIMS = ("num", "channels", "height", "width")
_LARGEST_STAND_IN = 16
_LEAST_PATCH = 12  # MTCNN's.
_MOST_COLOURS = 4
_DEEP = 20  # Convolutions: more than any image that small could use.


def _as_given(rule: Rule, name: str, written: Shape | None) -> Shape | None:
    """A top's shape under `--data-shape`."""
    given = rule.context.given.get(name)
    shape = written if given is None else ((written or (1,))[0], *given)
    if shape and shape != written:
        rule.warn("given_shape", f"is counted with '{name}' at {show(shape)}, as --data-shape says")
    return shape


class Literal(DataRule):
    """Its first dims need not be the batch, nor its last the image's size: the plan decides."""

    bottom_range = (0, 0)
    top_range = (1, MANY)
    is_written_out = True

    def set_up(self) -> Sequence[Shape | None]:
        shapes = [tuple(map(self.layer.read_integer, dims)) for dims in self.written_shapes()]
        self.require(len(shapes) in (1, len(self.top)), "needs one shape, or one for each top")
        self.require(all(dim >= 0 for shape in shapes for dim in shape), "has a negative dim")
        tops = [_as_given(self, *top) for top in zip(self.layer.tops, cycle(shapes))]
        for name, shape in zip(self.layer.tops, tops):
            if shape and 0 in shape:
                complaint = f"gives '{name}' a dim of 0, so it is counted as empty"
                self.give_up("empty_input", f"{complaint}. Write the real size there")
        return tops

    def forward(self) -> None:
        self.fill_on_host()

    def batch_slots(self) -> list[Slot]:
        firsts = {dims[0].value_start: dims[0] for dims in self.written_shapes() if dims}
        return [self.slot(node) for node in firsts.values()]


@rule("Input")
class Input(Literal):
    fed_by_script = True

    def written_shapes(self) -> list[list[Node]]:
        return [shape.find_all("dim") for shape in self.layer.find_all("input_param.shape")]

    def set_up(self) -> Sequence[Shape | None]:
        names, given = self.layer.tops, self.context.given
        if not self.written_shapes():
            for name in (name for name in names if name not in given):
                self.ask_for_shape(name, "it has no shape")
            return [_as_given(self, name, None) for name in names]
        shapes = super().set_up()
        for name, shape in zip(names, shapes):
            if shape and name not in given and self._is_a_stand_in(name, shape):
                self.has_stand_in_size = True
                is_first = name == self.context.net.data_layers[0].tops[0]
                self.give_up(
                    "stand_in_size",
                    f"gives '{name}' a size of {show(shape[2:])}",
                    ". That is a stand-in, which a program replaces with the image's size. Give "
                    "the real size, as in "
                    f"--data-shape {'' if is_first else f'{name}='}{shape[1]},480,640",
                )
        return shapes

    def _is_a_stand_in(self, name: str, shape: Shape) -> bool:
        """A tiny image before a net of convolutions that takes any size, as OpenPose's are."""
        if len(shape) != 4 or max(shape[2:]) > _LARGEST_STAND_IN:
            return False
        net, layers = self.context.net, self.context.net.layers
        if any(each.type == "InnerProduct" for each in layers):
            return False
        wide = [each for each in layers if max(each.param.convolution_param.kernel_size or [0]) > 1]
        is_convolved = any(each.bottoms[:1] == (name,) for each in wide)
        if is_convolved and (shape[2:] == (1, 1) or len(wide) >= _DEEP):
            return True
        # A patch to train on, a game's board and a classifier's tiny image are real sizes.
        is_an_image = shape[1] <= _MOST_COLOURS and name == net.data_layers[0].tops[0]
        keeps_maps = not any(it.is_loss or it.param.pooling_param.global_pooling for it in layers)
        is_padded = any(any(each.param.convolution_param.pad) for each in wide)
        is_a_patch = self.training or (min(shape[2:]) >= _LEAST_PATCH and not is_padded)
        return bool(wide) and is_an_image and keeps_maps and not is_a_patch


@rule("DummyData")
class DummyData(Literal):
    def written_shapes(self) -> list[list[Node]]:
        columns = [self.layer.find_all(f"dummy_data_param.{name}") for name in _LEGACY_DIMS]
        if not any(columns):
            return [
                shape.find_all("dim") for shape in self.layer.find_all("dummy_data_param.shape")
            ]
        tops = len(self.layer.tops)
        self.require(
            all(len(column) in (1, tops) for column in columns),
            "needs num, channels, height and width once, or once for each top",
        )
        return [[column[index % len(column)] for column in columns] for index in range(tops)]

    def dependence(self) -> Dependence | None:
        """A fan-in is one sample's size, and the other norms count the whole batch."""
        fillers = self.param.dummy_data_param.data_filler
        if not any(each.type in ("xavier", "msra") and each.variance_norm for each in fillers):
            return None
        return Dependence("approximate", "mixes_samples", "scales its random values by the batch")


@rule("MemoryData")
class MemoryData(Batched):
    top_range = (2, 2)
    block = "memory_data_param"
    fed_by_script = needs_script = True
    read_from = "BVLC Caffe"

    def set_up(self) -> Sequence[Shape | None]:
        settings = self.param.memory_data_param
        sample = (settings.channels, settings.height, settings.width)
        self.require(all(sample), "needs channels, height and width above zero")
        return [_as_given(self, self.layer.tops[0], (self.batch, *sample)), (self.batch,)]

    def forward(self) -> None:
        self.fill_on_host()

    def written_shapes(self) -> list[list[Node]]:
        fields = ("batch_size", *_LEGACY_DIMS[1:])
        dims = [node for name in fields for node in self.layer.find_all(f"{self.block}.{name}")]
        return [dims, dims[:1]]


def staged_deploys(model: Model) -> tuple[Net, ...]:
    """In an all-in-one net, what the stage of an Input layer selects that no net here has."""
    definition = model.nets[0].definition
    used = {layer for net in model.nets for layer in net.layers}
    inputs = (each for each in definition.layers if each.type == "Input" and each not in used)
    stages = dict.fromkeys(tuple(rule.stage) for layer in inputs for rule in layer.param.include)
    state = message_class("NetState")
    return tuple(definition.select("test", state(stage=each)) for each in stages if each)


def writes_its_shapes(written_type: str) -> bool:
    """Whether the net's text has the shapes of a layer of this type that has no bottoms."""
    kind = RULES.get(written_type) or RULES.get(current_type(written_type))
    return kind is Parameter or bool(kind and issubclass(kind, DataRule) and kind.is_written_out)
