"""After a need that no test-run shows, `train` lowers the batch only where `fit` would."""

from pathlib import Path

import pytest

import protofit
from protofit.tools.train.refit import refit
from tests.nets import conv, dense, layer, pool, shape, softmax_loss, solver
from tests.plan.test_on_a_pretend_card import deep
from tests.run.models import codes, dummy_data
from tests.support import cli, find_target, write

SEQUENCES = (
    layer("Reshape", "steps", "data", f"reshape_param {{ {shape(-1, 1, 4)} }}")
    + layer("Reshape", "marks", "label", f"reshape_param {{ {shape(-1, 1)} }}")
    + layer("LSTM", "x", "steps marks", "recurrent_param { num_output: 3 }")
)
FORKS_NORM = layer("BN", "x", "data", "bn_param { frozen: false slope_filler { value: 1 } }")

pytestmark = pytest.mark.usefixtures("no_caffe_found")


def refitted(batch, middle):
    data = dummy_data(batch, "TRAIN", "dim: 4 dim: 1 dim: 1")
    model = protofit.load(solver(data + middle + dense("score", "x") + softmax_loss()))
    target = find_target(model, device="cpu", memory="1GiB")
    return refit(model, target, "snap", "train", None)[0].solver.iter_size


def test_the_batch_is_at_least_halved():
    assert refitted(8, layer("ReLU", "x", "data")) == 2
    assert refitted(27, FORKS_NORM) == 3


@pytest.mark.parametrize(("batch", "middle"), [(8, SEQUENCES), (2, FORKS_NORM)], ids=["LSTM", "BN"])
def test_what_fit_refuses_is_refused(batch, middle):
    with pytest.raises(protofit.EditError, match="no smaller batch") as refusal:
        refitted(batch, middle)
    assert ("--min-batch" in str(refusal.value)) == (middle == FORKS_NORM)


def test_it_stops_rather_than_harm_batch_norm(caffe_binary):
    data = dummy_data(64, "TRAIN", "dim: 3 dim: 224 dim: 224")
    body = conv("c", "data", 64) + 'layer { type: "BatchNorm" bottom: "c" top: "c" }'
    file = solver(
        data
        + body
        + pool("p", "c", "pool: AVE global_pooling: true")
        + dense("score", "p")
        + softmax_loss()
    )
    result = cli("train", file, "--device=cpu", "--memory=300MiB", "--caffe", caffe_binary)
    assert result.status == 1 and not list(Path().glob("*_refit*"))
    assert all(words in result.text for words in ("`protofit fit`", "--min-batch", "--freeze-norm"))


def test_no_option_is_named_that_train_lacks(pretend_card):
    card, warned = pretend_card("h200-cudnn9", 2048), []
    model = protofit.load(deep(30))
    target = find_target(model, caffe=card.caffe, notify=warned.append)
    refit(model, target, "snap", "train", None)
    assert "squeezed_engine" in codes(warned)
    assert not any("squeeze" in notice.message for notice in warned)


ZOOM = """
import caffe

class Zoom(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(bottom[0].shape[0], 1, 1024, 1024)
    def forward(self, bottom, top): top[0].data[...] = 1
    def backward(self, top, propagates, bottom): pass
"""


def test_a_refit_learns_the_shapes_of_python_layers_as_fit_does(caffe_python):
    write("zoom.py", ZOOM)
    zoom = layer("Python", "x", "data", 'python_param { module: "zoom" layer: "Zoom" }')
    data = dummy_data(64, "TRAIN", "dim: 4")
    model = protofit.load(solver(data + zoom + dense("score", "x") + softmax_loss()))
    machine = {"device": "cpu", "memory": "250MiB", "caffe": caffe_python}
    target = find_target(model, **machine)
    smaller, _ = refit(model, target, "snap", "train", None)
    assert smaller.solver.iter_size == protofit.fit(model, **machine).settings.iter_size > 1
    assert protofit.estimate(smaller).nets[0].blobs["x"][1:] == (1, 1024, 1024)
