"""Pooling, alone and in a pyramid."""

from __future__ import annotations

from functools import partial
from itertools import chain
from math import prod
from typing import Mapping

from protofit.layers.blob import show, touch
from protofit.layers.convolution import Sliding, Window
from protofit.layers.rule import Rule, Sizes, rule
from protofit.model import Shape
from protofit.text import Edit, Remove

_MAX, _AVE, _STOCHASTIC = range(3)
_GEOMETRY = ("kernel_size", "kernel_h", "kernel_w", "stride", "stride_h", "stride_w")


def pooled(size: int, window: Window, *, round_up: bool, padded: bool) -> int:
    room = size + 2 * window.pad - window.kernel
    output = (-(-room // window.stride) if round_up else room // window.stride) + 1
    starts_in_padding = (output - 1) * window.stride >= size + window.pad
    return output - 1 if padded and starts_in_padding else output


def has_index(method: int, training: bool) -> bool:
    return method == _MAX or (method == _STOCHASTIC and training)


@rule("Pooling")
class Pooling(Sliding):
    top_range = (1, 2)
    engine_block = "pooling_param"

    def set_up(self) -> list[Shape]:
        self.set_up_map(channel_axis=1)
        self.require(
            all(w.pad < w.kernel for w in self.windows), "needs a pad smaller than its kernel"
        )
        self.handles = int(self.runs_on_cudnn())
        return [self.shape[:2] + self.output_map] * len(self.top)

    def slide(self) -> Shape:
        rounded = partial(pooled, round_up=self.rounds_up(), padded=self.drops_empty_window())
        return tuple(map(rounded, self.map, self.windows))

    def read_windows(self) -> list[Window]:
        self.require(len(self.shape) == 4, "needs four axes")
        windows = [self._window("h"), self._window("w")]
        if not self.param.pooling_param.global_pooling:
            return windows
        self.require(
            all(window[:3] == (0, 1, 0) for window in windows),
            "is global, so it takes no kernel, stride or pad",
        )
        return [Window(size, 1, 0) for size in self.map]

    def _window(self, side: str) -> Window:
        settings = self.param.pooling_param
        names = {f"kernel_{side}": "kernel_size", f"stride_{side}": "stride", f"pad_{side}": "pad"}
        written = (own if settings.HasField(own) else both for own, both in names.items())
        return Window(*(getattr(settings, name) for name in written))

    def rounds_up(self) -> bool:
        return not self.param.pooling_param.round_mode

    def drops_empty_window(self) -> bool:
        """Whether a last window that would start beyond the map is left out."""
        return any(window.pad for window in self.windows)

    def runs_on_cudnn(self) -> bool:
        settings = self.param.pooling_param
        return self.uses_cudnn() and settings.pool == _AVE and len(self.top) == 1

    def forward(self) -> None:
        super().forward()
        if len(self.top) == 1 and has_index(self.param.pooling_param.pool, self.training):
            self.scratch(self.top[0].count)

    def backward(self) -> None:
        if self.propagates[0]:
            touch(self.top[0].diff, self.bottom[0].diff)

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        settings = self.param.pooling_param
        if settings.pool != _AVE or settings.global_pooling or any(w.pad for w in self.windows):
            return []
        if len(self.map) != 2 or all(old == new for old, new in sizes.items()):
            return []
        if self._is_for_the_whole_map(bottom[2:]):
            return (
                self._with_bins(bottom[2:])
                if self.layer.dialect == "V0"
                else self._with_geometry({"global_pooling": True})
            )
        tiles = all(
            window.kernel == window.stride == self._kernel_for(size, bins)
            for window, size, bins in zip(self.windows, self.map, self.output_map)
        )
        follows = tiles and bottom[2:] != self.map and self._in_pyramid()
        return self._with_bins(bottom[2:]) if follows else []

    def _is_for_the_whole_map(self, new_map: Shape) -> bool:
        """A window that slides covers a small map by chance, and stays while it gives an output."""
        covers = all(window.kernel >= size for window, size in zip(self.windows, self.map))
        slides = all(
            1 < window.stride < window.kernel
            and pooled(size, window, round_up=self.rounds_up(), padded=False) > 0
            for window, size in zip(self.windows, new_map)
        )
        return covers and not slides

    def _in_pyramid(self) -> bool:
        pools = (
            layer
            for layer in self.context.net.layers
            if layer.type == "Pooling" and layer.param.pooling_param.pool == _AVE
        )
        return sum(layer.bottoms == self.layer.bottoms for layer in pools) > 1

    def _kernel_for(self, size: int, bins: int) -> int | None:
        """The kernel and stride that cut a side into so many bins, with this layer's rounding."""
        round_up = self.rounds_up()
        kernel = max(-(-size // bins) if round_up else size // bins, 1)
        cut = pooled(size, Window(kernel, kernel, 0), round_up=round_up, padded=False)
        return kernel if cut == bins else None

    def _with_geometry(self, fields: Mapping[str, int]) -> list[Edit]:
        geometry = [
            node for name in _GEOMETRY for node in self.layer.find_all(f"pooling_param.{name}")
        ]
        added = (
            self.layer.assign(f"pooling_param.{name}", value, after=geometry[0].name)
            for name, value in fields.items()
        )
        return [*map(Remove, geometry), *chain.from_iterable(added)]

    def _with_bins(self, new_map: Shape) -> list[Edit]:
        """Keep the number of bins, which the layers that follow count on."""
        height, width = map(self._kernel_for, new_map, self.output_map)
        if not (height and width):
            self.reject(f"cannot cut a {show(new_map)} map into its {show(self.output_map)} bins")
        square = self.layer.find("pooling_param.kernel_size") or self.layer.find(
            "pooling_param.stride"
        )
        if height != width and square:
            sides = {"kernel_h": height, "kernel_w": width, "stride_h": height, "stride_w": width}
            return self._with_geometry(sides)
        if height == width and not square:
            return self._with_geometry({"kernel_size": height, "stride": height})
        return [
            edit
            for name in _GEOMETRY
            for node in self.layer.find_all(f"pooling_param.{name}")
            for edit in self.layer.replace(node, width if name.endswith("_w") else height)
        ]


@rule("SPP")
class SpatialPyramid(Rule):
    def set_up(self) -> list[Shape]:
        height = self.param.spp_param.pyramid_height
        self.require(len(self.shape) == 4, "needs four axes")
        self.require(0 < height < 32, "needs a pyramid_height from 1 to 31")
        batch, channels = self.shape[:2]
        bins = [
            prod(self._bins(size, 2**level) for size in self.shape[2:]) for level in range(height)
        ]
        self.levels = [batch * channels * each for each in bins]
        return [(batch, channels, 1, 1) if height == 1 else (batch, channels * sum(bins))]

    def _bins(self, size: int, wanted: int) -> int:
        kernel = -(-size // wanted)
        pad = (kernel * wanted - size + 1) // 2
        self.require(pad < kernel, f"cannot cut a side of {size} into {wanted} bins")
        return pooled(size, Window(kernel, kernel, pad), round_up=True, padded=pad > 0)

    def forward(self) -> None:
        super().forward()
        if len(self.levels) > 1:
            self.scratch(*self.levels)
        # Its inner pools are never told the phase.
        if has_index(self.param.spp_param.pool, training=True):
            self.scratch(*self.levels)

    def backward(self) -> None:
        super().backward()
        if self.propagates[0] and len(self.levels) > 1:
            self.scratch(*self.levels, *[self.count] * len(self.levels))
