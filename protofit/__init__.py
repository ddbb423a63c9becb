"""Make a Caffe model fit a GPU, and keep its training the same."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from protofit.edit import Settings, Step
    from protofit.edit.prototxt import Prototxt, read
    from protofit.errors import (
        CaffeError,
        EditError,
        FileError,
        GpuError,
        Location,
        NetError,
        OptionError,
        ParseError,
        ProtofitError,
    )
    from protofit.files import Change, Written, load
    from protofit.layers import LayerNeeds, register_layer
    from protofit.machine import Gpu, GpuProcess, gpus
    from protofit.memory import Estimate, LayerEstimate, NetEstimate, Profile
    from protofit.model import File, Layer, Model
    from protofit.notices import Notice
    from protofit.plan import Plan, estimate, fit, set_values
    from protofit.plan.checking import check, check_command
    from protofit.run import Trial
    from protofit.text import Word
    from protofit.tools.calibrate import Calibration, calibrate
    from protofit.tools.diagnose import Diagnosis
    from protofit.tools.diagnose import diagnose as diagnose_log
    from protofit.tools.hdf5 import Part, Split, split_hdf5
    from protofit.tools.plot import plot
    from protofit.tools.train import Progress, Score, TrainingRun
    from protofit.tools.train import train as run_training

    set = set_values  # Not in __all__, where a star import would hide the built-in.
else:
    # A package is imported when one of its names is first used, so a command loads only its own.
    _PACKAGES = {
        "tools.calibrate": "Calibration calibrate",
        "tools.diagnose": "Diagnosis diagnose_log",
        "edit": "Settings Step",
        "edit.prototxt": "Prototxt read",
        "errors": "CaffeError EditError FileError GpuError Location NetError OptionError "
        "ParseError ProtofitError",
        "tools.hdf5": "Part Split split_hdf5",
        "layers": "LayerNeeds register_layer",
        "machine": "Gpu GpuProcess gpus",
        "memory": "Estimate LayerEstimate NetEstimate Profile",
        "files": "Change Written load",
        "model": "File Layer Model",
        "notices": "Notice",
        "tools.plot": "plot",
        "plan": "Plan estimate fit set set_values",
        "plan.checking": "check check_command",
        "run": "Trial",
        "text": "Word",
        "tools.train": "Progress Score TrainingRun run_training",
    }
    _RENAMED = {"diagnose_log": "diagnose", "run_training": "train", "set": "set_values"}

    def __getattr__(name: str) -> object:
        for package, names in _PACKAGES.items():
            if name in names.split():
                module = import_module(f"protofit.{package}")
                return getattr(module, _RENAMED.get(name, name))
        raise AttributeError(f"module 'protofit' has no attribute {name!r}")

    def __dir__() -> "list[str]":
        return [*globals(), *__all__, "set"]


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
    "Step",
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
