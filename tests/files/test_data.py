import errno
import itertools
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import h5py
import lmdb
import pytest
from PIL import Image

import protofit
from protofit.files import DataFiles, DataMissing, DataRefused, DataUnread, data_files, databases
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
    Path("list").write_text("".join(f"{index}.png 0\r\n" for index in range(len(sizes))))


@BACKENDS
def test_records_are_counted_and_compared(backend, files):
    opened_database(backend, [4, 4, 5, 6]).close()
    assert files.count_records("db") == 4
    assert files.image_sizes("db") == ((4, 4), True, (6, 6))


def test_an_lmdb_that_is_cut_short_is_not_read(files):
    opened_database("lmdb", [99] * 9).close()
    os.truncate("db/data.mdb", 20_000)
    with pytest.raises(DataUnread, match="cut short"):
        files.record("db")


def test_a_large_leveldb_is_not_counted(files, monkeypatch):
    opened_database("leveldb", [4]).close()
    monkeypatch.setattr(databases, "_LARGEST_COUNTED_LEVELDB", 10)
    with pytest.raises(DataUnread, match="too large to count"):
        files.count_records("db")


def test_a_list_of_one_size(files):
    image_list((3, 4), (3, 4), (3, 4))
    assert files.count_lines("list") == 3
    assert files.image_sizes("list", "im ").mixed is False


def test_a_list_gives_what_was_seen_before_a_missing_image(files):
    image_list((3, 4), (5, 3), (9, 9))
    Path("im 2.png").unlink()
    assert files.image_sizes("list", "im ") == ((3, 3), True, (5, 3))


@pytest.mark.parametrize(("other", "largest"), [("0 1 2", (5, 3)), ("1 0 2", (9, 9))])
def test_labels_get_their_images_size_wherever_a_walk_ends(files, monkeypatch, other, largest):
    image_list((3, 4), (5, 3), (9, 9))
    Path("other").write_text("".join(f"{number}.png 0\n" for number in other.split()))
    with monkeypatch.context() as patch:
        patch.setattr(data_files, "time", SimpleNamespace(monotonic=itertools.count(0, 3).__next__))
        assert files.image_sizes("list", "im ").largest == (5, 3)
    assert files.image_sizes("other", "im ").largest == largest


@pytest.mark.parametrize("rest", ["", "gone.png 0\n"], ids=["whole", "cut short"])
def test_a_list_that_starts_like_a_whole_one_keeps_its_own_largest(files, rest):
    image_list((3, 4), (5, 3), (9, 9))
    Path("part").write_text("0.png 0\n1.png 0\n")
    Path("list").write_text(f"0.png 0\n1.png 0\n2.png 0\n{rest}")
    assert [files.image_sizes(it, "im ").largest for it in ("part", "list")] == [(5, 3), (9, 9)]


def test_a_photograph_on_its_side_has_another_size(files):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 3)).save("a.jpg")
    Image.new("RGB", (4, 3)).save("b.jpg", exif=exif.tobytes())
    Path("list").write_text("a.jpg 0\nb.jpg 0\n")
    assert files.image_sizes("list").mixed
    Path("turned").write_text("b.jpg 0\n")
    assert files.listed_image("turned", "") == (3, 4, 3)


def test_a_missing_image_or_a_long_list_gives_no_answer(files, monkeypatch):
    image_list((3, 4), (3, 4))
    assert files.image_sizes("list", "elsewhere/").mixed is None
    monkeypatch.setattr(data_files, "_PATIENCE_SECONDS", -1)
    assert files.image_sizes("list", "im ").mixed is None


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

    monkeypatch.setattr(Path, "symlink_to", refuse)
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
        assert files.image_sizes("db").mixed is False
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
    assert files.image_sizes("db").mixed is None
    with pytest.raises(DataUnread, match="only one record is read"):
        files.count_records("db")
    assert not databases.shadow_database(Path("db"), Path("shadow"))
    Path("net").write_text(net_on("leveldb").replace('"db"', '"shadow"').replace(BODY, ""))
    script = "net = caffe.Net('net', caffe.TRAIN); print(net.forward()['label'].tolist())"
    assert pycaffe(caffe_python, script) == [0, 0, 0]


IMAGES = "ImageData", 'image_data_param { source: "list" batch_size: 4 }'
HDF5 = "HDF5Data", 'hdf5_data_param { source: "list" batch_size: 4 }'
LISTS = [
    (IMAGES, b"a.png 0\r\nb c.png 1", None),
    (IMAGES, b"a.png\na.png \t1\t\n", None),
    (IMAGES, b"a.png 0\n\n", "list:2:.*blank line"),
    (IMAGES, b"\r\na.png 0\r\n", "list:1:.*blank line"),
    (IMAGES, b"a.png 0\n ", "list:2:.*blank line"),
    (IMAGES, b"a.png 0\na.png\t1\n", "list:2:.*one space before the label"),
    (IMAGES, b"a.png  0\n", "list:1:.*one space before the label"),
    (IMAGES, b"a.png 0\ra.png 1\r", "CR alone"),
    (IMAGES, b"a.png,0\n", "list:1:.*one space before the label"),
    (IMAGES, b"a.png 0 \r\n", "list:1:.*none after it"),
    (IMAGES, b"typo.png 0\na.png 0\n", "list:1:.*typo.png is not here, though"),
    (IMAGES, "a.png 0\n".encode("utf-8-sig"), "list:1:.*byte order mark"),
    (IMAGES, "a.png 0\n".encode("utf-16"), "list:1:.*UTF-16"),
    (IMAGES, b"", "is empty"),
    (HDF5, b"\r\n a.h5\ta.h5\r\n\r\n", None),
    (HDF5, "a.h5\n".encode("utf-8-sig"), "byte order mark"),
    (HDF5, b"a.h5\ntypo.h5\n", "list:2:.*typo.h5 is not here, though"),
    (HDF5, b"\x89HDF\r\n\x1a\n\0", "a text file that lists"),
    (HDF5, b"a.png", "a.png .* is not an HDF5 file"),
    (HDF5, b"unlabelled.h5", "no data set 'label'.*It has: data"),
    (HDF5, b"uneven.h5", "'data' has 2, 'label' has 3"),
]


@pytest.fixture
def samples():
    for name in ("a.png", "b c.png"):
        Image.new("RGB", (4, 3)).save(name)
    for name, rows in {"a": (2, 2), "unlabelled": (2,), "uneven": (2, 3)}.items():
        with h5py.File(f"{name}.h5", "w") as file:
            for top, count in zip(("data", "label"), rows):
                file.create_dataset(top, (count, 3, 4), "f")


def first_shape(files, layer):
    if layer is IMAGES:
        return files.listed_image("list", "")[1:]
    return files.largest_hdf5("list", ("data", "label")).shapes["data"][1:]


@pytest.mark.parametrize(("layer", "text", "fault"), LISTS)
def test_a_list_is_read_or_refused_with_its_cause(files, samples, layer, text, fault):
    Path("list").write_bytes(text)
    if fault is None:
        assert first_shape(files, layer) == (3, 4)
    else:
        with pytest.raises(DataRefused, match=fault):
            first_shape(files, layer)


def test_caffe_refuses_the_same_lists(samples, caffe_python):
    for number, (layer, text, _) in enumerate(LISTS):
        Path(f"list{number}").write_bytes(text)
        net = 'layer {{ name: "d" type: "{}" top: "data" top: "label" {} }}'.format(*layer)
        Path(f"net{number}").write_text(net.replace('"list"', f'"list{number}"'))
    script = f"""
import os, caffe
for number in range({len(LISTS)}):
    if not os.fork():
        caffe.Net("net%d" % number, caffe.TRAIN).forward()
        os._exit(0)
    print(os.wait()[1])"""
    run = subprocess.run([caffe_python, "-c", script], capture_output=True, check=True)
    assert [status == b"0" for status in run.stdout.split()] == [not it[2] for it in LISTS]


def test_a_fork_reads_its_list_by_words(samples):
    Path("list").write_text("a.png\t0 \n\n")
    files = DataFiles(protofit.load(f"mem_param {{ optimize_train: true }} {BODY}"))
    assert (files.listed_image("list", ""), files.count_lines("list")) == ((3, 3, 4), 1)


@pytest.mark.parametrize("layer", [IMAGES, HDF5])
def test_a_list_without_its_files_is_data_that_is_elsewhere(files, layer):
    Path("list").write_text("far/a\nfar/b\n")
    with pytest.raises(DataMissing) as raised:
        first_shape(files, layer)
    assert raised.value.path == "far/a"


def test_data_that_needs_an_extra_names_it(files, monkeypatch):
    opened_database("leveldb", [4]).close()
    monkeypatch.setitem(sys.modules, "plyvel", None)
    with pytest.raises(DataUnread, match=r"protofit\[leveldb]") as raised:
        files.record("db")
    assert raised.value.extra == "leveldb"


def test_of_very_many_hdf5_files_the_largest_are_opened(files, monkeypatch):
    monkeypatch.setattr(data_files, "_MOST_FILES", 2)
    for rows in (1, 2, 3):
        with h5py.File(f"{rows}.h5", "w") as file:
            file["x"] = [[0.0] * 1000] * rows
    Path("list").write_text("1.h5 2.h5 3.h5")
    assert files.largest_hdf5("list", ("x",)).shapes == {"x": (3, 1000)}
    with pytest.raises(DataUnread, match="too many files"):
        files.count_hdf5_rows("list", "x")
