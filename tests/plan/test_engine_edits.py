"""`engine: CAFFE`, layer by layer: when it is given, in which order, and how far."""

import pytest

import protofit
from protofit.sizes import MIB
from tests import nets
from tests.nets import changed, codes, conv, inputs, layer, message
from tests.support import cli, write

HOPPER = {"engine": "cudnn", "profile": "hopper"}


def fit(model, memory, **options):
    return protofit.fit(model, memory=memory, headroom=0, verify=False, **{**HOPPER, **options})


def need(model, **values):
    return protofit.set(model, **HOPPER, **values).after.total_bytes


def relus(count, bottom="data"):
    return "".join(layer("ReLU", f"relu{n}", bottom, tops=bottom) for n in range(count))


def trained(middle, batch=64):
    """Each sample takes 6 MiB, and each handle 9."""
    data = nets.database(None, batch, 256) + conv("x", "data", 6, 1, "engine: CAFFE") + middle
    pooled = nets.pool("pooled", "x", "global_pooling: true")
    return protofit.load(
        nets.solver(data + pooled + nets.dense("score", "pooled") + nets.softmax_loss())
    )


def test_the_order_is_other_layers_then_1x1_then_the_rest_by_what_each_saves():
    model = protofit.load(
        inputs("data", 1, 8, 9, 9)
        + conv("plain", "data", 8, 3, "pad: 1")
        + conv("grouped", "plain", 8, 3, "group: 4")
        + conv("pointwise", "grouped", 8, 1)
        + layer("TanH", "tanh", "pointwise")
    )
    order, memory = [], need(model) - 1
    while (plan := fit(model, memory)).fits:
        assert protofit.estimate(plan.model, **HOPPER).total_bytes == plan.after.total_bytes
        order.append(plan.settings.plain_layers)
        memory = plan.after.total_bytes - 1
    assert order == [("tanh", "pointwise", "grouped", "plain")[:count] for count in (1, 2, 3, 4)]


def test_a_convolution_whose_columns_cost_more_stays_on_cudnn():
    model = protofit.load(inputs("data", 1, 64, 300, 300) + relus(2) + conv("wide", "data", 4, 7))
    plan = fit(model, need(model) - 10 * MIB)
    assert plan.settings.plain_layers == ("relu0", "relu1")
    assert fit(model, need(model) - 30 * MIB).fits is False


def test_the_costliest_convolution_alone_may_do():
    wide = conv("a", "data", 512, 3, "group: 64") + conv("b", "a", 512, 3, "group: 512")
    model = protofit.load(inputs("data", 1, 512, 9, 9) + wide)
    assert any("--squeeze" in line for line in fit(model, "3GiB", squeeze=False).advice)
    plan = fit(model, "3GiB")
    assert changed(plan) == [("engine", None, "CAFFE")]
    assert (plan.after.cudnn_handles, plan.settings.plain_layers) == (3 * 64, ("b",))
    saved = (plan.before.total_bytes - plan.after.total_bytes) / MIB
    assert f"1 layer saves {saved:.0f} MiB" in message(plan, "squeezed_engine")
    assert "speed may go up or down" in message(plan, "squeezed_engine")


@pytest.mark.parametrize(
    ("handles", "more", "unasked", "squeezed"),
    [
        (1, "", 8, 8),
        (8, "", 8, 16),
        (8, layer("BatchNorm", "norm", "pooled0"), 16, 16),
        (20, "", 32, 32),
    ],
    ids=["no gain", "twice", "twice under BatchNorm", "four times"],
)
def test_it_is_given_unasked_only_for_a_much_larger_batch(handles, more, unasked, squeezed):
    side = nets.pool("pooled0", "x", "global_pooling: true") + more.replace(
        "\n}", " loss_weight: 1 }"
    )
    model = trained(relus(handles, "x") + side * bool(more))
    memory = need(model, batch_size=8)
    assert fit(model, memory, squeeze=False).settings.batch_size == 8
    plan = fit(model, memory)
    assert (plan.settings.batch_size, "squeezed_engine" in codes(plan)) == (unasked, unasked > 8)
    assert fit(model, memory, squeeze=True).settings.batch_size == squeezed
    assert ("try_squeeze" in codes(plan)) == (squeezed > unasked)


def test_engines_go_before_the_crop():
    model = trained(relus(5, "x"), batch=1)
    plan = fit(model, need(model) - MIB, min_crop=16)
    assert (plan.settings.crop_size, plan.training) == (256, "identical")
    assert fit(model, need(model) - MIB, min_crop=16, squeeze=False).settings.crop_size < 256


def test_a_larger_batch_that_sheds_its_workspace_is_found():
    model = protofit.load(inputs("data", 16, 8, 128, 128) + conv("conv", "data", 8, 1))
    needs = {size: need(model, batch_size=size) for size in range(1, 17)}
    assert needs[7] > needs[9]
    for memory in set(needs.values()):
        largest = max(size for size, each in needs.items() if each <= memory)
        assert fit(model, memory, squeeze=False).settings.batch_size == largest


def test_the_printed_diff_is_short_unless_all_is_asked_for():
    net = write("net.prototxt", inputs("data", 1, 3, 9, 9) + relus(200))
    words = ["fit", net, "--memory=700MiB", "--headroom=0", "--engine=cudnn", "--profile=hopper"]
    plan = fit(net, "700MiB")
    count = len(plan.settings.plain_layers)
    assert 150 < count < 200
    assert plan.diff().count("engine: CAFFE") == count
    assert cli(*words, "-v").out.count("+  relu_param { engine: CAFFE }") == count
    short = cli(*words, "-o", "out").out
    assert f"It fits: batch_size 1, engine: CAFFE in {count} layers." in short
    shown = short.count("+  relu_param")
    assert 0 < shown < 9 and f"and {count - shown} more changed lines" in short
    assert protofit.estimate("out/net.prototxt", **HOPPER).cudnn_handles == 200 - count
    assert cli(*words, "--no-squeeze").status == 1


def pinned(name, bottom, more=""):
    return conv(name, bottom, 64, 3, f"pad: 1 engine: CAFFE {more}")


def test_a_written_engine_is_removed_as_far_as_needed_under_a_cudnn_build():
    net = inputs("data", 1, 64, 600, 600) + pinned("a", "data") + pinned("b", "a")
    plan = fit(net, protofit.estimate(net, **HOPPER).total_bytes - MIB)
    assert (changed(plan), plan.savings) == (
        [("engine", "CAFFE", None)],
        ("1 layer back on cuDNN",),
    )
    assert plan.after.total_bytes == protofit.estimate(plan.model, **HOPPER).total_bytes
    for other in ({"engine": None}, {"squeeze": False}):
        assert fit(net, plan.after.total_bytes, **other).fits is False


def test_a_layer_that_is_on_cudnn_in_one_net_alone_leaves_it():
    def net(more):
        grouped = conv("a", "data", 64, 3, f"group: 64 {more}")
        return f"{{ {inputs('data', 1, 64, 9, 9)} {grouped} }}"

    solver = f"train_net_param {net('')} test_net_param {net('engine: CAFFE')} test_iter: 1"
    plan = fit(f"{solver} test_interval: 1", "700MiB")
    assert changed(plan) == [("engine", None, "CAFFE")]
    assert plan.after.total_bytes == protofit.estimate(plan.model, **HOPPER).total_bytes


def test_a_layer_that_cannot_leave_cudnn_keeps_its_handles_beside_a_namesake():
    net = inputs("x", 50, 1, 8) + inputs("c", 50, 1)
    net += layer("RNN", "r", "x c", "recurrent_param { num_output: 8 }") + layer("ReLU", "r", "r")
    assert fit(net, protofit.estimate(net, **HOPPER).total_bytes // 2).fits is False


def test_the_last_layer_leaves_cudnn_if_that_saves_cudnns_own_code():
    """By itself, the convolution needs more without cuDNN."""
    net = inputs("data", 1, 64, 200, 200) + conv("a", "data", 64, 3)
    without = protofit.estimate(net, engine="caffe", profile="ampere").total_bytes
    assert fit(net, without + MIB, profile="ampere").settings.plain_layers == ("a",)


@pytest.mark.parametrize(
    "net",
    [
        inputs("data", 1, 64, 600, 600) + pinned("a", "data", "dilation: 2"),
        inputs("data", 1, 64, 600, 600) + pinned("a", "data", "hole: 1"),
        inputs("data", 1, 64, 60, 60, 60) + pinned("a", "data"),
        inputs("data", 1, 64, 60, 60) + pinned("a", "data", "group: 64"),
    ],
    ids=["dilated", "a fork's", "3D", "its handles cost more"],
)
def test_a_written_engine_stays(net):
    assert fit(net, protofit.estimate(net, **HOPPER).total_bytes - MIB).fits is False


def test_an_engine_that_the_caffe_lacks_is_not_written(monkeypatch):
    monkeypatch.setattr(
        "protofit.edit.savings.engine.has_field", lambda _, message, __: message != "LRNParameter"
    )
    net = inputs("data", 1, 3, 9, 9) + layer("LRN", "lrn", "data") + relus(1, "lrn")
    full = protofit.estimate(net, **HOPPER).total_bytes
    assert fit(net, full - MIB).settings.plain_layers == ("relu0",)
    assert fit(net, full - 12 * MIB).fits is False
