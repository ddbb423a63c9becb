"""Layers without a rule, Python layers among them. `memory.guessing` fills in what they hide."""

from __future__ import annotations

import ast
import re
import warnings
from fractions import Fraction
from functools import partial
from math import prod
from typing import Any, Sequence

from protofit.errors import EditError, ParseError
from protofit.layers.blob import Buffer, touch
from protofit.layers.data_rule import DataRule
from protofit.layers.dense import InnerProduct
from protofit.layers.dependence import NO_RULE, Dependence
from protofit.layers.rule import MANY, Context, Rule, Slot, variant
from protofit.model import Layer, Model, Net, Seen, Shape
from protofit.text import Edit, Node, Replace, decode

_STOCK_PREFETCH = 4
_LONGEST_PARAM_STR = 1 << 16
_BATCH_KEYS = ("batch_size", "batchsize", "batchSize", "BATCH_SIZE")


class Unknown(Rule):
    """It may run on the host, so only under a guess is it taken to touch its blobs."""

    bottom_range = top_range = (0, MANY)

    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        self.is_python = layer.type == "Python"
        self.seen = context.learned.get(layer_key(layer), ())
        if layer.bottoms:
            self.say_what_is_hidden()

    def say_what_is_hidden(self) -> None:
        point = "has no rule, so its weights and buffers are not counted"
        known = {*self.layer.bottoms, *self.context.given}
        hidden = next((top for top in self.layer.tops if top not in known), None)
        if hidden and not self.seen:
            details = (
                f", nor '{hidden}' and what follows from it (--data-shape {hidden}=C,H,W supplies "
                "that)"
            )
            self.give_up("unknown_layer", point, details, asks_for_shape=True)
        else:
            self.give_up("unknown_layer", point)

    def set_up(self) -> Sequence[Shape | None]:
        batch, given = self.batch(), self.context.given
        learned = self.learned_tops()
        if self.seen and learned is None:
            self.give_up("unknown_shape", "has tops that were not learned for this batch and size")
        in_place = [top.shape if top.known else None for top in self.top]
        return [
            (*batch, *given[name]) if name in given else shape
            for name, shape in zip(self.layer.tops, learned or in_place)
        ]

    def forward(self) -> None:
        if self.guess and not self.seen:
            super().forward()

    def backward(self) -> None:
        if self.guess and not self.seen:
            super().backward()

    def learned_tops(self) -> Sequence[Shape] | None:
        inputs = sum((blob.shape for blob in self.bottom), ()) if self.bottom else self.batch()
        return tops_for(inputs, self.seen) if self.seen else None

    def batch(self) -> Shape:
        return self.shape[:1]

    def dependence(self) -> Dependence | None:
        return NO_RULE

    def may_be_a_loss(self) -> bool:
        """A fork's loss weighs 1 without saying so, and need not be named like one."""
        if self.is_python or self.layer.loss_weights:
            return super().may_be_a_loss()
        return bool(self.layer.bottoms)


@variant(
    InnerProduct,
    when=lambda rule: rule.context.is_digits and not rule.param.inner_product_param.num_output,
)
class Classifier(Unknown):
    """DIGITS fills in its `num_output`, with the number of classes in the data."""


class UnknownData(Unknown, DataRule):
    """A data layer of any type: its batch can be found and edited all the same."""

    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        self.prefetches = not self.is_python  # Nearly all that are written in C++ do.

    def set_up(self) -> Sequence[Shape | None]:
        if self.seen:
            shapes = super().set_up()
            count = (shapes[0] or (1,))[0]
            if count > 1:
                self._say_if_the_batch_is_elsewhere(count)
            return shapes
        missing = [name for name in self.layer.tops if name not in self.context.given]
        lacks_first = missing[:1] == list(self.layer.tops[:1])  # The labels mostly follow from it.
        for name in missing[:1] if lacks_first else missing:
            self.ask_for_shape(name, "it has no rule")
        self._say_if_the_batch_is_elsewhere(*self.batch())
        if self.complete:
            self.say_size_varies(
                "has no rule", ": the figures hold at the sizes given, so give the largest"
            )
        return super().set_up()

    def _say_if_the_batch_is_elsewhere(self, count: int) -> None:
        if not self.batch_slots():
            self.say_batch_is_elsewhere(
                "has no batch_size in the files",
                f", so it is counted at {count}. A smaller batch or smaller images must be set in "
                "its own code or configuration",
            )

    def batch(self) -> Shape:
        return (next((slot.value for slot in self.batch_slots()), 0) or self._labels_read(),)

    def _labels_read(self) -> int:
        """A Reshape of its labels, with every dim written out, shows how many there are."""
        for reader in self.context.net.layers:
            if reader.type == "Reshape" and set(reader.bottoms) & set(self.layer.tops[1:]):
                dims = reader.param.reshape_param.shape.dim
                if 0 < len(dims) <= 2 and min(dims) > 0:
                    return int(prod(dims))
        return 1

    def forward(self) -> None:
        self.fill_on_host()
        if self.prefetches:
            touch(*(top.data for top in self.top))
            waiting = self.host_bytes * (_STOCK_PREFETCH - 1)
            self.buffers.append(Buffer("prefetch", waiting, touched=True))
            self.host_bytes *= _STOCK_PREFETCH

    def mixes_sizes(self) -> None:
        return None

    def batch_slots(self) -> list[Slot]:
        fields = [node for node in self.layer.view.walk() if node.name == "batch_size"]
        return [self.slot(node) for node in fields] or self._slots_in_param_str()

    def size_slots(self) -> list[Slot]:
        # Caffe hands a Python layer its param_str and nothing else.
        return [] if self.seen else self.crop_slots()

    def _slots_in_param_str(self) -> list[Slot]:
        node = self.layer.find("python_param.param_str")
        for key in _BATCH_KEYS:
            written = in_param_str(str(self.layer.read(node)), key) if node else None
            if node and written is not None:
                batch = count_in(written)
                if not batch:
                    raise ParseError(
                        f"the {key} in this param_str is not a number above zero", node.location
                    )
                return [Slot(batch, partial(_write_setting, node, key, batch))]
        return []


def net_key(model: Model, net: Net) -> str:
    """Its phase. The test nets after the first get their number too."""
    place = model.nets.index(net)
    return f"{net.phase}{place}" if place > 1 else net.phase


def layer_key(layer: Layer) -> str:
    """Caffe lets two layers have one name."""
    return " ".join((layer.name, *layer.tops))


def tops_for(inputs: Shape, seen: Sequence[Seen]) -> list[Shape] | None:
    """None unless each dim was seen to stay as it is, or to keep its ratio to one input."""
    first = seen[0]
    ranks = {(len(each.inputs), *map(len, each.tops)) for each in seen}
    if len(ranks) > 1 or len(inputs) != len(first.inputs):
        return None
    histories = list(zip(*(each.inputs for each in seen)))
    if any(len(set(history)) == 1 and now != history[0] for now, history in zip(inputs, histories)):
        return None
    tops = []
    for shapes in zip(*(each.tops for each in seen)):
        dims = [_dim_for(inputs, histories, history) for history in zip(*shapes)]
        if None in dims:
            return None
        tops.append(tuple(dim or 0 for dim in dims))
    return tops


def _dim_for(inputs: Shape, histories: Sequence[Shape], history: Shape) -> int | None:
    if len(set(history)) == 1:
        return history[0]
    for now, cause in zip(inputs, histories):
        ratios = set(map(Fraction, history, cause)) if all(cause) else set()
        if len(ratios) == 1:
            return -(-now * history[0] // cause[0])
    return None


def _write_setting(node: Node, key: str, old: int, new: int) -> list[Edit]:
    """Only the digits of `key` change."""
    if new == old:
        return []
    raw = node.raw or b""
    for digits in re.finditer(rb"\d+", raw):
        changed = b"%s%d%s" % (raw[: digits.start()], new, raw[digits.end() :])
        if count_in(in_param_str(str(decode(changed)), key)) == new:
            return [Replace(node, changed)]
    raise EditError(
        f"the {key} in this param_str would have to be {new}, but is not written as digits",
        node.location,
    )


def in_param_str(text: str, key: str) -> object:
    """The value of a top-level `key` in JSON, YAML, a Python literal or `dict(key=…)`, or None.

    The text is parsed, and never evaluated.
    """
    if key not in text or len(text) > _LONGEST_PARAM_STR:
        return None
    found = _in_python(text, key)
    return _in_yaml(text, key) if found is None else found


def count_in(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 11 else None


def _in_python(text: str, key: str) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Odd escapes in someone's path are not our concern.
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    pairs: list[tuple[object, ast.expr]] = []
    if isinstance(tree, ast.Dict):
        pairs = [
            (getattr(name, "value", None), value) for name, value in zip(tree.keys, tree.values)
        ]
    elif isinstance(tree, ast.Call):
        pairs = [(keyword.arg, keyword.value) for keyword in tree.keywords]
    found = dict(pairs).get(key)
    return found.value if isinstance(found, ast.Constant) else found and "an expression"


def _in_yaml(text: str, key: str) -> object:
    import yaml

    try:
        tree: Any = yaml.compose(text, Loader=yaml.SafeLoader)  # Nodes only: no tag is acted on.
    except (yaml.YAMLError, RecursionError):
        return None
    pairs = tree.value if isinstance(tree, yaml.MappingNode) else []
    return next((value.value for name, value in reversed(pairs) if name.value == key), None)
