"""What is said of the cards, the Caffe and the profile, and why a test-run was not made."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from protofit.errors import GpuError, Notice
from protofit.sizes import format_size

NOT_TRIED = "no test-run was made"
NO_CAFFE = "no Caffe was found"
NO_GPU = "no GPU was found"
NEEDS_ITS_SCRIPT = "only its own script can run this model"
STAND_IN_SIZE = "the input's size is only a stand-in"
UNWRITABLE_SHAPE = "--data-shape does not match the shapes that the input has in the file"

DESKTOP_NOT_COUNTED = Notice(
    "desktop_not_counted",
    "--memory does not count what a desktop or another program already holds on the card; "
    "--headroom keeps room for that",
)
GPU_ORDER = Notice(
    "gpu_order",
    "the cards differ and CUDA could not be asked for its order, so they are numbered by their "
    "slots; set CUDA_DEVICE_ORDER=PCI_BUS_ID to make Caffe number them the same way",
)

_HOLDERS_SHOWN = 3
_CIRCUMSTANCES = {"driver": "the NVIDIA driver", "library": "Caffe's library"}


def cpu_only(caffe: Path) -> str:
    return f"{caffe} is a CPU-only build of Caffe"


def less_free(given: int, free: int, card: object, processes: Sequence[object]) -> Notice:
    holders = ", ".join(map(str, processes[:_HOLDERS_SHOWN]))
    return Notice(
        "less_free",
        f"--memory is {format_size(given)}, but only {format_size(free)} is free on {card}"
        f"{holders and f', which is in use by {holders}'}; leave --memory out to fit what is free",
    )


def unknown_gpu(error: GpuError) -> Notice:
    return Notice("unknown_gpu", str(error))


def calibration_dropped(changed: Sequence[str]) -> Notice:
    what = " and ".join(_CIRCUMSTANCES[each] for each in changed)
    return Notice(
        "calibration_dropped",
        f"{what} changed after `protofit calibrate`, so its result is no longer used; run it again",
    )
