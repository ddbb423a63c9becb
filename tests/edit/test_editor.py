import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import protofit
from protofit import EditError, FileError, OptionError
from protofit.model.schema import message_class
from tests.nets import BODY, database, inputs, layer
from tests.support import write

TEXT = "# mine\n" + database("TRAIN", 16, 12) + database("TEST", 10, 12) + BODY
NET = protofit.read(TEXT)


def test_get():
    assert NET.layer_names == ("data", "data", "conv", "score", "loss")
    assert NET.get("data_param.batch_size", layer="data", phase="test") == 10
    assert NET.get("layer[-1].bottom[1]") == "label"
    assert NET.get("convolution_param.pad", layer="conv") is None
    assert NET.get_all("layer.data_param.backend") == ("LMDB", "LMDB")


@pytest.mark.parametrize(
    ("field", "value", "old", "new"),
    [
        ("convolution_param.num_output", np.int64(9), "num_output: 4", "num_output: 9"),
        (
            "convolution_param.weight_filler.type",
            "msra",
            'size: 3  weight_filler { type: "xavier"',
            'size: 3  weight_filler { type: "msra"',
        ),
        (
            "convolution_param.engine",
            "CAFFE",
            '"xavier" } }\n}\nlayer {\n  name: "score"',
            '"xavier" } engine: CAFFE }\n}\nlayer {\n  name: "score"',
        ),
        (
            "fork_param.rate",
            0.25,
            '}\nlayer {\n  name: "score"',
            '  fork_param { rate: 0.25 }\n}\nlayer {\n  name: "score"',
        ),
    ],
)
def test_set_changes_nothing_else(field, value, old, new):
    assert old in TEXT
    assert str(NET.set(field, value, layer="conv")) == TEXT.replace(old, new)
    assert str(NET) == TEXT


def test_adding_and_removing_undo_each_other():
    more = NET.add("param", "{ lr_mult: 0 }", layer="conv").add(
        "param", message_class("ParamSpec")(lr_mult=2), layer="conv"
    )
    assert more.get_all("param.lr_mult", layer="conv") == (0, 2)
    assert str(more.remove("param", layer="conv")) == TEXT


RELU = layer("ReLU", "relu", "conv", tops="conv")


@pytest.mark.parametrize(
    "given",
    [
        RELU,
        'name: "relu"\ntype: "ReLU"\nbottom: "conv"\ntop: "conv"',
        message_class("LayerParameter")(name="relu", type="ReLU", bottom=["conv"], top=["conv"]),
    ],
)
def test_a_layer_is_added_where_it_is_asked_for(given):
    longer = NET.add_layer(given, after="conv")
    assert str(longer) == TEXT.replace(
        'layer {\n  name: "score"', RELU + 'layer {\n  name: "score"'
    )
    assert str(longer.remove_layer("relu")) == TEXT


def test_a_layer_inside_a_solver():
    solver = protofit.read(f"max_iter: 1\nnet_param {{\n{TEXT}}}\n").add_layer(RELU, after="conv")
    assert solver.get("net_param.layer[3].name") == "relu"


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda: NET.set("data_param.batch_size", 4, layer="data"), "choose with phase"),
        (lambda: NET.set("name", "x", layer="absent"), "no layer 'absent'"),
        (lambda: NET.set("bottom", "x", layer="loss"), "choose one with an index"),
        (lambda: NET.set("convolution_param.num_output", "many", layer="conv"), "takes a number"),
        (lambda: NET.add("name", "twice", layer="conv"), "already given"),
        (lambda: NET.remove("absent"), "no absent"),
        (lambda: NET.remove_layer("conv").write("net.prototxt"), "unknown bottom 'conv'"),
    ],
)
def test_refusals(edit, complaint):
    with pytest.raises(EditError, match=complaint):
        edit()
    assert os.listdir() == []  # noqa: PTH208


def test_a_file_that_changed_since_it_was_read_is_kept():
    edited = protofit.read(write("net.prototxt", TEXT)).set("name", "new")
    write("net.prototxt", "# theirs")
    with pytest.raises(FileError, match="has changed"):
        edited.write("net.prototxt")
    edited.write("copy.prototxt")
    assert Path("copy.prototxt").read_text() == TEXT + 'name: "new"\n'


def test_an_edited_file_can_be_fitted():
    net = protofit.read(inputs("data", 4, 100)).set("input_param.shape.dim[0]", 9, layer="data")
    assert protofit.estimate(protofit.load(net)).nets[0].batch_size == 9


def test_pycaffes_own_objects_in_the_same_process():
    caffe = pytest.importorskip("caffe", reason="needs to run in a Python that has pycaffe")
    spec = caffe.NetSpec()
    spec.data, spec.label = caffe.layers.DummyData(shape=[{"dim": [8, 5]}, {"dim": [8]}], ntop=2)
    spec.score = caffe.layers.InnerProduct(spec.data, num_output=3)
    spec.loss = caffe.layers.SoftmaxWithLoss(spec.score, spec.label)
    solver = caffe.proto.caffe_pb2.SolverParameter(base_lr=0.1, lr_policy="fixed", solver_mode=0)
    for net in (spec, spec.to_proto()):
        written = protofit.set(protofit.load(solver, net=net), batch_size=2).write("out")
        loaded = caffe.get_solver(str(written.paths[0]))
        assert (loaded.net.blobs["score"].num, loaded.param.max_iter) == (2, 0)
        assert protofit.read(written.paths[0]).get("iter_size") == 4


@pytest.mark.parametrize(
    ("place", "index"),
    [({"first": True}, 0), ({"before": "data", "phase": "test"}, 1), ({"before": "score"}, 3)],
)
def test_a_layer_is_added_first_or_before_another(place, index):
    names = list(NET.layer_names)
    names[index:index] = ["a", "b"]
    edited = NET.add_layer('layer { name: "a" } layer { name: "b" }', **place)
    assert list(edited.layer_names) == names
    assert str(edited.remove_layer("a").remove_layer("b")) == TEXT


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("# top\r\nOLD\r\n", "# top\r\nNEW\r\nOLD\r\n"),
        ('name: "n"\n# on old\nOLD\n', 'name: "n"\nNEW\n# on old\nOLD\n'),
        ("net_param { OLD }\n", "net_param { NEW OLD }\n"),
        ('name: "n"\n', 'name: "n"\nNEW\n'),
    ],
)
def test_the_first_layer_takes_its_place_in_any_layout(text, wanted):
    old, new = 'layer { name: "old" }', 'layer { name: "new" }'
    edited = protofit.read(text.replace("OLD", old)).add_layer(new, first=True)
    assert str(edited) == wanted.replace("OLD", old).replace("NEW", new)


def test_a_param_is_set_where_the_earlier_ones_are_missing():
    net = protofit.read('layer {\n  name: "a"\n}\n').set("param[1].lr_mult", 0, layer="a")
    assert str(net) == 'layer {\n  name: "a"\n  param { }\n  param { lr_mult: 0 }\n}\n'
    net = net.set("layer[0].param[3].name", "w").set("param[0].lr_mult", 2, layer="a")
    assert [net.get(f"param[{n}].lr_mult", layer="a") for n in range(4)] == [2, 0, None, None]
    assert net.get("param[3].name", layer="a") == "w"


@pytest.mark.parametrize(
    "field", ["include[1].min_level", "param[-1].lr_mult", "param[9999].lr_mult", "loss_weight[1]"]
)
def test_only_params_are_filled_in(field):
    with pytest.raises(EditError, match="cannot be added"):
        NET.set(field, 1, layer="loss")


@pytest.mark.parametrize(
    "call",
    [
        lambda: NET.get(1),
        lambda: NET.get("name", layer=1),
        lambda: NET.get_all("name", layer="data", phase=0),
        lambda: NET.get("name", phase="deploy"),
        lambda: NET.set("name", np.zeros(2), layer="conv"),
        lambda: NET.add(None, 1),
        lambda: NET.add("name", None),
        lambda: NET.remove(["name"]),
        lambda: NET.add_layer({"name": "a"}),
        lambda: NET.add_layer('name: "a"', before=0),
        lambda: NET.add_layer('name: "a"', first="conv"),
        lambda: NET.add_layer('name: "a"', first=True, after="conv"),
        lambda: NET.remove_layer(None),
        lambda: NET.write(None),
    ],
)
def test_a_wrong_argument_is_an_option_error(call):
    with pytest.raises(OptionError):
        call()


SQUARE = "inner_product_param { num_output: 3 }"
SHARING = (
    inputs("data", 2, 3)
    + layer("InnerProduct", "a", "data", f'param {{ name: "w" lr_mult: 1 }} {SQUARE}')
    + layer("InnerProduct", "b", "a", f'param {{ name: "w" }} {SQUARE}')
    + layer("ReLU", "relu", "b")
)


@pytest.mark.parametrize(
    ("name", "rate", "fault"),
    [("b", 1, ""), ("b", 2, "lr_mult 2 where"), ("relu", 0, "no weights")],
)
def test_a_rate_is_written_only_if_caffe_takes_it(name, rate, fault, caffe_binary):
    edited = protofit.read(SHARING).set("param[0].lr_mult", rate, layer=name)
    Path("net.prototxt").write_bytes(edited.data)
    command = [caffe_binary, "time", "--model", "net.prototxt", "--iterations", "1"]
    assert (subprocess.run(command, capture_output=True).returncode != 0) == bool(fault)
    with pytest.raises(EditError, match=fault) if fault else nullcontext():
        edited.write("out.prototxt")


def test_a_v1_layer_has_its_rates_in_a_list():
    net = protofit.read('layers { name: "c" type: CONVOLUTION }')
    assert net.set("blobs_lr[1]", 0, layer="c").get_all("blobs_lr", layer="c") == (1, 0)
    with pytest.raises(EditError, match=r"set blobs_lr\[n\]"):
        net.set("param[1].lr_mult", 0, layer="c")
