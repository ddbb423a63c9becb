import errno
import os
from contextlib import closing
from pathlib import Path

import h5py
import lmdb
import pytest
from PIL import Image

import protofit
from protofit.errors import FileError
from protofit.files import DataFiles, data_files, databases
from protofit.model.schema import message_class
from tests.nets import BODY
from tests.support import pycaffe

BACKENDS = pytest.mark.parametrize("backend", ["lmdb", "leveldb"])


@pytest.fixture
def files():
    return DataFiles(protofit.load(BODY))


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
    monkeypatch.setattr(data_files, "_PATIENCE_SECONDS", -1)
    with pytest.raises(FileError, match="too large to go through"):
        files.listed_sizes("list", "im ")


def test_rows_are_counted_over_all_files(files):
    for rows in (3, 4):
        with h5py.File(f"{rows}.h5", "w") as file:
            file.create_dataset("x", (rows, 2), "f")
    Path("list").write_text("3.h5\n4.h5 3.h5\n")
    assert files.count_hdf5_rows("list", "x") == 10


@pytest.fixture
def no_links(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EXDEV, "another drive")

    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(databases, "_COPIED_BYTES", 1)


def net_on(backend):
    return (
        'layer { name: "data" type: "Data" top: "data" top: "label" data_param { source: "db" '
        f"backend: {backend.upper()} batch_size: 3 }} }}\n{BODY}"
    )


@BACKENDS
def test_a_database_that_the_script_has_open_is_read_and_test_run(backend, files, caffe_python):
    with closing(opened_database(backend, [12] * 3)):
        assert files.record("db").shape == (1, 12, 12)
        assert files.count_records("db") == 3
        assert files.listed_sizes("db").same
        assert protofit.check(
            protofit.load(net_on(backend)), caffe=caffe_python, device="cpu"
        ).survived


def test_the_first_records_of_an_lmdb_stand_in_where_links_fail(no_links, caffe_python):
    with closing(opened_database("lmdb", [12] * 3)):
        assert not databases.shadow_database(Path("db"), Path("shadow"))
        assert DataFiles(protofit.load(BODY)).count_records("shadow") == 1
        assert protofit.check(
            protofit.load(net_on("lmdb")), caffe=caffe_python, device="cpu"
        ).survived


def test_the_first_table_of_a_leveldb_stands_in_where_links_fail(no_links, files, caffe_python):
    plyvel = pytest.importorskip("plyvel")
    with closing(plyvel.DB("db", create_if_missing=True)) as database:
        for label in range(3):
            datum = message_class("Datum")(
                channels=1, height=12, width=12, data=bytes(144), label=label
            )
            database.put(b"%d" % label, datum.SerializeToString())
            database.compact_range(start=b"%d" % label, stop=b"%d" % label)
    assert files.record("db").shape == (1, 12, 12)
    for ask in (files.count_records, files.listed_sizes):
        with pytest.raises(FileError, match="only one record is read"):
            ask("db")
    assert not databases.shadow_database(Path("db"), Path("shadow"))
    Path("net").write_text(net_on("leveldb").replace('"db"', '"shadow"').replace(BODY, ""))
    script = "net = caffe.Net('net', caffe.TRAIN); print(net.forward()['label'].tolist())"
    assert pycaffe(caffe_python, script) == [0, 0, 0]
