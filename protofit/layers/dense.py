"""Layers that are a table of weights."""

from __future__ import annotations

from math import prod

from protofit.layers.blob import touch
from protofit.layers.dependence import LAST_PASS, Dependence
from protofit.layers.rule import Rule, rule
from protofit.model import Shape


@rule("InnerProduct")
class InnerProduct(Rule):
    axis_field = "inner_product_param.axis"
    filler_block = "inner_product_param"

    def set_up(self) -> list[Shape]:
        settings = self.param.inner_product_param
        axis, outputs = self.axis(settings.axis), settings.num_output
        self.require(outputs > 0, "needs a num_output")
        inputs = prod(self.shape[axis:])
        self.add_weights((inputs, outputs) if settings.transpose else (outputs, inputs))
        if settings.bias_term:
            self.add_weights((outputs,))
        self.ones = self.internal(prod(self.shape[:axis]) if settings.bias_term else 0)
        return [(*self.shape[:axis], outputs)]

    def forward(self) -> None:
        super().forward()
        if self.ones.count > 1:
            touch(self.ones.data)

    def backward(self) -> None:
        super().backward()
        if any(self.learns[1:]):
            touch(self.ones.data)

    def rereads_top(self) -> bool:
        return self.in_place  # It reads its bottom.


@rule("Embed")
class Embed(Rule):
    filler_block = "embed_param"
    elementwise = True

    def set_up(self) -> list[Shape]:
        settings = self.param.embed_param
        self.require(
            settings.num_output and settings.input_dim, "needs a num_output and an input_dim"
        )
        self.add_weights((settings.input_dim, settings.num_output))
        if settings.bias_term:
            self.add_weights((settings.num_output,))
        return [(*self.shape, settings.num_output)]

    def forward(self) -> None:
        super().forward()
        if len(self.weights) > 1:
            self.scratch(self.count)  # Ones, to spread the bias with.

    def backward(self) -> None:
        touch(self.top[0].diff)


@rule("Parameter")
class Parameter(Rule):
    bottom_range = (0, 0)

    def set_up(self) -> list[Shape]:
        shape = tuple(self.param.parameter_param.shape.dim)
        self.add_weights(shape)
        return [shape]

    def forward(self) -> None:
        self.top[0].data, self.top[0].diff = self.weights[0].data, self.weights[0].diff

    def backward(self) -> None:
        pass

    def dependence(self) -> Dependence | None:
        is_learned = self.multipliers(0)[0] or self.context.net.definition.param.force_backward
        return LAST_PASS._replace(code="parameter_layer") if is_learned else None
