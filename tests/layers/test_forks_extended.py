"""Stock types as forks read them, and one warning for many layers."""

from dataclasses import replace

import pytest

import protofit
from protofit import layers
from protofit.memory import Graph, build_nets
from protofit.memory.estimate import add_up, count_nets
from protofit.memory.profile import PROFILES
from tests import nets
from tests.layers.fork_nets import BACKWARD, Counted, inputs, layer, rejection

SCORES = inputs(x=(8, 4), y=(8,), w=(8,)) + nets.dense("ip", "x")
VOLUMES = inputs(c0=(1, 2, 8, 8, 8)) + "".join(
    nets.conv(f"c{index + 1}", f"c{index}", 2, 3, "pad: 1") for index in range(9)
)


def said(counted, code):
    return [each.message for each in counted.estimate.warnings if each.code == code]


def with_3d_cudnn(counted):
    model = counted.model
    graphs = [Graph(replace(each.context, fork=layers.CUDNN_3D)) for each in build_nets(model)]
    return add_up(model, count_nets(model, graphs), "cudnn", "gpu", None, PROFILES["pascal"])


def halved(text):
    text = text.replace('"Input"', '"DummyData"').replace("input_param", "dummy_data_param")
    solver = f'net_param {{\n{text}}} base_lr: 0.1 lr_policy: "fixed" max_iter: 1'
    return protofit.set(protofit.load(solver), batch_size=4, engine="caffe")


def test_a_loss_with_weights_is_counted_and_edited_but_promises_nothing():
    text = SCORES + layer("SoftmaxWithLoss", "ip y w", "loss")
    net, plan = Counted(text), halved(text)
    assert net.estimate.complete
    assert net.blobs["loss"] == ()
    assert "stock Caffe, which rejects it" in said(net, "needs_fork")[0]
    assert [(each.old, each.new) for each in plan.changes if each.field == "dim"] == [(8, 4)] * 3
    assert plan.training == "unknown"
    assert halved(SCORES + layer("SoftmaxWithLoss", "ip y", "loss")).training == "identical"


def test_accuracy_with_weights_is_counted_as_the_stock_layer():
    net = Counted(SCORES + layer("Accuracy", "ip y w", "score"))
    assert net.estimate.complete and net.blobs["score"] == ()


@pytest.mark.parametrize("kind", ["InnerProduct", "Convolution", "Reshape", "ReLU", "Pooling"])
def test_a_further_bottom_makes_the_top_a_guess(kind):
    text = SCORES + layer(kind, "ip w", "z") + layer("SoftmaxWithLoss", "z y", "loss", name="l")
    net = Counted(text)
    assert not net.estimate.complete
    assert net.estimate.guessed
    assert {"needs_fork", "unknown_layer"} <= net.codes
    assert halved(text).training == "unknown"


@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
def test_a_convolution_with_a_further_top_is_edited(kind):
    text = SCORES + layer(kind, "ip", "z more") + layer("SoftmaxWithLoss", "z y", "loss", name="l")
    assert "too many tops" in said(Counted(text), "needs_fork")[0]
    assert (halved(text).settings.iter_size, halved(text).training) == (2, "unknown")


def test_further_tops_do_not_hide_statistics_off_the_way_to_a_loss():
    text = SCORES + layer("SoftmaxWithLoss", "ip y", "loss")
    assert halved(text + layer("BatchNorm", "ip", "n mean spread")).training == "unknown"


def test_a_further_top_alone_is_guessed():
    text = SCORES + layer("Dropout", "x", "z mask")
    net = Counted(text)
    assert (net.blobs["z"], net.estimate.complete) == ((8, 4), False)
    assert "--data-shape mask=" in said(net, "unknown_layer")[0]
    given = Counted(text, data_shape="mask=4")
    assert (given.blobs["mask"], given.estimate.complete) == ((8, 4), True)


def test_a_data_layer_with_a_further_top_keeps_its_batch_and_crop():
    settings = "image_data_param { batch_size: 8 } transform_param { crop_size: 6 }"
    plan = halved(layer("ImageData", "", "x y w", settings))
    assert plan.after.nets[0].blobs["x"] == (4, 3, 6, 6)
    assert not plan.after.complete


def test_what_no_fork_could_mean_is_refused():
    assert "at most 1 bottom" in rejection(SCORES + layer("TanH", "x x", "z"))
    assert "at most 0 bottom" in rejection(SCORES + layer("Input", "x", "z"))


@pytest.mark.parametrize("settings", ["", 'normalize_param { normalize_type: "L1" }'])
def test_normalize_with_its_norms(settings):
    net = Counted(BACKWARD + inputs(x=(2, 3, 4, 5)) + layer("Normalize", "x", "y n", settings))
    assert (net.blobs["y"], net.blobs["n"], net.weights) == ((2, 3, 4, 5), (2, 1, 4, 5), [])
    assert net.floats("scratch") == 120


def test_3d_convolution_on_cudnn_has_handles_in_place_of_columns():
    stock = Counted(VOLUMES, "cudnn")
    assert stock.estimate.parts == Counted(VOLUMES, "caffe").estimate.parts
    assert stock.floats("scratch", "c1") > 2 * 27 * 512
    fork = with_3d_cudnn(stock)
    assert (fork.parts["scratch"], fork.cudnn_handles) == (0, 3 * 9)
    assert "cudnn_2d_only" not in {each.code for each in fork.warnings}


def test_3d_cudnn_changes_nothing_in_a_flat_net():
    flat = Counted(inputs(x=(1, 2, 8, 8)) + nets.conv("y", "x"), "cudnn")
    assert with_3d_cudnn(flat).parts == flat.estimate.parts


def test_columns_past_int_max_do_not_stop_3d_cudnn():
    stock = Counted(inputs(x=(1, 24, 96, 96, 96)) + nets.conv("y", "x", 24, 5, "pad: 2"), "cudnn")
    assert stock.estimate.blob_too_large
    assert not with_3d_cudnn(stock).blob_too_large


def test_layers_of_which_the_same_is_said_share_one_warning():
    (message,) = said(Counted(VOLUMES, "cudnn"), "cudnn_2d_only")
    assert message.startswith("Convolution layer 'c1' is not 2D")
    assert message.endswith("'c2', 'c3', 'c4', 'c5', 'c6', 'c7' and 2 more")


def test_the_training_and_the_test_data_share_an_assumption():
    def assumptions(test_crop):
        train = nets.database("TRAIN", 4, 12, source="one")
        test = nets.database("TEST", 4, test_crop, source="other")
        return said(Counted(train + test + nets.conv("c", "data"), mode="train"), "assumed_shape")

    (message,) = assumptions(12)
    assert message.endswith("one is not here. The same is true of 'data' in the test net")
    assert len(assumptions(10)) == 2


def test_blobs_of_unknown_size_share_one_warning():
    data = layer("NovelData", "", "a b c d")
    (message,) = said(Counted(data), "unknown_shape")
    assert message.endswith("--data-shape a=C,H,W")  # The others often follow from the first.
    assert Counted(data, data_shape="a=4").estimate.guessed


def test_a_shared_warning_asks_for_the_next_shape_that_is_missing():
    text = SCORES + layer("Odd", "x", "a", name="a") + layer("Novel", "x", "b", name="b")
    (message,) = said(Counted(text, data_shape="a=4"), "unknown_layer")
    assert "--data-shape b=" in message
    assert "and for 1 more layer" in message
