"""Files with odd names inside, and data sets whose values lie elsewhere."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from protofit.errors import FileError
from tests.hdf5.test_splitting import rows_of, split
from tests.support import cli, write

VALUES = np.arange(1, 41, dtype="f4").reshape(10, 4)


def source(path="in/source.h5", name="x", rows=10):
    with h5py.File(path, "w") as file:
        file[name] = VALUES[:rows]


def virtual(file, path="source.h5", name="x", rows=...):
    layout = h5py.VirtualLayout((10, 4), "f4")
    layout[:] = h5py.VirtualSource(path, name, shape=(10, 4))[rows]
    file.create_virtual_dataset("data", layout)


def sliced(file):
    virtual(file, rows=slice(0, 10))


def nested(file):
    with h5py.File("in/middle.h5", "w") as middle:
        virtual(middle)
    virtual(file, "middle.h5", "data")


def numbered(file):
    endless = (h5py.h5s.UNLIMITED, 4)
    layout, rows = (
        h5py.h5p.create(h5py.h5p.DATASET_CREATE),
        h5py.h5s.create_simple((10, 4), endless),
    )
    rows.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (10, 1), (10, 4))
    layout.set_virtual(rows, b"part%b.h5", b"x", h5py.h5s.create_simple((10, 4)))
    source("in/part0.h5")
    h5py.h5d.create(file.id, b"data", h5py.h5t.IEEE_F32LE, rows, dcpl=layout)


def linked(file):
    file["data"] = h5py.ExternalLink("source.h5", "x")


def raw(file):
    file.create_dataset("data", (10, 4), "f4", external=[("values.bin", 0, h5py.h5f.UNLIMITED)])


def make(kind):
    write("train.txt", "in/data.h5\n")
    write("values.bin", VALUES.tobytes())
    Path("in").mkdir()
    source()
    with h5py.File("in/data.h5", "w") as file:
        kind(file)


@pytest.mark.parametrize("kind", [virtual, sliced, nested, linked, raw])
def test_values_that_lie_elsewhere_are_copied_into_the_parts(kind):
    make(kind)
    result = split()
    Path("in/source.h5").unlink()
    Path("values.bin").unlink()
    assert np.array_equal(rows_of(result.list_file, "data"), VALUES)


@pytest.mark.parametrize(
    ("kind", "damage", "complaint"),
    [
        (virtual, Path("in/source.h5").unlink, "source.h5, which is missing"),
        (nested, Path("in/source.h5").unlink, "source.h5, which is missing"),
        (virtual, lambda: source(name="y"), "x in .*source.h5, which is missing"),
        (virtual, lambda: source(rows=9), "too short"),
        (sliced, lambda: source(rows=9), "too short"),
        (lambda file: virtual(file, ".", "data"), list, "ring"),
        (numbered, list, "a numbered series"),
        (linked, Path("in/source.h5").unlink, "/data leads nowhere"),
        (raw, Path("values.bin").unlink, "values.bin, which is missing"),
        (raw, lambda: os.truncate("values.bin", 156), "values.bin, which is too short"),
    ],
)
def test_missing_values_are_refused(kind, damage, complaint):
    make(kind)
    damage()
    with pytest.raises(FileError, match=complaint):
        split()
    assert not Path("parts").exists()


def test_names_that_are_not_utf8_are_kept():
    write("train.txt", b"d\xe9.h5\n")
    with h5py.File(os.fsdecode(b"d\xe9.h5"), "w") as file:
        group = file.create_group(b"g\xe9")
        group.create_dataset(b"\x83\x65", data=VALUES).attrs[b"\xff"] = 1
        group.create_dataset(b"s\xe9", data=2)
        file[b"\xe9"] = h5py.SoftLink("/é")
        file["é"] = VALUES
    assert cli("split-hdf5", "train.txt", "-o", "parts", "--max-size", "1MiB").status == 0
    with h5py.File(os.fsdecode(b"parts/d\xe9_0000.h5"), "r") as part:
        assert set(part.id) == {b"g\xe9", b"\xe9", "é".encode()}
        assert part[b"g\xe9/s\xe9"][()] == 2
        assert part[b"g\xe9/\x83\x65"].attrs[b"\xff"] == 1
        for name in (b"g\xe9/\x83\x65", b"\xe9", "é"):
            assert np.array_equal(part[name], VALUES)
