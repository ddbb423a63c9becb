"""What `train` refuses before it starts Caffe."""

from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from protofit.errors import NetError, OptionError
from protofit.files import load
from protofit.model.schema import message_class
from protofit.tools.train.preflight import require_useful_weights
from tests.run import models
from tests.run.models import simple
from tests.support import cli, write

UPSAMPLE = """layer {{ name: "{name}" type: "Deconvolution" bottom: "data" top: "{name}"
                       param {{ {param} }} convolution_param {{ num_output: 1 {filler} }} }}"""


def upsample(name="up", param="lr_mult: 0", filler=""):
    return UPSAMPLE.format(name=name, param=param, filler=filler)


def weights_of(*names):
    net = message_class("NetParameter")(layer=[{"name": name, "blobs": [{}]} for name in names])
    return write("w.caffemodel", net.SerializeToString())


@pytest.mark.parametrize(
    ("fields", "words", "complaint"),
    [
        ({}, ["net.prototxt"], "training needs its solver"),
        ({}, ["--weights", "gone"], "--weights names gone"),
        ({}, ["--snapshot", "gone"], "--snapshot names gone"),
        ({}, ["--snapshot", "w.caffemodel"], "--snapshot takes a .solverstate"),
        ({}, ["--snapshot", "cut.solverstate"], "cut short"),
        ({}, ["--snapshot", "a", "--weights", "b"], "not both"),
        ({}, ["--gpu", "0"], "contradicts"),
        ({}, ["--caffe=gone"], "--caffe names"),
        ({}, ["--weights", "w.caffemodel"], "would load nothing"),
        ({"snapshot_prefix": '"net.prototxt/snap"'}, [], "cannot make the snapshot folder"),
        ({"max_iter": "${STEPS}"}, [], "--define STEPS="),
        ({"layers": models.stored_data("gone_db")}, [], "gone_db is not here; give --root"),
        ({"layers": upsample()}, [], "would stay all zero"),
    ],
)
def test_refusals(caffe_binary, monkeypatch, fields, words, complaint):
    monkeypatch.setenv("PROTOFIT_CAFFE", str(caffe_binary))
    file = simple(**fields)
    weights_of("fc8")
    write("cut.solverstate", b"\x08\x05\x12\x40snap")
    before = models.fingerprint()
    result = cli("train", *([] if "net.prototxt" in words else [file]), "--device=cpu", *words)
    assert result.status == 2 and complaint in result.text
    assert models.fingerprint() == before


@pytest.mark.parametrize("options", [[], ["--data-shape", "3,8,8"]])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"\xef\xbb\xbfa.png 0\n", "byte order mark"),
        ("a.png 0\n".encode("utf-16"), "UTF-16"),
        (b"a.png 0\n\n", "blank"),
    ],
)
def test_a_list_that_caffe_cannot_read(caffe_binary, text, cause, options):
    Image.new("RGB", (8, 8)).save("a.png")
    write("list.txt", text)
    images = """layer { name: "data" type: "ImageData" top: "data" top: "label"
                        image_data_param { source: "list.txt" batch_size: 1 } }"""
    file = models.solver(images + models.HEAD)
    result = cli("train", file, "--device=cpu", "--caffe", caffe_binary, *options)
    assert result.status == 2 and "list.txt" in result.err and cause in result.err
    assert not Path("snap.log").exists()


def test_a_log_that_cannot_be_written(caffe_binary):
    result = cli("train", simple(), "--device=cpu", "--caffe", caffe_binary, "--log", "gone/log")
    assert result.status == 2 and "cannot write the log" in result.text


@pytest.mark.parametrize(
    ("layers", "loaded", "refused"),
    [
        (upsample(), ["score"], True),
        (upsample(), ["score", "up"], False),
        (upsample(param="lr_mult: 1"), [], False),
        (upsample(filler='weight_filler { type: "bilinear" }'), [], False),
        (upsample(filler="weight_filler { value: 1 }"), [], False),
        (upsample("owner", "name: 'w'") + upsample(param="name: 'w' lr_mult: 0"), [], False),
    ],
)
def test_frozen_weights_that_would_stay_zero(layers, loaded, refused):
    model = load(simple(layers=layers))
    weights = weights_of(*loaded) if loaded else None
    if refused:
        with pytest.raises(NetError, match="Deconvolution layer 'up' is frozen"):
            require_useful_weights(replace(model, weights=weights))
    else:
        require_useful_weights(replace(model, weights=weights))


def test_the_solvers_own_weights_count():
    model = load(simple(layers=upsample(), weights=f'"{weights_of("up")}"'))
    require_useful_weights(model)
    weights_of("fc8")
    with pytest.raises(OptionError, match="the names there are: fc8"):
        require_useful_weights(model)


def test_frozen_statistics_need_weights():
    norm = """layer { name: "bn" type: "BatchNorm" bottom: "data" top: "bn"
                      batch_norm_param { use_global_stats: true } }"""
    model = load(simple(layers=norm))
    require_useful_weights(replace(model, weights=weights_of("bn")))
    with pytest.raises(NetError, match="'bn' uses stored statistics"):
        require_useful_weights(model)
