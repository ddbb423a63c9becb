"""New files that appear together or not at all."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterator

from protofit.errors import FileError


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move to `folder` if all goes well and vanish if not."""
    with ExitStack() as undo:
        for missing in [each for each in (folder, *folder.parents) if not each.exists()][::-1]:
            missing.mkdir()
            undo.callback(missing.rmdir)
        scratch = Path(tempfile.mkdtemp(prefix=".protofit-", dir=folder))
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch
        for file in list(scratch.iterdir()):
            check_free(folder / file.name)
            undo.callback(file.rename(folder / file.name).unlink)
        scratch.rmdir()
        undo.pop_all()


def check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise FileError(f"{path} exists, and is not overwritten; choose another folder with -o")


class PartFile(io.FileIO):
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
