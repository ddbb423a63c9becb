"""The new weights: written with the nets, named by them, and refused where the old are at fault."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import protofit
from protofit import ProtofitError
from protofit.model.schema import message_class
from protofit.tools.train.preflight import require_useful_weights
from tests.savings.parts import FIXED, IMAGE, conv, norm, scale, trained, weights_of, write_weights
from tests.support import cli, pycaffe, write

NET = IMAGE + conv() + norm() + scale() + conv("other", "conv")
NEW = Path("out/old_folded.caffemodel")


def stored(path=NEW):
    net = message_class("NetParameter").FromString(path.read_bytes())
    return {it.name: [[*blob.data, *blob.double_data] for blob in it.blobs] for it in net.layer}


def delimited(field, data):
    return bytes([field * 8 + 2, len(data) & 0x7F | 0x80, len(data) >> 7]) + data


def folded(data):
    path = write("old.caffemodel", data)
    protofit.set(NET, fold=True, weights=path).write("out")
    return stored()


def test_the_nets_the_solver_and_the_command_name_the_new_weights():
    solver = trained(conv(more=FIXED) + norm(), settings='weights: "old.caffemodel"\nweights: "b"')
    write_weights(solver)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("set", solver, "--fold", "--weights", "old.caffemodel", "-o", "out")
    assert result.status == 0
    assert f"--weights {NEW}" in result.text and "--weights old.caffemodel" not in result.text
    assert NEW.name in Path("out/net.prototxt").read_text().splitlines()[0]
    assert protofit.load("out/solver.prototxt").solver.values("weights") == [NEW.as_posix()]
    assert {path: path.read_bytes() for path in before} == before
    assert stored()["score"] == stored(Path("old.caffemodel"))["score"]


def test_a_plan_can_be_pickled_and_is_never_written_in_place():
    net = write("net.prototxt", NET)
    plan = pickle.loads(pickle.dumps(protofit.set(net, fold=True, weights=write_weights(net))))
    with pytest.raises(ProtofitError, match="in place"):
        plan.write_in_place()
    assert plan.write("out").model.weights == NEW.absolute()


def test_nothing_is_written_if_the_weights_go_bad_after_the_plan():
    weights = write_weights(NET)
    plan = protofit.set(NET, fold=True, weights=weights)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ProtofitError, match="cut short"):
        plan.write("out")
    assert not Path("out").exists()


def test_old_formats_and_doubles_fold_alike():
    expected = folded(weights_of(NET).SerializeToString())
    doubles, old = weights_of(NET), b""
    for layer in weights_of(NET).layer:
        fields = delimited(4, layer.name.encode())
        for blob in layer.blobs:
            blob.num, blob.channels, blob.height, blob.width = [1, 1, 1, *blob.shape.dim][-4:]
            blob.ClearField("shape")
            fields += delimited(6, blob.SerializeToString())
        old += delimited(2, fields)  # V1's `layers`.
    for blob in (blob for layer in doubles.layer for blob in layer.blobs):
        blob.double_data.extend(blob.data)
        blob.ClearField("data")
    assert folded(old) == expected
    assert np.allclose(folded(doubles.SerializeToString())["conv"][0], expected["conv"][0])


def without_scale(layers):
    del layers[3]


def with_a_negative_variance(layers):
    layers[2].blobs[1].data[0] = -1


def with_too_few_values(layers):
    del layers[1].blobs[0].data[0]


def of_another_net(layers):
    layers[2].blobs[0].shape.dim[0] = 2


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (without_scale, "does not have the 2 blobs of layer 'scale'"),
        (with_a_negative_variance, "'norm' has values that give no number"),
        (with_too_few_values, "values are missing"),
        (of_another_net, "shape mismatch"),
    ],
)
def test_faulty_weights_are_refused(damage, complaint):
    weights = weights_of(NET)
    damage(weights.layer)
    path, net = write("old.caffemodel", weights.SerializeToString()), write("net.prototxt", NET)
    result = cli("set", net, "--fold", "--weights", path, "-o", "out")
    assert result.status == 2 and complaint in result.text
    assert not Path("out").exists()


def test_hdf5_is_refused_with_a_way_to_convert_it():
    with h5py.File("old.h5", "w") as file:
        file["data/conv/0"] = np.ones((4, 4, 1, 1))
    with pytest.raises(ProtofitError, match=r"in HDF5.*\.save\("):
        protofit.set(NET, fold=True, weights="old.h5")


def test_caffe_refuses_the_old_weights_in_a_folded_net(caffe_python):
    solver = trained(conv(bias=True) + norm())
    protofit.set(solver, fold=True, weights=write_weights(solver)).write("out")
    node = protofit.load("out/solver.prototxt").nets[0].layers[2].node
    written = node.source.data[node.start : node.end].decode()
    write("deploy.prototxt", (IMAGE + written).replace('"conv"', '"data"'))
    pycaffe(caffe_python, f"caffe.Net('deploy.prototxt', caffe.TEST, weights='{NEW}')")
    with pytest.raises(AssertionError, match="Incompatible number of blobs for layer norm"):
        pycaffe(caffe_python, "caffe.Net('deploy.prototxt', caffe.TEST, weights='old.caffemodel')")


def test_the_test_run_loads_folded_weights(any_caffe):
    solver = trained(conv() + norm())
    weights = write_weights(solver)
    options = {"memory": "1GiB", "device": "cpu", "caffe": any_caffe}
    assert protofit.fit(solver, fold=True, weights=weights, **options).verified == "cpu"


@pytest.fixture
def folded_solver():
    solver = trained(conv(more=FIXED) + norm())
    protofit.set(solver, fold=True, weights=write_weights(solver)).write("out")
    return "out/solver.prototxt"


def test_later_commands_keep_the_new_weights(folded_solver):
    first = cli("set", folded_solver, "--batch-size=8", "-o", "half")
    second = cli("set", "half/solver.prototxt", "--batch-size=4", "-o", "deep/quarter")
    assert f"--weights {NEW}" in first.text and f"--weights {NEW}" in second.text
    assert f'"../../{NEW.as_posix()}"' in Path("deep/quarter/net.prototxt").read_text()


@pytest.mark.parametrize(
    "command", [["set", "--batch-size=8"], ["fit", "--memory=4GiB", "--no-verify"]]
)
def test_later_commands_refuse_the_old_weights(folded_solver, command):
    result = cli(*command, folded_solver, "--weights", "old.caffemodel")
    assert result.status == 2 and f"Give --weights {NEW}" in result.text


def test_a_folded_net_is_not_trained_from_nothing(folded_solver):
    NEW.rename("elsewhere")
    with pytest.raises(ProtofitError, match=f"{NEW} is not here"):
        require_useful_weights(protofit.load(folded_solver))


@pytest.mark.parametrize("more", [FIXED, ""])
def test_old_weights_are_known_by_their_contents(more):
    solver = trained(conv(more=more) + norm())
    protofit.set(solver, fold=True, weights=write_weights(solver)).write("out")
    Path("old.caffemodel").rename("other.caffemodel")
    with pytest.raises(ProtofitError, match=f"Give --weights {NEW}"):
        protofit.set("out/solver.prototxt", batch_size=8, weights="other.caffemodel")
    snapshot = write("snapshot.caffemodel", NEW.read_bytes())
    assert protofit.set("out/solver.prototxt", batch_size=8, weights=snapshot).changes


def test_a_folded_net_does_not_go_with_one_that_is_not(folded_solver):
    model = protofit.load(folded_solver, deploy=write("deploy.prototxt", NET))
    with pytest.raises(ProtofitError, match=r"but deploy\.prototxt was not"):
        protofit.set(model, batch_size=8)


def test_a_folded_plan_can_be_edited_again():
    solver = trained(conv(more=FIXED) + norm())
    plan = protofit.set(solver, fold=True, weights=write_weights(solver))
    protofit.set(plan.model, batch_size=8).write("out")
    assert "norm" not in stored()
