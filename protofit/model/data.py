"""The shape of stored samples. One record is read, and the user's files stay as they are."""

from __future__ import annotations

import io
import math
import os
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Mapping, NamedTuple, Tuple, TypeVar, cast

from protofit.errors import FileError
from protofit.model.files import exists
from protofit.model.locating import as_path
from protofit.model.schema import message_class

Shape = Tuple[int, ...]

_Reader = TypeVar("_Reader", bound=Callable[..., Any])
_LONGEST_LINE = 1 << 16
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


def _reader(read: _Reader) -> _Reader:
    """Read each source once, and turn whatever its library raises into a FileError."""

    @wraps(read)
    def cached(self: DataFiles, source: str, *arguments: Any) -> Any:
        key = (read.__name__, source, *arguments)
        if key not in self._results:
            try:
                if not source or not exists(self.path(source)):
                    raise FileError(f"{source or 'its source'} is not here")
                if self.path(source).is_fifo() or self.path(source).is_char_device():
                    raise FileError(f"{source} is a stream, which reading would use up")
                self._results[key] = read(self, source, *arguments)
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
    """A model's data, by the paths in its nets. Every reader raises FileError, with the reason."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._results: dict[tuple[Any, ...], Any] = {}

    def path(self, written: str) -> Path:
        return self.root / as_path(written)

    @_reader
    def record(self, source: str, annotated: bool = False) -> Record:
        """The first sample of an LMDB or LevelDB. SSD's `annotated` records wrap it in field 1."""
        path = self.path(source)
        value = _first_of_leveldb(path) if exists(path / "CURRENT") else _first_of_lmdb(path)
        if value is None:
            raise FileError(f"{source} is empty")
        datum = message_class("AnnotatedDatum" if annotated else "Datum").FromString(value)
        datum = datum.datum if annotated else datum
        shape = (
            _image_shape(io.BytesIO(datum.data))
            if datum.encoded
            else (datum.channels, datum.height, datum.width)
        )
        if min(shape) < 1:
            raise FileError(f"the first record of {source} has no shape")
        return Record(shape, datum.encoded)

    @_reader
    def listed_image(self, source: str, folder: str, paired: bool = False) -> Shape:
        """The first image in a list of `path label` lines, or of `paired` paths."""
        with self.path(source).open("rb") as lines:
            line = (
                lines.readline(_LONGEST_LINE).decode("utf-8-sig", errors="surrogateescape").rstrip()
            )
        name = line.split()[0] if paired else line.rsplit(" ", 1)[0]
        with self.path(folder + name).open("rb") as image:
            return _image_shape(image)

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
        import h5py

        files = []
        for written in (
            self.path(source).read_bytes().decode("utf-8-sig", errors="surrogateescape").split()
        ):
            path = self.path(written)
            with path.open("rb") as stream, h5py.File(
                stream, "r"
            ) as file:  # A stream takes no lock.
                files.append(Hdf5File(path, {name: tuple(file[name].shape) for name in names}))
        if not files:
            raise FileError(f"{source} lists no files")
        return max(files, key=lambda file: sum(map(math.prod, file.shapes.values())))


def shadow_database(database: Path, shadow: Path) -> None:
    """Make a stand-in that can be opened, locked and rewritten in place of an LMDB or LevelDB.

    The large files, which nothing writes to, are links. The small ones are copies.
    """
    import shutil

    shadow.mkdir(parents=True)
    for file in database.iterdir():
        if file.suffix in (".ldb", ".sst") or file.name == "data.mdb":
            _link(file.resolve(), shadow / file.name)
        elif file.is_file() and file.name not in ("LOCK", "lock.mdb"):
            shutil.copyfile(file, shadow / file.name)


def _link(target: Path, link: Path) -> None:
    try:
        link.symlink_to(target)
    except OSError:  # Windows grants symbolic links to few.
        os.link(target, link)


def _first_of_lmdb(path: Path) -> bytes | None:
    import lmdb

    with lmdb.open(
        str(path), readonly=True, lock=False, readahead=False, subdir=path.is_dir()
    ) as database, database.begin() as reading:
        cursor = reading.cursor()
        return bytes(cursor.value()) if cursor.first() else None


def _first_of_leveldb(path: Path) -> bytes | None:
    import plyvel

    with _shadowed(path) as shadow:
        database = plyvel.DB(str(shadow))
        try:
            return next(database.iterator(include_key=False), None)
        finally:
            database.close()


@contextmanager
def _shadowed(database: Path) -> Iterator[Path]:
    import tempfile

    with tempfile.TemporaryDirectory(prefix="protofit-") as folder:
        shadow_database(database, Path(folder, "db"))
        yield Path(folder, "db")


def _image_shape(stream: IO[bytes]) -> Shape:
    from PIL import Image

    with Image.open(stream) as image:
        channels = (
            4
            if image.mode == "P" and "transparency" in image.info
            else _CHANNELS.get(image.mode, 3)
        )
        return channels, image.height, image.width
