"""Convolution, its reverse, and the unrolling that both rest on."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from protofit.layers.blob import show
from protofit.layers.rule import MANY, Convolved, Rule, rule
from protofit.model import Shape

STREAMS_PER_GROUP = 3

_SIDES = {name: (f"{name}_h", f"{name}_w") for name in ("kernel", "stride", "pad")}


class Window(NamedTuple):
    """A kernel's geometry along one axis."""

    kernel: int
    stride: int
    pad: int
    dilation: int = 1

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def output(self, size: int) -> int:
        room = size + 2 * self.pad - self.extent
        return (abs(room) // self.stride) * (1 if room >= 0 else -1) + 1  # C divides towards zero.

    def reverse_output(self, size: int) -> int:
        return self.stride * (size - 1) + self.extent - 2 * self.pad


class Sliding(Rule):
    """A layer that slides a window over a map."""

    def read_windows(self) -> list[Window]:
        raise NotImplementedError

    def slide(self) -> Shape:
        return tuple(map(Window.output, self.windows, self.map))

    def set_up_map(self, channel_axis: int) -> None:
        self.map = self.shape[channel_axis + 1 :]
        self.windows = self.read_windows()
        self.kernel = tuple(window.kernel for window in self.windows)
        for window in self.windows:
            self.require(window.kernel and window.stride, "needs a kernel and a stride above zero")
        self.output_map = self.slide()
        if min(self.output_map, default=1) < 1:
            self.reject(
                f"would have an output of {show(self.output_map)} from its {show(self.kernel)} "
                "kernel"
            )


class Windowed(Sliding):
    """Its window is in `convolution_param`, and its map is every axis after the channels."""

    axis_field = "convolution_param.axis"

    def set_up_windows(self) -> None:
        self.channel_axis = self.axis(self.param.convolution_param.axis)
        self.channels = self.shape[self.channel_axis]
        self.set_up_map(self.channel_axis)

    def read_windows(self) -> list[Window]:
        settings = self.param.convolution_param
        kernel = self._per_axis(settings, "kernel", settings.kernel_size, 0)
        stride = self._per_axis(settings, "stride", settings.stride, 1)
        pad = self._per_axis(settings, "pad", settings.pad, 0)
        dilation = self._per_axis(settings, "dilation", settings.dilation, 1)
        return list(map(Window, kernel, stride, pad, dilation))

    def _per_axis(self, settings: Any, name: str, values: list[int], default: int) -> list[int]:
        axes, sides = len(self.map), _SIDES.get(name)
        if sides and (settings.HasField(sides[0]) or settings.HasField(sides[1])):
            if axes != 2 or values:
                self.reject(f"can have {' and '.join(sides)} only by themselves, on a 2D map")
            return [getattr(settings, side) for side in sides]
        if len(values) < 2:
            return [values[0] if values else default] * axes
        self.require(len(values) == axes, f"has {len(values)} values of {name} for {axes} axes")
        return list(values)

    def geometry(self, shape_rank: int) -> list[int]:
        """The N-dimensional kernels read two shapes and the window's four settings on the GPU."""
        is_any_rank = len(self.map) != 2 or self.param.convolution_param.force_nd_im2col
        return [shape_rank, shape_rank, *[len(self.map)] * 4] if is_any_rank else []


@rule("Im2col")
class Im2col(Windowed):
    backward_ignores_propagate = True

    def set_up(self) -> list[Shape]:
        self.set_up_windows()
        self.require(self.map, "needs an axis after the channels")
        return [
            (*self.shape[: self.channel_axis], self.channels * prod(self.kernel), *self.output_map)
        ]

    def forward(self) -> None:
        super().forward()
        self.scratch(*self.geometry(len(self.shape)))


@rule("Convolution")
class Convolution(Windowed):
    bottom_range = top_range = (1, MANY)
    engine_block = filler_block = "convolution_param"

    def set_up(self) -> list[Shape]:
        shape = self.shape
        self.require(len(self.bottom) == len(self.top), "needs one top for each bottom")
        for blob in self.bottom[1:]:
            self.require(blob.shape == shape, "needs bottoms of one shape")
        self.set_up_windows()
        outputs, group, has_bias = self.read_filters()
        self.require(outputs > 0, "needs a num_output")
        if group <= 0 or self.channels % group or outputs % group:
            self.reject(
                f"has a group of {group}, which must divide its {self.channels} inputs and "
                f"{outputs} outputs"
            )
        filters, depth, positions = self.filter_layout(outputs)
        self.add_weights((filters, depth // group, *self.kernel))
        if has_bias:
            self.add_weights((outputs,))
        self.columns = self.internal(depth * prod(self.kernel) * positions)  # For one sample.
        top = (*shape[: self.channel_axis], outputs, *self.output_map)
        if self.runs_on_cudnn():
            self.handles = STREAMS_PER_GROUP * group
            values = self.count + prod(top) + self.weights[0].count
            winograd = self.kernel == (3, 3) and all(it.stride == 1 for it in self.windows)
            pairs = self.channels * outputs // group**2 if winograd else 0
            self.convolved = Convolved(self.handles, values * self.widths[0] // group, pairs)
        return [top] * len(self.top)

    def read_filters(self) -> tuple[int, int, bool]:
        settings = self.param.convolution_param
        return settings.num_output, settings.group, settings.bias_term

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        """How many filters there are, the channels they read, and the places they are applied."""
        return outputs, self.channels, prod(self.output_map)

    def runs_on_cudnn(self) -> bool:
        if not self.uses_cudnn() or any(window.dilation > 1 for window in self.windows):
            return False
        if len(self.map) != 2:
            self.warn(
                "cudnn_2d_only",
                "is not 2D. Stock Caffe with cuDNN stops there unless the layer has "
                "`engine: CAFFE`, so it is counted without cuDNN",
                build="cudnn",
            )
        return len(self.map) == 2

    def forward(self) -> None:
        super().forward()
        if any(window[:3] != (1, 1, 0) for window in self.windows):  # Not pointwise.
            self.touch_on("caffe", self.columns.data)
            self.scratch_on("caffe", *self.geometry(len(self.map) + 1))
        if len(self.weights) > 1:
            self.scratch_on("caffe", prod(self.output_map))  # Ones, to spread the bias with.

    def backward(self) -> None:
        super().backward()
        if self.learns[0]:  # Fetched even if never written.
            self.touch_on("caffe", *(bottom.diff for bottom in self.bottom))
        if any(self.propagates):
            self.touch_on("caffe", self.columns.data)  # Likewise, for a pointwise kernel.

    def rereads_top(self) -> bool:
        return self.in_place  # It reads its bottom.


@rule("Deconvolution")
class Deconvolution(Convolution):
    usual_filler = "bilinear"

    def slide(self) -> Shape:
        return tuple(map(Window.reverse_output, self.windows, self.map))

    def filter_layout(self, outputs: int) -> tuple[int, int, int]:
        return self.channels, outputs, prod(self.map)

    def forward(self) -> None:
        super().forward()
        self.touch_on("caffe", self.columns.data)

    def backward(self) -> None:
        super().backward()
        self.touch_on("caffe", *(bottom.diff for bottom in self.bottom))
