"""Moved to `cards`."""

from protofit.machine.cards import Gpu, GpuProcess, open_driver

__all__ = ["Gpu", "GpuProcess", "open_driver"]
