"""Convolution and pooling over time as well: C3D's two versions, video-caffe and 3D-Caffe."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Convolution, Deconvolution, Window, Windowed
from protofit.layers.dependence import LAST_PASS, Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.inputs import Input
from protofit.layers.pooling import Pooling
from protofit.layers.rule import Context, Rule, Sizes, rule, variant
from protofit.model import Shape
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


class Nd(ForkRule):
    """video-caffe's layers exist for cuDNN alone."""

    fork = VIDEO_CAFFE
    engine_block = ""

    def windows_from_shapes(self) -> list[Window]:
        axes = len(self.shape) - 2
        kernel, stride, pad = (
            self.layer.integers(self.path(f"{name}_shape.dim")) or [default] * axes
            for name, default in (("kernel", 0), ("stride", 1), ("pad", 0))
        )
        self.require(
            len(kernel) == len(stride) == len(pad) == axes > 0,
            "needs one dim in its kernel_shape, stride_shape and pad_shape for each axis after "
            "the channels",
        )
        self.require(min(*kernel, *stride, *pad) >= 0, "has a negative dim")
        return list(map(Window, kernel, stride, pad))


@rule("NdConvolution")
class NdConvolution(Nd, Windowed):
    block = "convolution_param"

    def read_windows(self) -> list[Window]:
        return self.windows_from_shapes()

    def set_up(self) -> list[Shape]:
        self.set_up_windows()
        outputs, group = self.positive("num_output"), self.positive("group", 1)
        self.require(
            self.channels % group == 0 and outputs % group == 0,
            f"has a group of {group}, which must divide its inputs and outputs",
        )
        depth = self.channels // group
        self.add_weights((outputs, depth, *self.kernel))
        if self.flag("bias_term", True):
            self.add_weights((outputs,))
        self.set_up_cudnn(outputs, group)
        return [(self.shape[0], outputs, *(side for side in self.output_map if side > 1))]


@rule("NdPooling")
class NdPooling(Nd, WithoutIndex):
    block = "pooling_param"

    def read_windows(self) -> list[Window]:
        if self.flag("global_pooling") and len(self.shape) > 2:
            return [Window(size, 1, 0) for size in self.shape[2:]]
        return self.windows_from_shapes()

    def runs_on_cudnn(self) -> bool:
        return True


class _With3dCudnn(Context):
    pass


def with_3d_cudnn(context: Context) -> Context:
    """For counting a net as if its build's cuDNN convolved in 3D."""
    return _With3dCudnn(**vars(replace(context, cudnn=True, fork=None)))


def _has_3d_cudnn(rule: Rule) -> bool:
    able = isinstance(rule.context, _With3dCudnn) or rule.context.fork == CUDNN_3D
    return able and bool(rule.bottom) and len(rule.shape) == 5


@variant(Convolution, when=_has_3d_cudnn)
class VolumeConvolution(ForkRule, Convolution):
    """On cuDNN it needs no columns, which in 3D are most of a net's memory."""

    fork = CUDNN_3D

    def runs_on_cudnn(self) -> bool:
        return self.uses_cudnn() and all(window.dilation <= 1 for window in self.windows)

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        """This fork lets a blob pass INT_MAX, so columns that are never used set no limit."""
        filters, depth, positions = super().filter_layout(outputs)
        return filters, depth, 0 if self.runs_on_cudnn() else positions


@variant(Deconvolution, when=_has_3d_cudnn)
class VolumeDeconvolution(ForkRule, Deconvolution):
    fork = CUDNN_3D

    def runs_on_cudnn(self) -> bool:
        return False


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
