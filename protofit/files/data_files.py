"""The shape and number of stored samples. Little is read, and the user's files stay as they are."""

from __future__ import annotations

import io
import math
import time
from contextlib import closing, suppress
from functools import wraps
from pathlib import Path
from typing import (
    IO,
    Any,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    TypeVar,
    cast,
)

from protofit.errors import FileError
from protofit.files.databases import count_records, is_database, open_records
from protofit.files.locating import exists
from protofit.model import Model, Shape
from protofit.model.schema import message_class

_Reader = TypeVar("_Reader", bound=Callable[..., Any])
_Item = TypeVar("_Item")
_LONGEST_LINE = 1 << 16
_PATIENCE_SECONDS = 5  # For one look through a whole source.
_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_CHANNELS = {
    "1": 1,
    "L": 1,
    "I": 1,
    "I;16": 1,
    "F": 1,
    "LA": 4,
    "RGBA": 4,
}  # As OpenCV decodes them.


class Record(NamedTuple):
    shape: Shape
    encoded: bool


class Hdf5File(NamedTuple):
    path: Path
    shapes: Mapping[str, Shape]


class Sizes(NamedTuple):
    """The first sample's size, and the first other size with the sample that has it."""

    first: Shape
    other: Shape | None = None
    where: str = ""

    @property
    def same(self) -> bool:
        return self.other is None


def _reader(read: _Reader) -> _Reader:
    """Read each source once, and turn whatever its library raises into a FileError."""

    @wraps(read)
    def cached(self: DataFiles, source: str, *arguments: Any, **options: Any) -> Any:
        key = (read.__name__, source, *arguments, *options.items())
        if key not in self._results:
            try:
                if not source or not exists(self.path(source)):
                    raise FileError(f"{source or 'its source'} is not here")
                if self.path(source).is_fifo() or self.path(source).is_char_device():
                    raise FileError(f"{source} is a stream, which reading would use up")
                self._results[key] = read(self, source, *arguments, **options)
            except FileError as error:
                self._results[key] = error
            except ImportError as error:
                self._results[key] = FileError(f"reading {source} needs `pip install {error.name}`")
            except Exception as error:
                self._results[key] = FileError(f"{source} cannot be read ({error})")
        if isinstance(self._results[key], FileError):
            raise FileError(self._results[key].message)
        return self._results[key]

    return cast(_Reader, cached)


class DataFiles:
    """A model's data, by the paths in its nets.

    A reader that cannot tell, or not within a few seconds, raises FileError with the reason.
    """

    def __init__(self, model: Model) -> None:
        self.path = model.path
        self._results = model.data_read

    @_reader
    def record(self, source: str, annotated: bool = False) -> Record:
        """The first sample of an LMDB or LevelDB. SSD's `annotated` records wrap it in field 1."""
        with open_records(self.path(source)) as values:
            value = next(values, None)
        if value is None:
            raise FileError(f"{source} is empty")
        record = _record(value, annotated)
        if min(record.shape) < 1:
            raise FileError(f"the first record of {source} has no shape")
        return record

    @_reader
    def listed_image(self, source: str, folder: str, paired: bool = False) -> Shape:
        """The first image in a list of `path label` lines, or of `paired` paths."""
        name = next(self._listed_names(source, paired), None)
        if name is None:
            raise FileError(f"{source} is empty")
        with self.path(folder + name).open("rb") as image:
            return _image_shape(image)

    @_reader
    def listed_sizes(
        self, source: str, folder: str = "", paired: bool = False, annotated: bool = False
    ) -> Sizes:
        """Whether all images of a list, or all records of a database, have one height and width."""
        with closing(self._sizes(source, folder, paired, annotated)) as sizes:
            return _compared(sizes, source)

    @_reader
    def least_sides(
        self, source: str, folder: str = "", paired: bool = False, annotated: bool = False
    ) -> Shape:
        """The least height and the least width, of as many samples as there is time for."""
        least: Shape = ()
        with closing(self._sizes(source, folder, paired, annotated)) as sizes, suppress(FileError):
            for _, size in _in_time(sizes, source):
                least = tuple(map(min, least or size, size))
        return least

    def _sizes(
        self, source: str, folder: str, paired: bool, annotated: bool
    ) -> Generator[tuple[str, Shape], None, None]:
        if is_database(self.path(source)):
            with open_records(self.path(source)) as values:
                for number, value in enumerate(values, 1):
                    yield f"record {number}", _record(value, annotated).shape[1:]
        else:
            for name in self._listed_names(source, paired):
                yield name, _image_size(self.path(folder + name))

    @_reader
    def count_records(self, source: str) -> int:
        """An LMDB knows its count. A LevelDB is gone through, if it is small."""
        return count_records(self.path(source))

    @_reader
    def count_lines(self, source: str) -> int:
        """Of a list of samples. Blank lines are not counted."""
        return sum(1 for _ in _in_time(self._lines(source), source))

    @_reader
    def count_hdf5_rows(self, source: str, name: str) -> int:
        """Of the data set `name`, in all the files of a list."""
        files = _in_time(self._hdf5_files(source, (name,)), source)
        return sum(file.shapes[name][0] for file in files)

    @_reader
    def window_channels(self, source: str) -> int:
        """A window file starts with `#`, an index, an image's path and its channels."""
        with self.path(source).open("rb") as lines:
            return int(lines.read(_LONGEST_LINE).split()[3])

    @_reader
    def mean(self, source: str) -> Shape:
        blob = message_class("BlobProto").FromString(self.path(source).read_bytes())
        shape = tuple(blob.shape.dim)[-3:] or (blob.channels, blob.height, blob.width)
        if len(shape) != 3 or min(shape) < 1:
            raise FileError(f"{source} is not a mean image")
        return shape

    @_reader
    def largest_hdf5(self, source: str, names: tuple[str, ...]) -> Hdf5File:
        """Of the files in a list, the one whose data sets `names` are largest. No rows are read."""
        files = self._hdf5_files(source, names)
        return max(files, key=lambda file: sum(map(math.prod, file.shapes.values())))

    def _hdf5_files(self, source: str, names: tuple[str, ...]) -> Iterator[Hdf5File]:
        import h5py

        paths = [self.path(written) for line in self._lines(source) for written in line.split()]
        if not paths:
            raise FileError(f"{source} lists no files")
        for path in paths:
            # Opened as a stream, the file takes no lock.
            with path.open("rb") as stream, h5py.File(stream, "r") as file:
                shapes = {name: tuple(file[name].shape) for name in names}
            yield Hdf5File(path, shapes)

    def _listed_names(self, source: str, paired: bool) -> Iterator[str]:
        for line in self._lines(source):
            yield line.split()[0] if paired else line.rsplit(" ", 1)[0]

    def _lines(self, source: str) -> Iterator[str]:
        with self.path(source).open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            while line := stream.readline(_LONGEST_LINE):
                if not line.isspace():
                    yield line.rstrip()


def _in_time(items: Iterable[_Item], source: str) -> Iterator[_Item]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for count, item in enumerate(items):
        if time.monotonic() > deadline:
            raise FileError(
                f"{source} is too large to go through: only its first {count:,} entries were read"
            )
        yield item


def _compared(sizes: Iterable[tuple[str, Shape]], source: str) -> Sizes:
    first = None
    for where, size in _in_time(sizes, source):
        first = first or size
        if size != first:
            return Sizes(first, size, where)
    if first is None:
        raise FileError(f"{source} is empty")
    return Sizes(first)


def _record(value: bytes, annotated: bool) -> Record:
    datum = message_class("AnnotatedDatum" if annotated else "Datum").FromString(value)
    datum = datum.datum if annotated else datum
    if datum.encoded:
        return Record(_image_shape(io.BytesIO(datum.data)), encoded=True)
    return Record((datum.channels, datum.height, datum.width), encoded=False)


def _image_size(path: Path) -> Shape:
    """OpenCV turns a photograph upright as it reads the file, from version 3.1 on."""
    from PIL import Image

    with Image.open(path) as image:
        turned = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS
        return (image.width, image.height) if turned else (image.height, image.width)


def _image_shape(stream: IO[bytes]) -> Shape:
    from PIL import Image

    with Image.open(stream) as image:
        channels = (
            4
            if image.mode == "P" and "transparency" in image.info
            else _CHANNELS.get(image.mode, 3)
        )
        return channels, image.height, image.width
