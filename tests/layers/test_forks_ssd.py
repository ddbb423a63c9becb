import io

import lmdb
import pytest
from PIL import Image

import protofit
from protofit.layers import Total
from protofit.model.schema import message_class
from tests.layers.fork_nets import BACKWARD, Counted, changed, inputs, layer, rejection


def annotated(batch=2, resize="resize_param { height: 30 width: 40 }"):
    settings = f'transform_param {{ {resize} }} data_param {{ source: "db" batch_size: {batch} }}'
    return layer("AnnotatedData", "", "x label", settings)


def priors(settings, bottoms="x image"):
    return layer("PriorBox", bottoms, "y", f"prior_box_param {{ {settings} }}")


def heads(batch=2):
    """5 priors and 3 classes."""
    return inputs(loc=(batch, 20), conf=(batch, 15), priors=(1, 2, 20), label=(1, 1, 1, 8))


def multibox(settings="", more=""):
    settings = f"multibox_loss_param {{ num_classes: 3 {settings} }} {more}"
    return heads() + layer("MultiBoxLoss", "loc conf priors label", "loss", settings)


def store_image(height, width):
    image = io.BytesIO()
    Image.new("L", (width, height)).save(image, "PNG")
    record = message_class("AnnotatedDatum")(datum={"data": image.getvalue(), "encoded": True})
    with lmdb.open("db") as database, database.begin(write=True) as writing:
        writing.put(b"0", record.SerializeToString())


def test_annotated_data_keeps_three_batches_beside_its_tops():
    net = Counted(annotated())
    batch = 2 * 3 * 30 * 40 + 2 * 100 * 8
    assert net.blobs == {"x": (2, 3, 30, 40), "label": (1, 1, 1, 8)}
    assert (net.floats("activations"), net.floats("prefetch")) == (batch, 3 * batch)
    assert net.rule.prefetch_slot() is None
    assert {"assumed_bound", "derived_rule"} <= net.codes


@pytest.mark.parametrize(
    ("resize", "shape"),
    [
        ("", (1, 1, 20, 50)),
        ("resize_param { height: 30 width: 40 }", (1, 1, 30, 40)),
        ("resize_param { height: 30 width: 40 } crop_h: 10 crop_w: 12", (1, 1, 10, 12)),
        ("resize_param { resize_mode: FIT_SMALL_SIZE height: 30 width: 30 }", (1, 1, 30, 75)),
    ],
)
def test_annotated_data_reads_its_first_record(resize, shape):
    store_image(20, 50)
    assert Counted(annotated(1, resize)).blobs["x"] == shape


def test_a_size_that_goes_by_the_images_proportions_is_not_guessed():
    resize = "resize_param { resize_mode: FIT_SMALL_SIZE height: 30 width: 30 }"
    assert not Counted(annotated(1, resize)).estimate.complete


def test_video_data_from_a_camera():
    settings = """data_param { batch_size: 2 } video_data_param { video_type: WEBCAM }
        transform_param { resize_param { height: 30 width: 40 } }"""
    net = Counted(layer("VideoData", "", "x", settings))
    assert net.blobs["x"] == (2, 3, 30, 40)
    assert net.floats("prefetch") == 3 * 7200


@pytest.mark.parametrize(
    ("settings", "weights", "norms"),
    [("", (), 0), ("across_spatial: false channel_shared: false", (3,), 2 * 20)],
)
def test_normalize(settings, weights, norms):
    text = inputs(x=(2, 3, 4, 5)) + layer("Normalize", settings=f"norm_param {{ {settings} }}")
    assert Counted(text).weights == [weights]
    assert Counted(text).floats("scratch") == 60 + 3 + norms


@pytest.mark.parametrize(
    ("order", "shape", "floats", "training"),
    [
        ([0, 2, 3, 1], (2, 4, 5, 3), 120, "identical"),
        ([0, 3], (2, 5, 3, 4), 120, "identical"),
        ([0, 1], (2, 3, 4, 5), 0, "identical"),
        ([1, 0], (3, 2, 4, 5), 120, "identical"),
    ],
)
def test_permute(order, shape, floats, training):
    settings = f"permute_param {{ order: {order} }}"
    net = Counted(inputs(x=(2, 3, 4, 5)) + layer("Permute", settings=settings))
    assert (net.blobs["y"], net.floats("activations"), net.training) == (shape, floats, training)


def test_ssd300_has_8732_priors():
    maps = {38: [2], 19: [2, 3], 10: [2, 3], 5: [2, 3], 3: [2], 1: [2]}
    total = 0
    for side, ratios in maps.items():
        text = inputs(x=(8, 1, side, side), image=(8, 3, 300, 300))
        net = Counted(text + priors(f"min_size: 30 max_size: 60 aspect_ratio: {ratios}"))
        assert net.blobs["y"][:2] == (1, 2)
        assert net.estimate.buffer_bytes == 0  # It is all done on the host.
        total += net.blobs["y"][2] // 4
    assert total == 8732


@pytest.mark.parametrize(
    ("settings", "boxes"),
    [
        ("min_size: [8, 16] aspect_ratio: 2 flip: false", 4),
        ("min_size: 8 aspect_ratio: [1, 2, 0.5]", 3),
    ],
)
def test_prior_box_counts_each_ratio_once(settings, boxes):
    text = inputs(x=(1, 1, 2, 3), image=(1, 3, 20, 30)) + priors(settings)
    assert Counted(text).blobs["y"] == (1, 2, 6 * boxes * 4)


def test_prior_boxes_follow_the_resized_image():
    resize = "resize_param { height: 64 width: 64 }"
    text = annotated(resize=resize)
    for name, pooling, boxes in [
        ("fine", "kernel_size: 8 stride: 8", "min_size: 8 max_size: 18 step: 8"),
        ("whole", "global_pooling: true", "min_size: 50 step: 64 img_size: 64"),
    ]:
        text += layer("Pooling", "x", name, f"pooling_param {{ {pooling} }}", name)
        text += layer("PriorBox", f"{name} x", f"{name}_boxes", f"prior_box_param {{ {boxes} }}")
    assert changed(text, crop_size=48) == [
        ("height", 64, 48),
        ("width", 64, 48),
        ("min_size", 8, 6),
        ("max_size", 18, 13.5),
        ("min_size", 50, 37.5),
        ("img_size", 64, 48),
        ("step", 64, 48),
    ]


@pytest.mark.parametrize(
    ("settings", "floats"), [("", 5 * 40 + 4 * 30), ("conf_loss_type: LOGISTIC", 5 * 40 + 5 * 30)]
)
def test_multibox_loss_with_every_prior_picked(settings, floats):
    net = Counted(BACKWARD + multibox(settings))
    assert net.floats("scratch") == floats
    assert net.floats("activations", "in") == 0
    assert "assumed_bound" in net.codes


@pytest.mark.parametrize(
    ("normalization", "training", "averages"),
    [
        ("VALID", "approximate", True),
        ("BATCH_SIZE", "identical", True),
        ("NONE", "identical", False),
    ],
)
def test_multibox_loss_depends_on_the_batch_by_its_divisor(normalization, training, averages):
    net = Counted(multibox(more=f"loss_param {{ normalization: {normalization} }}"))
    assert (net.training, net.rule.total() is Total.MEAN) == (training, averages)


def test_detections_stay_on_the_host():
    net = Counted(
        heads()
        + layer(
            "DetectionOutput", "loc conf priors", "y", "detection_output_param { num_classes: 3 }"
        )
        + layer(
            "DetectionEvaluate",
            "y label",
            "z",
            "detection_evaluate_param { num_classes: 3 }",
            "scores",
        )
    )
    assert (net.blobs["y"], net.blobs["z"]) == ((1, 1, 1, 7), (1, 1, 3, 5))
    assert net.estimate.buffer_bytes == 4 * ((40 + 30 + 40) + (40 + 30))


@pytest.mark.parametrize(
    "text",
    [
        inputs(x=(1, 3)) + layer("Normalize", settings="normalize_param { fix_gradient: true }"),
        heads() + layer("MultiBoxLoss", "loc conf priors label conf loc", "loss"),
    ],
)
def test_a_namesake_from_another_fork_stays_unknown(text):
    net = Counted(text)
    assert not net.estimate.complete
    assert net.training == "unknown"


def test_a_placeholder_in_a_forks_block_waits_for_its_value():
    text = multibox().replace("num_classes: 3", "num_classes: ${N}")
    assert "placeholder" in Counted(text).codes
    assert Counted(text, define={"N": 3}).estimate.complete


def test_a_registered_rule_replaces_every_variant(monkeypatch):
    monkeypatch.setitem(protofit.layers.rule.RULES, "Upsample", None)  # To have it put back.
    with pytest.warns(UserWarning, match="own rule for Upsample"):
        protofit.register_layer("Upsample", lambda *_: protofit.LayerNeeds([(7,)]))
    assert Counted(inputs(x=(1, 1, 2, 2)) + layer("Upsample")).blobs["y"] == (7,)


MAPS = inputs(x=(1, 1, 2, 2), image=(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (annotated(0), "batch_size above zero"),
        (annotated(resize="resize_param { height: 30 }"), "a height and a width"),
        (MAPS + priors(""), "min_size above zero"),
        (MAPS + priors('min_size: "big"'), "takes a number"),
        (MAPS + priors("min_size: 8 aspect_ratio: 0"), "aspect_ratio above zero"),
        (MAPS + layer("Permute", settings="permute_param { order: [0, 4] }"), "in the order"),
        (MAPS + layer("Permute", settings="permute_param { order: [1, 1] }"), "in the order"),
        (multibox().replace("classes: 3", "classes: 4"), "20 offsets and 20 scores"),
        (multibox().replace("num_classes: 3", ""), "num_classes above zero"),
        (multibox("conf_loss_type: HINGE"), "one of SOFTMAX, LOGISTIC"),
    ],
)
def test_bad_input(text, complaint):
    assert complaint in rejection(text)
