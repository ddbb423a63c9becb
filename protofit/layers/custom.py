"""Rules that a script supplies for layers of its own."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, isfinite
from numbers import Real
from typing import Any, Callable, Sequence

from protofit.errors import OptionError
from protofit.layers.blob import Buffer, show
from protofit.layers.data_rule import DataRule
from protofit.layers.dependence import NO_RULE, Dependence, Total
from protofit.layers.rule import BUILT_IN, MANY, RULES, Context, Rule, Slot, variant
from protofit.layers.unknown import UnknownData
from protofit.model import Layer, Shape
from protofit.options import as_flag, as_name, refuse
from protofit.sizes import parse_size

_FIELD_PATH = re.compile(r"\w+(\.\w+)*")


@dataclass(frozen=True)
class LayerNeeds:
    """The shapes of a layer's tops and weights, and what else it holds on the card."""

    tops: Sequence[Sequence[int]]
    weights: Sequence[Sequence[int]] = ()
    scratch_bytes: int = 0


def register_layer(
    name: str,
    needs: Callable[[Layer, Sequence[Shape]], LayerNeeds],
    *,
    independent_samples: bool = False,
    sound_in_place: bool = False,
    batch_field: str | None = None,
) -> None:
    """Teach protofit the layer type `name`, or the Python layer `module.Class` or `Class`.

    `needs` gets the layer and its bottoms' shapes. `independent_samples` promises that the layer
    treats each sample by itself (a loss: that it takes their mean), so a batch can be split.
    `sound_in_place` promises the same where its top is its bottom.
    `batch_field` is the path of the field that holds a data layer's batch, as in `my_param.batch`.
    """
    if not as_name("name", name):
        refuse("name", "the name of a layer type", name)
    if not callable(needs):
        refuse("needs", "a function", needs)
    if batch_field is not None and not _FIELD_PATH.fullmatch(as_name("batch_field", batch_field)):
        refuse("batch_field", "a path like my_param.batch", batch_field)
    is_independent = as_flag("independent_samples", independent_samples)
    if name in BUILT_IN:
        message = f"register_layer replaces protofit's own rule for {name}"
        warnings.warn(message, stacklevel=2)

    class Custom(Rule):
        bottom_range = top_range = (0, MANY)
        may_be_python = True
        read_from = "a registered rule"

        def set_up(self) -> list[Shape]:
            found = needs(self.layer, [blob.shape for blob in self.bottom])
            if not isinstance(found, LayerNeeds):
                raise OptionError(f"the rule for {name} must return a LayerNeeds, not {found!r}")
            tops = _shapes(name, "tops", found.tops)
            weights = _shapes(name, "weights", found.weights)
            self.require(
                len(tops) == len(self.top),
                f"has {len(self.top)} top(s), but its rule gives {len(tops)}",
            )
            for shape in (each for each in (*tops, *weights) if min(each, default=0) < 0):
                self.reject(f"gets a shape of {show(shape)} from its rule")
            self.add_weights(*weights)
            self.buffers.append(Buffer("scratch", _bytes(name, found.scratch_bytes), touched=True))
            return tops

        def dependence(self) -> Dependence | None:
            return None if is_independent else NO_RULE

        def total(self) -> Total | None:
            is_one_figure = self.layer.is_loss and all(top.count <= 1 for top in self.top)
            return Total.MEAN if is_one_figure else None

        def batch_slots(self) -> list[Slot]:
            nodes = self.layer.find_all(batch_field) if batch_field else []
            return [self.slot(node) for node in nodes]

    @variant(Custom, when=lambda rule: not rule.layer.bottoms)
    class CustomData(Custom, DataRule):
        def __init__(self, layer: Layer, context: Context) -> None:
            super().__init__(layer, context)
            self.unknown = UnknownData(layer, context)
            self.prefetches = self.unknown.prefetches

        def set_up(self) -> list[Shape]:
            if batch_field and not self.batch_slots():
                self.say_batch_is_elsewhere(f"has no {batch_field}", ", so its batch cannot change")
            return super().set_up()

        def batch_slots(self) -> list[Slot]:
            return super().batch_slots() if batch_field else self.unknown.batch_slots()

    Custom.sound_in_place = as_flag("sound_in_place", sound_in_place)
    RULES[name] = Custom


def _shapes(name: str, what: str, given: Any) -> list[Shape]:
    """In Python's own integers, since NumPy's overflow without an error."""
    with suppress(TypeError, ValueError, OverflowError):
        written = [tuple(shape) for shape in (() if given is None else given)]
        if written == (shapes := [tuple(map(int, shape)) for shape in written]):
            return shapes
    raise OptionError(
        f"the rule for {name} must give `{what}` as a list of shapes in whole numbers, as in "
        f"[(8, 3)], not {given!r}"
    )


def _bytes(name: str, given: Any) -> int:
    is_finite = isinstance(given, Real) and isfinite(given)
    size = ceil(given) if is_finite else 0 if given is None else given
    return parse_size(size, f"the scratch_bytes of the rule for {name}")
