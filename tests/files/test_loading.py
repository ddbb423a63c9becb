import os
from pathlib import Path

import pytest

import protofit
from protofit import FileError, NetError, OptionError, ParseError
from tests import nets
from tests.nets import BODY, codes, database, inputs, layer
from tests.support import write

NET = database("TRAIN", 8, 12) + database("TEST", 4, 12) + BODY


def names(net):
    return [each.name for each in net.layers]


def batches(model):
    return [net.batch_size for net in protofit.estimate(model).nets]


def test_a_net_is_found_from_an_ancestor_of_the_solver(monkeypatch):
    write("project/models/a/net.prototxt", NET)
    solver = write(
        "project/models/a/solver.prototxt", 'net: "models\\\\a\\\\net.prototxt"'
    ).resolve()
    monkeypatch.chdir(solver.anchor)
    model = protofit.load(solver)
    assert model.root == solver.parents[2]
    assert not model.warnings


def test_a_net_of_that_name_beside_the_solver_is_used_with_a_warning():
    write("a/net.prototxt", NET)
    model = protofit.load(write("a/solver.prototxt", 'net: "/home/someone/net.prototxt"'))
    assert model.files[1].path == Path("a/net.prototxt")
    assert codes(model) == ["net_path"]


def test_of_two_nets_the_one_that_caffe_would_read_is_used_and_the_other_named():
    write("net.prototxt", NET)
    write("a/net.prototxt", database("TRAIN", 2, 12) + BODY)
    solver = write("a/solver.prototxt", 'net: "net.prototxt"')
    assert codes(protofit.load(solver)) == ["ambiguous_net"]
    assert batches(protofit.load(solver)) == [8]
    assert batches(protofit.load(solver, root="a")) == [2]


def test_a_missing_net_lists_the_places_tried():
    with pytest.raises(FileError) as caught:
        protofit.load(write("a/solver.prototxt", 'max_iter: 1\nnet: "x/net.prototxt"'))
    for place in ("x/net.prototxt", "a/x/net.prototxt", "a/net.prototxt"):
        assert f"  {Path(place).resolve()}\n" in str(caught.value)
    assert caught.value.location.line == 2


def test_nets_can_be_named_in_place_of_the_solvers():
    solver = write("s.prototxt", 'train_net: "gone" test_net: "gone too" test_iter: 1')
    test = write("test.prototxt", database(None, 3, 12) + BODY)
    assert batches(protofit.load(solver, net=write("n.prototxt", NET), test_net=test)) == [8, 3]


def test_test_nets_come_in_caffes_order():
    write("net.prototxt", NET)
    write("file.prototxt", database(None, 2, 12) + BODY)
    inline = database(None, 1, 12) + BODY
    text = f'net: "net.prototxt" test_net: "file.prototxt" test_net_param {{ {inline} }}'
    text += "test_iter: [5, 6, 7]"
    assert batches(protofit.load(write("s.prototxt", text))) == [8, 1, 2, 4]


def test_layers_are_chosen_by_phase_stage_and_level():
    rules = {
        "always": "",
        "staged": 'include { stage: "a" stage: "b" }',
        "either": 'include { stage: "z" } include { phase: TEST }',
        "unstaged": 'include { not_stage: "a" }',
        "high": "include { min_level: 2 }",
        "not_low": "exclude { max_level: 0 }",
    }
    net = 'state { stage: "b" }' + "".join(
        layer("Input", name, settings=rule) for name, rule in rules.items()
    )
    model = protofit.load(
        nets.solver(net, 'train_state { stage: "a" level: 1 } test_state { level: 2 }', 1)
    )
    assert names(model.nets[0]) == ["always", "staged", "not_low"]
    assert names(model.nets[1]) == ["always", "either", "unstaged", "high", "not_low"]
    assert names(protofit.load("net.prototxt", stage="a", level=2).nets[0])[1] == "staged"


@pytest.mark.parametrize(
    ("net", "mode", "phases"),
    [
        (NET, "train", ["train", "test"]),
        (database(None, 8, 12) + BODY, "train", ["train"]),
        (database("TEST", 8, 12) + BODY, "inference", ["test"]),
        (inputs("data", 1, 3, 8, 8) + nets.conv("conv", "data"), "inference", ["test"]),
    ],
)
def test_the_mode_of_a_net_alone(net, mode, phases):
    model = protofit.load(net)
    assert (model.mode, [net.phase for net in model.nets]) == (mode, phases)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("max_iter: 1", "exactly one of net"),
        ('net: "net.prototxt" train_net: "net.prototxt"', "exactly one of net"),
        ('train_net: "net.prototxt" test_net: "net.prototxt"', "one test_iter"),
        ('net: "net.prototxt" test_iter: [1, 1] test_state {}', "test_state"),
    ],
)
def test_a_solver_that_caffe_would_reject(text, complaint):
    write("net.prototxt", NET)
    with pytest.raises(NetError, match=complaint):
        protofit.load(write("s.prototxt", text))


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ("batch_size: 8\n batch_size: 4", "already given on line 2"),
        ("\nbatchsize: 8", "did you mean batch_size"),
        ("\nbatch_szie: 8", "did you mean batch_size"),
        ('\nbatch_size: "8"', "takes a number"),
        ("\nbatch_size: 8.5", "takes a whole number"),
        ("\nbatch_size: -8", "from 0 to"),
        ("\nbatch_size {}", "takes a value"),
        ("\nbackend: lmdb", "one of LEVELDB, LMDB"),
        ("\nsource: data", "string in quotes"),
        ('\nsource: "C:\\train\\new"', "control character"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(field, complaint):
    with pytest.raises(ParseError, match=complaint) as caught:
        protofit.load(f'layer {{ type: "Data" top: "data"\n data_param {{ {field} }} }}')
    assert caught.value.location.line == 3


def test_flaws_are_reported_and_mended_in_what_is_written():
    solver = nets.classifier()
    clean = Path("net.prototxt").read_text()
    write("net.prototxt", clean.replace("batch_size: 16", "batch_size:\u00a016.0").encode("utf-16"))
    plan = protofit.fit(protofit.load(solver), memory="8GiB", verify=False)
    assert codes(plan).count("mended") == 3
    plan.write("out")
    assert Path("out/net.prototxt").read_text() == clean


@pytest.mark.parametrize("data", [b"", b'item { name: "cat" }', b"# nothing\n"])
def test_a_file_that_is_neither_net_nor_solver(data):
    with pytest.raises(FileError, match="neither" if data else "is empty"):
        protofit.load(write("x.prototxt", data))


def test_a_comment_does_not_swallow_the_lines_of_a_file_that_ends_them_in_cr():
    text = NET.replace("layer {", "# a layer\nlayer {").rstrip() + "\n"
    model = protofit.load(write("net.prototxt", text.replace("\n", "\r").encode()))
    assert (batches(model), codes(model)) == ([8, 4], ["mended"])
    assert model.files[0].data == text.encode()


def test_paths_with_spaces_and_other_scripts():
    write("модели и данные/сеть 1.prototxt", NET)
    solver = write("модели и данные/s.prototxt", 'net: "модели и данные/сеть 1.prototxt"')
    written = protofit.set(protofit.load(solver), batch_size=4).write("出力 先")
    assert batches(protofit.load(written.paths[0])) == [4]


@pytest.mark.parametrize("shape", ["3,0,5", "a,b", "3;4", "", "data=-1", ["3,4,4", "3,5,5"]])
def test_a_bad_data_shape(shape):
    with pytest.raises(OptionError):
        protofit.load(NET, data_shape=shape)


def test_a_folder_is_not_a_file():
    with pytest.raises(FileError, match="cannot read"):
        protofit.load(os.curdir)


def test_a_solver_given_as_text_has_its_own_name_in_the_changes():
    plan = protofit.set(protofit.load("max_iter: 5\n", net=NET), batch_size=4)
    assert {(change.file, change.field) for change in plan.changes} == {
        ("net.prototxt", "batch_size"),
        ("solver.prototxt", "iter_size"),
    }
