"""Figures for nets with a layer that has no rule."""

from dataclasses import replace

import pytest

import protofit
from protofit.memory import build_nets, guessing, predict
from protofit.memory.notices import Guessed
from protofit.model.schema import message_class
from protofit.sizes import GIB
from tests import nets
from tests.nets import conv, dense, inputs, layer, pool, softmax_loss
from tests.support import write

IMAGE = inputs("data", 4, 6, 16, 16)
POOLED = "roi_pooling_param { pooled_h: 4 pooled_w: 4 spatial_scale: 0.25 }"


def python(name, bottoms="", settings="", tops=None, module="mine", kind="Mine"):
    block = f'python_param {{ module: "{module}" layer: "{kind}" param_str: "{settings}" }}'
    return layer("Python", name, bottoms, block, tops)


def roi_data(tops):
    return python("feed", "", "'num_classes': 4", tops, "roi_data_layer.layer", "RoIDataLayer")


def guessed(text, **options):
    found = protofit.estimate(protofit.load(text, **options), engine="caffe")
    assert found.guessed
    assert not found.complete
    return found.nets[0].blobs


def dropout_net(dropout):
    shapes = f"{nets.shape(8, 3, 512, 512)} {nets.shape(8, 1, 512, 512)}"
    return (
        layer("DummyData", "d", settings=f"dummy_data_param {{ {shapes} }}", tops="data label")
        + conv("c0", "data", 3, 1)
        + dropout
        + conv("score", "drop", 512, 1)
        + softmax_loss()
    )


def test_a_python_layer_in_the_middle_keeps_its_shape_and_fit_chooses_on_that():
    model = protofit.load(dropout_net(python("drop", "c0")))
    plan = protofit.fit(model, memory="4GiB", profile="pascal", verify=False)
    stock = protofit.estimate(dropout_net(layer("Exp", "drop", "c0")), profile="pascal")
    assert plan.before.total_bytes == stock.total_bytes == pytest.approx(16 * GIB, rel=0.05)
    assert (plan.settings.batch_size, plan.fits, plan.training) == (1, None, "unknown")
    assert plan.after.nets[0].blobs["drop"] == (1, 3, 512, 512)


def test_all_guesses_share_one_notice_whose_option_works():
    text = IMAGE + python("a", "data") + python("b", "a") + conv("c", "b")
    (notice,) = (it for it in protofit.estimate(text).warnings if it.code.startswith("unknown"))
    assert isinstance(notice, Guessed)
    assert "'a' giving 4×6×16×16, and for 1 more layer. --data-shape a=C,H,W" in notice.message
    assert guessed(text, data_shape="a=2,5,5")["b"] == (4, 2, 5, 5)


def test_a_forks_data_layer_follows_its_crop_and_batch():
    settings = (
        "transform_param { crop_size: 256 mean_value: 100 mean_value: 110 mean_value: 120 } "
        'image_data_param { source: "list.txt" batch_size: 64 new_height: 280 new_width: 280 }'
    )
    net = layer("BalancedImageData", "d", settings=settings, tops="data label") + nets.BODY
    plan = protofit.set(protofit.load(nets.solver(net)), batch_size=16, crop_size=128)
    assert plan.before.nets[0].blobs["data"] == (64, 3, 256, 256)
    assert plan.after.nets[0].blobs["data"] == (16, 3, 128, 128)
    assert plan.after.nets[0].blobs["label"] == (16,)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ("{'batch_size': 2, 'im_shape': [24, 32], 'mean': (1.5, 2.5, 3.5)}", (2, 3, 24, 32)),
        ("dict(batch_size=2, size=40, crop_size=20, channels=1)", (2, 1, 20, 20)),
        ("batch_size: 2\\nimg_height: 24\\nimg_width: 32", (2, 3, 24, 32)),
        ("--batch 2 --shape 24,32,3", (2, 3, 24, 32)),
    ],
)
def test_a_param_str_gives_the_size_and_the_loss_the_labels(settings, shape):
    body = conv("score", "data", 5, 1) + softmax_loss()
    blobs = guessed(python("d", "", settings, "data label") + body)
    assert (blobs["data"], blobs["label"]) == (shape, (2, *shape[2:]))


def test_data_with_no_size_anywhere_is_not_guessed():
    found = protofit.estimate(python("d", "", "batch_size: 2", "data label") + nets.BODY)
    assert not found.is_whole
    assert "--data-shape data=" in nets.message(found, "unknown_shape")


@pytest.mark.parametrize(
    "data",
    [
        python("d", "", "batch_size: 6, crop: 4", "data cont"),
        inputs("data", 6, 4) + layer("ContinuationIndicator", "cont"),
    ],
)
def test_the_markers_of_sequences_take_their_shape_from_the_lstm(data):
    text = (
        data
        + layer("Reshape", "x", "data", f"reshape_param {{ {nets.shape(3, 2, -1)} }}")
        + layer("LSTM", "h", "x cont", "recurrent_param { num_output: 5 }")
    )
    assert guessed(text)["cont"] == (3, 2)


@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("Odd", "odd_param { num_output: 7 kernel_size: 3 stride: 2 pad: 1 }", (4, 7, 8, 8)),
        ("Odd", "odd_param { num_output: 7 }", (4, 7)),
        ("Odd", "odd_param { scale: 2 }", (4, 6, 32, 32)),
        ("Odd", "odd_param { scale: 20 }", (4, 6, 16, 16)),
        ("Odd", "odd_param { stride: 2 }", (4, 24, 8, 8)),
        ("Odd", "odd_param { order: [0, 2, 3, 1] }", (4, 16, 16, 6)),
        ("Upsample", "upsample_param { height: 20 width: 30 }", (4, 6, 20, 30)),
        ("Interp", "", (4, 6, 16, 16)),
        ("Axpy", "", (4, 6, 16, 16)),
    ],
)
def test_a_layers_own_fields_change_its_shape(kind, settings, shape):
    assert guessed(IMAGE + layer(kind, "odd", "data", settings))["odd"] == shape


def test_a_later_layer_shows_another_shape():
    text = (
        IMAGE
        + pool("small", "data", "kernel_size: 2 stride: 2")
        + layer("Odd", "odd", "small")
        + conv("c", "odd", 6, 1)
        + layer("Eltwise", "sum", "c data")
    )
    assert guessed(text)["odd"] == (4, 6, 16, 16)


def test_trained_weights_show_another_shape_and_no_guess_refuses_them():
    stored = message_class("NetParameter")()
    stored.layer.add(name="c").blobs.add().shape.dim.extend([4, 3, 3, 3])
    path = write("weights.caffemodel", "")
    path.write_bytes(stored.SerializeToString())
    model = protofit.load(IMAGE + layer("Odd", "odd", "data") + conv("c", "odd", 9))
    assert predict(replace(model, weights=path)).nets[0].blobs["odd"] == (4, 3, 16, 16)
    assert protofit.fit(model, memory="2GiB", weights=path, verify=False).fits is None


def test_a_loss_at_the_end_is_small_and_sends_gradients_back():
    scores = nets.database(None, 4, 12) + conv("score", "data")
    odd, known = (
        protofit.estimate(nets.solver(scores + layer(kind, "loss", "score score")), engine="caffe")
        for kind in ("Yolo", "EuclideanLoss")
    )
    assert odd.nets[0].blobs["loss"] == ()
    assert odd.parts["activations"] == known.parts["activations"]


def test_a_layer_may_have_no_top():
    assert guessed(IMAGE + python("hook", "data", tops="")) == {"data": (4, 6, 16, 16)}


def test_where_no_guess_is_consistent_no_shapes_follow():
    text = IMAGE + layer("Odd", "odd", "data") + conv("a", "odd", 2) + conv("b", "odd", 3)
    found = protofit.estimate(text + layer("Eltwise", "sum", "a b"))
    assert not found.is_whole
    assert set(found.nets[0].blobs) == {"data"}


def test_a_guess_neither_refuses_an_edit_nor_calls_for_one():
    net = nets.database(None, 4, 12) + layer("Odd", "odd", "data")
    net += pool("p", "odd", "kernel_size: 12") + dense("score", "p") + softmax_loss()
    plan = protofit.set(protofit.load(nets.solver(net)), crop_size=8)
    assert nets.changed(plan) == [("crop_size", 12, 8)]


def test_guesses_that_differ_between_the_nets_refuse_nothing():
    odd = layer("Odd", "train", "", nets.only("TRAIN") + "odd_param { crop: 20 }", "data label")
    assert guessed(nets.solver(odd + nets.database("TEST", 4, 12) + nets.BODY, test_iter=1))


def regions_net(tops, second, classes=4):
    return (
        roi_data(tops)
        + conv("c", "data", 16, 3, "pad: 1 stride: 4")
        + layer("ROIPooling", "p", "c rois", POOLED)
        + layer("ROIPooling", "q", f"c {second}", POOLED)
        + layer("Concat", "cat", "p q")
        + dense("score", "cat", 4)
        + softmax_loss()
        + dense("b", "cat", 4 * classes)
        + layer("SmoothL1Loss", "box", "b targets weights")
    )


def test_a_rule_whose_tops_are_read_otherwise_gives_way():
    blobs = guessed(regions_net("data rois wide label targets weights", "wide"))
    assert blobs["rois"] == blobs["wide"] == (128, 5)
    assert (blobs["label"], blobs["weights"]) == ((128,), (128, 16))


def test_a_wrong_number_of_outputs_is_still_an_error():
    with pytest.raises(protofit.NetError, match="needs bottoms of one size"):
        protofit.estimate(regions_net("data rois label targets weights more", "rois", classes=21))


def test_a_rule_whose_image_size_the_net_refuses_gives_way():
    text = (
        roi_data("data rois label")
        + conv("c", "data", 3, 16, "stride: 16")
        + layer(
            "Deconvolution",
            "up",
            "c",
            "convolution_param { num_output: 3 kernel_size: 16 stride: 16 }",
        )
        + layer("Eltwise", "sum", "data up")
        + layer("ROIPooling", "p", "sum rois", POOLED)
    )
    assert [side % 16 for side in guessed(text)["data"][2:]] == [0, 0]


def test_digits_fills_in_the_number_of_classes():
    stage = (
        'include { stage: "train" } transform_param { crop_size: 8 } data_param { batch_size: 4 }'
    )
    body = layer("InnerProduct", "score", "data") + softmax_loss()
    text = layer("Data", "d", settings=stage, tops="data label") + body
    assert guessed(text)["score"] == (4, 1000)
    assert guessed(text, data_shape="score=10")["score"] == (4, 10)
    with pytest.raises(protofit.NetError, match="needs a num_output"):
        protofit.estimate(nets.database(None, 4, 8) + body)


def test_a_net_whose_layers_all_have_rules_is_not_guessed_at(monkeypatch):
    monkeypatch.setattr(guessing, "_Attempt", None)
    assert all(it.is_whole for it in build_nets(protofit.load(nets.classifier()), guess=True))


def test_a_net_without_a_solver_counts_as_adam():
    net = nets.database(None, 4, 12) + nets.BODY
    alone, adam, sgd = map(
        protofit.estimate,
        (net, write("adam", f'net_param {{ {net} }} type: "Adam"'), nets.solver(net)),
    )
    assert alone.buffer_bytes == adam.buffer_bytes > sgd.buffer_bytes


def test_a_written_crop_is_not_bent_to_suit_the_net():
    def net(crop):
        data = layer("Odd", "data", settings=f"transform_param {{ crop_size: {crop} }}")
        return data + conv("c", "data", 3, 1, "stride: 2") + inputs("map", 1, 3, 8, 8)

    right, wrong = (
        protofit.estimate(net(it) + layer("Eltwise", "sum", "c map")) for it in (16, 20)
    )
    assert (right.is_whole, wrong.is_whole) == (True, False)
