"""Pooling as Intel's Caffe and the OpenCL branch have it, in more than two dimensions too."""

from __future__ import annotations

from protofit.layers.convolution import Window
from protofit.layers.forks.base import ForkRule
from protofit.layers.pooling import Pooling
from protofit.layers.rule import Rule, variant
from protofit.model.forks import INTEL

_DEFAULTS = {"kernel_size": 0, "stride": 1, "pad": 0}


def _pools_a_volume(rule: Rule) -> bool:
    return len(rule.bottom) == 1 and len(rule.shape) == 5


@variant(Pooling, when=_pools_a_volume)
class VolumePooling(ForkRule, Pooling):
    """Intel's adds `_3d` to the fields' names. The OpenCL branch repeats the stock fields."""

    fork = INTEL
    block = "pooling_param"

    def read_windows(self) -> list[Window]:
        if not self.has("kernel_size_3d"):
            self.warn("needs_fork", "pools in 3D, which stock Caffe cannot")
        if self.flag("global_pooling"):
            return [Window(size, 1, 0) for size in self.shape[2:]]
        return list(map(Window, *(self._per_axis(name) for name in _DEFAULTS)))

    def _per_axis(self, name: str) -> list[int]:
        values = self.layer.integers(self.path(f"{name}_3d"))
        values = values or self.layer.integers(self.path(name)) or [_DEFAULTS[name]]
        self.require(len(values) in (1, 3), f"has {len(values)} values of {name} for 3 axes")
        self.require(min(values) >= 0, f"has a negative {name}")
        return values if len(values) == 3 else values * 3

    def runs_on_cudnn(self) -> bool:
        return False


@variant(Pooling, when=lambda rule: rule.context.fork == INTEL)
class IntelPooling(ForkRule, Pooling):
    fork = INTEL
    block = "pooling_param"

    def drops_empty_window(self) -> bool:
        return any(window.pad or window.kernel == 1 for window in self.windows)
