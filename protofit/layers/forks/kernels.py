"""Convolution and pooling over time as well, as in C3D, and pooling that rounds in other ways."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Convolution, Deconvolution, Window
from protofit.layers.dependence import LAST_PASS, Dependence
from protofit.layers.forks.base import ForkRule, has_field
from protofit.layers.inputs import Input
from protofit.layers.pooling import Pooling
from protofit.layers.rule import Context, Rule, Sizes, rule, variant
from protofit.model import Shape
from protofit.model.forks import INTEL
from protofit.text import Edit, Node

C3D = "facebookarchive/C3D"
VIDEO_CAFFE = "chuckcho/video-caffe"
CUDNN_3D = "faustomilletari/3D-Caffe"


class C3d(ForkRule):
    """Version 1.0 has its settings in the stock block, and 1.1 in one with `3d` in its name."""

    fork = C3D

    def path(self, name: str) -> str:
        stock = self.block.replace("3d", "")
        return f"{self.block if self.layer.find(self.block) else stock}.{name}"

    def windows_in_time_and_space(self) -> list[Window]:
        self.require(len(self.shape) == 5, "needs five axes")
        in_time = Window(
            self.positive("kernel_depth"),
            self.positive("temporal_stride", 1),
            self.integer("temporal_pad"),
        )
        in_space = Window(
            self.positive("kernel_size"), self.positive("stride", 1), self.integer("pad")
        )
        self.require(min(in_time.pad, in_space.pad) >= 0, "has a negative pad")
        return [in_time, in_space, in_space]


@rule("Convolution3D")
class Convolution3d(C3d):
    block = "convolution3d_param"
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        windows, outputs = self.windows_in_time_and_space(), self.positive("num_output")
        kernel = tuple(window.kernel for window in windows)
        self.volume = self.slide(windows)
        self.require(
            min(self.volume) > 0,
            f"would have an output of {show(self.volume)} from its {show(kernel)} kernel",
        )
        filters, depth, positions = self.filter_layout(outputs)
        self.add_weights((filters, depth, *kernel))
        if self.flag("bias_term", True):
            self.add_weights((outputs,))
        self.columns = self.internal(depth * prod(kernel) * positions)  # For one clip.
        return [(self.shape[0], outputs, *self.volume)]

    def slide(self, windows: list[Window]) -> Shape:
        return tuple(map(Window.output, windows, self.shape[2:]))

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        return outputs, self.shape[1], prod(self.volume)

    def forward(self) -> None:
        super().forward()
        touch(self.columns.data)
        if len(self.weights) > 1:
            self.scratch(prod(self.volume))  # Ones, to spread the bias with.

    def backward(self) -> None:
        super().backward()
        touch(self.columns.diff)

    def dependence(self) -> Dependence | None:
        if not self.training or not any(self.multipliers(index)[0] for index in range(2)):
            return None
        return LAST_PASS._replace(training="changed")


@rule("Deconvolution3D")
class Deconvolution3d(Convolution3d):
    def slide(self, windows: list[Window]) -> Shape:
        return tuple(map(Window.reverse_output, windows, self.shape[2:]))

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        return self.shape[1], outputs, prod(self.shape[2:])


class WithoutIndex(Pooling):
    """Finds the maxima again in the backward pass."""

    top_range = (1, 1)

    def forward(self) -> None:
        Rule.forward(self)

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        return []


@rule("Pooling3D")
class Pooling3d(C3d, WithoutIndex):
    block = "pooling3d_param"

    def read_windows(self) -> list[Window]:
        return self.windows_in_time_and_space()

    def drops_empty_window(self) -> bool:
        return False

    def runs_on_cudnn(self) -> bool:
        return False


class PerAxis(ForkRule):
    """Its kernel, stride and pad are each one number, or one for each axis after the channels."""

    def windows_from(self, kernel: str, stride: str, pad: str) -> list[Window]:
        self.require(len(self.shape) > 2, "needs an axis after the channels")
        if self.flag("global_pooling"):
            return [Window(size, 1, 0) for size in self.shape[2:]]
        return list(map(Window, self._each(kernel, 0), self._each(stride, 1), self._each(pad, 0)))

    def _each(self, name: str, default: int) -> list[int]:
        axes, values = len(self.shape) - 2, self.layer.integers(self.path(name)) or [default]
        self.require(
            len(values) in (1, axes), f"has {len(values)} values of {name} for {axes} axes"
        )
        self.require(min(values) >= 0, f"has a negative {name}")
        return values if len(values) == axes else values * axes


def _is_a_volume(rule: Rule) -> bool:
    return bool(rule.bottom) and len(rule.shape) == 5


@variant(Pooling, when=_is_a_volume)
class VolumePooling(PerAxis, Pooling):
    """Intel's adds `_3d` to the fields' names. The OpenCL branch repeats the stock fields."""

    fork = INTEL
    block = "pooling_param"

    def read_windows(self) -> list[Window]:
        if not self.has("kernel_size_3d"):
            self.warn("needs_fork", "pools in 3D, which stock Caffe cannot")
        names = ("kernel_size", "stride", "pad")
        return self.windows_from(*(f"{it}_3d" if self.has(f"{it}_3d") else it for it in names))

    def runs_on_cudnn(self) -> bool:
        return False


@variant(Pooling, when=lambda rule: rule.context.fork == INTEL)
class IntelPooling(ForkRule, Pooling):
    fork = INTEL
    block = "pooling_param"

    def drops_empty_window(self) -> bool:
        return any(window.pad or window.kernel == 1 for window in self.windows)


@variant(Pooling, when=has_field("ceil_mode"))
class CeilModePooling(ForkRule, Pooling):
    fork = "BVLC/caffe pull request 3057"
    block = "pooling_param"

    def rounds_up(self) -> bool:
        return self.flag("ceil_mode")


def with_3d_cudnn(context: Context) -> Context:
    """For counting a net as if its build's cuDNN convolved in 3D."""
    return replace(context, cudnn=True, fork=CUDNN_3D)


def _has_3d_cudnn(rule: Rule) -> bool:
    return rule.context.fork == CUDNN_3D and _is_a_volume(rule)


@variant(Convolution, when=_has_3d_cudnn)
class VolumeConvolution(ForkRule, Convolution):
    """On cuDNN it needs no columns, which in 3D are most of a net's memory."""

    fork = CUDNN_3D

    def runs_on_cudnn(self) -> bool:
        return self.uses_cudnn() and all(window.dilation <= 1 for window in self.windows)

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        """Columns that are never used set no limit: this fork lets a blob pass INT_MAX."""
        filters, depth, positions = super().filter_layout(outputs)
        return filters, depth, 0 if self.runs_on_cudnn() else positions


@variant(Deconvolution, when=_has_3d_cudnn)
class VolumeDeconvolution(ForkRule, Deconvolution):
    fork = CUDNN_3D

    def runs_on_cudnn(self) -> bool:
        return False


class Nd(PerAxis):
    """video-caffe's layers exist for cuDNN alone."""

    fork = VIDEO_CAFFE
    engine_block = ""

    def read_windows(self) -> list[Window]:
        return self.windows_from("kernel_shape.dim", "stride_shape.dim", "pad_shape.dim")

    def runs_on_cudnn(self) -> bool:
        return True


@rule("NdConvolution")
class NdConvolution(Nd, VolumeConvolution):
    block = "convolution_param"

    def set_up(self) -> list[Shape]:
        return [(*top[:2], *(side for side in top[2:] if side > 1)) for top in super().set_up()]


@rule("NdPooling")
class NdPooling(Nd, WithoutIndex):
    block = "pooling_param"


def _input_dims(rule: Rule) -> list[Node]:
    """The net's own `input_dim` fields, if this layer stands for them."""
    net = rule.context.net.definition
    first = net.find("input") if rule.layer.name == "input" else None
    return net.find_all("input_dim") if first and first.start == rule.layer.node.start else []


@variant(Input, when=lambda rule: len(_input_dims(rule)) == 5 * len(rule.layer.tops))
class ClipInput(ForkRule, Input):
    """C3D 1.0 takes five `input_dim` for each input, where stock Caffe takes four."""

    fork = C3D

    def written_shapes(self) -> list[list[Node]]:
        dims = _input_dims(self)
        return [dims[first : first + 5] for first in range(0, len(dims), 5)]
