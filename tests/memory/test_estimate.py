import pytest

import protofit
from protofit import LayerNeeds, NetError
from protofit.layers.rule import RULES
from protofit.sizes import MIB
from tests import nets
from tests.nets import BODY, classifier, codes, conv, database, dense, inputs, layer, message, shape
from tests.support import SAMPLES, write

DATA = inputs("data", 2, 6, 8, 8)


def estimate(net, engine="caffe", **options):
    return protofit.estimate(protofit.load(net, **options), engine=engine)


def test_caffenet_by_part():
    found = estimate(SAMPLES / "caffenet/solver.prototxt")
    weights = 60_965_224 * 4
    assert [found.parts[part] for part in ("weights", "gradients", "history")] == [weights] * 3
    assert found.parts["prefetch"] == 3 * 256 * (3 * 227 * 227 + 1) * 4
    assert round(found.buffer_bytes / MIB) == 3809
    assert sum(each.buffer_bytes for net in found.nets for each in net.layers) == found.buffer_bytes


def test_an_unknown_build_counts_as_the_one_that_needs_more():
    for net, larger in (
        (conv("c", "data", 600, 1, "group: 6"), "cudnn"),
        (conv("c", "data", 6, 1000, "pad: 530"), "caffe"),
    ):
        found = estimate(DATA + net, engine=None)
        assert found.engine == larger
        assert (
            found.total_bytes
            == estimate(DATA + net, larger).total_bytes
            > found.other_engine.total_bytes
        )


def test_the_allowance_can_be_replaced():
    found = protofit.estimate(protofit.load(DATA + conv("c", "data")), overhead="0")
    assert (found.overhead_bytes, found.total_bytes) == (0, found.buffer_bytes)


def test_hundreds_of_handles_are_warned_of():
    depthwise = inputs("data", 1, 128, 8, 8) + conv("c", "data", 128, 3, "group: 128")
    assert "384 handles" in message(estimate(depthwise, "cudnn"), "many_handles")
    assert "many_handles" not in codes(estimate(depthwise))


def test_a_blob_past_int_max_does_not_fit_any_card():
    model = protofit.load(inputs("data", 4, 1024, 1024, 1024) + layer("ReLU", "relu", "data"))
    assert "INT_MAX" in message(protofit.estimate(model), "blob_too_large")
    assert protofit.fit(model, memory="1TiB", verify=False).settings.batch_size == 1


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        (conv("x", "dat"), "unknown bottom 'dat'"),
        (conv("x", "data", 4, 3, "group: 4"), "group of 4, which must divide its 6 inputs"),
        (conv("x", "data", 4, 11), "output of -2×-2 .*'data' is 2×6×8×8"),
        (nets.pool("x", "data", "kernel_size: 12 stride: 2"), "output of -1×-1"),
        (conv("c", "data") + layer("Eltwise", "x", "data c"), "'data' is 2×6×8×8, 'c' is 2×4×6×6"),
        (conv("c", "data") + layer("Concat", "x", "data c"), "differ only along axis 1"),
        (layer("Reshape", "x", "data", f"reshape_param {{ {shape(5, -1)} }}"), "dims 5×-1"),
        (inputs("label", 3) + layer("SoftmaxWithLoss", "x", "data label"), "one batch"),
        (layer("ReLU", "x", "data data"), "at most 1 bottom"),
        (conv("c", "data") + layer("ReLU", "x", "data", tops="c"), "an earlier layer writes too"),
    ],
)
def test_a_net_that_caffe_would_reject(rest, complaint):
    text = DATA + rest
    with pytest.raises(NetError, match=complaint) as caught:
        estimate(text)
    assert "layer 'x'" in caught.value.message
    assert text.split("\n")[caught.value.location.line] == '  name: "x"'


def test_a_kernel_larger_than_its_input_can_still_give_one():
    blobs = (
        estimate(
            DATA
            + conv("c", "data", 4, 9, "stride: 2")
            + nets.pool("p", "data", "kernel_size: 9 stride: 2")
        )
        .nets[0]
        .blobs
    )
    assert (blobs["c"], blobs["p"]) == ((2, 4, 1, 1), (2, 6, 1, 1))


def test_a_layer_that_reshapes_its_blob_in_place():
    norm = layer("BatchNorm", "norm", "data")
    found = estimate(DATA + norm + layer("Reduction", "sum", "norm", tops="norm"))
    assert found.nets[0].blobs["norm"] == ()
    assert found.parts["activations"] == estimate(DATA + norm).parts["activations"]


def test_stock_layers_that_have_no_figure():
    memory = layer(
        "MemoryData",
        "data",
        settings="memory_data_param { batch_size: 2 channels: 3 height: 4 width: 5 }",
        tops="data label",
    )
    output = layer("HDF5Output", "out", "kept label", tops="")
    found = estimate(memory + inputs("keep", 2) + layer("Filter", "kept", "data keep") + output)
    assert found.buffer_bytes == 4 * (120 + 120 + 2)  # The selector stays on the host.
    assert "MemoryData, Filter, HDF5Output" in message(found, "derived_rule")
    write("windows.txt", "# 0\nimage.jpg\n1\n50\n60\n0\n")
    settings = (
        'transform_param { crop_size: 7 } window_data_param { source: "windows.txt" batch_size: 2 }'
    )
    assert estimate(
        layer("WindowData", "data", settings=settings, tops="data label")
    ).buffer_bytes == 4 * 4 * (98 + 2)


MYSTERY = (
    database(None, 8, 12)
    + conv("conv", "data")
    + layer("Mystery", "odd", "conv")
    + dense("score", "odd")
    + nets.softmax_loss()
)


def test_an_unknown_layer_is_named_and_its_top_can_be_given():
    found = estimate(MYSTERY)
    assert not found.complete
    assert "Mystery layer 'odd'" in message(found, "unknown_layer")
    more = estimate(MYSTERY, data_shape="odd=4,5,5")
    assert not more.complete
    assert 0 < more.buffer_bytes < found.buffer_bytes
    assert protofit.fit(protofit.load(MYSTERY), memory="2GiB", verify=False).fits is None


def test_a_registered_rule_completes_the_estimate(monkeypatch):
    monkeypatch.setitem(RULES, "Mystery", None)  # So that it is forgotten afterwards.
    protofit.register_layer(
        "Mystery",
        lambda _, bottoms: LayerNeeds(bottoms, scratch_bytes=1000),
        independent_samples=True,
    )
    found = estimate(MYSTERY)
    assert found.complete
    assert found.buffer_bytes == estimate(MYSTERY.replace("Mystery", "Exp")).buffer_bytes + 1000
    assert protofit.set(protofit.load(nets.solver(MYSTERY)), batch_size=4).training == "identical"


def test_a_python_data_layer_needs_only_its_shapes():
    net = (
        layer(
            "Python", "data", settings='python_param { module: "m" layer: "L" }', tops="data label"
        )
        + BODY
    )
    assert not estimate(net).complete
    given = estimate(net, data_shape="3,20,20")
    assert given.complete
    assert given.nets[0].batch_size is None
    assert "TRAIN.SCALES" not in message(given, "batch_elsewhere")
    assert "varying_size" in codes(given)


def test_a_solver_type_that_is_not_known_is_named():
    known, other = (
        protofit.estimate(classifier(settings=f'type: "{kind}"')) for kind in ("Adam", "adam")
    )
    assert "unknown_solver" not in codes(known)
    assert "'adam'" in message(other, "unknown_solver")
    assert other.parts["history"] == known.parts["history"] == 2 * known.parts["weights"]
