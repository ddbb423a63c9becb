"""Layers that work on each value by itself."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import touch
from protofit.layers.rule import Rule, rule
from protofit.model import Shape


@rule("BNLL", "Clip", "ELU", "Exp", "Threshold")
class Neuron(Rule):
    elementwise = sound_in_place = True


@rule("Log", "Power")
class Formula(Neuron):
    def spoils_gradient(self) -> bool:
        return self.in_place  # It writes its derivative over the top's gradient.


@rule("AbsVal")
class AbsVal(Neuron):
    in_place_allowed = False


@rule("ReLU", "Sigmoid", "TanH")
class Activation(Neuron):
    def set_up(self) -> list[Shape]:
        self.engine_block = f"{self.layer.type.lower()}_param"
        self.handles = int(self.uses_cudnn())
        return [self.shape]


@rule("Dropout")
class Dropout(Neuron):
    def forward(self) -> None:
        super().forward()
        if self.training:
            self.scratch(self.count)  # The mask.

    def rereads_top(self) -> bool:
        return False


@rule("Swish")
class Swish(Neuron):
    def forward(self) -> None:
        super().forward()
        self.scratch(self.count)  # The sigmoid's input.
        forward_inner_sigmoid(self)


def forward_inner_sigmoid(owner: Rule) -> None:
    """It is built from its owner's settings, so a written loss_weight touches its gradient too."""
    owner.scratch(owner.count)
    if any(owner.layer.loss_weights):
        owner.scratch(owner.count)


@rule("PReLU")
class PReLU(Rule):
    has_weights = sound_in_place = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) >= 2, "needs at least two axes")
        self.add_weights(() if self.param.prelu_param.channel_shared else self.shape[1:2])
        return [self.shape]

    def forward(self) -> None:
        super().forward()
        if self.in_place:
            self.scratch(self.count)  # The input, kept for the backward pass.

    def backward(self) -> None:
        super().backward()
        touch(self.top[0].diff)
        if self.learns[0]:
            sample = prod(self.shape[1:])
            self.scratch(sample, sample)  # The slopes' gradient before summing, and ones.
