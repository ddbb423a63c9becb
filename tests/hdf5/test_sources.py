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


def virtual(file):
    layout = h5py.VirtualLayout((10, 4), "f4")
    layout[:] = h5py.VirtualSource("source.h5", "x", shape=(10, 4))
    file.create_virtual_dataset("data", layout)


def linked(file):
    file["data"] = h5py.ExternalLink("source.h5", "x")


def raw(file):
    write("values.bin", VALUES.tobytes())
    file.create_dataset("data", (10, 4), "f4", external=[("values.bin", 0, h5py.h5f.UNLIMITED)])


def make(kind):
    write("train.txt", "data.h5\n")
    with h5py.File("source.h5", "w") as file:
        file["x"] = VALUES
    with h5py.File("data.h5", "w") as file:
        kind(file)


@pytest.mark.parametrize(("kind", "other"), [(linked, "source.h5"), (raw, "values.bin")])
def test_values_that_lie_elsewhere_are_copied_into_the_parts(kind, other):
    make(kind)
    result = split()
    Path(other).unlink()
    assert np.array_equal(rows_of(result.list_file, "data"), VALUES)


def short(file):
    raw(file)
    os.truncate("values.bin", 156)


@pytest.mark.parametrize(("kind", "words"), [(virtual, "/data is virtual"), (short, "too short")])
def test_values_that_could_be_read_as_zeros_are_refused(kind, words):
    make(kind)
    with pytest.raises(FileError, match=words):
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
