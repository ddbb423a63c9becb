import copy
import dataclasses
import pickle
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
import pytest

from protofit.errors import FileError, OptionError
from protofit.tools.hdf5 import contents, split_hdf5, splitting
from tests.support import cli, pycaffe, write

LIMIT = 20 * 1024


def make(name="data.h5", rows=100, seed=0, **storage):
    """1 KiB a row, listed in train.txt after the files that were made before."""
    Path(name).parent.mkdir(exist_ok=True)
    data = np.random.RandomState(seed).rand(rows, 4, 8, 8).astype("f4")
    with h5py.File(name, "w") as file:
        file.create_dataset("data", data=data, **storage)
        file["label"] = np.arange(rows, dtype="f4") + 1000 * seed
    with Path("train.txt").open("a") as listing:
        print(name, file=listing)


def listed(list_file):
    return Path(list_file).read_text().split()


def rows_of(list_file, name):
    pieces = []
    for path in listed(list_file):
        with h5py.File(path, "r") as file:
            pieces.append(file[name][()])
    return np.concatenate(pieces)


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def split(max_size=LIMIT, **options):
    return split_hdf5("train.txt", "parts", max_size=max_size, **options)


@pytest.mark.parametrize(
    "storage",
    [{}, {"chunks": (6, 1, 8, 8)}, {"compression": "gzip", "shuffle": True}, {"fletcher32": True}],
)
def test_parts_hold_the_same_rows_in_order_under_the_limit(storage):
    make("a/data.h5", 100, 1, **storage)
    make("b/DATA.h5", 7, 2, **storage)
    before = snapshot()
    result = split()
    for name in ("data", "label"):
        assert np.array_equal(rows_of(result.list_file, name), rows_of("train.txt", name))
    assert result.list_file == Path("parts/train.txt")
    assert 7 <= len(result.parts) <= 14
    assert all(part.size == part.path.stat().st_size <= LIMIT for part in result.parts)
    assert len({part.path.name.lower() for part in result.parts}) == len(result.parts)
    assert before.items() <= snapshot().items()
    with h5py.File(result.parts[0].path, "r") as file:
        assert file["data"].compression == storage.get("compression")


def test_every_data_set_type_and_attribute_is_kept():
    make(rows=40)
    with h5py.File("outside.h5", "w") as file:
        file["far"] = np.arange(40)
    with h5py.File("data.h5", "a") as file:
        file["big_endian"] = np.arange(40, dtype=">i2")
        file["deep/er/flags"] = np.arange(40) % 3 == 0
        file["pairs"] = np.array([(n, n / 2) for n in range(40)], [("a", "u1"), ("b", "f8")])
        file["names"] = np.array([f"名{n}" * 20 for n in range(40)], h5py.string_dtype())
        ragged = file.create_dataset("ragged", (40,), h5py.vlen_dtype("i4"))
        for row in range(40):
            ragged[row] = np.arange(row + 1)
        file["hollow"] = np.zeros((40, 0))
        file["version"] = 3
        file["soft"] = h5py.SoftLink("/label")
        file["far"] = h5py.ExternalLink("outside.h5", "/far")
        file["deep/up"] = file["deep"]
        for name in ("/", "data", "deep/er", "version"):
            file[name].attrs.update(
                note=f"é {name}", mean=np.float16([1, 2]), no=h5py.Empty(np.dtype("f4"))
            )
        # As MATLAB writes a string: its type promises a closing zero, for which there is no room.
        string = h5py.h5t.C_S1.copy()
        string.set_size(6)
        scalar = h5py.h5s.create(h5py.h5s.SCALAR)
        h5py.h5a.create(file["data"].id, b"class", string, scalar).write(
            np.array(b"single"), string
        )
    result = split()
    assert len(result.parts) > 2
    tables = ["big_endian", "deep/up/er/flags", "pairs", "names", "ragged", "hollow", "soft", "far"]
    with h5py.File("data.h5", "r") as whole:
        for part in result.parts:
            with h5py.File(part.path, "r") as file:
                assert set(file) == set(whole)
                assert file["version"][()] == 3
                for name in tables:
                    assert file[name].id.get_type() == whole[name].id.get_type()
                    expected = whole[name][()][part.rows.start : part.rows.stop]
                    assert repr(file[name][()].tolist()) == repr(expected.tolist())
                for name in ("/", "data", "deep/er", "version"):
                    assert repr(sorted(file[name].attrs.items())) == repr(
                        sorted(whole[name].attrs.items())
                    )


def test_the_limit_also_holds_for_the_floats_that_caffe_makes_of_bytes():
    with h5py.File("data.h5", "w") as file:
        file["data"] = np.zeros((50, 1024), "u1")
    write("train.txt", "data.h5")
    assert [len(part.rows) for part in split().parts] == [5] * 10


def test_rows_are_streamed_in_slabs_even_when_one_is_larger_than_a_slab(monkeypatch):
    monkeypatch.setattr(contents, "SLAB_BYTES", 700)
    make(rows=30)
    told = []
    result = split(progress=lambda done, total: told.append((done, total)))
    assert np.array_equal(rows_of(result.list_file, "data"), rows_of("train.txt", "data"))
    assert max(np.diff([done for done, _ in told])) <= 700
    assert told[-1] == (30 * 1028, 30 * 1028)


def test_a_file_listed_twice_is_written_once_and_read_twice():
    make(rows=30)
    write("train.txt", "data.h5\r\ndata.h5\r\n".encode("utf-16"))
    result = split()
    assert rows_of(result.list_file, "label").tolist() == [*range(30)] * 2
    assert len(list(Path("parts").glob("*.h5"))) == len(result.parts) / 2


def test_listed_paths_are_followed_from_where_caffe_starts(monkeypatch, tmp_path):
    make("sets/data.h5")
    write("lists/train.txt", "sets/data.h5\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = split_hdf5(tmp_path / "lists/train.txt", "parts", max_size=LIMIT)
    assert len(rows_of(result.list_file, "label")) == 100


def test_a_space_above_the_root_stays_out_of_the_list(monkeypatch):
    Path("my work").mkdir()
    monkeypatch.chdir("my work")
    make()
    assert Path(listed(split().list_file)[0]) == Path("parts/data_0000.h5")
    with pytest.raises(OptionError, match="space"):
        split_hdf5("train.txt", "my parts", max_size=LIMIT)


def add(name, value):
    with h5py.File("last.h5", "a") as file:
        file[name] = value


def add_reference():
    with h5py.File("last.h5", "a") as file:
        file.attrs["best"] = file["label"].ref


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: add("extra", np.zeros(99)), "of rows: label has 100, extra has 99"),
        (lambda: add("wide", np.zeros((100, 3000))), "larger than --max-size 20 KiB"),
        (lambda: add("text", np.array(["x" * LIMIT] * 100, h5py.string_dtype())), "one row"),
        (lambda: add("link", h5py.SoftLink("/gone")), "leads nowhere"),
        (add_reference, "references"),
        (lambda: h5py.File("last.h5", "w").close(), "no data set"),
        (lambda: write("last.h5", "text"), "cannot be read as HDF5"),
        (lambda: Path("last.h5").unlink(), "cannot find last.h5"),
        (lambda: write("train.txt", "last.h5\nother/last.h5"), "cannot find other/last.h5"),
        (lambda: write("train.txt", "\n"), "lists no files"),
        (lambda: write("train.txt", Path("last.h5").read_bytes()), "is not a list"),
        (lambda: Path("train.txt").unlink(), "cannot read train.txt"),
        (lambda: write("new/parts/last_0001.h5", "mine"), "not overwritten"),
        (lambda: write("new", "a file"), "nothing was written"),
        (lambda: Path("new").symlink_to("new"), "levels of symbolic links"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(spoil, message):
    make()
    make("last.h5")
    spoil()
    before = snapshot()
    result = cli("split-hdf5", "train.txt", "--max-size", LIMIT, "-o", "new/parts")
    assert result.status == 2
    assert message in result.text
    assert snapshot() == before


def test_the_original_list_is_never_replaced():
    make()
    with pytest.raises(FileError, match=r"train\.txt exists"):
        split_hdf5("train.txt", ".", max_size=LIMIT)


def test_a_file_that_comes_while_the_parts_are_written_is_kept():
    def add_a_file(done, total):
        if done == total:
            write("parts/data_0000.h5", "mine")

    make()
    with pytest.raises(FileError, match="nothing was written"):
        split(progress=add_a_file)
    assert [path.read_text() for path in Path("parts").iterdir()] == ["mine"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_inside_the_hdf5_library_ends_the_command_quietly(number):
    make()
    script = (
        f"import signal; from {splitting.__name__} import _PartFile;"
        "from protofit.cli.app import run;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"_PartFile.flush = lambda file: signal.raise_signal({int(number)}); run()"
    )
    command = [sys.executable, "-c", script, "split-hdf5", "train.txt", "--max-size=20K", "-o", "p"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 128 + number
    assert run.stderr in ("", "error: interrupted\n")
    assert not Path("p").exists()


def test_an_interruption_leaves_nothing():
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    make()
    with pytest.raises(KeyboardInterrupt):
        split(progress=interrupt)
    assert not Path("parts").exists()


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
def test_a_disk_that_takes_no_more_leaves_nothing(storage):
    resource = pytest.importorskip("resource")
    make(rows=2)
    make("large.h5", **storage)
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "protofit",
            "split-hdf5",
            "train.txt",
            "--max-size=50K",
            "-o",
            "parts",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, LIMIT)),
        capture_output=True,
        text=True,
    )
    assert run.stderr == "error: cannot split into parts: File too large; nothing was written\n"
    assert run.returncode == 2
    assert not Path("parts").exists()


def test_without_h5py_the_error_names_it(monkeypatch):
    make()
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "protofit.tools.hdf5.contents")
    with pytest.raises(FileError, match="pip install h5py"):
        split()


def test_the_command_says_what_to_do_next_and_what_shuffle_does():
    make()
    result = cli("split-hdf5", "train.txt", "--max-size", "20KiB", "-o", "parts")
    assert (result.status, result.err) == (0, "")
    assert f"source to {Path('parts/train.txt')}" in result.text
    assert "within a part and the order among parts" in result.text
    told = cli("split-hdf5", "train.txt", "--max-size", "20KiB", "-o", "again", "--json").json
    assert sum(part["rows"] for part in told["parts"]) == 100
    assert [warning["code"] for warning in told["warnings"]] == ["shuffle"]


def test_a_terminal_is_told_how_far_it_is(monkeypatch):
    shown = []
    monkeypatch.setattr("protofit.cli.output.progress", lambda: nullcontext(shown.append))
    make()
    cli("split-hdf5", "train.txt", "--max-size=20K", "-o", "parts")
    assert shown[-1] == "copied 100 KiB of 100 KiB"


def test_caffe_reads_the_same_batches_from_the_parts(caffe_python):
    make("a.h5", 50, 1)
    make("b.h5", 33, 2, compression="gzip")
    assert len(split().parts) > 4
    whole, cut = pycaffe(
        caffe_python,
        """
        def batches(source):
            with open("net.prototxt", "w") as file:
                file.write('''layer { name: "d" type: "HDF5Data" top: "data" top: "label"
                    hdf5_data_param { source: "%s" batch_size: 7 } }''' % source)
            net = caffe.Net("net.prototxt", caffe.TRAIN)
            return [{k: v.tolist() for k, v in net.forward().items()} for _ in range(25)]
        print(json.dumps([batches("train.txt"), batches("parts/train.txt")]))
        """,
    )
    assert cut == whole
    assert cut[7]["label"] == [1049, *range(2000, 2006)]


@pytest.mark.parametrize("name", ["list_file", "output", "max_size", "root", "progress"])
@pytest.mark.parametrize("value", [object(), True, -1.5, ["x"], "a\0b"])
def test_a_wrong_type_is_refused(name, value):
    make()
    arguments = {"list_file": "train.txt", "output": "parts", "max_size": LIMIT, name: value}
    with pytest.raises(OptionError):
        split_hdf5(**arguments)
    assert not Path("parts").exists()


def test_the_result_can_be_copied():
    make()
    result = split()
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
    assert dataclasses.asdict(result)["parts"][0]["rows"] == result.parts[0].rows
