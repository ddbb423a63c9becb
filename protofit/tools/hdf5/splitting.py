"""Decides where to cut, and writes the parts and their list."""

from __future__ import annotations

import io
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Iterator

from protofit.errors import FileError, OptionError
from protofit.notices import Notice
from protofit.options import as_path
from protofit.sizes import Size, format_size, parse_size
from protofit.tools.hdf5.listing import listable, read_list
from protofit.tools.hdf5.staging import PartFile, check_free, staged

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
    list_file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    max_size: Size,
    root: str | os.PathLike[str] | None = None,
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
    sources, start = read_list(old_list, None if root is None else Path(as_path("--root", root)))
    new_list, listed_folder = folder / old_list.name, listable(folder, start)
    check_free(new_list)
    try:
        with staged(folder) as scratch:
            cutter = _Cutter(limit, scratch, folder, progress or (lambda _done, _total: None))
            parts_of = cutter.cut(_stems(sources))
            parts = tuple(part for source in sources for part in parts_of[source])
            lines = (os.fsencode(listed_folder / part.path.name) + b"\n" for part in parts)
            (scratch / new_list.name).write_bytes(b"".join(lines))
    except ImportError:
        raise FileError("splitting HDF5 files needs `pip install h5py`") from None
    except (OSError, RuntimeError, TypeError, ValueError) as error:  # h5py raises all four.
        reason = getattr(error, "strerror", None) or error
        raise FileError(f"cannot split into {folder}: {reason}; nothing was written") from None
    return Split(new_list, parts, (_SHUFFLE,))


def _stems(sources: Iterable[Path]) -> dict[Path, str]:
    """What each file's parts are called: distinct even on a disk that ignores case."""
    stems, taken = {}, set()
    for source in dict.fromkeys(sources):
        plain = re.sub(r"\s", "_", source.stem)
        names = (f"{plain}-{number}" if number > 1 else plain for number in itertools.count(1))
        stems[source] = next(name for name in names if name.lower() not in taken)
        taken.add(stems[source].lower())
    return stems


class _Cutter:
    def __init__(self, limit: int, scratch: Path, folder: Path, progress: Progress) -> None:
        self.limit, self.scratch, self.folder, self.progress = limit, scratch, folder, progress
        self.done = self.total = 0

    def cut(self, stems: dict[Path, str]) -> dict[Path, list[Part]]:
        from protofit.tools.hdf5.contents import opened

        # A flaw in the last file should not cost the time of copying the first.
        steps = {}
        for source in stems:
            with opened(source) as contents:
                steps[source] = self._rows_per_part(contents)
                self.total += contents.rows * contents.stored_row_bytes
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
            check_free(path)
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
        with PartFile(path) as file:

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
