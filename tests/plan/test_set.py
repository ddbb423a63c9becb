import pytest

import protofit
from protofit import EditError, OptionError
from tests import nets
from tests.nets import BODY, changed, classifier, codes, database, inputs, layer, message, shape
from tests.run import models
from tests.support import write


def set_(path, **values):
    return protofit.set(protofit.load(path), **values)


def test_each_batch_takes_its_count_along():
    plan = set_(classifier(), batch_size=4, test_batch_size=3)
    assert [(each.file, each.line, each.field, each.old, each.new) for each in plan.changes] == [
        ("net.prototxt", 7, "batch_size", 16, 4),
        ("net.prototxt", 15, "batch_size", 10, 3),
        ("solver.prototxt", 2, "test_iter", 6, 20),
        ("solver.prototxt", 7, "iter_size", None, 4),
    ]
    assert plan.after.total_bytes < plan.before.total_bytes


def test_a_test_batch_that_another_test_net_rules_out_is_not_said_not_to_divide():
    data = models.dummy_data(4, "TRAIN") + models.dummy_data(6, "TEST")
    file = models.solver(data + models.HEAD, test_iter="2 test_iter: 1")
    with pytest.raises(EditError, match=r"test batch of 4 .* shares its batch; .* are 3 and 6"):
        set_(file, test_batch_size=4)


def test_an_iter_size_is_multiplied_even_by_a_fraction():
    plan = set_(classifier(batch=10, settings="iter_size: 3 clip_gradients: 0.3"), batch_size=6)
    assert changed(plan) == [
        ("batch_size", 10, 6),
        ("iter_size", 3, 5),
        ("clip_gradients", 0.3, 0.5),
    ]


def test_a_batch_that_does_not_divide_is_refused_unless_training_may_change():
    with pytest.raises(EditError, match="nearest that do are 4 and 8; --effective-batch 15"):
        set_(classifier(), batch_size=5)
    plan = set_(classifier(), batch_size=4, effective_batch=8)
    assert (plan.training, plan.settings.iter_size) == ("changed", 2)
    assert "base_lr by 0.5 to 0.005" in message(plan, "effective_batch")
    assert "max_iter to 20" in message(plan, "effective_batch")
    with pytest.raises(EditError, match=r"60 samples .* 6 and 10"):
        set_(classifier(), test_batch_size=7)


def test_one_data_layer_that_feeds_both_nets():
    solver = nets.solver(database(None, 16, 12) + BODY, test_iter=5)
    assert changed(set_(solver, batch_size=4)) == [
        ("batch_size", 16, 4),
        ("test_iter", 5, 20),
        ("iter_size", None, 4),
    ]
    with pytest.raises(EditError, match="both the training and the test net"):
        set_(solver, test_batch_size=4)


def test_a_shared_reshape_ties_the_test_batch_to_the_training_batch():
    flat = layer("Reshape", "flat", "data", f"reshape_param {{ {shape(16, -1)} }}")
    plan = set_(
        classifier(test_batch=16, body=flat + nets.dense("score", "flat") + nets.softmax_loss()),
        batch_size=8,
    )
    assert (plan.settings.test_batch_sizes, plan.settings.test_iters) == ((8,), (12,))
    assert plan.after.nets[1].blobs["flat"] == (8, 432)


def test_every_test_net_keeps_its_own_samples():
    staged = "".join(
        database(f'TEST stage: "{stage}"', size, 12) for stage, size in (("a", 10), ("b", 4))
    )
    states = 'test_iter: 3 test_state { stage: "a" } test_state { stage: "b" }'
    plan = set_(
        nets.solver(database("TRAIN", 16, 12) + staged + BODY, states, 6), test_batch_size=2
    )
    assert plan.settings.test_iters == (30, 6)


def test_data_layers_of_different_batches_keep_their_ratio():
    both = database(None, 8, 12, "a la") + database(None, 4, 12, "b lb")
    joined = "".join(
        layer("Concat", name, parts, "concat_param { axis: 0 }")
        for name, parts in (("data", "a b"), ("label", "la lb"))
    )
    solver = nets.solver(both + joined + BODY)
    assert changed(set_(solver, batch_size=4))[:2] == [("batch_size", 8, 4), ("batch_size", 4, 2)]
    with pytest.raises(EditError, match="layer 'b' has a 4 that follows the batch"):
        set_(solver, batch_size=1)


def test_a_constant_that_is_a_multiple_of_the_batch_by_chance_stays():
    gain = inputs("gain", 4) + nets.conv("conv", "data") + layer("Scale", "scaled", "conv gain")
    solver = nets.solver(
        database(None, 2, 12) + gain + nets.dense("score", "scaled") + nets.softmax_loss()
    )
    assert changed(set_(solver, batch_size=1)) == [("batch_size", 2, 1), ("iter_size", None, 2)]


def test_an_edit_that_would_break_the_net_is_refused():
    halves = layer("Slice", "halves", "data", "slice_param { axis: 0 }", "a b")
    with pytest.raises(EditError, match="'halves' cannot cut 3 into 2"):
        set_(inputs("data", 6, 3) + halves, batch_size=3)
    with pytest.raises(EditError, match="'all' has weights whose shape depends on the batch"):
        set_(inputs("data", 6, 3) + nets.dense("all", "data", more="axis: 0"), batch_size=3)


def test_a_net_without_its_solver_gets_the_factors():
    classifier()
    plan = set_("net.prototxt", batch_size=4, test_batch_size=5)
    assert "by 4 and test_iter by 2" in message(plan, "solver_factors")
    assert changed(plan) == [("batch_size", 16, 4), ("batch_size", 10, 5)]


def test_without_training_data_the_batch_is_the_one_it_has():
    assert changed(set_(database("TEST", 10, 12) + BODY, batch_size=7)) == [("batch_size", 10, 7)]
    assert changed(set_(inputs("data", 10, 3) + inputs("info", 1, 3), batch_size=7)) == [
        ("dim", 10, 7)
    ]


def test_a_test_net_alone_gets_its_factor():
    assert "by 2" in message(set_(database("TEST", 10, 12) + BODY, batch_size=5), "solver_factors")


def test_a_fragment_is_set_but_not_fitted():
    fragment = database("TRAIN", 16) + database("TEST", 10)
    assert changed(set_(fragment, batch_size=8)) == [("batch_size", 16, 8)]
    with pytest.raises(EditError, match="only data layers"):
        protofit.fit(protofit.load(fragment), memory="1GiB")


def test_a_batch_left_to_its_default_is_added():
    net = layer(
        "ImageData", "data", settings='image_data_param { source: "list" }', tops="data label"
    )
    assert changed(set_(nets.solver(net + BODY, "iter_size: 4"), batch_size=2))[0] == (
        "batch_size",
        None,
        2,
    )


def python_data(param_str):
    return layer(
        "Python",
        "data",
        settings=f'python_param {{ layer: "L" param_str: "{param_str}" }}',
        tops="data label",
    )


@pytest.mark.parametrize(
    "data",
    [
        layer(
            "NeverSeen",
            "data",
            settings="never_seen_param { depth: 16 batch_size: @ }",
            tops="data label",
        ),
        python_data('{\\"seed\\": 16, \\"batch_size\\": @}'),
        python_data("{'test_batch_size': 16, 'mean': (16, 2), 'batch_size': @}"),
        python_data("nested: {batch_size: 16}\\nscales: !!python/tuple [16]\\nbatch_size: @"),
        python_data("dict(path=__import__('os').abort(), batch_size=@)"),
    ],
)
def test_any_data_layers_batch_can_be_edited(data):
    plan = set_(nets.solver(data.replace("@", "16") + BODY), batch_size=4)
    assert plan.model.files[1].data.decode() == data.replace("@", "4") + BODY
    assert (plan.settings.iter_size, plan.training) == (4, "unknown")


def test_a_batch_outside_the_files_says_what_can_still_be_done():
    with pytest.raises(EditError, match="in its own code or configuration"):
        set_(nets.solver(python_data("'num_classes': 21") + BODY), batch_size=1)


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "4"])
def test_a_batch_is_a_count(value):
    with pytest.raises(OptionError):
        set_(classifier(), batch_size=value)


def test_fewer_cards_keep_the_effective_batch():
    plan = set_(classifier(settings="clip_gradients: 10"), trained_on=4, gpu=[0, 1])
    assert changed(plan) == [("iter_size", None, 2), ("clip_gradients", 10, 20)]
    assert plan.training == "identical"
    assert set_(classifier(), gpu=[0, 1], effective_batch=64).settings.iter_size == 2


def test_a_summed_loss_follows_one_cards_batch():
    summed = BODY.replace('top: "loss"', 'top: "loss" loss_param { normalization: NONE }')
    plan = set_(classifier(body=summed), trained_on=4, batch_size=8)
    assert changed(plan) == [
        ("batch_size", 16, 8),
        ("loss_weight", None, 2),
        ("iter_size", None, 8),
    ]


def test_a_list_of_cards_is_rewritten_and_the_tests_that_each_ran_are_kept():
    solver = classifier(settings="device_id: [0,1,2,3]")
    assert "several_cards" in codes(set_(solver, batch_size=8))
    text = set_(solver, gpu=[2]).model.files[0].data.decode()
    assert all(field in text for field in ("device_id: [2]", "iter_size: 4", "test_iter: 24"))


def test_nvcaffe_divides_the_batch_among_the_cards():
    solver = classifier()
    write("net.prototxt", b"default_forward_math: FLOAT\n" + protofit.read("net.prototxt").data)
    assert protofit.estimate(protofit.load(solver), gpu=[0, 1]).nets[0].blobs["data"][0] == 8
    assert set_(solver, trained_on=4).changes == ()
    assert set_(solver, test_batch_size=5).changes
    with pytest.raises(EditError, match="evenly with the cards; the nearest that do are 4 and 6"):
        set_(solver, test_batch_size=5, gpu=[0, 1])


def test_a_smaller_effective_batch_takes_the_batch_down_with_it():
    assert changed(set_(classifier(), effective_batch=4)) == [("batch_size", 16, 4)]


@pytest.mark.parametrize(("frozen", "warned"), [("use_global_stats: false", True), ("", False)])
def test_live_statistics_in_a_test_net_make_its_score_depend_on_its_batch(frozen, warned):
    body = layer("BatchNorm", "norm", "data", f"batch_norm_param {{ {frozen} }}", "data") + BODY
    plan = set_(classifier(body=body), test_batch_size=2)
    assert (plan.training, "results_depend_on_batch" in codes(plan)) == (
        "approximate" if warned else "identical",
        warned,
    )


def reshape(name, bottom, *dims):
    return layer("Reshape", name, bottom, f"reshape_param {{ {shape(*dims)} }}")


SUMMED = nets.softmax_loss("ip", "loss_param { normalization: NONE }")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (layer("ReLU", "relu", "ip", "loss_weight: 0.1", "ip"), "unscalable_loss"),
        (SUMMED + layer("Power", "shown", "loss"), "unscalable_loss"),
        (
            reshape("a", "ip", -1, 6)
            + layer("Scale", "b", "a")
            + reshape("score", "b", -1, 3)
            + nets.softmax_loss(),
            "mixes_samples",
        ),
        (
            layer("Concat", "a", "ip ip", "concat_param { axis: 0 }")
            + reshape("score", "a", -1, 6)
            + nets.softmax_loss(),
            "mixes_samples",
        ),
    ],
)
def test_what_no_edit_makes_up_for_is_approximate(body, code):
    plan = set_(classifier(body=nets.dense("ip", "data") + body), batch_size=2)
    assert (plan.training, code in codes(plan)) == ("approximate", True)


@pytest.mark.parametrize("channels", [3, 8])
def test_a_constant_is_not_taken_for_the_batch(channels):
    constant = layer("DummyData", "k", settings=f"dummy_data_param {{ {shape(channels)} }}")
    shapes = f"dummy_data_param {{ {shape(8, channels, 4, 4)} {shape(8)} }}"
    data = layer("DummyData", "data", settings=shapes, tops="data label")
    body = layer("Scale", "scaled", "data k") + nets.dense("score", "scaled") + nets.softmax_loss()
    plan = set_(nets.solver(constant + data + body), batch_size=4)
    assert changed(plan) == [("dim", 8, 4), ("dim", 8, 4), ("iter_size", None, 2)]


@pytest.mark.parametrize(
    ("option", "value"),
    [("tests", "skip"), ("trained_on", 2), ("effective_batch", 8), ("freeze_to", "data")],
)
def test_an_option_for_training_is_refused_in_inference(option, value):
    with pytest.raises(OptionError, match=f"--{option.replace('_', '-')} is about training"):
        protofit.set(inputs("data", 4, 3), **{option: value})
