"""What other packages ask of rules, and the rules that scripts register."""

import re

import numpy as np
import pytest

import protofit
from protofit import LayerNeeds, OptionError, layers
from protofit.layers import small_nets
from protofit.layers.rule import BUILT_IN, RULES, Rule, rule
from protofit.memory import build_nets, predict
from tests import nets
from tests.nets import conv, database, inputs, layer
from tests.run import models
from tests.support import PROJECT, write

DATA = inputs("data", 2, 3, 6, 6)


def rules(text):
    model = protofit.load(text)
    return layers.rules_of(model, model.nets[0])


def test_missing_data_is_found_inside_lists():
    write("list.txt", "a b.jpg 0\n")
    images = 'image_data_param { source: "list.txt" root_folder: "in/" }'
    text = (
        database(None, 2, tops="a")
        + nets.hdf5(None, 2, tops="b")
        + layer("ImageData", "c", settings=images)
        + layer("MemoryData", "d")
        + DATA
    )
    assert [each.missing_data() for each in rules(text)] == [
        "absent_lmdb is not here",
        "a is not here",
        "in/a b.jpg is not here",
        "MemoryData layer 'd' is fed by a script",
        None,
    ]


def test_sources_outputs_and_modules():
    found = rules(
        database(None, 2)
        + layer("HDF5Output", "h", "data label", 'hdf5_output_param { file_name: "o" }', tops="")
        + layer("MatWrite", "m", "data", 'mat_write_param { prefix: "p" }', tops="")
        + layer("Odd", "o", "data", 'odd_param { save_dir: "d" }')
        + layer("Python", "p", "data", 'python_param { module: "a.b" layer: "L" }')
    )
    assert [node.name for each in found for node in layers.source_fields(each)] == ["source"]
    assert [
        (it.name, is_folder) for each in found for it, is_folder in small_nets.output_fields(each)
    ] == [
        ("file_name", False),
        ("prefix", False),
        ("save_dir", True),
    ]
    assert [each.python_module for each in found] == ["", "", "", "", "a.b"]
    assert [each.may_be_a_loss() for each in found] == [False, False, False, True, False]


@pytest.mark.parametrize("name", ["Softmax", "Crop", "Normalize"])
def test_a_python_class_is_not_the_layer_type_of_its_name(name):
    own = layer("Python", "p", "data", f'python_param {{ module: "m" layer: "{name}" }}')
    assert "unknown_layer" in nets.codes(protofit.estimate(DATA + own))


def test_frozen_at_zero():
    def frozen(name, filler="", shared=""):
        settings = f"convolution_param {{ num_output: 1 kernel_size: 1 {filler} }}"
        return layer("Deconvolution", name, "data", f"param {{ lr_mult: 0 {shared} }} {settings}")

    text = DATA + frozen("filled", nets.FILLED, 'name: "w"') + frozen("borrows", "", 'name: "w"')
    found = layers.frozen_at_zero(rules(text + frozen("dead")))
    assert [(each.layer.name, cure) for each, cure in found] == [
        ("dead", 'weight_filler { type: "bilinear" }')
    ]


def test_samples_that_are_stacked():
    stack = layer("Concat", "stack", "data data", "concat_param { axis: 0 }")
    merge = layer("Reshape", "merge", "stack", f"reshape_param {{ {nets.shape(2, -1)} }}")
    found = build_nets(protofit.load(DATA + stack + merge))[0].rules
    assert [each.stacks_samples() for each in found] == [False, True, False]


def test_a_net_with_stand_in_data_and_no_outputs():
    model = protofit.load(database(None, 2) + conv("c", "data"), mode="inference")
    net = model.nets[0]
    edited = model.edited(small_nets.stand_in_edits(net.layers[0], [(2, 3, 5, 5), (2,)]))
    text = edited.files[0].document.data + small_nets.silencer(net)
    (graph,) = build_nets(protofit.load(text.decode(), mode="inference"))
    assert graph.blobs["c"].shape == (2, 4, 3, 3)
    assert graph.read_blobs >= set(graph.blobs.values())


@pytest.mark.parametrize("rows", [2, 0, -2])
def test_weights_of_a_size_below_zero_are_an_error(rows):
    weights = layer("Parameter", "w", settings=f"parameter_param {{ {nets.shape(rows, -3)} }}")
    with pytest.raises(protofit.NetError, match=r"net.prototxt:\d+.*×-3, but no size"):
        protofit.estimate(DATA + weights)


def test_a_recurrent_layers_state_must_match_its_streams():
    blobs = inputs("x", 3, 2, 4) + inputs("cont", 3, 2) + inputs("h", 1, 4, 5)
    settings = "recurrent_param { num_output: 5 expose_hidden: true }"
    with pytest.raises(protofit.NetError, match="needs states of"):
        protofit.estimate(blobs + layer("RNN", "r", "x cont h", settings, tops="y last"))


def test_a_parameter_layer_is_not_data():
    shape = f"parameter_param {{ {nets.shape(4)} }}"
    loss = layer("Reduction", "sum", "w", "loss_weight: 1")
    assert protofit.load(layer("Parameter", "w", settings=shape) + loss).mode == "inference"
    tested = layer("Parameter", "w", settings=f"{shape} include {{ phase: TEST }}")
    assert len(protofit.load(DATA + tested, mode="train").nets) == 1


@pytest.mark.parametrize(
    ("bottoms", "tops"),
    [("", "a b c d"), ("data " * 4, ""), ("data " * 3, "a"), ("data", "a b c d")],
)
def test_any_type_with_odd_numbers_of_blobs_is_counted_or_refused(bottoms, tops):
    refused = set()
    for kind in sorted(BUILT_IN):
        try:
            protofit.estimate(DATA + layer(kind, "odd", bottoms, tops=tops), engine="caffe")
        except protofit.ProtofitError:
            refused.add(kind)
    assert 0 < len(refused) < len(BUILT_IN)


def test_a_batch_of_zero_is_not_scaled():
    net = nets.inputs("data", 0, 3, 8, 8) + conv("c", "data")
    with pytest.raises(protofit.EditError, match="batch of 0"):
        protofit.set(net, batch_size=2)
    with pytest.raises(protofit.EditError, match="batch of 0"):
        protofit.fit(net, memory="1GiB", max_batch=4, verify=False)


@pytest.mark.parametrize("batches", [(0, 4), (4, 0)], ids=["training", "test"])
def test_a_batch_of_zero_is_neither_said_to_fit_nor_not_to(batches):
    data = "".join(map(models.dummy_data, batches, ("TRAIN", "TEST")))
    solver = models.solver(data + models.HEAD)
    found = protofit.estimate(solver)
    assert "empty_input" in nets.codes(found) and not found.complete
    with pytest.raises(protofit.EditError, match="batch of 0") as caught:
        protofit.fit(solver, memory="8GiB", verify=False)
    assert caught.value.location.line == 2 + 3 * batches.index(0)


def test_an_input_with_no_values_is_not_said_to_fit_until_its_size_is_given():
    net = inputs("data", 1, 3, 0, 0) + layer("ReLU", "relu", "data")
    assert protofit.fit(net, memory="1GiB", verify=False).fits is None
    assert protofit.fit(protofit.load(net, data_shape="3,8,8"), memory="1GiB", verify=False).fits


def estimate_with(needs, monkeypatch):
    monkeypatch.setitem(RULES, "Own", None)
    protofit.register_layer("Own", lambda _layer, _bottoms: needs)
    return protofit.estimate(DATA + layer("Own", "own", "data"), engine="caffe")


@pytest.mark.parametrize(
    ("needs", "plain"),
    [
        (LayerNeeds(np.full((1, 2), 40_000, np.int32)), LayerNeeds([(40_000, 40_000)])),
        (LayerNeeds([(2, 6 / 2)], None, None), LayerNeeds([(2, 3)])),
        (LayerNeeds([()], scratch_bytes="1KiB"), LayerNeeds([()], scratch_bytes=1024)),
        (LayerNeeds([()], scratch_bytes=7.5), LayerNeeds([()], scratch_bytes=8)),
    ],
)
def test_a_rules_numbers_may_be_of_any_kind(needs, plain, monkeypatch):
    found = estimate_with(needs, monkeypatch)
    assert found == estimate_with(plain, monkeypatch) and type(found.buffer_bytes) is int


@pytest.mark.parametrize(
    ("needs", "error"),
    [
        (LayerNeeds([(2, 10 / 3)]), OptionError),
        (LayerNeeds([(None, 3)]), OptionError),
        (LayerNeeds([(2, 3)], weights=(3, 3)), OptionError),
        (LayerNeeds([(2, 3)], scratch_bytes=-1), OptionError),
        (LayerNeeds([(-1, 3)]), protofit.NetError),
        (LayerNeeds([(2, 3)], weights=[(3, -3)]), protofit.NetError),
    ],
)
def test_a_rule_that_gives_no_sizes_is_refused(needs, error, monkeypatch):
    with pytest.raises(error, match="rule"):
        estimate_with(needs, monkeypatch)


def test_a_batch_field_that_is_not_in_the_layer_is_named(monkeypatch):
    monkeypatch.setitem(RULES, "Own", None)
    protofit.register_layer("Own", lambda *_: LayerNeeds([(4, 3)]), batch_field="own.bach")
    found = protofit.estimate(layer("Own", "own", settings="own { batch: 4 }"))
    assert "own.bach" in nets.message(found, "batch_elsewhere")


def test_memory_names_no_layer_type():
    for path in (PROJECT / "protofit/memory").glob("*.py"):
        assert not set(re.findall(r'"(\w+)"', path.read_text(encoding="utf-8"))) & set(RULES), path


def test_a_type_has_one_built_in_rule():
    with pytest.raises(ValueError, match="ReLU"):
        rule("ReLU")(Rule)


def same(_, bottoms):
    return LayerNeeds(bottoms)


@pytest.mark.parametrize(
    "wrong",
    [{"name": 3}, {"name": ""}, {"needs": None}, {"independent_samples": "no"}, {"batch_field": 1}],
)
def test_register_layer_checks_its_arguments(wrong):
    with pytest.raises(OptionError, match=next(iter(wrong))):
        protofit.register_layer(**{"name": "Odd", "needs": same, **wrong})
    assert "Odd" not in RULES


def test_a_rule_must_return_needs(monkeypatch):
    monkeypatch.setitem(RULES, "Odd", None)  # So that it is forgotten afterwards.
    protofit.register_layer("Odd", lambda _, bottoms: bottoms)
    with pytest.raises(OptionError, match="LayerNeeds"):
        predict(protofit.load(DATA + layer("Odd", "odd", "data")))


def test_a_registered_data_layer_can_name_its_batch(monkeypatch):
    monkeypatch.setitem(RULES, "Feed", None)
    protofit.register_layer(
        "Feed",
        lambda it, _: LayerNeeds([(it.integer("my_param.batch"), 3)]),
        batch_field="my_param.batch",
    )
    net = layer("Feed", "data", settings="my_param { batch: 8 }") + layer("ReLU", "r", "data")
    plan = protofit.set(protofit.load(net, mode="inference"), batch_size=2)
    assert plan.after.nets[0].blobs["r"] == (2, 3)
