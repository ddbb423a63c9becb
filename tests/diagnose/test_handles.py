"""Logs of a cuDNN build, written here in Caffe's format."""

import copy
import dataclasses
import io
import json
import pickle
import re

import pytest

from protofit.errors import OptionError
from protofit.memory import PROFILES
from protofit.tools.calibrate import calibrate
from protofit.tools.diagnose import diagnose
from tests.diagnose.support import PASTES, caffe_log
from tests.support import cli, write

PREFIX = "I0314 09:12:01.100000  4100 net.cpp:1] "
SOLVER = 'test_iter: 4\ntest_interval: 10\nbase_lr: 0.1\nmax_iter: 20\nlr_policy: "fixed"\n'
BLOCKS = 20  # Each is a convolution with three handles, and a ReLU with one.
INTERNAL = "status == CUDNN_STATUS_SUCCESS ({} vs. 0)  CUDNN_STATUS_INTERNAL_ERROR"
NEW, OLD = INTERNAL.format(4000), INTERNAL.format(4)


def layers(batch):
    yield "data", None, f'type: "Data"\ndata_param {{\nsource: "db"\nbatch_size: {batch}\n}}'
    convolution = 'type: "Convolution"\nconvolution_param {\nnum_output: 4\nkernel_size: 1\n}'
    for n in range(BLOCKS):
        yield f"conv{n}", f"relu{n - 1}" if n else "data", convolution
        yield f"relu{n}", f"conv{n}", 'type: "ReLU"'


def net_text(phase, batch):
    return f"state {{\nphase: {phase}\n}}\n" + "".join(
        f'layer {{\nname: "{name}"\ntop: "{name}"\n'
        + f'bottom: "{bottom}"\n' * bool(bottom)
        + f"{rest}\n}}\n"
        for name, bottom, rest in layers(batch)
    )


def set_up(phase, batch, dies_at=None, cut=False):
    text = net_text(phase, batch)
    yield "Initializing net from parameters: \n" + (text.partition("relu3")[0] if cut else text)
    for name, bottom, _ in layers(batch):
        yield f"Creating Layer {name}"
        yield from [f"{name} <- {bottom}"] * bool(bottom)
        yield f"{name} -> {name}"
        if name == dies_at:
            return
        yield f"Setting up {name}"
        yield f"Top shape: {batch} 4 8 8 ({batch * 256})"
    yield "Network initialization done."


def log(*nets, check=NEW, head=()):
    lines = [*head, f"Initializing solver from parameters: \n{SOLVER}"]
    lines += (line for net in nets for line in net)
    death = f"F0314 09:12:03.100000  4100 cudnn_conv_layer.cpp:53] Check failed: {check}\n"
    return "".join(f"{PREFIX}{line}\n" for line in lines) + death


def in_training_net(layer="conv19", **more):
    return log(set_up("TRAIN", 8, layer), **more)


def in_test_net(cut=False):
    return log(set_up("TRAIN", 8), set_up("TEST", 2, "conv10", cut))


@pytest.mark.parametrize("memory", [None, "1GiB", "1200MiB", "64GiB", "100MiB"])
@pytest.mark.parametrize(
    "check",
    [
        NEW,
        OLD,
        "status == CUDNN_STATUS_SUCCESS (4000 vs. 0)  Unknown cudnn status",
        "status == CUDNN_STATUS_SUCCESS (2 vs. 0)  CUDNN_STATUS_ALLOC_FAILED",
        "error == cudaSuccess (2 vs. 0)  out of memory",
    ],
)
def test_no_room_after_many_handles_is_a_card_that_they_filled(check, memory):
    diagnosis = diagnose(in_training_net(check=check), memory=memory)
    advice = " ".join(diagnosis.advice)
    assert (diagnosis.cause, diagnosis.phase) == ("gpu_memory", "setup")
    assert "after about 76 were made" in diagnosis.summary
    assert "`engine: CAFFE`" in diagnosis.advice[0]
    assert not re.search("protofit gpus|what else|installation|By hand", advice)
    assert not (diagnosis.plan and diagnosis.plan.after) or diagnosis.plan.after.cudnn_handles <= 76


@pytest.mark.parametrize("paste", PASTES)
def test_the_handles_and_the_card_are_read_however_the_log_was_pasted(paste):
    text = in_training_net(check=OLD, head=["GPU 0: NVIDIA H100"])
    diagnosis = diagnose(PASTES[paste](text))
    assert "about 76" in diagnosis.summary
    assert diagnosis.estimate.profile.name.startswith("hopper")


@pytest.mark.parametrize("memory", [None, "1GiB", "64GiB"])
@pytest.mark.parametrize(
    ("layer", "method"), [("conv0", None), ("conv0", "LayerSetUp"), ("conv19", "Reshape")]
)
def test_a_failure_that_handles_do_not_explain_still_names_the_engine_edit(layer, method, memory):
    stack = frames(f"CuDNNConvolutionLayer<>::{method}") if method else ""
    diagnosis = diagnose(in_training_net(layer) + stack, memory=memory)
    assert diagnosis.cause == "ambiguous"
    assert f"at the layer '{layer}'. Give layers `engine: CAFFE`" in " ".join(diagnosis.advice)


def test_a_log_without_its_start_still_shows_many_layers():
    text = in_training_net()
    diagnosis = diagnose(text[text.index(f"{PREFIX}Creating Layer conv0") :])
    assert "after many were made" in diagnosis.summary
    assert "`engine: CAFFE`" in diagnosis.advice[0]


def frames(*functions):
    return "".join(f"    @     0x7fa7c7cd2236  caffe::{name}()\n" for name in functions)


@pytest.mark.parametrize(
    ("check", "caller", "cause"),
    [
        (NEW, "InitTestNets", "gpu_memory"),
        (NEW, "InitTrainNet", "ambiguous"),
        ("status == CUDNN_STATUS_SUCCESS (4004 vs. 0)", "InitTrainNet", "gpu_memory"),
    ],
)
def test_the_last_lines_alone_show_a_death_at_a_handle(check, caller, cause):
    last = in_training_net(check=check).splitlines(keepends=True)[-3:]
    stack = frames("CuDNNConvolutionLayer<>::LayerSetUp", f"Solver<>::{caller}")
    diagnosis = diagnose("".join(last) + stack)
    advice = " ".join(diagnosis.advice)
    assert diagnosis.cause == cause and "handles" in diagnosis.summary
    assert "`engine: CAFFE`" in advice and "batch" not in advice
    assert ("the driver" in advice) == (cause == "ambiguous")


def test_a_test_net_that_was_never_printed_makes_as_many_handles_again():
    diagnosis = diagnose(in_training_net(), memory="1200MiB")
    assert diagnosis.estimate.cudnn_handles == 2 * 4 * BLOCKS
    assert diagnosis.plan.settings.test_batch_sizes == ()
    assert "batch_size: 8 or less in the test net" in diagnosis.advice[0]


def test_a_test_net_that_was_cut_is_taken_to_be_like_the_training_net():
    diagnosis = diagnose(in_test_net(cut=True))
    assert "after many were made" in diagnosis.summary
    assert [net.batch_size for net in diagnosis.estimate.nets] == [8, 8]


def test_a_training_net_that_was_cut_gets_the_engine_edit_and_no_settings():
    diagnosis = diagnose(log(set_up("TRAIN", 8, "conv19", cut=True)), memory="1GiB")
    assert (diagnosis.cause, diagnosis.estimate) == ("gpu_memory", None)
    assert "`engine: CAFFE`" in diagnosis.advice[0]
    assert "protofit fit solver.prototxt" in diagnosis.advice[1]


def test_engine_edits_are_counted_by_kind():
    diagnosis = diagnose(in_test_net(), memory="1200MiB")
    convolutions = len(diagnosis.plan.settings.plain_layers) - BLOCKS
    assert diagnosis.advice[0].startswith(
        f"Make these savings: 20 ReLU layers in place; engine: CAFFE in {BLOCKS + convolutions} "
        f"layers. `engine: CAFFE` goes in 20 ReLU, {convolutions} of the 20 Convolution. "
        "No batch_size needs to change. That is predicted"
    )


def test_the_fields_of_the_caffe_that_is_here_do_not_count(caffe_python, monkeypatch):
    text = in_test_net().replace("num_output: 4", "num_output: 4\nof_a_fork: 1")
    elsewhere = diagnose(text, memory="1200MiB", profile="hopper")
    monkeypatch.setenv("PROTOFIT_CAFFE", str(caffe_python))
    assert elsewhere.plan.fits
    assert diagnose(text, memory="1200MiB", profile="hopper").advice == elsewhere.advice


def test_a_build_without_cudnn_is_planned_for_when_asked():
    diagnosis = diagnose(in_test_net(), memory="2GiB", engine="caffe")
    assert diagnosis.advice[1].startswith("Without cuDNN")


PASCAL = "GPU 0: GeForce GTX 1080 Ti"
AMPERE, HOPPER = "ampere,ampere-uncapped", "hopper,hopper-uncapped"


@pytest.mark.parametrize(
    ("head", "check", "profiles"),
    [
        ([], NEW, HOPPER),
        ([PASCAL], NEW, HOPPER),
        ([PASCAL], OLD, f"pascal,{AMPERE},{HOPPER}"),
        (["| NVIDIA-SMI 418.67  Driver Version: 418.67 |", PASCAL], OLD, "pascal"),
        (["GPU 0: Tesla K80"], OLD, f"pascal,{AMPERE}"),
        (["GPU device name: Tesla V100-SXM2-16GB"], OLD, f"volta,{AMPERE},{HOPPER}"),
        (["GPU 0: NVIDIA GeForce RTX 3060"], OLD, f"{AMPERE},{HOPPER}"),
        (["GPU 1: NVIDIA H100 PCIe"], OLD, HOPPER),
        (["CUDA version: 10020", "CUDA driver version: 12020"], OLD, AMPERE),
        (["GPU 0: Tesla V100", "CuDNN version: 7605", "CUDA version: 10010"], OLD, "volta"),
    ],
)
def test_the_worst_profile_that_the_log_leaves_possible_counts(head, check, profiles):
    text = in_training_net(head=head, check=check)
    diagnosis = diagnose(text, memory="2GiB")
    totals = [diagnose(text, profile=each).estimate.total_bytes for each in profiles.split(",")]
    assert diagnosis.estimate.total_bytes == max(totals)
    assert f"--profile {profiles} " in diagnosis.hints[-1].command


def test_a_log_that_tells_nothing_of_its_machine_counts_at_the_worst():
    text = in_training_net(head=["CUDA Version: 12.2"], check=OLD)
    totals = [diagnose(text, profile=each).estimate.total_bytes for each in PROFILES]
    assert diagnose(text).estimate.total_bytes == max(totals)
    assert "--profile pascal" in cli("diagnose", write("a.log", text)).text


@pytest.mark.parametrize(("name", "basis"), [("H200", "calibrated"), ("H100", "measured")])
def test_a_calibration_counts_for_a_log_of_its_card(pretend_card, monkeypatch, name, basis):
    card = pretend_card({"cudnn": 0, "context": 333, "thread": 21}, 2048)
    monkeypatch.setenv("PROTOFIT_CAFFE", str(card.caffe))
    calibrate()
    diagnosis = diagnose(f"{PREFIX}GPU 0: NVIDIA {name}\n{caffe_log('test')}")
    assert diagnosis.plan.after.profile.basis == basis
    assert ("--profile" in diagnosis.hints[-1].command) == (basis != "calibrated")


def test_the_command_names_the_profile():
    write("a.log", in_test_net())
    assert "predicted  for the worst card and build (hopper" in cli("diagnose", "a.log").out
    found = json.loads(cli("diagnose", "a.log", "--profile", "volta", "--json").out)
    assert found["profile"] == "volta"


@pytest.mark.parametrize(("gpu", "words"), [("0,1", "0,1"), (1, "1"), (0, "0"), ([1, 0], "1,0")])
def test_cards_are_named_as_on_the_command_line(gpu, words):
    assert f"--gpu {words} " in diagnose(caffe_log("test"), memory="2GiB", gpu=gpu).advice[-1]


@pytest.mark.parametrize(
    "name", ["log", "memory", "headroom", "overhead", "engine", "gpu", "profile"]
)
@pytest.mark.parametrize("value", [object(), True, -1.5, ["x"], {"a": 1}, io.BytesIO])
def test_a_wrong_type_is_refused(name, value):
    with pytest.raises(OptionError):
        diagnose(**{"log": "all is well\n", name: value})


def test_none_stands_for_an_option_that_was_not_given():
    options = dict.fromkeys(["headroom", "overhead", "engine", "gpu", "profile"])
    text = in_test_net()
    assert diagnose(text, memory="1GiB", **options).advice == diagnose(text, memory="1GiB").advice


def test_a_diagnosis_can_be_copied():
    diagnosis = diagnose(in_test_net(), memory="1200MiB")
    for twin in (pickle.loads(pickle.dumps(diagnosis)), copy.deepcopy(diagnosis)):
        assert (twin.advice, twin.plan.diff()) == (diagnosis.advice, diagnosis.plan.diff())
    assert dataclasses.asdict(diagnosis)["plan"]["settings"]["batch_size"] == 8


@pytest.fixture
def card_logs(public):
    folder = public.parent / "card/logs"
    if not folder.is_dir():
        pytest.skip("needs the logs from a card")
    return folder


@pytest.mark.parametrize("memory", [None, "4GiB"])
def test_a_real_card_that_handles_filled(card_logs, memory):
    diagnosis = diagnose(card_logs / "cudnn9-handles-fill-the-card.log", memory=memory)
    assert (diagnosis.cause, diagnosis.estimate) == ("gpu_memory", None)
    assert "`engine: CAFFE`" in diagnosis.advice[0]
    assert "protofit fit solver.prototxt" in diagnosis.advice[1]


def test_a_real_card_that_a_test_pass_filled(card_logs):
    diagnosis = diagnose(card_logs / "cudnn9-out-of-memory-in-test.log", memory="2GiB")
    assert (diagnosis.cause, diagnosis.phase, diagnosis.plan.fits) == ("gpu_memory", "test", True)
    assert diagnosis.estimate.profile.name == "hopper-uncapped"
    assert "`engine: CAFFE` goes in 7 ReLU, " in diagnosis.advice[0]
