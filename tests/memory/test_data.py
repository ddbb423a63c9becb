"""Where a sample's shape comes from."""

import io
import shutil
from pathlib import Path

import lmdb
import numpy as np
import psutil
import pytest
from PIL import Image

import protofit
from protofit.model.schema import message_class
from tests import nets
from tests.memory.test_figures import FIGURES
from tests.nets import BODY, conv, database, inputs, layer, message
from tests.support import write

RAW = message_class("Datum")(channels=2, height=9, width=7, data=bytes(126)).SerializeToString()


def estimate(net, **options):
    return protofit.estimate(protofit.load(net, **options), engine="caffe")


def sample(net, **options):
    return estimate(net, **options).nets[0].blobs["data"][1:]


def write_lmdb(record):
    with lmdb.open("db", map_size=1 << 20) as store, store.begin(write=True) as writing:
        writing.put(b"0", record)
    Path("db/lock.mdb").unlink()


def untouched(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


def test_lmdb_is_read_and_left_as_it_was():
    write_lmdb(RAW)
    before = untouched("db")
    assert sample(database(None, 4, source="db") + BODY) == (2, 9, 7)
    assert sample(database(None, 4, 5, source="db") + BODY) == (2, 5, 5)
    assert untouched("db") == before
    with pytest.raises(protofit.NetError, match="crop of 8 out of 2×9×7"):
        sample(database(None, 4, 8, source="db") + BODY)


def test_leveldb_is_read_and_left_as_it_was():
    store = pytest.importorskip("plyvel").DB("db", create_if_missing=True)
    store.put(b"0", RAW)
    before = untouched("db")
    assert sample(database(None, 4, source="db") + BODY) == (2, 9, 7)  # While it is locked.
    assert untouched("db") == before
    store.close()


@pytest.mark.parametrize(
    ("mode", "force", "channels"), [("L", "", 1), ("RGB", "", 3), ("L", "force_color: true", 3)]
)
def test_an_encoded_record_is_decoded(mode, force, channels):
    picture = io.BytesIO()
    Image.new(mode, (7, 9)).save(picture, "JPEG")
    write_lmdb(message_class("Datum")(encoded=True, data=picture.getvalue()).SerializeToString())
    net = (
        database(None, 4, source="db").replace(
            "data_param", f"transform_param {{ {force} }} data_param"
        )
        + BODY
    )
    assert sample(net) == (channels, 9, 7)


def test_an_image_list():
    Image.new("RGB", (7, 9)).save("an image.png")
    write("list.txt", "an image.png 3\r\n")
    net = layer(
        "ImageData",
        "data",
        settings='image_data_param { source: "list.txt" is_color: false }',
        tops="data label",
    )
    assert sample(net + BODY) == (1, 9, 7)


def test_the_mean_file_stands_in_for_absent_data():
    shutil.copy(FIGURES / "data/mean.binaryproto", "mean")
    net = (
        database(None, 4).replace("data_param", 'transform_param { mean_file: "mean" } data_param')
        + BODY
    )
    assert sample(net) == sample(
        database(None, 4, source=(FIGURES / "data/train_lmdb").as_posix()) + BODY
    )


def test_the_crop_stands_in_and_the_assumption_is_said():
    found = estimate(database(None, 4, 12) + BODY)
    assert found.complete and "3 channels" in message(found, "assumed_shape")
    write("absent_lmdb/data.mdb", "damaged")
    found = estimate(database(None, 4, 12) + BODY)
    assert found.guessed and "cannot be read" in message(found, "unknown_shape")


def test_a_deploy_net_gives_the_size_only_where_its_weights_pin_it():
    free = inputs("image", 1, 1, 20, 20) + conv("conv", "image")
    assert sample(database(None, 4) + BODY, deploy=free + nets.dense("score", "conv")) == (
        1,
        20,
        20,
    )
    assert sample(database(None, 4, 12) + BODY, deploy=free) == (1, 12, 12)
    unknown = estimate(database(None, 4) + BODY, deploy=free)
    assert not unknown.complete
    assert "--data-shape data=C,H,W" in message(unknown, "unknown_shape")


def test_a_given_shape_overrides_the_data_and_a_label_follows_from_its_loss():
    write_lmdb(RAW)
    assert sample(database(None, 4, source="db") + BODY, data_shape="3,30,40") == (3, 30, 40)
    dense_labels = estimate(
        nets.hdf5(None, 4) + conv("score", "data") + nets.softmax_loss(), data_shape=(3, 8, 8)
    )
    assert dense_labels.complete
    assert dense_labels.nets[0].blobs["label"] == (4, 6, 6)
    with pytest.raises(protofit.OptionError, match="its inputs are data, label"):
        estimate(nets.hdf5(None, 4) + BODY, data_shape="image=3,8,8")


def test_an_hdf5_file_counts_whole_in_host_memory():
    nets.write_hdf5(data=np.zeros((5000, 1, 6, 6)), label=np.zeros(5000))
    found = estimate(nets.hdf5(None, 4) + BODY)
    assert found.nets[0].blobs["data"] == (4, 1, 6, 6)
    assert 0 < found.host_bytes - 5000 * 37 * 4 < 5000


def test_an_hdf5_file_beyond_the_ram_is_named():
    import h5py

    rows = psutil.virtual_memory().total // 100
    with h5py.File("huge.h5", "w") as file:  # No row is written, so it takes no room.
        file.create_dataset("data", (rows, 1, 6, 6), "uint8", chunks=True)
        file.create_dataset("label", (rows,), "uint8", chunks=True)
    write("list.txt", "huge.h5")
    model = protofit.load(nets.hdf5(None, 4) + BODY)
    for result in (protofit.estimate(model), protofit.fit(model, memory="2GiB", verify=False)):
        assert "huge.h5" in message(result, "host_memory")
        assert "split-hdf5" in message(result, "host_memory")
