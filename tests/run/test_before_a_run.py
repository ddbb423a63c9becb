"""What `check` and `train` find before Caffe is started, and which of their notes they show."""

from math import prod
from pathlib import Path

import pytest

import protofit
from protofit.model.schema import message_class
from tests.run.forks import events, fork  # noqa: F401
from tests.run.models import HEAD, codes, simple, solver, stored_data
from tests.support import cli, write

# ruff: noqa: F811

TEST_ONLY = """layer { name: "probe" type: "InnerProduct" bottom: "data" top: "probe"
                       include { phase: TEST } inner_product_param { num_output: 2 } }"""


def weights(layer, outputs, has_values=True):
    net = message_class("NetParameter")()
    blobs = net.layer.add(name=layer).blobs
    for shape in ([outputs, 4], [outputs]):
        blobs.add(shape={"dim": shape}, data=[0.5] * prod(shape) * has_values)
    Path("w.caffemodel").write_bytes(net.SerializeToString())
    return "w.caffemodel"


@pytest.mark.parametrize(
    ("layer", "command", "status"),
    [("score", "check", 3), ("probe", "check", 3), ("score", "train", 2)],
)
def test_weights_that_do_not_match_start_nothing(fork, layer, command, status):
    file = simple(sample="dim: 4", layers=TEST_ONLY)
    result = cli(command, file, "--weights", weights(layer, 3), "--caffe", fork("ssd"))
    assert result.status == status and "shape mismatch" in result.text
    assert f"Rename the layer to '{layer}_new'" in result.text
    assert not events() and not Path("snap.log").exists()


def test_weights_that_match_are_given_to_caffe(any_caffe):
    how = {"weights": weights("score", 2, has_values=False), "device": "cpu", "caffe": any_caffe}
    assert "data_size" in protofit.check(simple(sample="dim: 4"), **how).message


def test_weights_are_not_refused_on_a_guess(fork):
    crop = "transform_param { crop_size: 2 }"
    file = solver(stored_data("gone", extra=crop) + HEAD, test_iter=None, test_interval=None)
    trial = protofit.check(file, weights=weights("score", 2), caffe=fork("ssd"))
    assert trial.outcome == "fits"


@pytest.mark.parametrize("content", ["", "text"])
def test_weights_from_which_caffe_would_silently_load_nothing_are_refused(fork, content):
    how = {"weights": write("w.caffemodel", content), "caffe": fork("ssd")}
    assert protofit.check(simple(), **how).outcome == "error"
    with pytest.raises(protofit.FileError, match="is not a caffemodel"):
        protofit.run_training(simple(), **how)


@pytest.mark.parametrize("command", ["check", "train"])
def test_notes_are_for_verbose_and_json(fork, command):
    words = [command, simple(max_iter=2), "--memory=1GiB", "--caffe", fork("ssd")]
    assert "note:" not in cli(*words).text
    assert "note: --memory does not count" in cli(*words, "-v").text
    assert "desktop_not_counted" in [it["code"] for it in cli(*words, "--json").json["warnings"]]


@pytest.mark.parametrize(
    ("mark", "test_batch"), [("FindExWorkspace", 8), ("AllocateFindExWorkspace", 4)]
)
def test_only_newer_nvcaffes_divide_the_test_batch(fork, machine, mark, test_batch):
    machine.add_card(4000)
    file = simple(train=8, test=8, sample="dim: 4")
    how = {"gpu": "0,1", "caffe": fork("nvcaffe-0.15", mark=mark)}
    plan = protofit.fit(file, verify=False, **how)
    assert [net.blobs["data"][0] for net in plan.after.nets] == [4, test_batch]


def test_check_says_that_one_card_ran_the_batch_of_several(fork, machine):
    machine.add_card(4000)
    caffe = fork("nvcaffe-0.17", mark="AllocateFindExWorkspace")
    assert "several_cards" in codes(protofit.check(simple(), gpu="0,1", caffe=caffe).warnings)
