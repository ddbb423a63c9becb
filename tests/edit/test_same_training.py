"""Ten steps of real Caffe before and after a split, compared by how far the weights moved."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import protofit
from protofit.edit import Editor
from protofit.layers.rule import RULES
from tests import nets
from tests.nets import (
    changed,
    codes,
    conv,
    dense,
    hdf5,
    inputs,
    layer,
    message,
    shape,
    softmax_loss,
)
from tests.support import pycaffe, write

DATA = hdf5(None, 16)
TRUNK = conv("conv", "data") + layer("TanH", "hidden", "conv")
SCORE = dense("score", "hidden")
PLAIN = DATA + TRUNK + SCORE + softmax_loss()
FROZEN_NORM = layer(
    "BatchNorm", "norm", "hidden", "batch_norm_param { use_global_stats: true eps: 1 }"
)
SCALED = (
    DATA + TRUNK + layer("Scale", "scaled", "hidden") + dense("score", "scaled") + softmax_loss()
)


def with_loss(loss, data=DATA):
    return data + TRUNK + SCORE + loss


def reduction(operation, axis=0, weight=0.01):
    settings = f"loss_weight: {weight} reduction_param {{ operation: {operation} axis: {axis} }}"
    return layer("Reduction", "penalty", "score", settings)


def through(middle):
    return DATA + TRUNK + middle + dense("score", middle.split('"')[1]) + softmax_loss()


TARGETS = hdf5(None, 16, "data target")
ZEROS = layer("DummyData", "zeros", settings=f"dummy_data_param {{ {shape(16, 3)} }}")
OFFSET = layer("Parameter", "offset", settings=f"parameter_param {{ {shape(3)} }}")
SHIFTED = with_loss(OFFSET + layer("Bias", "shifted", "score offset") + softmax_loss("shifted"))
IDENTICAL = {
    "SGD": (PLAIN, "momentum: 0.9 weight_decay: 0.01"),
    **{name: (PLAIN, f'type: "{name}" momentum: 0.9') for name in ("Nesterov", "AdaDelta", "Adam")},
    **{name: (PLAIN, f'type: "{name}"') for name in ("AdaGrad", "RMSProp")},
    "an iter_size already": (PLAIN, "iter_size: 2"),
    "frozen BatchNorm": (through(FROZEN_NORM), ""),
    "learnable Scale": (SCALED, ""),
    "frozen Parameter": (SHIFTED.replace("parameter_p", "param { lr_mult: 0 } parameter_p"), ""),
    "normalize false": (
        with_loss(softmax_loss(settings="loss_param { normalize: false ignore_label: 0 }")),
        "",
    ),
    "other mean losses": (
        with_loss(
            layer("EuclideanLoss", "a", "score target")
            + layer("SigmoidCrossEntropyLoss", "b", "score target"),
            TARGETS,
        ),
        "",
    ),
    "HingeLoss": (with_loss(layer("HingeLoss", "loss", "score label")), ""),
    "MEAN Reduction": (with_loss(softmax_loss() + reduction("MEAN", weight=1)), ""),
    "two data layers": (
        with_loss(softmax_loss(), hdf5(None, 16, "data") + hdf5(None, 16, "label")),
        "",
    ),
    "batch in Reshape": (
        through(layer("Reshape", "flat", "hidden", f"reshape_param {{ {shape(16, 64)} }}")),
        "",
    ),
    "batch in DummyData": (with_loss(ZEROS + layer("EuclideanLoss", "loss", "score zeros")), ""),
    "batch in Input": (
        with_loss(inputs("zeros", 16, 3) + layer("EuclideanLoss", "loss", "score zeros")),
        "",
    ),
}
COMPENSATED = {
    "clip_gradients": (PLAIN, "clip_gradients: 0.1"),
    "normalization NONE": (
        with_loss(softmax_loss(settings="loss_param { normalization: NONE }")),
        "",
    ),
    "SUMSQ Reduction": (with_loss(softmax_loss() + reduction("SUMSQ")), ""),
    "MEAN of each sample": (with_loss(softmax_loss() + reduction("MEAN", axis=1)), ""),
    "weight on a hidden layer": (
        PLAIN.replace('top: "hidden"', 'top: "hidden" loss_weight: 0.01'),
        "",
    ),
    "clipped sum": (
        with_loss(softmax_loss(settings="loss_param { normalization: NONE }")),
        "clip_gradients: 1",
    ),
}
HALVES = layer("Slice", "halves", "score", "slice_param { axis: 0 slice_point: 8 }", "first second")
APPROXIMATE = {
    "batch_norm": (through(layer("BatchNorm", "norm", "hidden")), 4, "'norm'"),
    "scale_batch_1": (SCALED, 1, "'scaled'"),
    "ignore_label": (
        with_loss(softmax_loss(settings="loss_param { ignore_label: 0 }")),
        4,
        "'loss'",
    ),
    "parameter_layer": (SHIFTED, 4, "'offset'"),
    "mixes_samples": (
        with_loss(HALVES + layer("EuclideanLoss", "loss", "first second")),
        4,
        "'halves'",
    ),
}


@pytest.fixture(autouse=True)
def _data():
    chance = np.random.RandomState(0)
    nets.write_hdf5(
        data=chance.randn(96, 2, 6, 6), label=chance.randint(0, 3, 96), target=chance.rand(96, 3)
    )


def differences(caffe_python, *solvers):
    """Of each later solver's movement from the first's, relative to the first's."""
    script = """
        def movement(path):
            solver = caffe.get_solver(path)
            layers = [each for each in solver.net.layers if each.type != "BatchNorm"]
            weights = lambda: np.concatenate([b.data.ravel() for l in layers for b in l.blobs])
            start = weights()
            solver.step(10)
            return weights() - start
        first, *others = map(movement, sys.argv[1:])
        norm = np.linalg.norm
        print(json.dumps([float(norm(each - first) / norm(first)) for each in others]))
    """
    return pycaffe(caffe_python, script, *solvers)


def split(net, settings, batch=4):
    plan = protofit.set(protofit.load(nets.solver(net, settings)), batch_size=batch)
    return plan, plan.write("split").paths[0]


def by_hand(solver, net):
    return write(
        "naive/solver.prototxt",
        solver.replace("net.prototxt", write("naive/net.prototxt", net).as_posix()),
    )


@pytest.mark.parametrize("case", IDENTICAL)
def test_iter_size_alone_keeps_the_weights(case, caffe_python):
    plan, fitted = split(*IDENTICAL[case])
    assert plan.training == "identical"
    assert "loss_weight" not in [change.field for change in plan.changes]
    forgetful = by_hand(Path("solver.prototxt").read_text(), Path("split/net.prototxt").read_text())
    ours, without = differences(caffe_python, "solver.prototxt", fitted, forgetful)
    assert ours < 1e-4 < 0.01 < without


@pytest.mark.parametrize("case", COMPENSATED)
def test_a_compensation_keeps_the_weights_where_iter_size_alone_does_not(case, caffe_python):
    net, settings = COMPENSATED[case]
    plan, fitted = split(net, settings)
    assert plan.training == "identical"
    naive = by_hand(
        Path("solver.prototxt").read_text() + "iter_size: 4", net.replace("size: 16", "size: 4")
    )
    ours, without = differences(caffe_python, "solver.prototxt", fitted, naive)
    assert ours < 1e-4 < 0.01 < without


@pytest.mark.parametrize("code", APPROXIMATE)
def test_what_cannot_be_kept_is_said_and_really_differs(code, caffe_python):
    net, batch, name = APPROXIMATE[code]
    plan, fitted = split(net, "", batch)
    assert plan.training == "approximate"
    assert name in message(plan, code)
    assert differences(caffe_python, "solver.prototxt", fitted)[0] > 1e-3


@pytest.mark.parametrize(
    ("middle", "training"),
    [
        (layer("Mystery", "odd", "hidden"), "unknown"),
        (layer("Python", "odd", "hidden", 'python_param { module: "m" layer: "L" }'), "unknown"),
        (layer("Softmax", "odd", "hidden", "softmax_param { axis: 0 }"), "approximate"),
        (layer("Softmax", "odd", "hidden", "softmax_param { axis: -4 }"), "approximate"),
    ],
)
def test_a_layer_on_the_way_to_the_loss_decides(middle, training):
    plan, _ = split(through(middle), "")
    assert plan.training == training
    assert any(
        "'odd'" in notice.message for notice in plan.warnings if notice.code != "unknown_layer"
    )


def test_a_layer_off_the_way_to_the_loss_does_not():
    aside = layer("Softmax", "norm", "hidden", "softmax_param { axis: 0 }") + layer(
        "Python", "shown", "norm", 'python_param { layer: "L" }'
    )
    assert split(PLAIN + aside, "")[0].training == "identical"


def test_a_forks_loss_is_unknown_whatever_it_is_called():
    plan, _ = split(with_loss(layer("Triplet", "pull", "score label")), "")
    assert plan.training == "unknown"
    assert changed(plan) == [("batch_size", 16, 4), ("iter_size", None, 4)]


def test_a_figure_for_the_whole_batch_that_feeds_on():
    root = layer("Power", "root", "penalty", "loss_weight: 1 power_param { power: 0.5 }")
    assert split(with_loss(reduction("SUMSQ", weight=0) + root), "")[0].training == "approximate"


IGNORING = "loss_param { ignore_label: 0 }"
FLOORS = {
    "live BatchNorm": (APPROXIMATE["batch_norm"][0], 8, "'norm'"),
    "a fork's BN": (through(layer("BN", "norm", "hidden")), 8, "'norm'"),
    "SegNet's BN": (
        through(layer("BN", "norm", "hidden", "bn_param { bn_mode: LEARN }")),
        16,
        "last part",
    ),
    "Parameter": (APPROXIMATE["parameter_layer"][0], 16, "'offset'"),
    "Scale": (SCALED, 2, "'scaled'"),
    "one label that can be ignored": (APPROXIMATE["ignore_label"][0], 2, "'loss'"),
}


@pytest.mark.parametrize("case", FLOORS)
def test_fit_stays_above_the_floor_unless_it_is_told(case):
    net, least, reason = FLOORS[case]
    model = protofit.load(nets.solver(net))
    floor = Editor(model).sensitivity[0].floor
    assert floor.batch == least
    assert reason in floor.reason
    card = {"overhead": 0, "engine": "caffe", "profile": "pascal"}
    need = protofit.set(model, batch_size=least, **card).after.total_bytes
    fit = partial(protofit.fit, model, headroom=0, verify=False, squeeze=False, **card)
    assert fit(memory=need).settings.batch_size == least
    assert fit(memory=need - 1).fits is False
    assert fit(memory=need - 1, min_batch=1).settings.batch_size == least // 2


@pytest.mark.parametrize(
    "net",
    [
        through(FROZEN_NORM),
        IDENTICAL["frozen Parameter"][0],
        IDENTICAL["normalize false"][0],
        inputs("data", 16, 3, 4, 4)
        + inputs("label", 16, 4, 4)
        + softmax_loss("data", settings=IGNORING),
    ],
)
def test_there_is_no_floor_without_a_cause(net):
    assert Editor(protofit.load(nets.solver(net))).sensitivity[0].floor is None


def test_an_ignored_sample_weakens_the_step_most_at_a_batch_of_one(caffe_python):
    net = APPROXIMATE["ignore_label"][0]
    model = protofit.load(nets.solver(net))
    paths = [protofit.set(model, batch_size=size).write(f"at{size}").paths[0] for size in (1, 2)]
    at_one, at_two = differences(caffe_python, "solver.prototxt", *paths)
    assert at_one > max(at_two, 0.25)  # A third of the labels are ignored.


def test_fit_leaves_a_recurrent_nets_batch_alone():
    steps = layer("Reshape", "steps", "score", f"reshape_param {{ {shape(-1, 1, 3)} }}")
    marks = layer("Reshape", "marks", "label", f"reshape_param {{ {shape(-1, 1)} }}")
    lstm = layer("LSTM", "lstm", "steps marks", "recurrent_param { num_output: 3 }")
    model = protofit.load(
        nets.solver(with_loss(steps + marks + lstm + layer("EuclideanLoss", "loss", "lstm steps")))
    )
    memory = protofit.estimate(model).total_bytes - 1
    plan = protofit.fit(model, memory=memory, headroom=0, squeeze=False, verify=False)
    assert plan.fits is False
    assert any("'lstm'" in line for line in plan.advice)
    obeyed = protofit.set(model, batch_size=4)
    assert obeyed.training == "changed"
    assert "'lstm'" in message(obeyed, "recurrent")


def in_place(kind, settings=""):
    return DATA + TRUNK + layer(kind, "odd", "hidden", settings, "hidden") + SCORE + softmax_loss()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LRN", "lrn_param { local_size: 3 }"),
        ("Pooling", "pooling_param { pool: MAX kernel_size: 3 pad: 1 }"),
        ("Pooling", "pooling_param { pool: MAX kernel_size: 2 }"),
        ("Normalize", ""),
    ],
)
def test_a_layer_in_place_is_not_known_to_be_sound_unless_its_rule_says_so(kind, settings):
    plan, _ = split(in_place(kind, settings), "")
    assert plan.training == "unknown"
    assert "'odd' works in place" in message(plan, "unknown_training")
    assert split(through(layer(kind, "odd", "hidden", settings)), "")[0].training == "identical"


def test_lrn_in_place_really_differs(caffe_python):
    _, fitted = split(in_place("LRN", "lrn_param { local_size: 3 }"), "")
    assert differences(caffe_python, "solver.prototxt", fitted)[0] > 0.1


def test_overwriting_what_the_layer_before_reads_again_spoils_both_sides_alike(caffe_python):
    plan, fitted = split(in_place("Sigmoid"), "")
    assert plan.training == "identical"
    assert differences(caffe_python, "solver.prototxt", fitted)[0] < 1e-4


def test_a_registered_rule_promises_nothing_in_place(monkeypatch):
    monkeypatch.setitem(RULES, "Mine", None)
    protofit.register_layer(
        "Mine", lambda _, shapes: protofit.LayerNeeds(shapes), independent_samples=True
    )
    assert split(through(layer("Mine", "odd", "hidden")), "")[0].training == "identical"
    assert split(in_place("Mine"), "")[0].training == "unknown"


def test_a_forks_setting_in_a_stock_layer_is_no_promise():
    plan, _ = split(through(layer("ReLU", "odd", "hidden", "relu_param { keep_top: 3 }")), "")
    assert plan.training == "unknown"
    assert "keep_top" in message(plan, "unknown_training")


def at_levels(batch_at_0, only_at_0=""):
    def data(batch, rule):
        return hdf5(None, batch).replace("hdf5_data_p", f"include {{ {rule} }} hdf5_data_p")

    net = data(16, "min_level: 1") + data(batch_at_0, "max_level: 0") + TRUNK + only_at_0
    return net + SCORE + softmax_loss(), "train_state { level: 1 }"


def test_the_net_at_level_0_which_caffe_train_runs_changes_too(caffe_python):
    summed = reduction("SUMSQ").replace('"score"', '"hidden" include { max_level: 0 }')
    plan, fitted = split(*at_levels(8, summed))
    assert plan.training == "identical"
    assert {("batch_size", 8, 2), ("loss_weight", 0.01, 0.04)} < set(changed(plan))
    for path in "solver.prototxt", fitted:
        write(path, Path(path).read_text().replace("level: 1", "level: 0"))
    assert differences(caffe_python, "solver.prototxt", fitted)[0] < 1e-4


def test_the_net_at_level_0_has_a_say_in_the_verdict_and_the_batch():
    norm = layer("BatchNorm", "norm", "hidden", "include { max_level: 0 }", "hidden")
    assert split(*at_levels(8, norm))[0].training == "approximate"
    with pytest.raises(protofit.EditError, match="level 0"):
        split(*at_levels(2))


def over_streams(first_marker):
    """Two time steps, with a stream for each sample."""
    return with_loss(
        layer("Reshape", "step", "score", f"reshape_param {{ {shape(1, 16, 3)} }}")
        + layer("Tile", "steps", "step", "tile_param { axis: 0 tiles: 2 }")
        + layer("Reshape", "row", "label", f"reshape_param {{ {shape(1, -1)} }}")
        + layer("Tile", "labels", "row", "tile_param { axis: 0 tiles: 2 }")
        + layer("Power", "first", "row", f"power_param {{ scale: 0 shift: {first_marker} }}")
        + layer("Power", "later", "row", "power_param { scale: 0 shift: 1 }")
        + layer("Concat", "marks", "first later", "concat_param { axis: 0 }")
        + layer("LSTM", "lstm", "steps marks", f"recurrent_param {{ num_output: 3 {nets.FILLED} }}")
        + softmax_loss("lstm", "softmax_param { axis: 2 }", "labels")
    )


@pytest.mark.parametrize("first_marker", [0, 1])
def test_streams_split_alike_if_no_state_is_carried_over(first_marker, caffe_python):
    plan, fitted = split(over_streams(first_marker), "")
    assert plan.training == "unknown"
    assert "marker of 0" in message(plan, "unknown_training")
    (difference,) = differences(caffe_python, "solver.prototxt", fitted)
    assert difference > 1e-2 if first_marker else difference < 1e-4


@pytest.mark.parametrize(
    ("markers", "edit"),
    [
        (layer("DummyData", "cont", settings=f"dummy_data_param {{ {shape(32, 16)} }}"), "dim"),
        (
            layer("ContinuationIndicator", "cont", settings="p { time_step: 32 batch_size: 16 }"),
            "batch_size",
        ),
    ],
)
def test_permute_puts_the_samples_on_the_axis_of_streams(markers, edit):
    swap = "permute_param { order: 1 order: 0 order: 2 }"
    data = f"dummy_data_param {{ {shape(16, 32, 20)} {shape(16, 32)} }}"
    net = (
        layer("DummyData", "data", settings=data, tops="data label")
        + layer("Permute", "steps", "data", swap)
        + markers
        + layer("LSTM", "lstm", "steps cont", "recurrent_param { num_output: 5 }")
        + layer("Permute", "back", "lstm", swap)
        + softmax_loss("back", "softmax_param { axis: 2 }")
    )
    plan, _ = split(net, "", 8)
    assert plan.training == "unknown"
    assert not {"recurrent", "mixes_samples"} & set(codes(plan))
    assert changed(plan) == [("dim", 16, 8), ("dim", 16, 8), (edit, 16, 8), ("iter_size", None, 2)]


@pytest.mark.parametrize("value", ["1e308", "1" + "0" * 400, "inf"], ids=["float", "int", "inf"])
def test_a_number_that_caffe_reads_as_infinite_stays(value):
    net = with_loss(softmax_loss() + reduction("SUM", weight=value))
    plan, _ = split(net, f"clip_gradients: {value}")
    assert changed(plan) == [("batch_size", 16, 4), ("iter_size", None, 4)]
