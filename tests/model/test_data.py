from pathlib import Path

import h5py
import lmdb
import pytest
from PIL import Image

from protofit.errors import FileError
from protofit.model import DataFiles, data, databases
from protofit.model.schema import message_class

BACKENDS = pytest.mark.parametrize("backend", ["lmdb", "leveldb"])


@pytest.fixture
def files():
    return DataFiles(Path.cwd())


def opened_database(backend, sides):
    """A database `db` of square images, still open."""
    records = [
        (
            b"%08d" % key,
            message_class("Datum")(
                channels=1, height=side, width=side, data=bytes(side * side)
            ).SerializeToString(),
        )
        for key, side in enumerate(sides)
    ]
    if backend == "lmdb":
        database = lmdb.open("db")
        with database.begin(write=True) as writing:
            writing.cursor().putmulti(records)
    else:
        database = pytest.importorskip("plyvel").DB("db", create_if_missing=True)
        for record in records:
            database.put(*record)
        database.compact_range()
    return database


def image_list(*sizes):
    for index, (height, width) in enumerate(sizes):
        Image.new("L" if index % 2 else "RGB", (width, height)).save(f"im {index}.png")
    Path("list").write_text("".join(f"{index}.png 0\r\n" for index in range(len(sizes))) + "\n")


@BACKENDS
def test_records_are_counted_and_compared(backend, files):
    opened_database(backend, [4, 4, 5, 6]).close()
    assert files.count_records("db") == 4
    assert files.listed_sizes("db") == ((4, 4), (5, 5), "record 3")


def test_a_large_leveldb_is_not_counted(files, monkeypatch):
    opened_database("leveldb", [4]).close()
    monkeypatch.setattr(databases, "_LARGEST_COUNTED_LEVELDB", 10)
    with pytest.raises(FileError, match="too large to count"):
        files.count_records("db")


def test_a_list_of_one_size(files):
    image_list((3, 4), (3, 4), (3, 4))
    assert files.count_lines("list") == 3
    assert files.listed_sizes("list", "im ", paired=False).same


def test_a_list_is_read_up_to_its_first_other_size(files):
    image_list((3, 4), (4, 3), (3, 4))
    Path("im 2.png").unlink()
    assert files.listed_sizes("list", "im ") == ((3, 4), (4, 3), "1.png")


def test_a_photograph_on_its_side_has_another_size(files):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 3)).save("a.jpg")
    Image.new("RGB", (4, 3)).save("b.jpg", exif=exif.tobytes())
    Path("list").write_text("a.jpg 0\nb.jpg 0\n")
    assert files.listed_sizes("list").other == (4, 3)


def test_a_missing_image_or_a_long_list_gives_no_answer(files, monkeypatch):
    image_list((3, 4), (3, 4))
    with pytest.raises(FileError, match="cannot be read"):
        files.listed_sizes("list", "elsewhere/")
    monkeypatch.setattr(data, "_PATIENCE_SECONDS", -1)
    with pytest.raises(FileError, match="too large to go through"):
        files.listed_sizes("list", "im ")


def test_rows_are_counted_over_all_files(files):
    for rows in (3, 4):
        with h5py.File(f"{rows}.h5", "w") as file:
            file.create_dataset("x", (rows, 2), "f")
    Path("list").write_text("3.h5\n4.h5 3.h5\n")
    assert files.count_hdf5_rows("list", "x") == 10
