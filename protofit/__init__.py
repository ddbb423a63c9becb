"""Make a Caffe model fit a GPU, and keep its training the same."""

from importlib import import_module
from typing import TYPE_CHECKING

from protofit.edit import Prototxt, Settings, read
from protofit.errors import (
    CaffeError,
    EditError,
    FileError,
    GpuError,
    Location,
    NetError,
    Notice,
    OptionError,
    ParseError,
    ProtofitError,
)
from protofit.layers import LayerNeeds, register_layer
from protofit.machine import Gpu, GpuProcess, gpus
from protofit.memory import Estimate, LayerEstimate, NetEstimate, Profile
from protofit.model import Change, File, Layer, Model, Written, load
from protofit.plan import Plan, estimate, fit, set_values
from protofit.text import Word

if TYPE_CHECKING:
    from protofit.diagnose import Diagnosis
    from protofit.diagnose import diagnose as diagnose_log
    from protofit.hdf5 import Part, Split, split_hdf5
    from protofit.picture import plot
    from protofit.run import Trial, check, check_command
    from protofit.run.calibration import Calibration, calibrate
    from protofit.train import Progress, Score, TrainingRun
    from protofit.train import train as run_training
else:
    # The jobs that fitting never needs are imported on first use.
    _LATER = {
        "Calibration": ("run.calibration", "Calibration"),
        "calibrate": ("run.calibration", "calibrate"),
        "Diagnosis": ("diagnose", "Diagnosis"),
        "diagnose_log": ("diagnose", "diagnose"),
        "plot": ("picture", "plot"),
        "Part": ("hdf5", "Part"),
        "Split": ("hdf5", "Split"),
        "split_hdf5": ("hdf5", "split_hdf5"),
        "Trial": ("run", "Trial"),
        "check": ("run", "check"),
        "check_command": ("run", "check_command"),
        "Progress": ("train", "Progress"),
        "Score": ("train", "Score"),
        "TrainingRun": ("train", "TrainingRun"),
        "run_training": ("train", "train"),
    }

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'protofit' has no attribute {name!r}")
        package, attribute = _LATER[name]
        return getattr(import_module(f"protofit.{package}"), attribute)


set = set_values  # Not in __all__, where a star import would hide the built-in.

__all__ = [
    "CaffeError",
    "Calibration",
    "Change",
    "Diagnosis",
    "EditError",
    "Estimate",
    "File",
    "FileError",
    "Gpu",
    "GpuError",
    "GpuProcess",
    "Layer",
    "LayerEstimate",
    "LayerNeeds",
    "Location",
    "Model",
    "NetError",
    "NetEstimate",
    "Notice",
    "OptionError",
    "ParseError",
    "Part",
    "Plan",
    "Profile",
    "Progress",
    "ProtofitError",
    "Prototxt",
    "Score",
    "Settings",
    "Split",
    "TrainingRun",
    "Trial",
    "Word",
    "Written",
    "calibrate",
    "check",
    "check_command",
    "diagnose_log",
    "estimate",
    "fit",
    "gpus",
    "load",
    "plot",
    "read",
    "register_layer",
    "run_training",
    "split_hdf5",
]
