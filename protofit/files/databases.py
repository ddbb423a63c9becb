"""Reads an LMDB or a LevelDB without locking or changing it, whoever has it open."""

from __future__ import annotations

import itertools
import mmap
import os
import pickle
import shutil
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Iterator, Tuple

from protofit.errors import FileError
from protofit.files.reading import exists
from protofit.sizes import MIB

_Pairs = Iterator[Tuple[bytes, bytes]]

_LARGEST_COUNTED_LEVELDB = 256 * MIB
_COPIED_BYTES = 64 * MIB  # Of a database that no link can lead to.
_COPIED_RECORDS = 4096
_TABLES = (".ldb", ".sst")
_LMDB_OPTIONS = {"readonly": True, "lock": False, "readahead": False}
_LMDB_READER = f"""
import os, pickle, sys
path, *sys.path = sys.argv[1:]
import lmdb
database = lmdb.open(path, subdir=os.path.isdir(path), **{_LMDB_OPTIONS})
pickle.dump(database.stat()["entries"], sys.stdout.buffer)
for pair in database.begin().cursor():
    pickle.dump(pair, sys.stdout.buffer)
"""


def is_database(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".mdb"


@contextmanager
def open_records(path: Path) -> Iterator[Iterator[bytes]]:
    """The values, in the order in which Caffe reads them."""
    if _is_leveldb(path):
        with _leveldb(path) as values:
            yield values
    else:
        with _lmdb(path) as (_, pairs):
            yield (value for _, value in pairs)


def count_records(path: Path) -> int:
    if not _is_leveldb(path):
        with _lmdb(path) as (count, _):
            return count
    if sum(file.stat().st_size for file in path.iterdir()) > _LARGEST_COUNTED_LEVELDB:
        raise FileError(f"{path} is a LevelDB, and too large to count")
    with _leveldb(path) as values:
        return sum(1 for _ in values)


def shadow_database(database: Path, shadow: Path) -> bool:
    """Make a stand-in that can be opened, locked and rewritten in place of an LMDB or LevelDB.

    The large files, which nothing writes to, are links. Where no link can be made, as to another
    drive on Windows, only the first records are copied. Returns whether all records are there.
    """
    shadow.mkdir(parents=True)
    if _is_leveldb(database):
        return _shadow_leveldb(database, shadow)
    linked = _link(database / "data.mdb", shadow / "data.mdb")
    return linked or _copy_first_records(database, shadow)


def _shadow_leveldb(database: Path, shadow: Path) -> bool:
    room, is_whole = _COPIED_BYTES, True
    for file in sorted(database.iterdir()):  # Tables are numbered as they are written.
        copy = shadow / file.name
        if file.suffix not in _TABLES:
            if file.is_file() and file.name != "LOCK":
                shutil.copyfile(file, copy)
        elif _link(file, copy):
            continue
        elif room > 0:
            room -= shutil.copyfile(file, copy).stat().st_size
        else:
            copy.touch()  # LevelDB wants every table to be there, but steps over an empty one.
            is_whole = False
    return is_whole


def _copy_first_records(database: Path, shadow: Path) -> bool:
    import lmdb

    first, room = [], _COPIED_BYTES
    try:
        with _lmdb(database) as (count, pairs):
            for key, value in pairs:
                first.append((key, value))
                room -= len(key) + len(value)
                if room <= 0 or len(first) == _COPIED_RECORDS:
                    break
        # Windows takes the whole size at once. A record wastes less than a page or its own size.
        size = 2 * (_COPIED_BYTES - room) + (len(first) + 64) * 4 * mmap.PAGESIZE
        with lmdb.open(str(shadow), map_size=size, sync=False) as copy, copy.begin(
            write=True
        ) as writing:
            writing.cursor().putmulti(first)
    except lmdb.Error as error:
        raise FileError(f"cannot copy the first records of {database}: {error}") from None
    return len(first) == count


def _link(target: Path, link: Path) -> bool:
    with suppress(OSError, ValueError):  # Relative, so that it holds in a container too.
        link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
        return True
    with suppress(OSError):  # Windows grants symbolic links to few.
        os.link(target.resolve(), link)
        return True
    return False


def _is_leveldb(path: Path) -> bool:
    return exists(path / "CURRENT")


@contextmanager
def _lmdb(path: Path) -> Iterator[tuple[int, _Pairs]]:
    """The number of records, and their keys and values."""
    import lmdb

    try:
        database = lmdb.open(str(path), subdir=path.is_dir(), **_LMDB_OPTIONS)
    except lmdb.Error as error:
        if "already open" not in str(error):
            raise
        with _lmdb_in_child(path) as records:
            yield records
    else:
        with database, database.begin() as reading:
            # The file is mapped, so reading past its end would kill this process.
            size = (path / "data.mdb" if path.is_dir() else path).stat().st_size
            if size <= database.info()["last_pgno"] * database.stat()["psize"]:
                raise FileError(f"{path} seems to be cut short, as by a copy that did not finish")
            yield database.stat()["entries"], iter(reading.cursor())


@contextmanager
def _lmdb_in_child(path: Path) -> Iterator[tuple[int, _Pairs]]:
    """py-lmdb opens a file only once in a process, and the calling script may have done so."""
    command = [sys.executable, "-c", _LMDB_READER, str(path), *map(str, sys.path)]
    with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as child:
        assert child.stdout
        try:
            count = pickle.load(child.stdout)
            yield count, (pickle.load(child.stdout) for _ in range(count))
        except (EOFError, pickle.UnpicklingError):
            raise FileError(f"{path} is open in this process, and another cannot read it") from None
        finally:
            child.kill()


@contextmanager
def _leveldb(path: Path) -> Iterator[Iterator[bytes]]:
    import plyvel

    with tempfile.TemporaryDirectory(prefix="protofit-") as folder:
        is_whole = shadow_database(path, Path(folder, "db"))
        with closing(plyvel.DB(str(Path(folder, "db")))) as database, database.iterator(
            include_key=False
        ) as values:
            yield values if is_whole else _only_first(values, path)


def _only_first(values: Iterator[bytes], path: Path) -> Iterator[bytes]:
    yield from itertools.islice(values, 1)
    raise FileError(f"{path} is a large LevelDB on another drive, so only one record is read")
