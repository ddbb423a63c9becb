"""Which profile holds for a card and a Caffe, and the files that keep a measured one."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Iterable, get_args

from platformdirs import user_config_dir

from protofit.errors import FileError, Location, OptionError
from protofit.files import exists
from protofit.machine.build import Build
from protofit.machine.cards import Gpu
from protofit.machine.installation import Caffe
from protofit.memory import PROFILES, Algorithm, Basis, Profile, Workspace
from protofit.notices import Notice
from protofit.options import as_path
from protofit.sizes import TIB

FORMAT = 1

# The card, the CUDA, the cuDNN and the driver with which each later generation starts.
_GENERATIONS = {"ampere": ((8, 0), (10, 2), 8, 440), "hopper": ((9, 0), (12, 0), 9, 525)}
_FIRST_VOLTA, _FIRST_CARD_OF_CUDA_12 = (7, 0), (5, 0)
_WORDS = {"basis": Basis, "workspace": Workspace, "algorithm": Algorithm}
_CIRCUMSTANCES = {"driver": "the NVIDIA driver", "library": "Caffe's library"}
_LARGEST_FILE = 1 << 16


def named_profiles(given: object) -> tuple[Profile, ...]:
    """What `--profile` names: built-in profiles, or a file, which may be from elsewhere."""
    if isinstance(given, Profile):
        for name in _invalid(asdict(given)):
            raise OptionError(f"the profile's `{name}` has an impossible value")
        return (given,)
    name = as_path("--profile", given)
    if PROFILES.keys() >= set(name.split(",")):
        return tuple(each for each in PROFILES.values() if each.name in name.split(","))
    if not name or not exists(name):
        raise OptionError(
            f"--profile is one of {', '.join(PROFILES)}, or a file from `protofit calibrate`; "
            f"{name!r} is neither"
        )
    profile, _ = _read(Path(name), is_kept=False)
    return (replace(profile, basis="measured") if profile.basis == "calibrated" else profile,)


def find_profiles(
    card: Gpu | None, caffe: Caffe | None
) -> tuple[tuple[Profile, ...], tuple[Notice, ...]]:
    """The calibration kept for this card and Caffe, or else the built-in profiles that may hold."""
    built_in = possible_profiles(card, caffe.build if caffe else None)
    path = kept_path(card, caffe) if card and caffe else None
    if not (card and caffe and path and exists(path)):
        return built_in, ()
    profile, then = _read(path, is_kept=True)
    now = _circumstances(card, caffe)
    changed = [name for key, name in _CIRCUMSTANCES.items() if then.get(key) != now[key]]
    if not changed:
        return (profile,), ()
    message = (
        f"{' and '.join(changed)} changed after `protofit calibrate`, so its result is no longer "
        "used; run it again"
    )
    return built_in, (Notice("calibration_dropped", message),)


def possible_profiles(card: Gpu | None, build: Build | None) -> tuple[Profile, ...]:
    """Oldest first, the built-in ones that the card, its driver and Caffe's library leave."""
    capability = card.capability if card else None
    driver = re.match(r"\d+", card.driver or "") if card else None
    cuda, cudnn, workspace = (build.cuda, build.cudnn, build.workspace) if build else (None,) * 3
    if workspace == "uncapped":  # That port is for cuDNN 8 and newer.
        cudnn = cudnn or 8

    names = ["pascal"] if (capability or (0, 0)) < _FIRST_VOLTA else []
    if (capability or _FIRST_VOLTA) >= _FIRST_VOLTA and (cuda or (9, 0)) >= (9, 0):
        names.append("volta")
    for name, (first_card, first_cuda, first_cudnn, first_driver) in _GENERATIONS.items():
        if (
            (capability or (0, 0)) >= first_card
            or (cuda or (0, 0)) >= first_cuda
            or (cudnn or 0) >= first_cudnn
        ):
            names = [name]
        elif not (
            cuda
            or (cudnn and cudnn < first_cudnn - 1)
            or (driver and int(driver[0]) < first_driver)
            or (name == "hopper" and capability and capability < _FIRST_CARD_OF_CUDA_12)
        ):
            names.append(name)

    found = []
    for name in names or ["volta"]:
        if workspace != "uncapped":
            found.append(replace(PROFILES[name], workspace=workspace or "capped"))
        if name in _GENERATIONS and workspace in (None, "uncapped"):
            found.append(PROFILES[f"{name}-uncapped"])
    return tuple(found)


def kept_path(card: Gpu, caffe: Caffe) -> Path:
    """Cards of one kind share a file, and so do a binary and a pycaffe of one library."""
    key = sha256(os.fsencode(f"{card.name}\0{_library(caffe)}")).hexdigest()[:16]
    return Path(user_config_dir("protofit", appauthor=False), f"profile-{key}.json")


def profile_text(profile: Profile, card: Gpu, caffe: Caffe) -> bytes:
    content = {"format": FORMAT, **asdict(profile), "measured_with": _circumstances(card, caffe)}
    return json.dumps(content, indent=2).encode() + b"\n"


def _library(caffe: Caffe) -> Path:
    return (caffe.build.library if caffe.build else None) or caffe.path


def _circumstances(card: Gpu, caffe: Caffe) -> dict[str, object]:
    library, stamp = _library(caffe), {}
    with suppress(OSError):
        stamp = {"bytes": library.stat().st_size, "modified_ns": library.stat().st_mtime_ns}
    return {"card": card.name, "driver": card.driver, "library": {"path": str(library), **stamp}}


def _read(path: Path, is_kept: bool) -> tuple[Profile, dict[str, Any]]:
    advice = "give --profile another file"
    if is_kept:
        advice = "delete it, or run `protofit calibrate` again"

    def damaged(why: str, location: Location | None = None) -> FileError:
        return FileError(f"the profile {path} is damaged: {why}; {advice}", location)

    try:
        with path.open("rb") as stream:
            content = json.loads(stream.read(_LARGEST_FILE))
    except OSError as error:
        raise FileError(f"cannot read the profile {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        place = Location(str(path), error.lineno, error.colno, line)
        raise damaged("it is not valid JSON", place) from None
    except (ValueError, RecursionError):
        raise damaged("it is not valid JSON") from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise damaged("it has no `format` number")
    if version > FORMAT:
        raise FileError(
            f"the profile {path} has format {version}, and this protofit reads up to {FORMAT}; "
            f"upgrade protofit, or {advice}"
        )
    values = {field.name: content.get(field.name) for field in fields(Profile)}
    for name in _invalid(values):
        raise damaged(f"`{name}` is missing, or has an impossible value")
    circumstances = content.get("measured_with")
    return Profile(**values), circumstances if isinstance(circumstances, dict) else {}


def _invalid(values: dict[str, Any]) -> Iterable[str]:
    for name, value in values.items():
        if name in _WORDS:
            valid = value in get_args(_WORDS[name])
        elif name == "name":
            valid = isinstance(value, str)
        else:
            valid = type(value) is int and 0 <= value < TIB
        if not valid:
            yield name
