"""What a data layer's whole source holds, and whether its mean file matches."""

import io
import subprocess
from functools import partial
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

import protofit
from protofit.layers import rules_of
from protofit.model.schema import message_class
from tests import nets
from tests.layers.fork_nets import Counted, changed, inputs, layer, rejection
from tests.support import write

NVCAFFE = "default_forward_type: FLOAT\n"
MEAN = 'mean_file: "mean"'
RESIZE = "resize_param { height: 20 width: 30 }"
AT_RANDOM = "img_rand_resize_lower: 24 img_rand_resize_upper: 48 crop_size: 16"


def write_images(*sizes):
    for index, (height, width) in enumerate(sizes):
        Image.new("RGB", (width, height)).save(f"{index}.png")
    write("list.txt", "".join(f"{index}.png 0\n" for index in range(len(sizes))))


def write_records(*sizes, encoded=False):
    with lmdb.open("db", map_size=1 << 20) as store, store.begin(write=True) as writing:
        for index, (height, width) in enumerate(sizes):
            datum = message_class("Datum")(channels=3, height=height, width=width, encoded=encoded)
            picture = io.BytesIO()
            Image.new("RGB", (width, height)).save(picture, "PNG")
            datum.data = picture.getvalue() if encoded else bytes(3 * height * width)
            writing.put(b"%d" % index, datum.SerializeToString())


def write_mean(channels, height, width):
    blob = message_class("BlobProto")(num=1, channels=channels, height=height, width=width)
    blob.data.extend([0] * (channels * height * width))
    Path("mean").write_bytes(blob.SerializeToString())


def images(transform="", settings="", more=""):
    own = f'image_data_param {{ source: "list.txt" batch_size: 2 {settings} }}'
    return layer("ImageData", "", "x y", f"transform_param {{ {transform} }} {own} {more}")


def records(transform=""):
    own = 'data_param { source: "db" backend: LMDB batch_size: 2 }'
    return layer("Data", "", "x y", f"transform_param {{ {transform} }} {own}")


def rule(text):
    model = protofit.load(text)
    return rules_of(model, model.nets[0])[0]


def test_the_last_image_of_a_list_can_mix_the_sizes():
    write_images((8, 8), (8, 8))
    assert rule(images()).mixes_sizes() is False
    write_images((8, 8), (8, 8), (8, 9))
    assert rule(images()).mixes_sizes() is True
    for one_size in (
        images("crop_size: 4"),
        images(RESIZE),
        images("", "new_height: 4 new_width: 4"),
    ):
        assert rule(one_size).mixes_sizes() is False


@pytest.mark.parametrize("encoded", [False, True])
def test_a_database_can_mix_sizes(encoded):
    write_records((8, 8), (8, 8), (9, 8), encoded=encoded)
    assert (rule(records()).mixes_sizes(), rule(records()).count_samples()) == (True, 3)


@pytest.mark.parametrize(
    ("write_data", "text"),
    [
        (write_images, images()),
        (partial(write_records, encoded=True), records()),
        (write_records, records().replace("batch_size: 2", "batch_size: 1")),
    ],
)
@pytest.mark.parametrize("second", [(8, 8), (9, 12)])
def test_images_are_counted_at_the_largest(write_data, text, second):
    write_data((8, 8), second, (8, 8))
    net = Counted(text)
    assert net.blobs["x"][2:] == second
    assert ("varying_size" in net.codes) == (second != (8, 8))


def test_what_cannot_be_read_is_not_guessed():
    for text in (images(), records(), layer("NovelData", "", "x")):
        assert (rule(text).mixes_sizes(), rule(text).count_samples()) == (None, None)
    assert rule(inputs(x=(1, 3))).mixes_sizes() is False


def test_lists_and_hdf5_files_are_counted():
    write_images((8, 8), (8, 8), (8, 8))
    paired = 'dense_image_data_param { source: "list.txt" batch_size: 1 }'
    assert rule(images()).count_samples() == 3
    assert rule(layer("DenseImageData", "", "x y", paired)).count_samples() == 3
    nets.write_hdf5(data=np.zeros((7, 2)), label=np.zeros(7))
    assert rule(nets.hdf5(None, 4)).count_samples() == 7


@pytest.mark.parametrize("source", [images, records])
@pytest.mark.parametrize(
    ("mean", "matches"), [((3, 8, 8), True), ((3, 6, 6), False), ((1, 8, 8), False)]
)
def test_a_mean_file_is_rejected_where_caffe_stops(source, mean, matches, caffe_binary):
    write_images((8, 8))
    write_records((8, 8))
    write_mean(*mean)
    text = source(f"{MEAN} crop_size: 6")
    write("net.prototxt", text)
    command = [str(caffe_binary), "time", "-model", "net.prototxt", "-iterations", "1"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode == 0, "data_mean_" in ran.stderr) == (matches, not matches)
    if matches:
        assert Counted(text).blobs["x"] == (2, 3, 6, 6)
    else:
        assert "needs a mean of 3×8×8" in rejection(text)


def test_a_new_size_is_refused_if_a_mean_file_would_not_match():
    size = "new_height: 8 new_width: 8"
    train, test = (f"include {{ phase: {phase} }}" for phase in ("TRAIN", "TEST"))
    loss = nets.conv("c", "x", 1, 1) + layer("Reduction", "c", "l", "loss_weight: 1", "l")
    texts = images(MEAN, size), images("", size, train) + images(MEAN, size, test) + loss
    assert changed(texts[0], crop_size=6)  # The file is not here, so nothing is known of it.
    write_mean(3, 8, 8)
    for text in texts:
        with pytest.raises(protofit.EditError, match=r"mean is 3×8×8.* write mean_value"):
            changed(text, crop_size=6)


def test_forks_subtract_the_mean_after_the_crop():
    write_images((12, 12))
    write_mean(3, 10, 10)
    assert Counted(NVCAFFE + images(f"{MEAN} crop_size: 8")).blobs["x"] == (2, 3, 8, 8)
    assert "mean of 3×11×11" in rejection(NVCAFFE + images(f"{MEAN} crop_size: 11"))
    assert Counted(images(f"{MEAN} {RESIZE} crop_size: 10")).blobs["x"] == (2, 3, 10, 10)
    assert "mean of 3×8×8" in rejection(images(f"{MEAN} {RESIZE} crop_size: 8"))


@pytest.mark.parametrize("source", [images, records])
@pytest.mark.parametrize(
    ("mode", "size"),
    [("WARP", (20, 30)), ("FIT_LARGE_SIZE_AND_PAD", (20, 30)), ("FIT_SMALL_SIZE", (60, 30))],
)
def test_resize_param_counts_on_stock_layers(source, mode, size):
    write_images((16, 8))
    write_records((16, 8), encoded=True)
    text = source(RESIZE.replace("{", f"{{ resize_mode: {mode}"))
    assert Counted(text).blobs["x"] == (2, 3, *size)
    assert Counted(NVCAFFE + text).blobs["x"] == (2, 3, 16, 8)
    assert changed(text, crop_size=10) == [("height", 20, 10), ("width", 30, 15)]


def test_ssd_does_not_resize_raw_records():
    write_records((16, 8))
    assert "needs_fork" in Counted(records(RESIZE)).codes


def test_nvcaffe_resizes_before_it_crops():
    write_images((8, 12))
    small, allowed = Counted(images(AT_RANDOM)), Counted(images(f"{AT_RANDOM} allow_upscale: true"))
    by_short_side = Counted(NVCAFFE + images("crop_size: 16", "short_side: 16"))
    assert {net.blobs["x"] for net in (small, allowed, by_short_side)} == {(2, 3, 16, 16)}
    assert "needs_fork" in small.codes - allowed.codes
    assert by_short_side.rule.stored == (3, 16, 24)
    assert "cannot cut" in rejection(NVCAFFE + images("crop_size: 16 allow_upscale: true"))


def test_a_list_that_caffe_would_refuse_is_an_error():
    Path("list.txt").write_bytes(b"")
    sized = 'image_data_param { source: "list.txt" new_height: 8 new_width: 8 }'
    model = protofit.load(layer("ImageData", "", "x y", sized))
    with pytest.raises(protofit.FileError, match=r"list\.txt"):
        protofit.estimate(model)


def test_openposes_crop_is_found_in_its_own_block():
    own = "data_param { batch_size: 2 } cpm_transform_param { crop_size_x: 48 crop_size_y: 32 }"
    assert rule(layer("CPMData", "", "x y", own)).crop() == (32, 48)
