"""The shape and number of stored samples. Little is read, and the user's files stay as they are."""

from __future__ import annotations

import codecs
import io
import itertools
import math
import re
import time
from contextlib import closing, suppress
from functools import wraps
from pathlib import Path
from typing import IO, Any, Callable, Generator, Iterator, Mapping, NamedTuple, TypeVar, cast

from protofit.errors import FileError, Location
from protofit.files.databases import count_records, is_database, open_records
from protofit.files.reading import exists, short
from protofit.model import Model, Shape
from protofit.model.schema import message_class
from protofit.notices import listed
from protofit.text import Source
from protofit.text.values import is_utf16

_Reader = TypeVar("_Reader", bound=Callable[..., Any])
_PATIENCE_SECONDS = 5  # For one look through a whole source.
_MOST_FILES = 1000  # Of a list, that are opened for one answer.
_START_BYTES = 4096
_EXTRAS = {"h5py": "hdf5", "plyvel": "leveldb"}
_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_CHANNELS = {"1": 1, "L": 1, "I": 1, "I;16": 1, "F": 1, "LA": 4, "RGBA": 4}  # As in OpenCV.
# Stock ImageData takes all before a line's last space for the name. Most forks read by words.
_BAD_IMAGE_LINES = {
    rb"\n(?:[ \t\r]*\n|[ \t\r]+\Z)": "takes this blank line for an image's name; delete it",
    rb"\r[^\r\n]": "does not take CR alone for the end of a line; save the list with LF or CRLF",
    rb"(?m)\.\w+(?:(?:[\t,;] *|  +)-?\d+| -?\d+ +)\r?$": (
        "needs one space before the label, and none after it"
    ),
}


class DataMissing(FileError):
    """The data is not on this machine. `path` is what is missing, as Caffe would spell it."""

    path = ""


class DataUnread(FileError):
    """The data is here, but protofit cannot read it. `extra` names the one that would."""

    extra: str | None = None


class DataRefused(FileError):
    """The data is here, and Caffe would stop at it."""


class Record(NamedTuple):
    shape: Shape
    encoded: bool


class Hdf5File(NamedTuple):
    path: Path
    shapes: Mapping[str, Shape]


class ImageSizes(NamedTuple):
    """The least height and width that were seen, and the size with the most pixels.

    `mixed` is None if all that were read are alike, but the rest might differ.
    """

    least: Shape = ()
    mixed: bool | None = None
    largest: Shape = ()


def _reader(read: _Reader) -> _Reader:
    """Read each source once, and give whatever goes wrong one of the three kinds."""

    @wraps(read)
    def cached(self: DataFiles, source: str, *arguments: Any, **options: Any) -> Any:
        key, results = (read.__name__, source, *arguments, *options.items()), self._model.data_read
        if key not in results:
            try:
                self._require(source)
                results[key] = read(self, source, *arguments, **options)
            except (DataMissing, DataRefused) as error:
                results[key] = error
            except Exception as error:
                results[key] = _unread(source, error)
        if isinstance(results[key], FileError):
            raise results[key].with_traceback(None)
        return results[key]

    return cast(_Reader, cached)


def _unread(source: str, error: Exception) -> DataUnread:
    if isinstance(error, FileError):
        return DataUnread(error.message)
    if isinstance(error, ImportError) and error.name in _EXTRAS:
        extra = _EXTRAS[error.name]
        unread = DataUnread(f'reading {source} needs `pip install "protofit[{extra}]"`')
        unread.extra = extra
        return unread
    return DataUnread(f"{source} cannot be read ({error})")


class DataFiles:
    """A model's data, by the paths in its nets.

    A reader that has no answer raises DataMissing, DataUnread or DataRefused.
    """

    def __init__(self, model: Model) -> None:
        self.path = model.path
        self._model = model

    @_reader
    def record(self, source: str, annotated: bool = False) -> Record:
        """The first sample of an LMDB or LevelDB. SSD's `annotated` records wrap it in field 1."""
        with open_records(self.path(source)) as values:
            value = next(values, None)
        if value is None:
            raise DataRefused(f"{source} is empty")
        record = _record(value, annotated)
        if min(record.shape) < 1:
            raise FileError(f"the first record of {source} has no shape")
        return record

    @_reader
    def listed_image(self, source: str, folder: str, paired: bool = False) -> Shape:
        """The first image in a list of `path label` lines, or of `paired` paths."""
        names = list(itertools.islice(self._listed_names(source, paired), _MOST_FILES))
        self._require_listed(source, folder, names[0], names)
        return _image_shape(self.path(folder + names[0]))

    @_reader
    def image_sizes(
        self, source: str, folder: str = "", paired: bool = False, annotated: bool = False
    ) -> ImageSizes:
        """Of the images of a list or the records of a database, as many as there is time for."""
        deadline, is_whole = time.monotonic() + _PATIENCE_SECONDS, False
        seen: list[Shape] = []
        sizes = self._sizes(source, folder, paired, annotated)
        with closing(sizes), suppress(FileError):
            for size in sizes:
                seen.append(size)
                if time.monotonic() > deadline:
                    break
            else:
                is_whole = True
        # Labels have their images' sizes, and must get the same largest wherever each walk ends.
        walks = self._model.data_read.setdefault(("walks",), [])
        lead, _ = next((it for it in walks if _are_in_step(it, (seen, is_whole))), (seen, is_whole))
        walks.append((seen, is_whole))
        return ImageSizes(
            least=tuple(map(min, zip(*set(seen)))),
            mixed=len(set(seen)) > 1 or (False if is_whole else None),
            largest=max(lead, key=math.prod, default=()),
        )

    def _sizes(
        self, source: str, folder: str, paired: bool, annotated: bool
    ) -> Generator[Shape, None, None]:
        if is_database(self.path(source)):
            with open_records(self.path(source)) as values:
                for value in values:
                    yield _record(value, annotated).shape[1:]
        else:
            for name in self._listed_names(source, paired):
                self._require(folder + name)
                yield _image_shape(self.path(folder + name))[1:]

    @_reader
    def count_records(self, source: str) -> int:
        """An LMDB knows its count. A LevelDB is gone through, if it is small."""
        return count_records(self.path(source))

    @_reader
    def count_lines(self, source: str) -> int:
        """Of a list of samples. Blank lines are not counted."""
        return sum(1 for _ in self._sample_lines(source))

    @_reader
    def count_hdf5_rows(self, source: str, name: str) -> int:
        """Of the data set `name`, in all the files of a list."""
        entries, files = self._hdf5_list(source), self._hdf5_files(source, (name,))
        if len(files) < len(set(entries)):
            raise FileError(f"{source} lists too many files to count their rows")
        return sum(files[written].shapes[name][0] for written in entries)

    @_reader
    def window_channels(self, source: str) -> int:
        """A window file starts with `#`, an index, an image's path and its channels."""
        return int(self._list(source).split(None, 4)[3])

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
        files = self._hdf5_files(source, names).values()
        return max(files, key=lambda file: sum(map(math.prod, file.shapes.values())))

    @_reader
    def _hdf5_files(self, source: str, names: tuple[str, ...]) -> dict[str, Hdf5File]:
        """The largest on the disk, if there are very many."""
        paths = {written: self.path(written) for written in self._hdf5_list(source)}
        largest = sorted(paths, key=lambda written: -paths[written].stat().st_size)[:_MOST_FILES]
        return {written: _hdf5_file(paths[written], names) for written in largest}

    @_reader
    def _hdf5_list(self, source: str) -> list[str]:
        entries = [_name(word) for word in self._list(source).split()]
        for written in dict.fromkeys(entries):
            self._require_listed(source, "", written, entries)
        return entries

    def _listed_names(self, source: str, paired: bool) -> Iterator[str]:
        for line in self._sample_lines(source):
            yield _name(line.split()[0] if paired else line.rsplit(None, 1)[0])

    def _sample_lines(self, source: str) -> Iterator[bytes]:
        data = self._list(source)
        if not self._model.fork and not self._model.foreign_sections:
            for pattern, fault in _BAD_IMAGE_LINES.items():
                # With a break before the first line, a match starts one byte into its own line.
                if match := re.search(pattern, b"\n" + data):
                    raise DataRefused(f"Caffe {fault}", Source(source, data).locate(match.start()))
        return (line for line in io.BytesIO(data) if not line.isspace())

    def _list(self, source: str) -> bytes:
        """A list's bytes, which every Caffe takes as they are."""
        with self.path(source).open("rb") as stream:
            start = stream.read(_START_BYTES)
            if is_utf16(start):
                fault = "is UTF-16, which Caffe cannot read; save it as UTF-8 without a BOM"
            elif start.startswith(codecs.BOM_UTF8):
                fault = (
                    "starts with a byte order mark (BOM), which Caffe takes for a part of the "
                    "first name; save it as UTF-8 without a BOM"
                )
            elif b"\0" in start:
                fault = "is not plain text; the source must be a text file that lists the data"
            elif not start.strip():
                fault = "is empty, so Caffe would stop"
            else:
                return start + stream.read()
        raise DataRefused(f"this list {fault}", Location(source, 1, 1, ""))

    def _require(self, written: str) -> None:
        path = self.path(written)
        if not written or not exists(path) or (path.is_dir() and not any(path.iterdir())):
            missing = DataMissing(f"{written or 'its source'} is not here")
            missing.path = written
            raise missing
        if path.is_fifo() or path.is_char_device():
            raise FileError(f"{written} is a stream, which reading would use up")

    def _require_listed(self, source: str, folder: str, name: str, entries: list[str]) -> None:
        """If none of the listed files is here, the data is on another machine."""
        try:
            self._require(folder + name)
        except DataMissing as missing:
            if not any(exists(self.path(folder + other)) for other in entries):
                raise
            data = self._list(source)
            place = re.search(
                rb"(?<!\S)%s(?!\S)" % re.escape(name.encode(errors="surrogateescape")), data
            )
            raise DataRefused(
                f"{missing.message}, though other files of this list are, so Caffe would stop",
                Source(source, data).locate(place.start() if place else 0),
            ) from None


def _are_in_step(*walks: tuple[list[Shape], bool]) -> bool:
    """Whether two walks met the same several sizes, and the shorter one was cut short."""
    (shorter, is_whole), (longer, _) = sorted(walks, key=lambda walk: len(walk[0]))
    return not is_whole and len(set(shorter)) > 1 and shorter == longer[: len(shorter)]


def _name(word: bytes) -> str:
    return word.decode(errors="surrogateescape")


def _hdf5_file(path: Path, names: tuple[str, ...]) -> Hdf5File:
    import h5py

    with path.open("rb") as stream:  # Opened as a stream, the file takes no lock.
        try:
            file = h5py.File(stream, "r")
        except OSError:
            raise DataRefused(f"{short(path)} is cut short, or is not an HDF5 file") from None
        with file:
            for name in names:
                if name not in file:
                    raise DataRefused(
                        f"{short(path)} has no data set '{name}', which Caffe needs for the top "
                        f"of that name. It has: {listed(file)}"
                    )
            shapes = {name: tuple(file[name].shape) for name in names}
    if len({shape[:1] for shape in shapes.values()}) > 1:
        rows = listed(f"'{name}' has {math.prod(shape[:1])}" for name, shape in shapes.items())
        raise DataRefused(f"Caffe needs as many rows in each data set of {short(path)}, but {rows}")
    return Hdf5File(path, shapes)


def _record(value: bytes, annotated: bool) -> Record:
    datum = message_class("AnnotatedDatum" if annotated else "Datum").FromString(value)
    datum = datum.datum if annotated else datum
    if datum.encoded:
        return Record(_image_shape(io.BytesIO(datum.data)), encoded=True)
    return Record((datum.channels, datum.height, datum.width), encoded=False)


def _image_shape(image_file: Path | IO[bytes]) -> Shape:
    """OpenCV turns a photograph upright as it reads a path, from version 3.1 on."""
    from PIL import Image

    with Image.open(image_file) as image:
        is_clear = image.mode == "P" and "transparency" in image.info
        channels = 4 if is_clear else _CHANNELS.get(image.mode, 3)
        turns = isinstance(image_file, Path) and "exif" in image.info
        if turns and image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS:
            return channels, image.width, image.height
        return channels, image.height, image.width
