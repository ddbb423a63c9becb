"""Measures what a card and a Caffe cost beyond the buffers."""

from protofit.tools.calibrate.bench import SIZES
from protofit.tools.calibrate.calibrating import Calibration, calibrate
