"""Which numbers follow the batch, and which layers lose the samples. The fuzzer runs such nets."""

import sys

import pytest

import protofit
from protofit import EditError
from protofit.edit import Editor
from protofit.machine import Caffe
from protofit.memory import build_nets
from tests import nets
from tests.nets import changed, codes, dense, inputs, layer, message, only, shape, softmax_loss


def source(tops, batch, phase=None):
    return nets.database(phase, batch, 4, tops)


def reshape(name, bottom, *dims, more=""):
    return layer("Reshape", name, bottom, f"{more} reshape_param {{ {shape(*dims)} }}")


def stack(name, bottoms):
    return layer("Concat", name, bottoms, "concat_param { axis: 0 }")


def distance(bottoms):
    return layer("EuclideanLoss", "distance", bottoms)


def split(net, test_iter=None, **values):
    model = protofit.load(nets.solver(net, test_iter=test_iter))
    return protofit.set(model, **(values or {"batch_size": 4}))


DATA = source("data label", 16)
BOTH = source("data label", 16, "TRAIN") + source("data label", 16, "TEST")
SCORE = dense("score", "data", 4)
PLAIN = SCORE + softmax_loss()
PAIRS = layer("Slice", "sides", "pairs", "slice_param { axis: 1 }", "a b") + distance("a b")
TOWERS = DATA + source("other", 16) + stack("all", "data other") + dense("score", "all", 4)


@pytest.mark.parametrize(
    ("dims", "edits"),
    [
        ((2, 10, 1000), [(2, 1)]),
        ((2, -1, 1000), [(2, 1)]),
        ((1, 20, 1000), [(20, 10)]),
        ((-1, 20, 1000), [(20, 10)]),
        ((20, 20, 50), [(20, 10)]),
        ((20000,), [(20000, 10000)]),
        ((-1, 10, 1000), []),
        ((0, 20, 50), []),
    ],
)
def test_the_dim_that_counts_the_samples_follows(dims, edits):
    plan = protofit.set(inputs("data", 20, 1000) + reshape("crops", "data", *dims), batch_size=10)
    assert [each[1:] for each in changed(plan)] == [(20, 10), *edits]
    assert "results_depend_on_batch" not in codes(plan)


def test_fit_passes_over_a_batch_that_cuts_a_group():
    wide = dense("wide", "data", 100_000)
    model = protofit.load(inputs("data", 20, 1) + wide + reshape("crops", "wide", 2, 10, 100_000))
    memory = protofit.estimate(model, overhead=0).total_bytes - 1
    plan = protofit.fit(model, memory=memory, headroom=0, overhead=0, verify=False)
    assert plan.after.nets[0].blobs["crops"] == (1, 10, 100_000)


def test_a_group_is_not_cut_even_where_caffe_would_accept_it():
    net = TOWERS + reshape("pairs", "score", -1, 2, 4) + PAIRS
    assert split(net, batch_size=2).training == "identical"
    with pytest.raises(EditError, match=r"'pairs' makes 8 group.*cut through a group"):
        split(net, batch_size=1)


def test_groups_are_known_without_the_size_of_a_sample():
    fours = layer("Reshape", "fours", "data", f"reshape_param {{ {shape(-1, 4)} num_axes: 1 }}")
    net = nets.hdf5(None, 16) + PLAIN + fours
    assert split(net).training == "identical"
    with pytest.raises(EditError, match="cut through a group"):
        split(net, batch_size=2)


@pytest.mark.parametrize(
    "net",
    [
        DATA + SCORE + reshape("pairs", "score", 8, 2, 4) + PAIRS,
        TOWERS
        + layer("Slice", "sides", "score", "slice_param { axis: 0 }", "a b")
        + distance("a b"),
        TOWERS + stack("labels", "label label") + softmax_loss(label="labels"),
        DATA
        + SCORE
        + layer("Power", "half", "data", "power_param { scale: 0.5 }")
        + softmax_loss(),
    ],
)
def test_samples_that_stay_together_train_the_same(net):
    assert split(net).training == "identical"


IN_PLACE = layer("Sigmoid", "squash", "score", tops="score")
LOST = {
    "stacked against plain": (
        TOWERS + source("_ labels", 32) + softmax_loss(label="labels"),
        "mixes_samples",
    ),
    "cut on the batch": (
        DATA
        + source("_ few", 8)
        + layer("Crop", "cut", "label few", "crop_param { axis: 0 }")
        + distance("cut few"),
        "mixes_samples",
    ),
    "one row in a second branch": (
        DATA + PLAIN + source("few", 4) + layer("Scale", "scaled", "few") + distance("scaled few"),
        "scale_batch_1",
    ),
    "saved statistics": (DATA + PLAIN + layer("BatchNorm", "norm", "score"), "batch_norm"),
    "a weight in a shared gradient": (
        DATA + SCORE + IN_PLACE + layer("Flatten", "flat", "score", "loss_weight: 0.5"),
        "unscalable_loss",
    ),
    "Power in place": (
        DATA + SCORE + layer("Power", "power", "score", tops="score") + softmax_loss(),
        "overwritten_gradient",
    ),
    "Log in place, run backward by force": (
        "force_backward: true\n"
        + DATA
        + PLAIN
        + dense("side", "data")
        + layer("Log", "log", "side", tops="side"),
        "overwritten_gradient",
    ),
    "HingeLoss without a weight": (
        DATA + PLAIN + layer("HingeLoss", "hinge", "score label", "loss_weight: 0"),
        "overwritten_gradient",
    ),
    "a constant changed in place": (
        DATA
        + SCORE
        + layer("DummyData", "k", settings=f"dummy_data_param {{ {shape(16, 4)} }}")
        + layer("Exp", "grow", "k", tops="k")
        + distance("score k"),
        "counts_passes",
    ),
}


@pytest.mark.parametrize("case", LOST)
def test_what_depends_on_the_split_is_said(case):
    net, code = LOST[case]
    plan = split(net)
    assert (plan.training, code in codes(plan)) == ("approximate", True)


@pytest.mark.parametrize(
    ("reader", "training"),
    [
        (layer("ReLU", "it", "script"), "identical"),
        (dense("it", "script"), "unknown"),
        (layer("BatchNorm", "it", "script"), "unknown"),
    ],
)
def test_weights_of_unknown_shape_count_even_off_the_way_to_a_loss(reader, training):
    script = layer("Python", "script", "data", 'python_param { module: "m" layer: "L" }')
    assert split(DATA + PLAIN + script + reader).training == training


@pytest.mark.parametrize(
    ("it", "good", "bad"),
    [
        (layer("Bias", "it", "script label", "bias_param { axis: N }"), "0", "1"),
        (dense("it", "script", more="axis: N"), "1", "0"),
        (
            layer("Slice", "it", "script", "slice_param { axis: N slice_point: 2 }", "a b"),
            "1",
            "-2",
        ),
    ],
)
def test_a_batch_that_is_laid_against_an_unknown_axis_is_refused(it, good, bad):
    script = layer("Python", "script", "data", 'python_param { module: "m" layer: "L" }')
    with pytest.raises(EditError, match=r"'it' may work only at .* 'script' is not known"):
        split(DATA + PLAIN + script + it.replace("N", bad))
    assert split(DATA + PLAIN + script + it.replace("N", good)).changes


def test_the_least_batch_is_that_of_the_smallest_branch():
    model = protofit.load(nets.solver(LOST["one row in a second branch"][0]))
    assert Editor(model).sensitivity[0].floor.batch == 8


def scorer(kind, settings="", tops=None, bottoms="score label"):
    return layer(kind, "it", bottoms, only("TEST") + settings, tops)


@pytest.mark.parametrize(
    ("it", "depends"),
    [
        (scorer("Accuracy"), False),
        (scorer("Accuracy", "accuracy_param { ignore_label: 0 }"), True),
        (scorer("Accuracy", tops="all each"), True),
        (scorer("SoftmaxWithLoss", "loss_param { ignore_label: 0 }"), True),
        (scorer("SoftmaxWithLoss", "loss_param { ignore_label: 0 normalization: FULL }"), False),
        (scorer("SoftmaxWithLoss", "loss_param { normalization: NONE }"), True),
        (scorer("Reduction", bottoms="score"), True),
        (scorer("Reduction", "reduction_param { operation: MEAN }", bottoms="score"), False),
        (scorer("Softmax", bottoms="score"), True),
        (scorer("Mystery"), True),
    ],
)
def test_a_score_stays_or_its_layer_is_named(it, depends):
    plan = split(BOTH + PLAIN + it, test_iter=2, test_batch_size=4)
    assert plan.training == "identical"
    assert ("results_depend_on_batch" in codes(plan)) == depends
    assert not depends or "'it'" in message(plan, "results_depend_on_batch")
    assert Editor(protofit.load("solver.prototxt")).sensitivity[1].scores_depend_on_batch == depends


def test_a_scaled_loss_weight_changes_what_a_test_prints():
    net = BOTH + SCORE + softmax_loss(settings="loss_param { normalization: NONE }")
    assert "scaled loss_weight" in message(split(net, test_iter=2), "results_depend_on_batch")


def test_a_phase_that_the_solver_does_not_run_goes_along():
    plan = split(BOTH + reshape("flat", "data", 16, 48) + dense("score", "flat") + softmax_loss())
    assert sorted(each[2] for each in changed(plan) if each[0] != "iter_size") == [4, 4, 4]
    assert "-iterations) by 4" in message(plan, "solver_factors")


def test_a_stage_that_names_no_phase_leaves_training_identical():
    staged = BOTH.replace("phase: TRAIN", 'stage: "train"').replace("phase: TEST", 'stage: "val"')
    net = staged + reshape("flat", "data", 16, 48) + dense("score", "flat") + softmax_loss()
    plan = protofit.set(nets.solver(net, 'train_state { stage: "train" }'), batch_size=4)
    assert (plan.training, changed(plan).count(("batch_size", 16, 4))) == ("identical", 2)


def test_statistics_that_a_test_net_gives_to_training_depend_on_its_batch():
    def norm(phase, frozen):
        settings = f"{only(phase)} batch_norm_param {{ use_global_stats: {frozen} }}"
        return layer("BatchNorm", "norm", "data", settings, "data")

    plan = split(BOTH + norm("TRAIN", 1) + norm("TEST", 0) + PLAIN, 2, test_batch_size=4)
    assert plan.training == "approximate"
    assert "each test batch" in message(plan, "batch_norm")


def test_a_batch_that_is_saved_to_a_file_is_named():
    saved = scorer("HDF5Output", 'hdf5_output_param { file_name: "o" }', tops="")
    assert "'it'" in message(split(BOTH + PLAIN + saved, 1, test_batch_size=4), "file_per_batch")


def test_a_phase_that_cannot_go_along_is_named():
    fours = reshape("fours", "score", 4, 4, 4, more=only("TEST"))
    with pytest.raises(EditError, match=r"'fours' has a 4 .* TEST phase"):
        split(DATA + PLAIN + fours, batch_size=2)


def test_an_edit_for_inference_says_that_it_changes_the_training_batch():
    net = BOTH + reshape("flat", "data", 16, 48) + dense("score", "flat") + softmax_loss()
    plan = protofit.set(protofit.load(net, mode="inference"), batch_size=4)
    assert plan.training == "unknown"


def test_each_input_is_told_from_a_constant_by_what_it_meets():
    def pair(index):
        rows = inputs(f"rows{index}", 16) + layer(
            "Bias", f"a{index}", f"wide rows{index}", "bias_param { axis: 0 }"
        )
        return rows + inputs(f"gain{index}", 16) + layer("Scale", f"b{index}", f"wide gain{index}")

    plan = split(DATA + PLAIN + dense("wide", "data", 16) + pair(0) + pair(1))
    blobs = plan.after.nets[0].blobs
    assert [blobs[name] for name in ("rows0", "gain0", "rows1", "gain1")] == [(4,), (16,)] * 2


def test_a_caffe_without_iter_size_is_offered_the_whole_batch(monkeypatch):
    monkeypatch.setattr(Caffe, "has_iter_size", False)
    with pytest.raises(EditError, match=r"--effective-batch 16.*--batch-size 64"):
        split(DATA + PLAIN, trained_on=4, caffe=sys.executable)
    plan = split(DATA + PLAIN, trained_on=4, batch_size=64, caffe=sys.executable)
    assert (changed(plan), plan.training) == ([("batch_size", 16, 64)], "identical")


@pytest.mark.parametrize(
    ("norm", "training"), [("FAN_IN", "identical"), ("FAN_OUT", "approximate")]
)
def test_a_filler_may_scale_by_the_batch(norm, training):
    filler = f'data_filler {{ type: "xavier" variance_norm: {norm} }}'
    noise = layer("DummyData", "data", settings=f"dummy_data_param {{ {filler} {shape(16, 4)} }}")
    labels = layer("DummyData", "label", settings=f"dummy_data_param {{ {shape(16)} }}")
    assert split(noise + labels + PLAIN).training == training


def test_a_batch_that_cuts_a_group_is_refused_with_those_that_work():
    net = inputs("data", 20, 1000) + reshape("crops", "data", 2, 10, 1000)
    with pytest.raises(EditError, match="nearest batches that work: 10 and 20"):
        protofit.set(net, batch_size=19)


def test_an_lstm_unit_keeps_its_markers_in_step():
    cell = inputs("cell", 4, 2) + reshape("c", "cell", 1, 4, 2)
    gates = layer("Tile", "gates", "c", "tile_param { axis: 2 tiles: 4 }")
    unit = inputs("on", 1, 4) + layer("LSTMUnit", "unit", "c gates on", tops="next out")
    assert changed(protofit.set(cell + gates + unit, batch_size=2)) == [("dim", 4, 2)] * 3


def test_a_reshape_with_a_hidden_batch_is_refused_where_shapes_are_unknown():
    hidden = layer("Mystery", "odd", "data") + reshape("row", "odd", 1, 16, 48)
    with pytest.raises(EditError, match="'row' may work only at the current batch"):
        split(DATA + PLAIN + hidden)


def test_no_loss_weight_is_added_under_a_layer_in_place():
    summed = softmax_loss(settings="loss_param { normalization: NONE }")
    with pytest.raises(EditError, match="'cut' works in place on its top"):
        split(DATA + SCORE + summed + layer("ReLU", "cut", "loss", tops="loss"))


def test_a_test_batch_that_moves_the_saved_statistics_is_not_identical():
    norm = layer("BatchNorm", "norm", "data", "batch_norm_param { use_global_stats: false }")
    plan = split(BOTH + norm + PLAIN, 2, test_batch_size=4)
    assert plan.training == "approximate"
    assert "save them" in message(plan, "batch_norm")


@pytest.mark.parametrize("values", [{"batch_size": 4}, {"trained_on": 4}])
def test_a_margin_that_counts_passes_keeps_its_pace(values):
    settings = "margin_inner_product_param { num_output: 4 gamma: 0.12 iteration: 500 }"
    margin = layer("MarginInnerProduct", "score", "data label", settings, "score lambda")
    plan = split(DATA + margin + softmax_loss(), **values)
    assert {("gamma", 0.12, 0.03), ("iteration", 500, 2000)} < set(changed(plan))


def test_a_constant_does_not_follow_the_streams_if_another_layer_reads_it():
    row = DATA + SCORE + reshape("row", "score", 1, 16, 4) + inputs("zeros", 1, 16, 4)
    net = row + layer("Eltwise", "sum", "row zeros")
    assert changed(split(net)).count(("dim", 16, 4)) == 2
    with pytest.raises(EditError, match="needs bottoms of one shape"):
        split(net + layer("Reduction", "total", "zeros"))


def test_a_long_sequence_keeps_few_buffers():
    def lstm(steps):
        settings = "recurrent_param { num_output: 64 }"
        net = (
            inputs("x", steps, 128, 8)
            + inputs("c", steps, 128)
            + layer("LSTM", "l", "x c", settings)
        )
        rule = build_nets(protofit.load(net))[0].rules[-1]
        rule.forward()
        return len(rule.buffers), sum(buffer.size for buffer in rule.buffers)

    (_, two), (_, three), (buffers, size) = map(lstm, (2, 3, 10_002))
    assert size == two + 10_000 * (three - two)
    assert buffers < 5000
