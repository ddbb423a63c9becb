"""The layers and shapes that a `.caffemodel` holds, read without loading the weights themselves."""

from __future__ import annotations

import itertools
import os
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator, NamedTuple, Tuple

from google.protobuf.message import DecodeError

from protofit.errors import FileError
from protofit.model import Shape
from protofit.model.schema import message_class

_HDF5_MAGIC = b"\x89HDF"
_VARINT, DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LEGACY_AXES = (1, 2, 3, 4)  # A blob's `num`, `channels`, `height` and `width`.
_BLOB_SHAPE = 7
_VALUE_WIDTHS = {5: 4, 8: 8}  # A blob's `data` and `double_data`.


class _Layout(NamedTuple):
    """The numbers of a layer's fields. A V1 layer may wrap a V0 layer."""

    name: int
    blobs: int
    wrapped: int | None = None


_V0 = _Layout(name=1, blobs=50)
LAYER_FIELD, LAYER = 100, _Layout(name=1, blobs=7)
_LAYERS = {LAYER_FIELD: LAYER, 2: _Layout(name=4, blobs=6, wrapped=1)}


class LegacyShape(Tuple[int, ...]):
    """A shape stored as `num`, `channels`, `height` and `width`, whatever its true axes were."""


class Stored(NamedTuple):
    """Where a blob is in the file. `values` is their offset in it, their size and that of one."""

    shape: Shape
    start: int
    size: int
    values: tuple[int, int, int]


class StoredLayer(NamedTuple):
    name: bytes
    blobs: list[Stored]


def loads_into(stored: Shape, wanted: Shape) -> bool:
    """Caffe's `ShapeEquals`, for a shape that `weight_shapes` gave."""
    if isinstance(stored, LegacyShape):
        return stored == (1,) * (len(_LEGACY_AXES) - len(wanted)) + tuple(wanted)
    return stored == tuple(wanted)


def weight_shapes(path: Path) -> dict[str, list[Shape]]:
    """The shapes of each layer's blobs, in order. A layer without weights has an empty list.

    An HDF5 file leaves out the blobs that a layer shares with an earlier one, so its lists end at
    the first of those.
    """
    with opened(path) as stream:
        if is_hdf5(stream):
            shapes = _shapes_in_hdf5(stream)
        else:
            layers = stored_layers(stream).items()
            shapes = {name: [blob.shape for blob in layer.blobs] for name, layer in layers}
        if not shapes:
            raise ValueError("it holds no layers")
    return shapes


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A ValueError inside it stands for a damaged file."""
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise FileError(f"cannot read the weights {path}: {error.strerror or error}") from None
    except ImportError:
        raise FileError(f"reading the weights {path} needs `pip install h5py`") from None
    except (ValueError, DecodeError) as error:
        raise FileError(f"{path} is cut short, or is not a caffemodel: {error}") from None


def is_hdf5(stream: IO[bytes]) -> bool:
    return stream.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC


def _shapes_in_hdf5(stream: IO[bytes]) -> dict[str, list[Shape]]:
    import h5py

    shapes: dict[str, list[Shape]] = {}

    def note(name: str | bytes, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Group):  # A layer's name may have slashes in it.
            blobs = (item.get(str(index)) for index in itertools.count())
            stored = itertools.takewhile(lambda blob: isinstance(blob, h5py.Dataset), blobs)
            shapes[name if isinstance(name, str) else _text(name)] = [blob.shape for blob in stored]

    try:
        with h5py.File(stream, "r") as file:
            if isinstance(file.get("data"), h5py.Group):
                file["data"].visititems(note)
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(error) from None
    return shapes


def stored_layers(stream: IO[bytes]) -> dict[str, StoredLayer]:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    layers: dict[str, StoredLayer] = {}
    for number, wire_type, length in _fields(stream, size):
        if number in _LAYERS and wire_type == DELIMITED:
            name, blobs = _layer(stream, length, _LAYERS[number])
            if name is not None and (blobs or _text(name) not in layers):
                layers[_text(name)] = StoredLayer(name, blobs)
    return layers


def _layer(stream: IO[bytes], size: int, layout: _Layout) -> tuple[bytes | None, list[Stored]]:
    name: bytes | None = None
    blobs: list[Stored] = []
    for number, wire_type, length in _fields(stream, size):
        if wire_type != DELIMITED:
            continue
        if number == layout.name:
            name = stream.read(length)
        elif number == layout.blobs:
            blobs.append(_blob(stream, length))
        elif number == layout.wrapped:
            name, blobs = _layer(stream, length, _V0)
    return name, blobs


def _blob(stream: IO[bytes], size: int) -> Stored:
    """The values are stepped over, in whichever field a fork keeps them."""
    legacy: dict[int, int] = {}
    dims: list[int] = []
    start, values = stream.tell(), (0, 0, 0)
    for number, wire_type, value in _fields(stream, size):
        if number in _LEGACY_AXES and wire_type == _VARINT:
            legacy[number] = value
        elif number == _BLOB_SHAPE and wire_type == DELIMITED:
            dims += message_class("BlobShape").FromString(stream.read(value)).dim
        elif number in _VALUE_WIDTHS and wire_type == DELIMITED:
            values = stream.tell() - start, value, _VALUE_WIDTHS[number]
    shape = LegacyShape(legacy.get(axis, 0) for axis in _LEGACY_AXES) if legacy else tuple(dims)
    return Stored(shape, start, size, values)


def _fields(stream: IO[bytes], size: int) -> Iterator[tuple[int, int, int]]:
    """Each field in the next `size` bytes: its number, its wire type, and a varint's value or
    else its length, with the stream at its start."""
    end = stream.tell() + size
    while stream.tell() < end:
        number, wire_type = divmod(_varint(stream), 8)
        if number == 0 or wire_type not in (_VARINT, DELIMITED, *_FIXED_SIZES):
            raise ValueError("it is not in protobuf's binary format")
        value = _FIXED_SIZES.get(wire_type) or _varint(stream)
        following = stream.tell() + (0 if wire_type == _VARINT else value)
        if following > end:
            raise ValueError("a field runs past the end")
        yield number, wire_type, value
        stream.seek(following)


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number has no end")
