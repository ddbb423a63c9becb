"""What is said of the cards, the Caffe and the profile, and why a test-run was not made."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Sequence

from protofit.errors import GpuError
from protofit.memory import PROFILES
from protofit.notices import Notice
from protofit.sizes import format_size

_HOLDERS_SHOWN = 3
_LONGEST_QUOTE = 200
_CIRCUMSTANCES = {"driver": "the NVIDIA driver", "library": "Caffe's library"}
_A_CAFFE = "a Python that has pycaffe, or a caffe binary"

# Why no test-run was made.

NOT_TRIED = "no test-run was made"
NO_CAFFE = "no Caffe was found"
NO_GPU = "no GPU was found"
NEEDS_ITS_SCRIPT = "only its own script can run this model"
STAND_IN_SIZE = "the input's size is only a stand-in"
UNWRITABLE_SHAPE = "--data-shape does not match the shapes that the input has in the file"


def cpu_only(caffe: Path) -> str:
    return f"{caffe} is a CPU-only build of Caffe"


# The cards.

NO_OPEN_CARD = "the NVIDIA driver reports no card that this user may open"
BY_THE_SOLVER, BY_DEFAULT = "the solver's device_id", "the default"  # What names a card.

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


def no_driver(reason: object) -> str:
    return f"no working NVIDIA driver was found ({reason})"


def needs_a_card(error: GpuError, to_run: bool) -> str:
    if to_run:
        return f"{error}; to run on the CPU, give --device cpu"
    return f"{error}; give the card's size with --memory, as in 2GiB"


def no_such_card(origin: str, number: int, usable: Iterable[object], hides_some: bool) -> str:
    return (
        f"{origin} names GPU {number}, which is not here; choose with --gpu among: "
        f"{', '.join(map(str, usable)) or 'none'}"
        f"{' (CUDA_VISIBLE_DEVICES hides the rest)' * hides_some}"
    )


def unknown_gpu(error: GpuError) -> Notice:
    return Notice("unknown_gpu", str(error))


def free_not_known(card: object) -> str:
    return f"the driver does not say what is free on {card}; give --memory SIZE"


def less_free(given: int, free: int, card: object, processes: Sequence[object]) -> Notice:
    holders = ", ".join(map(str, processes[:_HOLDERS_SHOWN]))
    return Notice(
        "less_free",
        f"--memory is {format_size(given)}, but only {format_size(free)} is free on {card}"
        f"{holders and f', which is in use by {holders}'}; leave --memory out to fit what is free",
    )


# The Caffe.

NEEDS_A_CAFFE = f"{NO_CAFFE}; name {_A_CAFFE}, with --caffe or PROTOFIT_CAFFE"
MISSING = "does not exist"
EMPTY_FOLDER = "is a folder with no Caffe in it"
NO_PROGRAM = "is not a program"


def names_no_caffe(origin: str, written: str, problem: str) -> str:
    return f"{origin} names {written!r}, which {problem}; give {_A_CAFFE}"


def is_not_caffe(program: Path, is_python: bool, last_line: str) -> str:
    problem = "cannot import caffe" if is_python else "does not answer as Caffe does"
    said = last_line and f" ({last_line.strip()[:_LONGEST_QUOTE]})"
    return f"{program} {problem}{said}; give --caffe {_A_CAFFE}"


def needs_a_gpu_build(obstacle: str) -> str:
    return f"{obstacle}; give --caffe a GPU build, or run on the CPU with --device cpu"


def no_answer(program: str, seconds: float) -> str:
    return f"{program} gave no answer in {seconds} s; is it Caffe?"


def cannot_start(program: str, error: OSError) -> str:
    return f"cannot start {program}: {error.strerror}"


# The profile. Its file `is_kept` if `calibrate` left it, and else was named by the user.

NO_JSON = "it is not valid JSON"
NO_FORMAT = "it has no `format` number"


def bad_value(key: str) -> str:
    return f"`{key}` is missing, or has an impossible value"


def damaged_profile(path: Path, why: str, is_kept: bool) -> str:
    return f"the profile {path} is damaged: {why}; {_another_profile(is_kept)}"


def newer_profile(path: Path, version: int, newest: int, is_kept: bool) -> str:
    return (
        f"the profile {path} has format {version}, and this protofit reads up to {newest}; "
        f"upgrade protofit, or {_another_profile(is_kept)}"
    )


def _another_profile(is_kept: bool) -> str:
    if is_kept:
        return "delete it, or run `protofit calibrate` again"
    return "give --profile another file"


def unreadable_profile(path: Path, error: OSError) -> str:
    return f"cannot read the profile {path}: {error.strerror}"


def impossible_profile(field: str) -> str:
    return f"the profile's `{field}` has an impossible value"


def no_such_profile(name: str) -> str:
    return (
        f"--profile is one of {', '.join(PROFILES)}, or a file from `protofit calibrate`; "
        f"{name!r} is neither"
    )


def calibration_dropped(changed: Sequence[str]) -> Notice:
    what = " and ".join(_CIRCUMSTANCES[each] for each in changed)
    return Notice(
        "calibration_dropped",
        f"{what} changed after `protofit calibrate`, so its result is no longer used; run it again",
    )
