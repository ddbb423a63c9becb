"""`split-hdf5`: from the list that HDF5Data reads to a list of smaller files."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from protofit.errors import FileError, OptionError
from protofit.files import Locator, exists
from protofit.model import portable_path
from protofit.notices import Notice
from protofit.options import PathLike, as_path
from protofit.sizes import MIB, Size, parse_size
from protofit.text import text_of
from protofit.tools.hdf5.parts import Cutter, Part, Progress, check_free, staged

_LONGEST_LIST = 64 * MIB
_SHUFFLE = Notice(
    "shuffle",
    "With `shuffle: true`, Caffe now mixes the rows within a part and the order among parts, but "
    "never rows of different parts. If the data is sorted, by class for example, shuffle it before "
    "it is split.",
)


@dataclass(frozen=True)
class Split:
    """`parts` are in the order of the new list."""

    list_file: Path
    parts: tuple[Part, ...]
    warnings: tuple[Notice, ...]


def split_hdf5(
    list_file: PathLike,
    output: PathLike,
    *,
    max_size: Size,
    root: PathLike | None = None,
    progress: Progress | None = None,
) -> Split:
    """Cut the files in an HDF5Data list into parts in the folder `output`, with a new list.

    No part is larger than `max_size`, on the disk or as the floats that Caffe loads. `root` is the
    folder that Caffe is started in. `progress` is told the bytes that are done, and their total.
    """
    limit, folder = parse_size(max_size, "--max-size"), Path(as_path("--output", output))
    old_list = Path(as_path("the list", list_file))
    if progress is not None and not callable(progress):
        raise OptionError(f"progress is a function of two arguments, not {progress!r}")
    names = _names(old_list)
    start = Locator(old_list, None if root is None else Path(as_path("--root", root))).root(names)
    sources = [_find(name, start, old_list) for name in names]
    new_list, listed_folder = folder / old_list.name, _listable(folder, start)
    check_free(new_list)
    try:
        with staged(folder) as scratch:
            cutter = Cutter(limit, scratch, folder, progress or (lambda _done, _total: None))
            parts_of = cutter.cut(sources)
            parts = tuple(part for source in sources for part in parts_of[source])
            lines = (os.fsencode(listed_folder / part.path.name) + b"\n" for part in parts)
            (scratch / new_list.name).write_bytes(b"".join(lines))
    except ImportError:
        raise FileError("splitting HDF5 files needs `pip install h5py`") from None
    except (OSError, RuntimeError, TypeError, ValueError) as error:  # h5py raises all four.
        reason = getattr(error, "strerror", None) or error
        raise FileError(f"cannot split into {folder}: {reason}; nothing was written") from None
    return Split(new_list, parts, (_SHUFFLE,))


def _names(list_file: Path) -> list[str]:
    try:
        with list_file.open("rb") as stream:
            data = stream.read(_LONGEST_LIST)
    except OSError as error:
        raise FileError(f"cannot read {list_file}: {error.strerror}") from None
    text = text_of(data)
    if "\0" in text or len(data) == _LONGEST_LIST:
        raise FileError(f"{list_file} is not a list; give the HDF5Data layer's source, a text file")
    if not text.strip():
        raise FileError(f"{list_file} lists no files")
    return re.findall(r"\S+", text, re.ASCII)


def _find(name: str, root: Path, list_file: Path) -> Path:
    places = [root / portable_path(name), list_file.absolute().parent / portable_path(name).name]
    for place in filter(exists, places):
        return place.resolve()
    tried = "".join(f"\n  {place}" for place in dict.fromkeys(places))
    raise FileError(
        f"cannot find {name}, which {list_file} lists. Tried:{tried}\n"
        "Give --root DIR, the folder that Caffe is started in"
    )


def _listable(folder: Path, root: Path) -> Path:
    """A way to write `folder` in a list, where Caffe ends a name at any white space."""
    spellings = [os.path.realpath(folder)]  # `resolve` raises on a loop of links.
    with suppress(ValueError):  # No path leads from one drive to another.
        spellings.append(os.path.relpath(spellings[0], root))
    for spelling in spellings:
        if not re.search(r"\s", spelling, re.ASCII):
            return Path(spelling)
    raise OptionError(f"Caffe cannot read a listed path with a space in it, as {folder} has")
