"""py-faster-rcnn's Python layers, its configuration, and the settings that make it fit."""

import re
from pathlib import Path

import pytest

import protofit
from protofit.edit import Editor
from protofit.layers.forks.faster_rcnn import is_configured
from protofit.plan.hints import rcnn_settings
from protofit.plan.predictor import Predictor
from protofit.sizes import GIB, MIB
from tests import nets
from tests.layers.fork_nets import Counted, inputs, layer, rejection
from tests.support import find_target

TARGETS = "rois labels targets inside outside"
VGG16 = "rbgirshick__py-faster-rcnn/models/pascal_voc/VGG16"


def python(module, name, bottoms, tops, param_str="'num_classes': 21"):
    block = f'python_param {{ module: "{module}" layer: "{name}" param_str: "{param_str}" }}'
    return layer("Python", bottoms, tops, block, name)


def roi_data(tops, **more):
    return python("roi_data_layer.layer", "RoIDataLayer", "", f"data {tops}", **more)


def proposal(top):
    return python("rpn.proposal_layer", "ProposalLayer", "rpn_score rpn_box im_info", top)


TRUNK = nets.conv("wide", "data", 64, 1) + nets.conv("map", "wide", 512, 16, "stride: 16")
RPN = nets.conv("rpn_score", "map", 18, 1) + nets.conv("rpn_box", "map", 36, 1)
HEAD = (
    layer("ROIPooling", "map rois", "pool", "roi_pooling_param { pooled_h: 14 pooled_w: 14 }")
    + nets.dense("score", "pool", 21)
    + nets.dense("box", "pool", 84)
)
LOSSES = nets.softmax_loss(label="labels") + layer(
    "SmoothL1Loss", "box targets inside outside", "box_loss", name="box_loss"
)
END_TO_END = (
    roi_data("im_info gt")
    + TRUNK
    + RPN
    + python("rpn.anchor_target_layer", "AnchorTargetLayer", "rpn_score gt im_info data", "a b c d")
    + proposal("proposed")
    + python("rpn.proposal_target_layer", "ProposalTargetLayer", "proposed gt", TARGETS)
    + HEAD
    + LOSSES
)
FAST = roi_data(TARGETS) + TRUNK + HEAD + LOSSES
DEPLOY = inputs(data=(1, 3, 224, 224), im_info=(1, 3)) + TRUNK + RPN + proposal("rois") + HEAD
FAST_DEPLOY = inputs(data=(1, 3, 224, 224), rois=(1, 5)) + TRUNK + HEAD


def config(text):
    Path("cfg.yml").write_text(text, encoding="utf-8")
    return "cfg.yml"


def counted(net, text=None, **options):
    return Counted(net, mode=None, config=text and config(text), **options)


KNOWN = {"engine": "cudnn", "profile": "pascal", "headroom": 0, "squeeze": False}


def predictor(model, memory):
    return Predictor(Editor(model), find_target(model, memory=memory, **KNOWN))


def test_end_to_end_training_is_counted_at_the_largest_image():
    net = counted(END_TO_END)
    assert net.estimate.complete
    assert [net.blobs[name] for name in ("data", "a", "b", "proposed", "labels", "targets")] == [
        (1, 3, 600, 1000),
        (1, 1, 9 * 37, 62),
        (1, 36, 37, 62),
        (2000, 5),
        (128,),
        (128, 84),
    ]
    assert net.floats("scratch", "ProposalLayer") * 4 == 12000 * (20 + 188 * 8)
    assert [each.code for each in net.estimate.warnings if each.gravity != "note"] == [
        "batch_elsewhere",
        "derived_rule",
        "no_solver",
    ]


@pytest.mark.parametrize(
    ("net", "text", "images", "rois"),
    [
        (END_TO_END, "TRAIN: {SCALES: [400, 500], MAX_SIZE: 700}", (1, 3, 500, 700), 128),
        (END_TO_END, "TRAIN: {SCALES: !!python/tuple [900], MAX_SIZE: 700}", (1, 3, 700, 700), 128),
        (END_TO_END, "TRAIN: {BATCH_SIZE: -1, RPN_POST_NMS_TOP_N: 300}", (1, 3, 600, 1000), 400),
        (END_TO_END, "X: !!python/object/apply:os.abort []", (1, 3, 600, 1000), 128),
        (FAST, None, (2, 3, 600, 1000), 128),
        (FAST, "# Nothing.", (2, 3, 600, 1000), 128),
        (FAST, "TRAIN: {ASPECT_GROUPING: False, BATCH_SIZE: 64}", (2, 3, 1000, 1000), 64),
        (FAST, "A: &a {IMS_PER_BATCH: 1}\nTRAIN: {<<: *a}", (1, 3, 600, 1000), 128),
        (DEPLOY, None, (1, 3, 600, 1000), 300),
        (DEPLOY, "TEST: {SCALES: [300], RPN_POST_NMS_TOP_N: 50}", (1, 3, 300, 1000), 50),
        (DEPLOY.replace("224", "512"), None, (1, 3, 512, 512), 300),
        (FAST_DEPLOY, "TEST: {SCALES: [480, 576]}", (2, 3, 576, 1000), 2000),
    ],
)
def test_sizes_follow_the_configuration(net, text, images, rois):
    blobs = counted(net, text).blobs
    assert (blobs["data"], blobs["pool"][0]) == (images, rois)


@pytest.mark.parametrize("net", [END_TO_END, FAST, DEPLOY, FAST_DEPLOY])
def test_data_shape_comes_before_the_configuration(net):
    blobs = counted(net, data_shape=["3,320,480", "rois=40,5"]).blobs
    assert (blobs["data"][1:], blobs["pool"][0]) == ((3, 320, 480), 40)


def test_rfcn_takes_one_image_and_boxes_without_a_class():
    pooling = "psroi_pooling_param { output_dim: 8 group_size: 8 }"
    net = roi_data(TARGETS) + TRUNK + layer("PSROIPooling", "map rois", "pool", pooling)
    blobs = Counted(net, mode="train").blobs
    assert (blobs["data"][0], blobs["targets"]) == (1, (128, 8, 1, 1))


def test_another_projects_layer_of_the_same_name_has_no_rule():
    assert not counted(END_TO_END.replace("rpn.proposal_layer", "mine")).estimate.complete


def test_the_number_of_classes_is_needed():
    assert "num_classes" in rejection(roi_data(TARGETS, param_str="num_classes: 0"), mode="train")


def test_the_batch_is_not_edited():
    with pytest.raises(protofit.EditError, match=r"TRAIN\.SCALES and TRAIN\.MAX_SIZE"):
        protofit.set(protofit.load(nets.solver(FAST)), batch_size=1)


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        ("TRAIN:\n  SCALES: 600", 2, "a list of sizes"),
        ("TRAIN:\n  SCALES: (600,)", 2, "a list of sizes"),
        ("# é\nTEST:\n  MAX_SIZE: 0", 3, "above zero"),
        ("TRAIN:\n  MAX_SIZE: -1", 2, "above zero"),
        ("TRAIN:\n  BATCH_SIZE: '64'", 2, "whole number"),
        ("TRAIN:\n  ASPECT_GROUPING: 2", 2, "True or False"),
        ("A: 1\nTRAIN.SCALES: [400]", 2, "indented below"),
        ("TRAIN:\nSCALES: [400]", 1, "indented settings"),
        ("A: 1\nTRAIN: ]", 2, "not valid YAML"),
        ("A: 1\n\0", 2, "not valid YAML"),
        ("TRAIN: &a {<<: *a}", 1, "not valid YAML"),
        ("[1]", 1, "TRAIN and TEST"),
    ],
)
def test_a_bad_configuration_is_shown_with_its_line(text, line, complaint):
    with pytest.raises(protofit.ParseError, match=complaint) as caught:
        protofit.load(FAST, config=config(text))
    assert str(caught.value.location) == f"cfg.yml:{line}"


def test_a_configuration_that_cannot_be_used():
    with pytest.raises(protofit.FileError, match=r"absent\.yml"):
        protofit.load(FAST, config="absent.yml")
    with pytest.raises(protofit.OptionError, match="a path"):
        protofit.load(FAST, config=3)
    with pytest.raises(protofit.OptionError, match="already loaded"):
        protofit.load(protofit.load(FAST), config=config(""))
    with pytest.raises(protofit.OptionError, match="none of their layers"):
        counted(nets.inputs("data", 1, 3, 8, 8) + nets.conv("c", "data"), "TRAIN: {MAX_SIZE: 500}")


def as_yaml(values):
    settings = (f"  {key.split('.')[1]}: {value}\n" for key, value in values.items())
    return next(iter(values)).split(".")[0] + ":\n" + "".join(settings)


@pytest.mark.parametrize(
    ("net", "short_by", "keys"),
    [
        (END_TO_END, 50, [{"MAX_SIZE"}, {"BATCH_SIZE"}]),
        (END_TO_END, 380, [{"MAX_SIZE", "BATCH_SIZE"}]),
        (FAST, 250, [{"IMS_PER_BATCH"}, {"MAX_SIZE"}]),
        (DEPLOY, 50, [{"MAX_SIZE"}, {"RPN_POST_NMS_TOP_N"}]),
        (END_TO_END, 600, []),
    ],
)
def test_following_a_hint_fits(net, short_by, keys):
    model = protofit.load(net)
    memory = predictor(model, GIB).before.total_bytes - short_by * MIB
    hints = rcnn_settings(predictor(model, memory))
    assert [{key.split(".")[1] for key in hint} for hint in hints] == keys
    for hint in hints:
        followed = protofit.load(net, config=config(as_yaml(hint)))
        plan = protofit.fit(followed, memory=memory, **KNOWN, verify=False)
        assert (plan.fits, list(plan.changes)) == (True, [])
        # Only a whole number has the same type under every easydict.
        assert {type(value) for value in hint.values()} == {int}


def test_a_hint_is_tried_with_the_savings_and_says_that_it_needs_them():
    def fit(model, **options):
        return protofit.fit(model, memory="1800MiB", verify=False, **options)

    (hint,) = fit(END_TO_END).hints
    size = int(re.search(r"`--set TRAIN.MAX_SIZE (\d+)`.*--config", hint)[1])
    followed, larger = (
        protofit.load(END_TO_END, config=config(as_yaml({"TRAIN.MAX_SIZE": side})))
        for side in (size, size + 20)
    )
    assert fit(followed).fits and not fit(followed, squeeze=False).fits and not fit(larger).fits


def test_a_test_net_can_be_set_to_the_batch_that_it_has():
    assert protofit.set(DEPLOY, batch_size=1).changes == ()
    with pytest.raises(protofit.EditError, match="not edited"):
        protofit.set(DEPLOY, batch_size=2)


def test_other_models_get_no_such_hint():
    other = predictor(protofit.load(nets.classifier()), MIB)
    assert not is_configured(other.editor.graphs[0].rules) and rcnn_settings(other) == []
    assert is_configured(Editor(protofit.load(DEPLOY)).graphs[0].rules)


def test_vgg16_end_to_end_takes_the_3_gb_of_its_readme(public):
    model = protofit.load(public / VGG16 / "faster_rcnn_end2end/solver.prototxt")
    assert predictor(model, GIB).before.total_bytes == pytest.approx(3 * GIB, rel=0.1)


def test_a_test_net_alone_can_need_the_script():
    trained = nets.inputs("x", 4, 3) + nets.inputs("label", 4) + nets.dense("own", "x")
    solver = f"""train_net_param {{ {trained + nets.softmax_loss("own")} }}
        test_net_param {{ {DEPLOY} }} test_iter: 1 test_interval: 1"""
    plan = protofit.fit(solver, memory="8GiB", verify=False)
    assert plan.unverified == "only its own script can run this model"
