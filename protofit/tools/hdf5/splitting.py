"""`split-hdf5`: from the list that HDF5Data reads to a list of smaller files."""

from __future__ import annotations

import io
import itertools
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator

from protofit.errors import FileError, OptionError
from protofit.files import Locator, exists
from protofit.files.reading import read_bytes
from protofit.files.writing import make_folder
from protofit.model import portable_path
from protofit.notices import Notice
from protofit.options import PathLike, as_path
from protofit.sizes import Size, format_size, parse_size
from protofit.text import text_of
from protofit.text.document import MAX_BYTES

if TYPE_CHECKING:
    from protofit.tools.hdf5.contents import Contents

Progress = Callable[[int, int], None]

_LARGEST_BLOB = 2**31 - 1
_SHUFFLE = Notice(
    "shuffle",
    "With `shuffle: true`, Caffe now mixes the rows within a part and the order among parts, but "
    "never rows of different parts. If the data is sorted, by class for example, shuffle it before "
    "it is split.",
)


@dataclass(frozen=True)
class Part:
    """A new file, which holds `rows` of `source`."""

    path: Path
    source: Path
    rows: range
    size: int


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
    _check_free(new_list)
    try:
        with _staged(folder) as scratch:
            cutter = _Cutter(limit, scratch, folder, progress or (lambda _done, _total: None))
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
    data = read_bytes(list_file)
    text = text_of(data)
    if "\0" in text or len(data) > MAX_BYTES:
        raise FileError(f"{list_file} is not a list; give the HDF5Data layer's source, a text file")
    if not text.strip():
        raise FileError(f"{list_file} lists no files")
    return re.findall(r"\S+", text, re.ASCII)


def _find(name: str, root: Path, list_file: Path) -> Path:
    place = root / portable_path(name)
    if not exists(place):
        raise FileError(
            f"cannot find {name}, which {list_file} lists, from {root}. Give --root DIR, the "
            "folder that Caffe is started in"
        )
    return place.resolve()


def _listable(folder: Path, root: Path) -> Path:
    """A way to write `folder` in a list, where Caffe ends a name at any white space."""
    spellings = [os.path.realpath(folder)]  # `resolve` raises on a loop of links.
    with suppress(ValueError):  # No path leads from one drive to another.
        spellings.append(os.path.relpath(spellings[0], root))
    for spelling in spellings:
        if not re.search(r"\s", spelling, re.ASCII):
            return Path(spelling)
    raise OptionError(f"Caffe cannot read a listed path with a space in it, as {folder} has")


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move to `folder` if all goes well and vanish if not.

    `replace_files` would make each part twice, and hold off signals while it copies gigabytes.
    """
    with ExitStack() as undo:
        make_folder(folder, undo)
        scratch = Path(tempfile.mkdtemp(prefix=".protofit-", dir=folder))
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch
        for file in list(scratch.iterdir()):
            target = folder / file.name
            target.touch(exist_ok=False)  # A rename would replace a file that came meanwhile.
            undo.callback(target.unlink)
            file.replace(target)
        scratch.rmdir()
        undo.pop_all()


def _check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise FileError(f"{path} exists, and is not overwritten; choose another folder with -o")


class _Cutter:
    def __init__(self, limit: int, scratch: Path, folder: Path, progress: Progress) -> None:
        self.limit, self.scratch, self.folder, self.progress = limit, scratch, folder, progress
        self.done = self.total = 0

    def cut(self, sources: Iterable[Path]) -> dict[Path, list[Part]]:
        from protofit.tools.hdf5.contents import opened

        # A flaw in the last file should not cost the time of copying the first.
        stems, steps = _stems(sources), {}
        for source in stems:
            with opened(source) as contents:
                steps[source] = self._rows_per_part(contents)
                self.total += contents.rows * contents.stored_row_bytes
            self.progress(0, self.total)
        parts = {}
        for source, stem in stems.items():
            with opened(source) as contents:
                parts[source] = list(self._parts(contents, stem, steps[source]))
        return parts

    def _rows_per_part(self, contents: Contents) -> int:
        empty = io.BytesIO()
        contents.copy(range(0), empty, lambda _bytes: None)
        frame = len(empty.getvalue())
        rows = min(
            (self.limit - frame) // max(1, contents.stored_row_bytes),
            self.limit // max(1, contents.loaded_row_bytes),
            _LARGEST_BLOB // max(1, contents.widest_row),
        )
        if rows < 1:
            least = max(frame + contents.stored_row_bytes, contents.loaded_row_bytes)
            raise self._row_too_large(contents, least)
        return rows

    def _parts(self, contents: Contents, stem: str, step: int) -> Iterator[Part]:
        first = 0
        for number in itertools.count():
            path = self.folder / f"{stem}_{number:04}.h5"
            _check_free(path)
            while True:
                rows, done = range(first, min(first + step, contents.rows)), self.done
                size = self._write(contents, rows, self.scratch / path.name)
                if size <= self.limit:
                    break
                # Chunks and values of variable length take room that only writing shows.
                if len(rows) <= 1:
                    raise self._row_too_large(contents, size)
                step, self.done = max(1, len(rows) * self.limit // size), done
            yield Part(path, contents.path, rows, size)
            first = rows.stop
            if first == contents.rows:
                return

    def _write(self, contents: Contents, rows: range, path: Path) -> int:
        with _PartFile(path) as file:

            def advance(amount: int) -> None:
                file.check()
                self.done += amount
                self.progress(min(self.done, self.total), self.total)

            try:
                contents.copy(rows, file, advance)
            finally:
                file.check()
        return path.stat().st_size

    def _row_too_large(self, contents: Contents, size: int) -> OptionError:
        if contents.widest_row > _LARGEST_BLOB:
            return OptionError(f"one row of {contents.path} is more than a blob of Caffe can hold")
        return OptionError(
            f"a part with one row of {contents.path} takes {format_size(size)} ({size} bytes), "
            f"which is larger than --max-size {format_size(self.limit)}"
        )


class _PartFile(io.FileIO):
    """Keeps a failed write from the HDF5 library, which can crash closing such a file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def check(self) -> None:
        if self._failure:
            raise self._failure


def _stems(sources: Iterable[Path]) -> dict[Path, str]:
    """What each file's parts are called: distinct even on a disk that ignores case."""
    stems, taken = {}, set()
    for number, source in enumerate(dict.fromkeys(sources), 1):
        stem = re.sub(r"\s", "_", source.stem)
        while stem.lower() in taken:
            stem += f"-{number}"
        stems[source] = stem
        taken.add(stem.lower())
    return stems
