"""What `train` refuses before it starts Caffe."""

import pytest

from protofit.errors import NetError
from protofit.files import load
from protofit.model.schema import message_class
from protofit.tools.train.preflight import require_live_weights
from tests.run import models
from tests.run.models import simple
from tests.support import cli, write

UPSAMPLE = """layer {{ name: "{name}" type: "Deconvolution" bottom: "data" top: "{name}"
                       param {{ {param} }} convolution_param {{ num_output: 1 {filler} }} }}"""


def upsample(name="up", param="lr_mult: 0", filler=""):
    return UPSAMPLE.format(name=name, param=param, filler=filler)


def weights_of(*names):
    net = message_class("NetParameter")(layer=[{"name": name} for name in names])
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
        ({"snapshot_prefix": '"gone/snap"'}, [], "snapshot folder gone does not exist"),
        ({"max_iter": "${STEPS}"}, [], "--define STEPS="),
        ({"layers": models.stored_data("gone_db")}, [], "gone_db is not here; give --root"),
        ({"layers": upsample()}, [], "would stay all zero"),
    ],
)
def test_refusals(fields, words, complaint):
    file = simple(**fields)
    weights_of("score")
    write("cut.solverstate", b"\x08\x05\x12\x40snap")
    before = models.fingerprint()
    result = cli("train", *([] if "net.prototxt" in words else [file]), "--device=cpu", *words)
    assert result.status == 2 and complaint in result.text
    assert models.fingerprint() == before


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
            require_live_weights(model, model.solver, weights)
    else:
        require_live_weights(model, model.solver, weights)


def test_the_solvers_own_weights_count():
    model = load(simple(layers=upsample(), weights=f'"{weights_of("up")}"'))
    require_live_weights(model, model.solver, None)
