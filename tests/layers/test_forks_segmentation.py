"""DeepLab, PSPNet, SegNet and HED."""

import pytest
from PIL import Image

from tests.layers.fork_nets import BACKWARD, Counted, changed, inputs, layer, rejection
from tests.support import write

MAP = inputs(x=(2, 3, 9, 17))
LIST = 'source: "list.txt" batch_size: 2'
SMALL = inputs(x=(2, 3, 4, 5))
SPREAD = 120 + 6 + 2 + 20  # A blob, a figure for each channel of each sample, two rows of ones.


@pytest.fixture
def pairs():
    Image.new("RGB", (12, 10)).save("a.png")
    write("list.txt", "a.png a_labels.png\n")


def interp(settings):
    return MAP + layer("Interp", settings=f"interp_param {{ {settings} }}")


def dense(settings=""):
    return layer("DenseImageData", "", "x label", f"dense_image_data_param {{ {LIST} {settings} }}")


def unpooled(settings, shape=(2, 3, 8, 8)):
    pooling = "pooling_param { kernel_size: 2 stride: 2 }"
    return (
        inputs(x=shape)
        + layer("Pooling", "x", "small mask", pooling, "pool")
        + layer("Upsample", "small mask", "y", f"upsample_param {{ {settings} }}")
    )


def bn(settings=""):
    return SMALL + layer("BN", settings=f"bn_param {{ {settings} }}")


def test_image_seg_data_pads_up_to_its_crop_and_makes_three_tops(pairs):
    settings = f"image_data_param {{ {LIST} }} transform_param {{ crop_size: 17 }}"
    net = Counted(layer("ImageSegData", "", "x label", settings))
    assert net.blobs == {"x": (2, 3, 17, 17), "label": (2, 1, 17, 17)}
    assert net.estimate.buffer_bytes == 4 * (5 + 1) * 2 * (4 * 17 * 17 + 2)


def test_deeplab_v1_keeps_only_its_tops_on_the_card(pairs):
    net = Counted(f'layers {{ type: IMAGE_SEG_DATA top: "x" image_data_param {{ {LIST} }} }}')
    assert net.blobs == {"x": (2, 3, 10, 12)}
    assert net.estimate.buffer_bytes == 4 * 2 * (4 * 120 + 2)


@pytest.mark.parametrize(
    ("kind", "block", "batches"),
    [("DenseImageData", "dense_image_data_param", 1), ("ImageLabelmapData", "image_data_param", 4)],
)
def test_a_label_map_has_its_images_size(pairs, kind, block, batches):
    net = Counted(layer(kind, "", "x label", f"{block} {{ {LIST} }}"))
    assert net.blobs == {"x": (2, 3, 10, 12), "label": (2, 1, 10, 12)}
    assert net.estimate.buffer_bytes == 4 * batches * 2 * 4 * 120
    assert net.rule.prefetch_slot() is None


def test_without_the_images_neither_top_is_guessed():
    text = dense() + layer("SoftmaxWithLoss", "x label", "loss", name="loss")
    assert Counted(text).blobs == {}
    assert Counted(text, data_shape="3,6,7").blobs["label"] == (2, 1, 6, 7)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ("", [("crop_height", None, 4), ("crop_width", None, 4)]),
        ("crop_height: 8 crop_width: 10", [("crop_height", 8, 4), ("crop_width", 10, 5)]),
        ("new_height: 8 new_width: 12", [("new_height", 8, 4), ("new_width", 12, 6)]),
    ],
)
def test_dense_image_data_has_its_own_fields_for_the_size(pairs, settings, changes):
    assert changed(dense(settings) + layer("ReLU", name="relu"), crop_size=4) == changes


@pytest.mark.parametrize(
    ("settings", "sides"), [("hole: 2", (5, 13)), ("hole_h: 1 hole_w: 4", (7, 9))]
)
def test_hole_dilates(settings, sides):
    settings = f"convolution_param {{ num_output: 4 kernel_size: 3 {settings} }}"
    net = Counted(MAP + layer("Convolution", settings=settings), "cudnn")
    assert net.blobs["y"] == (2, 4, *sides)
    assert net.floats("scratch") == (27 + 1) * sides[0] * sides[1]
    assert "derived_rule" in net.codes


@pytest.mark.parametrize(
    ("settings", "sides"),
    [
        ("zoom_factor: 8", (65, 129)),
        ("shrink_factor: 8", (2, 3)),
        ("shrink_factor: 8 pad_beg: -1", (1, 2)),
        ("shrink_factor: 4 zoom_factor: 2", (5, 9)),
        ("height: 6 width: 7", (6, 7)),
        ("height: 6 width: 7 zoom_factor: 2", (17, 33)),
    ],
)
def test_interp(settings, sides):
    assert Counted(interp(settings)).blobs["y"] == (2, 3, *sides)


def test_a_pyramid_follows_the_size():
    text = inputs(x=(1, 3, 12, 12))
    for name, side in ("one", 12), ("three", 4):
        pooling = f"pooling_param {{ pool: AVE kernel_size: {side} stride: {side} }}"
        text += layer("Pooling", "x", name, pooling, name)
        text += layer("Interp", name, f"{name}_up", "interp_param { height: 12 width: 12 }")
    text += layer("Concat", "x one_up three_up", "all", name="all")
    changes = changed(text, crop_size=6)
    assert changes.count(("height", 12, 6)) == changes.count(("width", 12, 6)) == 2


@pytest.mark.parametrize(("ends", "sides"), [((1, 2), (12, 20)), ((-3, -4), (2, 10))])
def test_padding(ends, sides):
    settings = "padding_param {{ pad_beg: {} pad_end: {} }}".format(*ends)
    assert Counted(MAP + layer("Padding", settings=settings)).blobs["y"] == (2, 3, *sides)


def test_scoring_and_writing_run_on_the_host():
    net = Counted(
        inputs(x=(2, 3, 4, 5), label=(2, 1, 4, 5))
        + layer("SegAccuracy", "x label", name="score")
        + layer("MatWrite", "x", "", 'mat_write_param { prefix: "p" }')
    )
    assert (net.blobs["y"], net.estimate.buffer_bytes) == ((1, 1, 1, 3), 0)
    assert net.training == "changed"


@pytest.mark.parametrize(
    ("settings", "scratch", "training"),
    [
        ("softmaxloss_param { }", 120 + 40, "identical"),
        ("softmaxloss_param { ignore_label: 255 }", 120 + 40, "approximate"),
        ("loss_param { weight_by_label_freqs: true class_weighting: [1, 2, 3] }", 280, "identical"),
        ("loss_param { class_weighting: [1, 2, 3] ignore_label: 3 }", 280, "approximate"),
    ],
)
def test_weighted_softmax_losses(settings, scratch, training):
    text = inputs(x=(2, 3, 4, 5), label=(2, 1, 4, 5))
    net = Counted(text + layer("SoftmaxWithLoss", "x label", "loss", settings))
    assert (net.floats("scratch"), net.training) == (scratch, training)


@pytest.mark.parametrize(
    ("settings", "sides"),
    [
        ("", (8, 8)),
        ("pad_out_h: true", (7, 8)),
        ("scale_h: 3 scale_w: 4", (12, 16)),
        ("upsample_h: 7 upsample_w: 9", (7, 9)),
    ],
)
def test_upsample(settings, sides):
    assert Counted(unpooled(settings)).blobs["y"] == (2, 3, *sides)


@pytest.mark.parametrize(
    ("settings", "size", "changes"),
    [
        ("upsample_h: 8 upsample_w: 8", 6, [("upsample_h", 8, 6), ("upsample_w", 8, 6)]),
        ("scale: 2", 6, []),
        ("scale: 2", 5, [("upsample_h", None, 5), ("upsample_w", None, 5)]),
    ],
)
def test_upsample_gives_back_the_map_that_was_pooled(settings, size, changes):
    assert changed(unpooled(settings), crop_size=size)[2:] == changes


def test_bayesian_dropout_has_a_mask_in_testing():
    settings = "dropout_param { sample_weights_test: true }"
    assert Counted(SMALL + layer("Dropout", settings=settings)).floats("scratch") == 120


@pytest.mark.parametrize(
    ("settings", "engine", "weights", "scratch", "training"),
    [
        ("", "cudnn", 4, SPREAD + 3 + 120 + 3, "approximate"),
        ("frozen: true", "caffe", 4, SPREAD + 3, "identical"),
        ("engine: CUDNN", "cudnn", 4, 0, "approximate"),
        ("engine: CUDNN frozen: true", "cudnn", 4, SPREAD, "identical"),
        ("bn_mode: LEARN", "caffe", 2, SPREAD + 6 + 120 + 3 + 3, "approximate"),
        ("bn_mode: INFERENCE", "caffe", 2, SPREAD + 6, "approximate"),
    ],
)
def test_bn_in_training(settings, engine, weights, scratch, training):
    net = Counted(BACKWARD + bn(settings), engine)
    assert net.weights == [(1, 3, 1, 1)] * weights
    assert (net.floats("scratch"), net.training) == (scratch, training)
    assert net.estimate.cudnn_handles == ("CUDNN" in settings)
    assert ("derived_rule" in net.codes) == ("CUDNN" in settings)


def test_only_segnets_bn_is_live_in_testing():
    assert Counted(bn()).training == "identical"
    assert Counted(bn("scale_filler { value: 1 }")).training == "approximate"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (interp("zoom_factor: 0"), "zoom_factor above zero"),
        (interp("height: 0 width: 3"), "height above zero"),
        (interp("height: 3"), "width above zero"),
        (interp("zoom_factor: 2 pad_end: -9"), "map of 0×8"),
        (unpooled("scale: 0"), "scale above zero"),
        (dense("} transform_param { crop_size: 4"), "takes no crop_size"),
        (dense("new_height: 4 new_width: 8 crop_height: 5 crop_width: 6"), "crop of 5×6"),
        (MAP + layer("SegAccuracy", "x x"), "labels of 2×1×9×17"),
        (bn("bn_mode: TRAIN"), "one of LEARN, INFERENCE"),
    ],
)
def test_bad_input(text, complaint):
    assert complaint in rejection(text)


def test_enets_labels_are_smaller_by_a_factor():
    text = dense("new_height: 16 new_width: 32 label_divide_factor: 8")
    assert [blob.shape[2:] for blob in Counted(text).rule.top] == [(16, 32), (2, 4)]
