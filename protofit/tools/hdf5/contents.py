"""What one HDF5 file holds, and copies of it with only some of its rows."""

from __future__ import annotations

import itertools
import math
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Sequence, Union

import h5py
import numpy as np

from protofit.errors import FileError
from protofit.sizes import MIB

Name = Union[str, bytes]

SLAB_BYTES = 16 * MIB
_SLAB_OBJECTS = 256  # Values of variable length, each of which may be a whole image.
_FLOAT_BYTES = 4  # Caffe turns whatever is stored into floats.
_FORMAT = ("v108", "v108")  # What the HDF5 libraries that old Caffes link to can read.


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise FileError(f"{path} cannot be read as HDF5 ({error})") from None
    with file:
        yield Contents(path, file)


class Contents:
    """`tables` are the data sets that have rows. Scalars and attributes go into every copy."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        self._objects: dict[Name, Any] = {}
        self._aliases: dict[Name, Name] = {}
        self._walk(b"/", file["/"], {})
        self.tables = {
            name: item
            for name, item in self._objects.items()
            if isinstance(item, h5py.Dataset) and item.shape
        }
        self.rows = self._common_length()
        widths = [(math.prod(table.shape[1:]), table.dtype) for table in self.tables.values()]
        self.widest_row: int = max(width for width, _ in widths)
        self.stored_row_bytes: int = sum(width * dtype.itemsize for width, dtype in widths)
        self.loaded_row_bytes: int = sum(width for width, _ in widths) * _FLOAT_BYTES

    def copy(self, rows: range, target: IO[bytes], advance: Callable[[int], None]) -> None:
        """Write a file with `rows` of every table. `advance` hears of the bytes as they go."""
        with h5py.File(target, "w", libver=_FORMAT) as file:
            for name, item in self._objects.items():
                if name in self.tables:
                    _copy_rows(item, _create_like(item, file, name, len(rows)), rows, advance)
                elif isinstance(item, h5py.Group):
                    if name != "/":
                        file.create_group(name)
                else:
                    file.copy(item, name, without_attrs=True)
                _copy_attributes(item, file[name])
            for alias, name in self._aliases.items():
                file[alias] = file[name]

    def _walk(self, stored_name: bytes, item: Any, seen: dict[Any, Name]) -> None:
        """Links are followed, so that no part leads back to the whole."""
        name, shown = _name(stored_name), _shown(stored_name)
        if item is None:
            raise FileError(f"{self.path}: the link {shown} leads nowhere")
        if seen.setdefault(item.id, name) != name:
            self._aliases[name] = seen[item.id]
            return
        self._objects[name] = item
        types = [item.attrs.get_id(key).get_type() for key in item.attrs]
        types += [item.id.get_type()] if isinstance(item, h5py.Dataset) else []
        if any(each.detect_class(h5py.h5t.REFERENCE) for each in types):
            raise FileError(f"{self.path}: {shown} holds references, which a part would break")
        # HDF5 reads zeros in place of what another file lacks.
        if isinstance(item, h5py.Dataset) and item.is_virtual:
            raise FileError(f"{self.path}: {shown} is virtual; copy it into a plain data set first")
        if isinstance(item, h5py.Dataset) and item.external and _is_short(item):
            raise FileError(f"{self.path}: the external storage of {shown} is too short")
        if isinstance(item, h5py.Group):
            for key in item.id:
                self._walk(stored_name.rstrip(b"/") + b"/" + key, _member(item, key), seen)

    def _common_length(self) -> int:
        lengths = {table.shape[0]: _shown(name)[1:] for name, table in self.tables.items()}
        if not lengths:
            raise FileError(f"{self.path} has no data set with rows")
        if len(lengths) > 1:
            told = ", ".join(f"{name} has {rows}" for rows, name in lengths.items())
            raise FileError(f"the data sets of {self.path} differ in their number of rows: {told}")
        return int(next(iter(lengths)))


def _name(stored: bytes) -> Name:
    """h5py marks a name as UTF-8 if it is given as text, and takes any other only as bytes."""
    try:
        return stored.decode()
    except UnicodeError:
        return stored


def _shown(name: Name) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _member(group: Any, key: bytes) -> Any:
    """None for a link that leads nowhere. `Group.get` fails on some names that aren't UTF-8."""
    try:
        return group[key]
    except (KeyError, UnicodeError):
        return None


def _is_short(table: Any) -> bool:
    held = (min(room, Path(name).stat().st_size - start) for name, start, room in table.external)
    return bool(sum(held) < table.size * table.dtype.itemsize)


def _create_like(table: Any, file: Any, name: Name, rows: int) -> Any:
    shape = (rows, *table.shape[1:])
    storage = {"fillvalue": table.fillvalue} if table.dtype.kind in "iuf" else {}
    # Only filters need chunks, and a part's last chunk would waste room without them.
    if (table.compression in ("gzip", "lzf") or table.fletcher32) and all(shape):
        storage.update(
            chunks=tuple(map(min, table.chunks, shape)),
            shuffle=table.shuffle,
            fletcher32=table.fletcher32,
        )
        if table.compression in ("gzip", "lzf"):
            storage.update(compression=table.compression, compression_opts=table.compression_opts)
    # It is named afterwards, since `create_dataset` fails on a group whose name isn't UTF-8.
    created = file.create_dataset(None, shape, h5py.Datatype(table.id.get_type().copy()), **storage)
    file[name] = created
    return created


def _copy_rows(source: Any, target: Any, rows: range, advance: Callable[[int], None]) -> None:
    grain = source.chunks or (1,) * len(source.shape)
    for corner, size in _slabs(target.shape, grain, source.dtype):
        here, there, whole = (
            source.id.get_space(),
            target.id.get_space(),
            h5py.h5s.create_simple(size),
        )
        here.select_hyperslab((rows.start + corner[0], *corner[1:]), size)
        there.select_hyperslab(corner, size)
        values, as_type = _buffer(source.id, size)
        source.id.read(whole, here, values, as_type)
        target.id.write(whole, there, values, as_type)
        advance(values.nbytes)


def _slabs(
    shape: Sequence[int], grain: Sequence[int], dtype: Any
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corner and size of boxes that cover `shape`: whole chunks, or each is unpacked often."""
    if not all(shape):
        return
    most = _SLAB_OBJECTS if dtype.hasobject else SLAB_BYTES // dtype.itemsize
    step = list(map(min, grain, shape))
    for axis in reversed(range(len(shape))):
        step[axis] = min(shape[axis], step[axis] * max(1, most // math.prod(step)))
    for corner in itertools.product(*(range(0, end, by) for end, by in zip(shape, step))):
        yield corner, tuple(min(by, end - at) for at, by, end in zip(corner, step, shape))


def _copy_attributes(source: Any, target: Any) -> None:
    for name in source.attrs:
        old = source.attrs.get_id(name)
        new = h5py.h5a.create(target.id, old.name, old.get_type().copy(), old.get_space())
        if old.shape is not None:
            values, as_type = _buffer(old, old.shape)
            old.read(values, as_type)
            new.write(values, as_type)


def _buffer(stored: Any, shape: Sequence[int]) -> tuple[Any, Any]:
    """Room for values, and the type to move them as: their own, so that no bit is converted."""
    if stored.dtype.hasobject:
        return np.empty(shape, stored.dtype), h5py.h5t.py_create(stored.dtype)
    own = stored.get_type().copy()
    return np.empty(shape, f"V{own.get_size()}"), own
