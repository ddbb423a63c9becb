import subprocess
from pathlib import Path

import h5py
import pytest

from protofit.errors import FileError
from protofit.files.weights import LegacyShape, loads_into, weight_shapes


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number * 8) + varint(value)
    return varint(number * 8 + 2) + varint(len(value)) + value


def blob(*dims, values=5):
    return field(values, bytes(40)) + field(7, field(1, b"".join(map(varint, dims))))


def legacy(*dims):
    return b"".join(field(axis, dim) for axis, dim in enumerate(dims, 1)) + field(5, bytes(40))


def saved(data):
    Path("w.caffemodel").write_bytes(data)
    return Path("w.caffemodel")


CURRENT = field(100, field(1, b"fc") + field(7, blob(2, 300)) + field(7, blob(2)))


@pytest.mark.parametrize(
    "data, shapes",
    [
        (CURRENT, [(2, 300), (2,)]),
        (CURRENT + field(100, field(1, b"fc")), [(2, 300), (2,)]),
        (field(100, field(1, b"fc") + field(7, field(10, 1) + blob(3, values=12))), [(3,)]),
        (field(100, field(1, b"fc") + field(7, field(7, field(1, 2) + field(1, 3)))), [(2, 3)]),
        (field(2, field(4, b"fc") + field(5, 14) + field(6, legacy(1, 1, 2, 5))), [(1, 1, 2, 5)]),
        (field(2, field(1, field(1, b"fc") + field(50, legacy(1, 1, 1, 5)))), [(1, 1, 1, 5)]),
    ],
    ids=["current", "name twice", "raw data", "unpacked dims", "V1", "V0"],
)
def test_shapes_are_read_from_every_format(data, shapes):
    assert weight_shapes(saved(field(1, b"net") + data)) == {"fc": shapes}


def test_shapes_are_read_from_hdf5():
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("data/fc/0", (2, 3), "f")
        file.create_dataset("data/fc/1", (2,), "f")
        file.create_group("data/relu")
    assert weight_shapes(Path("w.h5")) == {"fc": [(2, 3), (2,)], "relu": []}
    with pytest.raises(FileError, match="cut short"):
        weight_shapes(saved(Path("w.h5").read_bytes()[:900]))


@pytest.mark.parametrize("data", [b"", CURRENT[:-3], CURRENT[:1], bytes(64), b"<html>404</html>"])
def test_a_broken_file_is_an_error(data):
    with pytest.raises(FileError, match="cut short, or is not a caffemodel"):
        weight_shapes(saved(data))


@pytest.mark.parametrize(
    "stored, loads",
    [
        (blob(2, 5), True),
        (blob(1, 1, 2, 5), False),
        (legacy(1, 1, 2, 5), True),
        (legacy(2, 5, 1, 1), False),
    ],
    ids=["same", "four axes", "legacy", "legacy convolution"],
)
def test_a_blob_loads_where_caffe_loads_it(stored, loads, caffe_python):
    path = saved(field(100, field(1, b"fc") + field(7, stored)))
    Path("net.prototxt").write_text(
        'input: "x" input_shape { dim: 1 dim: 5 } layer { name: "fc" type: "InnerProduct" '
        'bottom: "x" top: "y" inner_product_param { num_output: 2 bias_term: false } }'
    )
    script = f"import caffe; caffe.Net('net.prototxt', caffe.TEST).copy_from('{path}')"
    run = subprocess.run([caffe_python, "-c", script], capture_output=True, text=True)
    assert (run.returncode == 0, "shape mismatch" not in run.stderr) == (loads, loads)
    assert loads_into(weight_shapes(path)["fc"][0], (2, 5)) == loads


def test_a_legacy_blob_never_loads_into_five_axes():
    assert not loads_into(LegacyShape((1, 1, 2, 5)), (1, 1, 1, 2, 5))
