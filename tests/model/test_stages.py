"""A net alone is read as its author uses it."""

import pytest

import protofit
from protofit import NetError
from protofit.memory import build_nets
from tests.nets import codes, conv, inputs, layer, message, shape

HEAD = """
layer { name: "f" type: "InnerProduct" bottom: "x" top: "f" inner_product_param { num_output: 2 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "f" bottom: "y" top: "l"
        exclude { stage: "deploy" } }
layer { name: "prob" type: "Softmax" bottom: "f" top: "p" include { stage: "deploy" } }
"""
DEPLOY_INPUT = f"""layer {{ name: "in" type: "Input" top: "x" include {{ stage: "deploy" }}
    input_param {{ {shape(1, 3, 8, 8)} }} }}"""
FROM_A_SCRIPT = inputs("x", 1, 3, 9, 9) + conv("c", "x")
LEFTOVER = """layer { name: "l" type: "EuclideanLoss" bottom: "c" bottom: "y" top: "l"
    include { phase: TRAIN } }"""


def data(name, rule, source=""):
    return f"""layer {{ name: "{name}" type: "Data" top: "x" top: "y" include {{ {rule} }}
        transform_param {{ crop_size: 8 }} data_param {{ batch_size: 4 {source} }} }}"""


def names(model):
    return [[each.name for each in net.layers] for net in model.nets]


DIGITS = data("tr", 'stage: "train"') + data("va", 'stage: "val"')


def test_digits_gives_each_net_its_stage():
    model = protofit.load(DIGITS + HEAD)
    assert (model.is_digits, model.mode, model.warnings) == (True, "train", ())
    assert names(model) == [["tr", "f", "loss"], ["va", "f", "loss"]]


def test_inference_takes_the_deploy_stage_if_it_has_an_input():
    deploy = protofit.load(DIGITS + DEPLOY_INPUT + HEAD, mode="inference")
    assert names(deploy) == [["in", "f", "prob"]]
    assert names(protofit.load(DIGITS + HEAD, mode="inference")) == [["va", "f", "loss"]]


@pytest.mark.parametrize(("source", "is_digits"), [("", True), ('source: "db"', False)])
def test_a_deploy_stage_alone_does_not_make_a_net_one_for_digits(source, is_digits):
    model = protofit.load(data("tr", "phase: TRAIN", source) + DEPLOY_INPUT + HEAD)
    assert (model.is_digits, model.warnings) == (is_digits, ())


def test_a_stage_that_is_given_comes_first():
    model = protofit.load(DIGITS + HEAD, stage="val")
    assert (model.is_digits, names(model)) == (False, [["va", "f", "loss"]])


def test_other_stages_are_named():
    test = data("te", 'phase: TEST stage: "held-out"')
    assert "'held-out'" in message(
        protofit.load(data("tr", "phase: TRAIN") + test + HEAD), "stages_left_out"
    )
    with pytest.raises(NetError, match="only in the stages 'fit', 'held-out'"):
        protofit.load(data("tr", 'stage: "fit"') + test + HEAD)


def target(side):
    dims = shape(1, 4, side, side)
    return layer("Input", "y", settings=f"include {{ phase: TRAIN }} input_param {{ {dims} }}")


@pytest.mark.parametrize("truth", ["", target(2)], ids=["no bottom", "another shape"])
def test_a_net_that_cannot_train_is_read_for_inference(truth):
    net = FROM_A_SCRIPT + truth + LEFTOVER
    model = protofit.load(net).as_it_can_run(build_nets)
    assert (model.mode, codes(model)) == ("inference", ["cannot_train"])
    assert protofit.load(net, mode="train").as_it_can_run(build_nets).mode == "train"


@pytest.mark.parametrize(
    "net",
    [
        FROM_A_SCRIPT + LEFTOVER.replace('"y"', '"c"'),
        data("tr", "", 'source: "db"') + conv("c", "x") + LEFTOVER.replace('"y"', '"typo"'),
    ],
    ids=["sound", "a mistake in a net that reads data"],
)
def test_a_training_net_is_not_taken_for_a_deploy_net(net):
    assert protofit.load(net).as_it_can_run(build_nets).mode == "train"


def test_fit_answers_for_such_a_net_at_the_size_of_its_first_input():
    net = FROM_A_SCRIPT + target(2) + LEFTOVER
    large = protofit.fit(protofit.load(net, data_shape="3,480,640"), memory="4GiB", verify=False)
    plain = protofit.fit(inputs("x", 1, 3, 480, 640) + conv("c", "x"), memory="4GiB", verify=False)
    assert (large.fits, large.before.total_bytes) == (True, plain.before.total_bytes)
    assert "cannot_train" in codes(large)
