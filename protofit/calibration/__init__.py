"""Measures what a card and a Caffe cost beyond the buffers."""

from protofit.calibration.bench import SIZES
from protofit.calibration.calibrating import Calibration, calibrate

__all__ = ["SIZES", "Calibration", "calibrate"]
