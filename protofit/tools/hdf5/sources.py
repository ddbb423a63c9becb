"""Data sets whose values lie in other files. HDF5 reads zeros where those are missing or short."""

from __future__ import annotations

import os
from math import prod
from pathlib import Path
from typing import Any, Callable, Iterator

import h5py

_DEEPEST = 16


def missing_values(table: Any, depth: int = 0) -> str | None:
    """The first source that `table` cannot get its values from, and why."""
    if depth > _DEEPEST:
        return "itself, through a ring of virtual data sets"
    return next(_lacks_of_virtual(table, depth) if table.is_virtual else _lacks_of_raw(table), None)


def _lacks_of_virtual(table: Any, depth: int) -> Iterator[str]:
    layout, home = table.id.get_create_plist(), Path(table.file.filename)
    for index in range(layout.get_virtual_count()):
        written, name = (
            _name(layout.get_virtual_filename, index),
            _name(layout.get_virtual_dsetname, index),
        )
        if "%b" in (written + name).replace("%%", ""):
            yield f"a numbered series ({written}, {name}), in which a gap cannot be seen"
            continue
        written, name = written.replace("%%", "%"), name.replace("%%", "%")
        path = home if written == "." else next(filter(Path.exists, _places(written, home)), None)
        if path is None:
            yield f"{written}, which is missing"
            continue
        try:
            file = h5py.File(path, "r")
        except OSError:
            yield f"{path}, which cannot be read as HDF5"
            continue
        with file:
            source = _find(file, name)
            if not isinstance(source, h5py.Dataset):
                yield f"{name} in {path}, which is missing"
            elif not _covers(
                source, layout.get_virtual_srcspace(index), table, layout.get_virtual_vspace(index)
            ):
                yield f"{name} in {path}, which is too short"
            elif lack := missing_values(source, depth + 1):
                yield lack


def _name(read: Callable[[int], str], index: int) -> str:
    """h5py decodes these as UTF-8, and only its error has the bytes of any other name."""
    try:
        return read(index)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="surrogateescape")


def _find(file: Any, name: str) -> Any:
    try:
        return file[name.encode(errors="surrogateescape")]
    except (KeyError, UnicodeDecodeError):  # h5py decodes the message too, which has the name.
        return None


def _places(written: str, home: Path) -> Iterator[Path]:
    """In the order in which HDF5 looks."""
    path = Path(written)
    if path.is_absolute():
        yield path
        path = Path(path.name)
    for folder in (*_prefix("HDF5_VDS_PREFIX", home).split(os.pathsep), str(home.parent), "."):
        if folder:
            yield Path(folder, path)


def _prefix(variable: str, home: Path) -> str:
    return os.environ.get(variable, "").replace("${ORIGIN}", str(home.parent))


def _covers(source: Any, taken: Any, table: Any, given: Any) -> bool:
    if _is_endless(taken) and _is_endless(given):  # The table then ends with its longest source.
        return _count_within(taken, source.shape) >= _count_within(given, table.shape)
    if taken.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return bool(source.size >= given.get_select_npoints())
    _, last = taken.get_select_bounds()
    return len(last) == source.ndim and all(at < end for at, end in zip(last, source.shape))


def _count_within(space: Any, shape: tuple[int, ...]) -> int:
    """How many values of a regular selection lie inside this shape."""
    counts = []
    for start, stride, count, block, end in zip(*space.get_regular_hyperslab(), shape):
        room = max(0, end - start)
        whole, rest = divmod(room, stride) if count > 1 else (0, room)
        counts.append(min(count * block, whole * block + min(rest, block)))
    return prod(counts) if len(space.shape) == len(shape) else 0


def _is_endless(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*count, *block)


def _lacks_of_raw(table: Any) -> Iterator[str]:
    layout, home = table.id.get_create_plist(), Path(table.file.filename)
    left = (table.size or 0) * table.id.get_type().get_size()
    for index in range(layout.get_external_count()):
        written, offset, room = layout.get_external(index)
        path, needed = (
            Path(_prefix("HDF5_EXTFILE_PREFIX", home), os.fsdecode(written)),
            min(room, left),
        )
        left -= needed
        if needed and not path.exists():
            yield f"{path}, which is missing"
        elif needed and path.stat().st_size < offset + needed:
            yield f"{path}, which is too short"
