"""Decides where to cut, and writes parts that appear together or not at all."""

from __future__ import annotations

import io
import itertools
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator

from protofit.errors import FileError, OptionError
from protofit.sizes import format_size

if TYPE_CHECKING:
    from protofit.tools.hdf5.contents import Contents

Progress = Callable[[int, int], None]

_LARGEST_BLOB = 2**31 - 1


@dataclass(frozen=True)
class Part:
    """A new file, which holds `rows` of `source`."""

    path: Path
    source: Path
    rows: range
    size: int


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move to `folder` if all goes well and vanish if not."""
    with ExitStack() as undo:
        for each in (*reversed(folder.parents), folder):
            if not os.path.lexists(each):
                each.mkdir()
                undo.callback(each.rmdir)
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


def check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise FileError(f"{path} exists, and is not overwritten; choose another folder with -o")


class Cutter:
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
