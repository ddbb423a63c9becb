"""Layers that broadcast a second blob, learned or given, over the first."""

from __future__ import annotations

from math import prod
from typing import Any, ClassVar, Sequence

from protofit.layers.blob import show, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Dependence, Samples
from protofit.layers.rule import Flow, Rule, rule
from protofit.model import Shape


class Broadcast(Rule):
    bottom_range = (1, 2)
    has_weights = sound_in_place = True

    block: ClassVar[str]

    @property
    def settings(self) -> Any:
        return getattr(self.param, self.block)

    def set_up_operand(self) -> Shape:
        """Split the first bottom into `outer`, the operand's axes, and `inner`."""
        settings, shape = self.settings, self.shape
        if len(self.bottom) == 2:
            operand = self.bottom[1].shape
            first = self.axis(settings.axis) if operand else 0
            if shape[first : first + len(operand)] != operand:
                self.reject(f"cannot line up {show(operand)} at axis {first}")
        else:
            first, axes = self.axis(settings.axis), settings.num_axes
            last = len(shape) if axes == -1 else first + axes
            if not first <= last <= len(shape):
                self.reject(f"cannot span {axes} axes from axis {first}")
            operand = shape[first:last]
            first = first if operand else 0
            self.add_weights(operand)
        self.outer, self.inner = prod(shape[:first]), prod(shape[first + len(operand) :])
        return operand

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        samples, first = bottoms[0], self.known_axis(self.settings.axis)
        if first is None:
            return Flow([samples], NO_RULE)
        if len(bottoms) == 1:
            mixes = bool(samples and self.settings.num_axes and samples.axis >= first)
        elif operand := bottoms[1]:
            laid = first + operand.axis, operand.pattern
            mixes = not samples or laid != (samples.axis, samples.pattern)
        else:
            mixes = False
        return Flow([samples], MIXES_SAMPLES if mixes else None)

    def meets_at(self, place: int) -> int:
        return (self.known_axis(self.settings.axis) or 0) if place else 0

    def rereads_top(self) -> bool:
        return False

    @property
    def operand_needs_gradient(self) -> bool:
        return self.propagates[1] if len(self.bottom) == 2 else self.learns[0]


@rule("Bias")
class Bias(Broadcast):
    block = "bias_param"

    def set_up(self) -> list[Shape]:
        self.set_up_operand()
        return [self.shape]

    def backward(self) -> None:
        super().backward()
        if self.operand_needs_gradient:
            self.scratch(self.inner)  # Ones, to sum with.


@rule("Scale")
class Scale(Broadcast):
    block = "scale_param"

    def set_up(self) -> list[Shape]:
        self.operand = self.set_up_operand()
        if self.param.scale_param.bias_term:
            self.add_weights(self.operand)
        return [self.shape]

    def forward(self) -> None:
        super().forward()
        if self.in_place:
            self.scratch(self.count)  # The input, kept for the backward pass.

    def backward(self) -> None:
        super().backward()
        if self.param.scale_param.bias_term and self.learns[-1]:
            self.scratch(self.inner)
        if self.operand_needs_gradient and prod(self.operand) != self.count:
            touch(self.bottom[0].diff)  # Borrowed for the products.
            self.scratch(max(self.outer, self.inner))
            if self.outer > 1 and self.inner > 1:
                self.scratch(self.count // self.inner)

    def dependence(self) -> Dependence | None:
        forced = self.context.net.definition.param.force_backward
        if len(self.bottom) == 2 or not (self.multipliers(0)[0] or forced):
            return None
        reason = "overwrites its gradient at a batch of 1 instead of adding to it (a bug in Caffe)"
        return Dependence(
            "approximate",
            "scale_batch_1",
            reason,
            least_batch=2,
            only_below_least=True,
            per_pass=True,
        )
