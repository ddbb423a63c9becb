"""Reads an LMDB or a LevelDB without locking or changing it."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from protofit.errors import FileError
from protofit.model.files import exists

_LARGEST_COUNTED_LEVELDB = 256 << 20


def is_database(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".mdb"


@contextmanager
def open_records(path: Path) -> Iterator[Iterator[bytes]]:
    """The values, in the order in which Caffe reads them."""
    if _is_leveldb(path):
        with _leveldb(path) as database, database.iterator(include_key=False) as values:
            yield values
    else:
        with _lmdb(path) as database, database.begin() as reading:
            yield reading.cursor().iternext(keys=False)


def count_records(path: Path) -> int:
    if not _is_leveldb(path):
        with _lmdb(path) as database:
            return int(database.stat()["entries"])
    if sum(file.stat().st_size for file in path.iterdir()) > _LARGEST_COUNTED_LEVELDB:
        raise FileError(f"{path} is a LevelDB, and too large to count")
    with _leveldb(path) as database, database.iterator(include_value=False) as keys:
        return sum(1 for _ in keys)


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


def _is_leveldb(path: Path) -> bool:
    return exists(path / "CURRENT")


def _lmdb(path: Path) -> Any:
    import lmdb

    return lmdb.open(str(path), readonly=True, lock=False, readahead=False, subdir=path.is_dir())


@contextmanager
def _leveldb(path: Path) -> Iterator[Any]:
    import tempfile

    import plyvel

    with tempfile.TemporaryDirectory(prefix="protofit-") as folder:
        shadow_database(path, Path(folder, "db"))
        database = plyvel.DB(str(Path(folder, "db")))
        try:
            yield database
        finally:
            database.close()
