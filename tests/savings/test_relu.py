"""ReLU in place: where it is sound, and how far `fit` goes."""

import pytest

import protofit
from protofit.edit import Editor
from tests import nets
from tests.nets import layer, message, only
from tests.savings.parts import PASCAL, conv, norm, scale, trained


def relu(bottom="conv", more="", name="relu"):
    return layer("ReLU", name, bottom, more)


def before(kind, settings="", bottoms="conv"):
    return conv() + layer(kind, "it", bottoms, settings) + relu("it")


ROW = "reshape_param { shape { dim: 0 dim: 1 } }"
SOUND = {
    "convolution": conv() + relu(),
    "in a row": conv() + norm() + scale() + relu(),
    "leaky": conv() + relu(more="relu_param { negative_slope: 0.1 }"),
    "sum": before("Eltwise", bottoms="conv conv"),
    "dropout after": conv() + relu() + layer("Dropout", "drop", "relu", tops="relu"),
}
UNSOUND = {
    "the input": relu("data"),
    **{kind: before(kind) for kind in ("Sigmoid", "TanH", "Softmax", "LRN", "Flatten", "Mine")},
    "pooling": before("Pooling", "pooling_param { kernel_size: 1 }"),
    "product": before("Eltwise", "eltwise_param { operation: PROD }", "conv conv"),
    "another reader": conv() + relu() + layer("Silence", "other", "conv", tops=""),
    "in another stage": conv()
    + relu()
    + layer("Silence", "s", "conv", 'include { stage: "x" }', ""),
    "a loss before": conv(more="loss_weight: 1") + relu(),
    "a loss on it": conv() + relu(more="loss_weight: 1"),
    "a slope below zero": conv() + relu(more="relu_param { negative_slope: -1 }"),
    "written over": conv() + relu() + norm(bottom="relu"),
    "written over a view": conv() + relu() + layer("Flatten", "flat", "relu") + norm(bottom="flat"),
    "only in training": conv()
    + relu(more=only("TRAIN"))
    + layer("Power", "relu", "data", only("TEST")),
}


@pytest.mark.parametrize("case", [*SOUND, *UNSOUND])
def test_where_it_applies(case):
    summed = layer("Reduction", "summed", "relu", "reduction_param { axis: 1 }")
    body = {**SOUND, **UNSOUND}[case] + summed + layer("Reshape", "row", "summed", ROW)
    model = protofit.load(trained(body, "row"))
    assert len(Editor(model).savings["relu"].steps()) == (case in SOUND)


def test_fit_takes_as_many_as_it_needs_and_names_the_blobs_that_are_gone():
    net = nets.inputs("data", 1, 4, 1024, 1024)
    for name, bottom in (("a", "data"), ("b", "a_out"), ("c", "b_out")):
        net += conv(name, bottom) + relu(name, name=f"{name}_out")
    memory = protofit.estimate(net, **PASCAL).total_bytes - 20 * 2**20
    options = {"memory": memory, "headroom": 0, "verify": False, **PASCAL}
    plan = protofit.fit(net, **options)
    assert list(plan.after.nets[0].blobs) == ["data", "a_out", "b_out", "c", "c_out"]
    assert message(plan, "blobs_gone").endswith("'a', 'b'")
    assert protofit.estimate(plan.model, **PASCAL).total_bytes == plan.after.total_bytes
    assert protofit.fit(net, squeeze=False, **options).fits is False
