"""`engine: CAFFE` takes a layer's handles away, and Caffe accepts it."""

import subprocess

import pytest

import protofit
from protofit.layers import savings
from protofit.memory import build_nets, predict
from tests.nets import FILLED, conv, inputs, layer, pool, softmax_loss
from tests.support import write

DATA = inputs("data", 2, 3, 6, 6)
CURRENT = (
    DATA
    + inputs("label", 2, 1, 4, 4)
    + conv("wide", "data", 4, 3, "group: 1 engine: DEFAULT")
    + conv("point", "wide", 4, 1)
    + layer(
        "Deconvolution",
        "up",
        "point",
        f"convolution_param {{ num_output: 4 kernel_size: 2 {FILLED} }}",
    )
    + pool("mean", "up", "pool: AVE kernel_size: 2")
    + layer("ReLU", "relu", "mean", "relu_param { negative_slope: 0.1 }")
    + layer("Sigmoid", "sigmoid", "relu")
    + layer("TanH", "tanh", "sigmoid")
    + layer("LRN", "lrn", "tanh")
    + layer("Softmax", "soft", "lrn")
    + softmax_loss("lrn")
)
V1 = f"""
input: "data" input_dim: 2 input_dim: 3 input_dim: 6 input_dim: 6
layers {{ name: "c" type: CONVOLUTION bottom: "data" top: "c"
  convolution_param {{ num_output: 4 kernel_size: 3 {FILLED} }} }}
layers {{ name: "r" type: RELU bottom: "c" top: "c" }}
layers {{ name: "p" type: POOLING bottom: "c" top: "p"
  pooling_param {{ pool: AVE kernel_size: 2 }} }}
layers {{ name: "n" type: LRN bottom: "p" top: "n" }}
layers {{ name: "g" type: SIGMOID bottom: "n" top: "g" }}
layers {{ name: "t" type: TANH bottom: "g" top: "t" }}
layers {{ name: "soft" type: SOFTMAX bottom: "t" top: "soft" }}
"""
V0 = """
input: "data" input_dim: 2 input_dim: 3 input_dim: 6 input_dim: 6
layers { layer { name: "r" type: "relu" } bottom: "data" top: "r" }
"""
COMPARE = """
import sys, caffe, numpy as np
def outputs(path):
    caffe.set_random_seed(1)
    net = caffe.Net(path, caffe.TEST)
    net.blobs["data"].data.flat = np.sin(np.arange(216))
    return net.forward()
for name in sys.argv[1:]:
    old, new = outputs(name + ".old"), outputs(name + ".new")
    assert old["soft"].std() > 0 and all(np.array_equal(old[top], new[top]) for top in old)
"""


def on_cudnn(model):
    return list(filter(savings.may_leave_cudnn, build_nets(model)[0].rules))


def plain(text):
    model = protofit.load(text, mode="inference")
    return model.edited([edit for rule in on_cudnn(model) for edit in savings.engine_edits(rule)])


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        (CURRENT, [2, 1, 2, *[0] * 7]),
        (V1, [2, *[0] * 6]),
        (DATA + layer("ReLU", "r", "data", "relu_param { engine: CUDNN }"), [0]),
        ("mem_param {}\n" + DATA + layer("BN", "bn", "data"), [0]),
        (DATA + layer("BatchNorm", "bn", "data", "batch_norm_param { scale_bias: true }"), [0]),
    ],
    ids=["current", "V1", "written", "TSN", "NVCaffe"],
)
def test_the_edits_leave_no_handle(text, ranks):
    assert [
        savings.engine_rank(rule) for rule in on_cudnn(protofit.load(text, mode="inference"))
    ] == ranks
    edited = plain(text)
    assert edited.files[0].document.data.count(b"engine") == len(ranks)
    assert predict(edited, "cudnn").cudnn_handles == 0


@pytest.mark.parametrize(
    "text",
    [
        V0,
        inputs("x", 2, 1, 3)
        + inputs("on", 2, 1)
        + layer("RNN", "r", "x on", "recurrent_param { num_output: 2 }"),
        DATA + layer("NdPooling", "p", "data", "pooling_param { global_pooling: true }"),
    ],
    ids=["V0", "RNN", "NdPooling"],
)
def test_some_handles_cannot_be_avoided(text):
    model = protofit.load(text)
    assert predict(model, "cudnn").cudnn_handles
    assert not on_cudnn(model)


def test_caffe_gives_the_same_outputs(caffe_python):
    for name, text in {"current": CURRENT, "v1": V1}.items():
        write(f"{name}.old", text)
        write(f"{name}.new", plain(text).files[0].document.data.decode())
    run = subprocess.run(
        [caffe_python, "-c", COMPARE, "current", "v1"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-2000:]
