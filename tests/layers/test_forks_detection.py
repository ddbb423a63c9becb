"""Faster R-CNN, R-FCN, YOLO and DetectNet."""

import pytest

from protofit import EditError
from protofit.layers import Total
from tests.layers.fork_nets import BACKWARD, Counted, changed, inputs, layer, rejection

REGIONS = inputs(x=(1, 18, 10, 10), rois=(4, 5))
BOXES = inputs(a=(4, 8), b=(4, 8), c=(4, 8), d=(4, 8))


def roi_pooling(settings="pooled_h: 2 pooled_w: 3"):
    return REGIONS + layer("ROIPooling", "x rois", "y", f"roi_pooling_param {{ {settings} }}")


def psroi_pooling(settings="output_dim: 2 group_size: 3"):
    return REGIONS + layer("PSROIPooling", "x rois", "y", f"psroi_pooling_param {{ {settings} }}")


def reorg(settings, shape=(2, 8, 4, 6)):
    return inputs(x=shape) + layer("Reorg", settings=f"reorg_param {{ {settings} }}")


def test_roi_pooling():
    net = Counted(BACKWARD + roi_pooling())
    assert net.blobs["y"] == (4, 18, 2, 3)
    assert net.floats("scratch") == 432
    assert net.floats("activations", "in") == 2 * (1800 + 20)
    assert net.training == "approximate"
    assert "varying_size" in net.codes


def test_the_user_can_say_how_many_regions_there_are():
    deploy = roi_pooling().replace("[4, 5]", "[1, 5]")
    assert Counted(deploy, data_shape="rois=300,5").blobs["y"] == (300, 18, 2, 3)


def test_labels_for_regions_are_not_guessed_from_the_batch_of_images():
    text = (
        layer("Python", "", "x rois label", 'python_param { module: "m" layer: "L" }', "data")
        + layer("ROIPooling", "x rois", "y", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }")
        + layer("SoftmaxWithLoss", "y label", "loss", name="loss")
    )
    net = Counted(text, data_shape=["x=3,8,8", "rois=16,5"])
    assert net.blobs["y"] == (16, 3, 1, 1)
    assert net.blobs["label"] == (16, 1, 1)


def test_psroi_pooling():
    net = Counted(BACKWARD + psroi_pooling())
    assert (net.blobs["y"], net.floats("scratch")) == ((4, 2, 3, 3), 72)
    assert net.floats("activations", "in") == 2 * 1800 + 2 * 20


@pytest.mark.parametrize(
    ("bottoms", "settings"), [("a b", ""), ("a b c d", ""), ("a b", "sigma: 3")]
)
def test_smooth_l1_loss(bottoms, settings):
    settings = settings and f"smooth_l1_loss_param {{ {settings} }}"
    net = Counted(BOXES + layer("SmoothL1Loss", bottoms, "loss", settings))
    assert net.floats("scratch") == 2 * 32
    assert (net.training, net.rule.total() is Total.MEAN) == ("identical", True)


@pytest.mark.parametrize(
    ("settings", "averages"),
    [("", True), ("loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 128 }", False)],
)
def test_smooth_l1_loss_ohem(settings, averages):
    net = Counted(BOXES + layer("SmoothL1LossOHEM", "a b c", "loss each", settings))
    assert net.blobs["each"] == (4, 1, 1, 1)
    assert (net.floats("scratch"), net.floats("activations")) == (64, 2)
    assert (net.training, net.rule.total() is Total.MEAN) == ("identical", averages)


def test_softmax_with_loss_ohem():
    text = inputs(x=(4, 3), label=(4,)) + layer("SoftmaxWithLossOHEM", "x label", "loss p each")
    net = Counted(text)
    assert (net.blobs["p"], net.blobs["each"]) == ((4, 3), (4,))
    assert (net.floats("scratch"), net.floats("activations")) == (2 * 12 + 4, 2)


def test_box_annotator_ohem_runs_on_the_host():
    text = inputs(rois=(4, 5), loss=(4,), label=(4,), weights=(4, 8)) + layer(
        "BoxAnnotatorOHEM",
        "rois loss label weights",
        "y z",
        "box_annotator_ohem_param { roi_per_img: 2 }",
    )
    net = Counted(text)
    assert (net.blobs["y"], net.blobs["z"]) == ((4, 1, 1, 1), (4, 8, 1, 1))
    assert (net.estimate.buffer_bytes, net.training) == (0, "approximate")


@pytest.mark.parametrize(
    ("settings", "shape"),
    [("stride: 2", (2, 32, 2, 3)), ("stride: 2 reverse: true", (2, 2, 8, 12))],
)
def test_reorg(settings, shape):
    net = Counted(BACKWARD + reorg(settings))
    assert (net.blobs["y"], net.floats("scratch")) == (shape, 384)


def test_yolo_heads_follow_the_size():
    text = (
        inputs(x=(2, 14, 13, 13), label=(1, 1, 1, 8))
        + layer("RegionLoss", "x label", "loss", "region_loss_param { side: 13 num: 2 }")
        + layer(
            "EvalDetection",
            "x label",
            "y",
            "eval_detection_param { side: 13 num_class: 2 }",
            "eval",
        )
    )
    net = Counted(text)
    assert net.blobs["y"] == (2, 2 + 13 * 13 * 2 * 4)
    assert (net.estimate.buffer_bytes, net.training) == (8, "identical")  # The loss and its weight.
    assert changed(text, crop_size=9) == [("dim", 13, 9)] * 2 + [("side", 13, 9)] * 2


def test_upsample_without_a_mask():
    text = inputs(x=(2, 3, 4, 5)) + layer("Upsample", settings="upsample_param { scale: 3 }")
    assert Counted(text).blobs["y"] == (2, 3, 12, 15)


def test_detectnet_transformation():
    settings = """detectnet_groundtruth_param { stride: 16 image_size_x: 64 image_size_y: 32
        object_class { src: 1 dst: 0 } object_class { src: 8 dst: 1 } }"""
    text = inputs(x=(2, 3, 10, 10), boxes=(2, 1, 50, 16))
    net = Counted(text + layer("DetectNetTransformation", "x boxes", "y grid", settings))
    assert (net.blobs["y"], net.blobs["grid"]) == ((2, 3, 32, 64), (2, 10, 2, 4))
    assert net.estimate.buffer_bytes == 4 * (600 + 600 + 12288)


def test_detectnets_images_are_not_cut_away_from_their_boxes():
    text = inputs(x=(2, 3, 10, 10), boxes=(2, 1, 50, 16))
    with pytest.raises(EditError, match="needs whole images"):
        changed(text + layer("DetectNetTransformation", "x boxes", "y grid"), crop_size=8)


def test_l1_loss():
    net = Counted(BOXES + layer("L1Loss", "a b", "loss"))
    assert (net.floats("scratch"), net.training) == (64, "identical")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (roi_pooling("pooled_h: 2"), "pooled_w above zero"),
        (roi_pooling().replace("[4, 5]", "[4, 4]"), "5 values for each region"),
        (psroi_pooling("output_dim: 2 group_size: 0"), "group_size above zero"),
        (psroi_pooling("output_dim: 3 group_size: 3"), "needs 27 channels"),
        (REGIONS + layer("SmoothL1Loss", "x rois", "loss"), "bottoms of one size"),
        (reorg(""), "stride above zero"),
        (reorg("stride: 4"), "would lose values"),
        (REGIONS + layer("EvalDetection", "x rois"), "needs 2450 values"),
        (REGIONS + layer("Upsample", settings="upsample_param { scale: 0 }"), "scale above zero"),
    ],
)
def test_bad_input(text, complaint):
    assert complaint in rejection(text)
