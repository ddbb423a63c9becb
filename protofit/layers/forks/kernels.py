"""Convolution and pooling over time as well, as in C3D, and pooling that rounds in other ways."""

from __future__ import annotations

from protofit.layers.blob import touch
from protofit.layers.convolution import Convolution, Deconvolution, Window
from protofit.layers.dependence import LAST_PASS, Dependence
from protofit.layers.forks.base import ForkRule, has_field
from protofit.layers.inputs import Input
from protofit.layers.pooling import Pooling
from protofit.layers.rule import Rule, Sizes, rule, variant
from protofit.model import Shape
from protofit.model.forks import INTEL
from protofit.text import Edit, Node

C3D = "facebookarchive/C3D"
VIDEO_CAFFE = "chuckcho/video-caffe"
CUDNN_3D = "faustomilletari/3D-Caffe"


class C3d(ForkRule):
    """Version 1.0 has its settings in the stock block, and 1.1 in one with `3d` in its name."""

    read_from = C3D

    def path(self, name: str) -> str:
        stock = self.block.replace("3d", "")
        return f"{self.block if self.layer.find(self.block) else stock}.{name}"

    def read_windows(self) -> list[Window]:
        self.require(len(self.shape) == 5, "needs five axes")
        in_time = Window(
            self.positive("kernel_depth"),
            self.positive("temporal_stride", 1),
            self.integer("temporal_pad"),
        )
        in_space = Window(
            self.positive("kernel_size"), self.positive("stride", 1), self.integer("pad")
        )
        return [in_time, in_space, in_space]

    def runs_on_cudnn(self) -> bool:
        return False


@rule("Convolution3D")
class Convolution3d(C3d, Convolution):
    block = "convolution3d_param"
    filler_block = ""  # Either of two.
    backward_ignores_propagate = has_weights = True

    def read_filters(self) -> tuple[int, int, bool]:
        return self.positive("num_output"), 1, self.flag("bias_term", True)

    def forward(self) -> None:
        super().forward()
        touch(self.columns.data)

    def backward(self) -> None:
        super().backward()
        touch(self.columns.diff)

    def dependence(self) -> Dependence | None:
        if not self.training or not any(self.multipliers(index)[0] for index in range(2)):
            return None
        return LAST_PASS._replace(training="changed")


@rule("Deconvolution3D")
class Deconvolution3d(Convolution3d, Deconvolution):
    pass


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

    def drops_empty_window(self) -> bool:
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

    read_from = INTEL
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
    read_from = INTEL
    block = "pooling_param"

    def drops_empty_window(self) -> bool:
        return any(window.pad or window.kernel == 1 for window in self.windows)


@variant(Pooling, when=has_field("ceil_mode"))
class CeilModePooling(ForkRule, Pooling):
    read_from = "BVLC/caffe pull request 3057"
    block = "pooling_param"

    def rounds_up(self) -> bool:
        return self.flag("ceil_mode")


def _has_3d_cudnn(rule: Rule) -> bool:
    return rule.context.fork == CUDNN_3D and _is_a_volume(rule)


@variant(Convolution, when=_has_3d_cudnn)
class VolumeConvolution(ForkRule, Convolution):
    """On cuDNN it needs no columns, which in 3D are most of a net's memory."""

    read_from = CUDNN_3D

    def runs_on_cudnn(self) -> bool:
        return self.uses_cudnn() and all(window.dilation <= 1 for window in self.windows)

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        """Columns that are never used set no limit: this fork lets a blob pass INT_MAX."""
        filters, depth, positions = super().filter_layout(outputs)
        return filters, depth, 0 if self.runs_on_cudnn() else positions


class Nd(PerAxis):
    """video-caffe's layers exist for cuDNN alone."""

    read_from = VIDEO_CAFFE
    engine_block = ""

    def read_windows(self) -> list[Window]:
        return self.windows_from("kernel_shape.dim", "stride_shape.dim", "pad_shape.dim")

    def runs_on_cudnn(self) -> bool:
        self.warn("needs_fork", "runs only in a build with cuDNN", build="caffe")
        return True


@rule("NdConvolution")
class NdConvolution(Nd, VolumeConvolution):
    block = "convolution_param"
    forward, backward = Rule.forward, Rule.backward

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

    read_from = C3D

    def written_shapes(self) -> list[list[Node]]:
        dims = _input_dims(self)
        return [dims[first : first + 5] for first in range(0, len(dims), 5)]
