"""A call's options: checked once, so that a slip is an OptionError and never a wrong answer."""

from __future__ import annotations

import io
import math
import os
import re
from collections.abc import Set
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Callable, Iterator, Literal, Mapping, NoReturn, Sequence, Union, get_args

from protofit.errors import FileError, OptionError
from protofit.notices import Notice
from protofit.sizes import Size, may_lack_its_unit, parse_memory, parse_share, parse_size

PathLike = Union[str, "os.PathLike[str]"]
Cards = Union[int, str, Sequence[int]]
DataShape = Union[str, Sequence[int], Sequence[str], Mapping[str, Union[str, Sequence[int]]]]
Device = Literal["gpu", "cpu"]
Engine = Literal["caffe", "cudnn"]
Mode = Literal["train", "inference"]
Prefer = Literal["batch", "crop"]
Tests = Literal["run", "skip"]

_Check = Callable[[str, Any], object]
_DIMS = r"[1-9]\d{0,8}(?:[,x][1-9]\d{0,8})*"


def refuse(option: str, wanted: str, value: object) -> NoReturn:
    raise OptionError(f"{option} is {wanted}, not {value!r}")


def as_path(option: str, value: Any) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)) or "\0" in os.fsdecode(value):
        refuse(option, "a path", value)
    return os.fsdecode(value)


def as_file(option: str, value: object, root: Path) -> Path:
    """The whole path of a file that the user named from here, or from the root as Caffe would."""
    path = as_path(option, value)
    for place in (Path(path).absolute(), root / path):
        if os.path.isfile(place):  # noqa: PTH113  `is_file` raises for a name that is too long.
            return place
    raise FileError(f"{option} names {path}, which is not a file; check its path")


def as_flag(option: str, value: object) -> bool:
    if isinstance(value, str) or str(value) not in ("True", "False", "0", "1"):
        refuse(option, "True or False", value)
    return bool(value)


def as_name(option: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(option, "a name", value)
    return str(value)


def _several(option: str, value: Any) -> tuple[Any, ...]:
    """The items of a collection or generator. Anything else is one item."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's, of any rank.
    if isinstance(value, Set):
        return tuple(sorted(value, key=str))
    is_one = isinstance(value, (str, bytes, bytearray, Mapping, io.IOBase))
    return (value,) if is_one or not hasattr(type(value), "__iter__") else tuple(value)


def _in_order(option: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, Set) and len(value) > 1:
        refuse(option, "a list, since the order matters", value)
    return _several(option, value)


def _is_integer(value: object) -> bool:
    """NumPy's integers count, and True does not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _count(option: str, value: Any, least: int = 1) -> int:
    if not (_is_integer(value) and least <= int(value) < 2**31):
        refuse(option, f"a whole number from {least} to {2**31 - 1}", value)
    return int(value)


def _level(option: str, value: Any) -> int:
    return _count(option, value, least=-(2**31))


def _crop(option: str, value: Any) -> int | tuple[int, ...]:
    """`224`, `"480x640"` or `(480, 640)`."""
    if isinstance(value, str):
        if not re.fullmatch(r"\d{1,10}(?:[x×X]\d{1,10})?", value):
            refuse(option, "a number, or a height and a width as in 480x640", value)
        sides = tuple(map(int, re.findall(r"\d+", value)))
        value = sides if len(sides) == 2 else sides[0]
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return tuple(_count(option, side) for side in value)
    return _count(option, value)


def _seconds(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        refuse(option, "a number of seconds above 0", value)
    return float(value)


def _one_of(kind: object) -> _Check:
    def check(option: str, value: object) -> str:
        if not (isinstance(value, str) and value in get_args(kind)):
            refuse(option, " or ".join(get_args(kind)), value)
        return str(value)

    return check


def _size(parse: Callable[[Size, str], int]) -> _Check:
    """A size stays as it was written, for the commands that are printed."""

    def check(option: str, value: Size) -> Size:
        parse(value, option)
        return value

    return check


def _share(value: Size, option: str) -> int:
    return parse_share(value, 0, option)


def _cards(option: str, value: Any) -> tuple[int, ...]:
    """`1`, `"0,1"` or `[0, 1]`."""
    parts = value.split(",") if isinstance(value, str) else _several(option, value)
    texts = [str(part).strip() for part in parts]
    if not all(text.isdecimal() and len(text) < 5 for text in texts):
        refuse(option, "the cards' numbers, as in 0 or 0,1", value)
    numbers = tuple(map(int, texts))
    if not numbers or len(set(numbers)) < len(numbers):
        raise OptionError(f"{option} names one card or more, and each of them once")
    return numbers


def _profile(option: str, value: object) -> object:
    return value if is_dataclass(value) else as_path(option, value)


def _listener(option: str, value: object) -> object:
    if not callable(value):
        refuse(option, "a function of one argument", value)
    return value


def _stages(option: str, value: object) -> tuple[str, ...]:
    return tuple(filter(None, (as_name(option, each) for each in _several(option, value))))


def _defines(option: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or any(each is None for each in value.values()):
        refuse(option, "a dict of names and their values", value)
    return {
        as_name(option, name): os.fsdecode(it) if isinstance(it, (bytes, os.PathLike)) else str(it)
        for name, it in value.items()
    }


def _data_shapes(option: str, value: Any) -> dict[str, tuple[int, ...]]:
    """By the name of their blob. The empty name stands for the net's first input."""

    def joined(dims: object) -> str:
        return ",".join(map(str, _in_order(option, dims)))

    if isinstance(value, Mapping):
        named = ((as_name(option, name), dims) for name, dims in value.items() if dims is not None)
        texts = tuple(f"{name}={joined(dims)}" for name, dims in named)
    else:
        texts = _several(option, value)
        if not all(isinstance(each, str) for each in texts):
            texts = (joined(value if isinstance(value, Set) else texts),)
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        name, _, dims = text.rpartition("=")
        is_one_number = bool(name) and not dims  # As a label is.
        if not is_one_number and not re.fullmatch(_DIMS, dims.replace(" ", "")):
            refuse(option, "a sample's shape, C,H,W as in 3,256,256 or BLOB=C,H,W", text)
        shape = tuple(map(int, re.findall(r"\d+", dims.replace(" ", ""))))
        if shapes.setdefault(name, shape) != shape:
            raise OptionError(
                f"{option} gives {name or 'the input'} two shapes; name each blob, as in "
                "label=1,64,64"
            )
    return shapes


def _option(check: _Check, default: object = None) -> Any:
    return field(default_factory=lambda: default, metadata={"check": check})


def _ignore(_news: object) -> None:
    """The listener of a caller who has none."""


@dataclass(frozen=True)
class Options:
    """Each means what the command line's option of the same name does."""

    # Reading the model.
    mode: Mode | None = _option(_one_of(Mode))
    deploy: tuple[object, ...] = _option(_several, ())
    test_net: tuple[object, ...] = _option(_in_order, ())
    root: str | None = _option(as_path)
    define: Mapping[str, str] = _option(_defines, {})
    data_shape: Mapping[str, tuple[int, ...]] = _option(_data_shapes, {})
    stage: tuple[str, ...] = _option(_stages, ())
    level: int | None = _option(_level)
    config: str | None = _option(as_path)
    # The machine. A `profile` is a Profile, a built-in one's name, or a file's path.
    memory: Size | None = _option(_size(parse_memory))
    headroom: Size = _option(_size(_share), "10%")
    overhead: Size | None = _option(_size(parse_size))
    engine: Engine | None = _option(_one_of(Engine))
    profile: object = _option(_profile)
    gpu: tuple[int, ...] = _option(_cards, ())
    device: Device = _option(_one_of(Device), "gpu")
    caffe: str | None = _option(as_path)
    # What changes.
    batch_size: int | None = _option(_count)
    test_batch_size: int | None = _option(_count)
    crop_size: int | tuple[int, int] | None = _option(_crop)
    effective_batch: int | None = _option(_count)
    trained_on: int | None = _option(_count)
    tests: Tests | None = _option(_one_of(Tests))
    freeze_to: str | None = _option(as_name)
    freeze_norm: bool = _option(as_flag, False)
    fold: bool = _option(as_flag, False)
    weights: Path | None = _option(as_path)
    # What `fit` may choose. `squeeze` is None when the user said neither yes nor no.
    min_batch: int | None = _option(_count)
    min_crop: int | None = _option(_count)
    max_batch: int | None = _option(_count)
    max_crop: int | None = _option(_count)
    prefer: Prefer = _option(_one_of(Prefer), "batch")
    grow: bool = _option(as_flag, False)
    squeeze: bool | None = _option(as_flag)
    # Running Caffe.
    verify: bool = _option(as_flag, True)
    timeout: float | None = _option(_seconds)
    progress: Callable[[Any], None] = _option(_listener, _ignore)
    notify: Callable[[Notice], None] = _option(_listener, _ignore)

    @classmethod
    def of(cls, arguments: Mapping[str, object], root: Path = Path()) -> Options:
        """From a public function's `locals()`. None stands for an argument that was not given."""
        values = {
            each.name: each.metadata["check"](flag(each.name), arguments[each.name])
            for each in fields(cls)
            if arguments.get(each.name) is not None
        }
        if "weights" in values:
            values["weights"] = as_file("--weights", values["weights"], root)
        return cls(**values)

    def __post_init__(self) -> None:
        if self.device == "cpu" and (self.gpu or self.engine == "cudnn" or self.profile):
            other = "--gpu" if self.gpu else "--profile" if self.profile else "--engine cudnn"
            raise OptionError(f"{other} contradicts --device cpu")
        for what, least, most in (
            ("batch", self.min_batch, self.max_batch),
            ("crop", self.min_crop, self.max_crop),
        ):
            if least and most and least > most:
                raise OptionError(f"--min-{what} {least} is more than --max-{what} {most}")
        if self.prefer == "crop" and not (self.min_crop or self.max_crop):
            raise OptionError("--prefer crop needs --min-crop N, the least that the crop may be")
        if self.grow and (self.squeeze or self.prefer == "crop"):
            other = "--squeeze" if self.squeeze else "--prefer crop"
            raise OptionError(f"--grow uses spare room, and contradicts {other}, which makes room")

    def words(self, beyond: Options | None = None) -> list[str]:
        """What to add on a command line, to get from `beyond` or from the defaults to these."""
        start = beyond or Options()
        return [
            word
            for name, value in vars(self).items()
            if value != getattr(start, name) and not callable(value)
            for word in _as_words(name, value)
        ]

    def tiny_sizes(self) -> Iterator[Notice]:
        for name in ("memory", "headroom", "overhead"):
            if may_lack_its_unit(size := getattr(self, name)):
                examples = f"{size}MiB or {size}%" if name == "headroom" else f"{size}MiB"
                message = f"--{name} {size} means only {size} bytes. For more, add a unit: "
                yield Notice("tiny_size", message + examples)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if name == "data_shape":
        value = {blob: ",".join(map(str, dims)) for blob, dims in value.items()}
    if isinstance(value, Mapping):
        value = tuple(f"{key}={text}" if key else text for key, text in value.items())
    elif name in ("gpu", "crop_size") and isinstance(value, tuple):
        value = ("," if name == "gpu" else "x").join(map(str, value))
    values = value if isinstance(value, tuple) else (value,)
    return [word for each in values for word in (flag(name), str(each))]
