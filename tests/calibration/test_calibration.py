"""`calibrate` on pretend cards, its nets in real Caffe, and all of it on a real card."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import protofit
from protofit.errors import CaffeError, GpuError, OptionError
from protofit.layers import small_nets
from protofit.machine.profile_choice import kept_path
from protofit.memory import PROFILES
from protofit.run import Trial
from protofit.sizes import MIB
from protofit.tools import calibrate as calibrating
from tests.nets import codes, conv, database, dense, layer, softmax_loss, solver
from tests.run.machine import Machine
from tests.support import cli, find_target, write

OLD = {"name": "GeForce GTX 970", "capability": (5, 2), "cuda": 8, "cudnn": 5}
PLAIN = {"cudnn": 0, "context": 333, "thread": 21}
STACKS = {
    "dear handles, little room": ({"context": 1200, "thread": 110, "handle": 20}, 2048),
    "cheap handles": ({**OLD, "context": 140, "thread": 3, "handle": 0.35, "winograd": True}, 2048),
    "an unmarked port": (
        {"capped": False, "context": 310, "code": 620, "thread": 9, "handle": 4, "stream": 1.5},
        8192,
    ),
}


def other_net():
    net, bottom = database("", 8, 32), "data"
    for number in range(6):
        net += conv(f"conv{number}", bottom, 64)
        bottom = f"relu{number}"
        net += layer("ReLU", bottom, f"conv{number}")
    return protofit.load(solver(net + dense("score", bottom) + softmax_loss()))


def error_of(card, **how):
    predicted = protofit.estimate(other_net(), **{"caffe": card.caffe, **how}).total_bytes
    return abs(predicted / card.peak("solver.prototxt") - 1)


def kept(card):
    target = find_target(None, "estimate", caffe=card.caffe, profile="pascal")
    return kept_path(target.card, target.caffe)


@pytest.fixture
def scripted(monkeypatch):
    """Puts a list of peaks in MiB, or of functions that give them, in the place of the runs."""

    def script(*peaks):
        left = list(peaks)

        def run_trial(_model, target, **_how):
            peak = left.pop(0)
            peak = peak(lambda: target.options.progress("")) if callable(peak) else peak
            return Trial("fits", "gpu", peak * MIB, None, "", script.warnings, survived=True)

        monkeypatch.setattr(calibrating, "run_trial", run_trial)

    script.warnings = ()
    return script


@pytest.mark.parametrize("name", STACKS)
def test_it_is_within_five_percent_on_a_stack_that_no_profile_knows(name, pretend_card):
    stack, free = STACKS[name]
    card = pretend_card({**stack, "block": 2}, free)
    card.library.write_text(card.library.read_text().replace("a suitable", ""))
    before = protofit.estimate(other_net(), caffe=card.caffe).total_bytes
    result = protofit.calibrate(caffe=card.caffe)
    assert (result.runs, card.runs, result.unmeasured, result.warnings) == (6, 6, (), ())
    peak = card.peak("solver.prototxt")
    after = protofit.estimate(other_net(), caffe=card.caffe)
    assert after.profile == result.profile
    assert abs(after.total_bytes / peak - 1) < 0.05 < abs(before / peak - 1)
    assert result.profile.handle == pytest.approx(stack["handle"] * MIB, rel=0.05)
    assert result.profile.workspace == ("capped" if stack.get("capped", True) else "uncapped")
    assert result.profile.algorithm == ("winograd" if stack.get("winograd") else "copies")
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_build_without_cudnn_takes_two_runs(pretend_card):
    card = pretend_card(PLAIN, 2048)
    Machine(card.folder).hold(11, 300, "Xorg", kind="G")
    write(kept(card), "{ damaged")
    write(card.folder / "0/no_process_memory", "1")
    result = cli("calibrate", "--caffe", card.caffe, "-o", "copy.json", "--json").json
    assert (result["runs"], card.runs) == (2, 2)
    assert result["unmeasured"] == ["cudnn", "handle", "stream", "workspace"]
    assert result["profile"]["handle"] == PROFILES["hopper"].handle
    told = [warning["code"] for warning in result["warnings"]]
    assert told == ["whole_card_measured", "not_calibrated"]
    assert Path(result["path"]).read_bytes() == Path("copy.json").read_bytes()
    assert json.loads(Path("copy.json").read_text())["format"] == 1
    assert error_of(card) < 0.05


def test_behind_a_wrapper_the_runs_tell_the_build(pretend_card):
    card = pretend_card(PLAIN, 2048)
    write("wrapper", f'#!/bin/sh\nexec "{card.caffe}" "$@"\n').chmod(0o755)
    result = protofit.calibrate(caffe="./wrapper")
    assert "library_not_read" in codes(result)
    assert "--engine caffe" in result.warnings[-1].message
    assert error_of(card, caffe="./wrapper") < 0.05


def test_without_lmdb_the_thread_is_the_built_in_one(pretend_card):
    card = pretend_card({**PLAIN, "lmdb": False}, 2048)
    result = cli("calibrate", "--caffe", card.caffe)
    assert result.status == 0
    assert "thread 66.00 MiB not measured" in result.text
    assert "Unknown database backend" in result.text


@pytest.mark.parametrize(
    ("mark", "peaks", "kind"),
    [
        ("FindExWorkspace", [500, 520, 600], "shared"),
        ("AdjustWorkSpaces", [500, 520, 503, 800, 800], "pooled"),
    ],
)
def test_a_forks_workspace_is_taken_from_its_library(mark, peaks, kind, pretend_card, scripted):
    card = pretend_card({"mark": mark}, 4096)
    scripted(*peaks)
    result = protofit.calibrate(caffe=card.caffe)
    assert (result.profile.workspace, result.runs) == (kind, len(peaks))
    assert "workspace" in result.unmeasured


def refused(card, words, error=GpuError, **how):
    with pytest.raises(error, match=words):
        protofit.calibrate(caffe=card.caffe, **{"output": "copy.json", **how})
    assert not kept(card).exists()
    assert not Path("copy.json").exists()


def test_a_card_that_computes_is_refused_before_any_run(pretend_card):
    card = pretend_card(PLAIN, 8192)
    Machine(card.folder).hold(11, 100, "python")
    refused(card, r"busy with python \(pid 11\)")
    assert card.runs == 0


def test_a_program_that_starts_to_compute_is_noticed(pretend_card):
    card = pretend_card(PLAIN, 8192)
    refused(
        card, "busy with", progress=lambda _text: Machine(card.folder).hold(11, 100).hold(12, 1)
    )


def test_too_little_free_memory_is_refused(pretend_card):
    refused(pretend_card(PLAIN, 350), "only 350 MiB is free .* a prefetching thread")


@pytest.mark.parametrize("goes_again", [False, True])
def test_other_memory_must_stay_still_if_the_whole_card_is_measured(
    goes_again, pretend_card, scripted, monkeypatch
):
    def disturbed(tick):
        for mib in (400, 300 if goes_again else 400):
            Machine(card.folder).hold(11, mib, kind="G")
            tick()
        return 500

    monkeypatch.setattr(calibrating, "_PATIENCE", 0)
    card = pretend_card(PLAIN, 8192)
    Machine(card.folder).hold(11, 300, kind="G")
    scripted.warnings = (protofit.Notice("whole_card_measured", ""),)
    scripted(400, disturbed)
    refused(card, "changed by 100 MiB")
    scripted.warnings = ()
    scripted(400, disturbed)
    assert protofit.calibrate(caffe=card.caffe).runs == 2


@pytest.mark.parametrize(
    "peaks", [[3], [500, 400], [500, 520, 400, 400, 400], [500, 520, 530, 1500, 530]]
)
def test_figures_that_cannot_be_right_are_refused(peaks, pretend_card, scripted):
    scripted(*peaks)
    refused(pretend_card("h200-cudnn9", 8192), "cannot be right")


def test_a_copy_that_cannot_be_written_keeps_nothing(pretend_card, scripted):
    scripted(400, 420)
    write("file", "")
    refused(pretend_card(PLAIN, 2048), "cannot write", protofit.FileError, output="file/copy.json")


def test_a_file_in_the_place_of_the_copy_is_kept(pretend_card, scripted):
    scripted(400, 420)
    write("copy.json", "mine")
    result = cli("calibrate", "--caffe", pretend_card(PLAIN, 2048).caffe, "-o", "copy.json")
    assert Path("copy.json.bak").read_text() == "mine"
    assert "copy.json.bak" in result.text
    assert json.loads(Path("copy.json").read_text())["format"] == 1


def test_bad_requests(pretend_card):
    card = pretend_card(PLAIN, 2048)
    refused(card, "one card at a time", OptionError, gpu="0,1")
    refused(card, "not a file", OptionError, output=".")
    refused(card, "GPU 3, which is not here", gpu=3)
    refused(card, "raise --timeout", CaffeError, timeout=0.001)
    card.library.write_text("Solver scaffolding done\0Cannot use GPU in CPU-only Caffe")
    refused(card, "CPU-only build of Caffe; give --caffe a GPU build$")


def test_without_a_card(no_driver, no_caffe_found):
    result = cli("calibrate")
    assert result.status == 2
    assert "no working NVIDIA driver" in result.err


def test_real_caffe_runs_the_small_nets(caffe_binary):
    calibrating._write_database(Path("first"))
    shutil.copytree("first", "second")
    write("solver.prototxt", calibrating._SOLVER)
    nets = small_nets.reading(["first", "second"]), small_nets.with_handles(4, 6)
    for net in (*nets, small_nets.with_workspaces()):
        write("net.prototxt", net)
        trial = protofit.check("solver.prototxt", caffe=caffe_binary, device="cpu")
        assert (trial.outcome, codes(trial).count("stand_in_data")) == ("fits", 0), trial.message


@pytest.mark.gpu
def test_on_a_real_card(gpu_caffe):
    result = protofit.calibrate(caffe=gpu_caffe)
    found = protofit.estimate(other_net(), caffe=gpu_caffe)
    assert (found.profile, result.runs <= 6) == (result.profile, True)
    peak = protofit.check(other_net(), caffe=gpu_caffe).peak_bytes
    assert found.total_bytes == pytest.approx(peak, rel=0.1)
