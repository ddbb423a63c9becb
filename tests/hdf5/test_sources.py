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


def endless(file, places=((0, 2, 1), (1, 2, 1))):
    """Two sources take turns. Each place has the first row, the stride and the rows in a turn."""
    forever = h5py.h5s.UNLIMITED
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for number, (first, stride, block) in enumerate(places):
        rows = [row for row in range(first, 10) if (row - first) % stride < block]
        with h5py.File(f"in/turn{number}.h5", "w") as part:
            part["x"] = VALUES[rows]
        given, taken = (h5py.h5s.create_simple((10, 4), (forever, 4)) for _ in range(2))
        given.select_hyperslab((first, 0), (forever, 1), (stride, 1), (block, 4))
        taken.select_hyperslab((0, 0), (1, 1), (1, 1), (forever, 4))
        layout.set_virtual(given, b"turn%d.h5" % number, b"x", taken)
    h5py.h5d.create(file.id, b"data", h5py.h5t.IEEE_F32LE, given, dcpl=layout)


def uneven(file):
    endless(file, ((0, 3, 2), (2, 3, 1)))


def shift_jis(file):
    source(os.fsdecode(b"in/\x93\xfa.h5"), b"\x83\x65")
    layout, whole = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5s.create_simple((10, 4))
    layout.set_virtual(whole, b"\x93\xfa.h5", b"\x83\x65", whole)
    h5py.h5d.create(file.id, b"data", h5py.h5t.IEEE_F32LE, whole, dcpl=layout)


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


@pytest.mark.parametrize("kind", [virtual, sliced, nested, endless, uneven, shift_jis, linked, raw])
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
        (endless, lambda: source("in/turn0.h5", rows=4), "turn0.h5, which is too short"),
        (uneven, lambda: source("in/turn1.h5", rows=2), "turn1.h5, which is too short"),
        (shift_jis, Path(os.fsdecode(b"in/\x93\xfa.h5")).unlink, "h5, which is missing"),
        (shift_jis, lambda: source(os.fsdecode(b"in/\x93\xfa.h5")), " in .*, which is missing"),
        (virtual, lambda: write("in/source.h5", "text"), "source.h5, which cannot be read"),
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
