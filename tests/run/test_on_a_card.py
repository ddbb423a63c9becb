"""The GPU's side of a test-run: on a pretended card, and on a real one if there is one."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from protofit import check, check_command
from protofit.errors import GpuError
from protofit.files import load
from protofit.machine import find_caffe
from protofit.sizes import MIB
from tests.run.models import codes, simple
from tests.support import find_target


def test_the_peak_is_caffes_own_on_the_card_that_was_named(machine, pretend_caffe, monkeypatch):
    machine.add_card(500).add_card(4096).hold(11, 600, card=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    trial = check(load(simple(device_id=1)), gpu=[0], caffe=pretend_caffe(200, 900, 1000))
    assert (trial.outcome, trial.device, trial.peak_bytes) == ("fits", "gpu", 1000 * MIB)
    assert not trial.warnings


@pytest.mark.parametrize("blindness", ["no_process_memory", "no_process_list", "pid_offset"])
def test_without_figures_by_process_the_card_is_measured(machine, pretend_caffe, blindness):
    machine.add_card(**{blindness: 1}).hold(11, 600)
    trial = check(load(simple()), caffe=pretend_caffe(200, 900, 1000))
    assert (trial.peak_bytes, codes(trial.warnings)) == (1000 * MIB, ["whole_card_measured"])


@pytest.mark.parametrize(
    ("needs", "phase"), [((5000, 0, 0), "setup"), ((1, 5000, 0), "train"), ((1, 2, 5000), "test")]
)
def test_out_of_memory_has_its_phase(machine, pretend_caffe, needs, phase):
    machine.add_card(4096)
    trial = check(load(simple()), caffe=pretend_caffe(*needs))
    assert (trial.outcome, trial.phase) == ("out_of_memory", phase)
    assert trial.message.endswith("(2 vs. 0)  out of memory")


def test_a_peak_below_the_buffers_is_not_believed(machine, pretend_caffe):
    machine.add_card()
    trial = check(load(simple(train=500)), caffe=pretend_caffe(100, 200, 300))
    assert (trial.outcome, trial.peak_bytes) == ("unmeasured", None)
    assert "showed 300 MiB, but the model's buffers alone take" in trial.message


@pytest.mark.parametrize(
    ("blindness", "neighbour"), [("no_process_memory", 50), ("no_process_list", 3000)]
)
def test_a_neighbour_that_ends_spoils_the_figure_of_the_whole_card(
    machine, pretend_caffe, blindness, neighbour
):
    with subprocess.Popen(["sleep", "600"]) as other:
        machine.add_card(8000, **{blindness: 1}).hold(other.pid, neighbour, kind="L")
        trial = check(
            load(simple()),
            caffe=pretend_caffe(200, 900, 1000),
            progress=lambda _text: (other.kill(), other.wait()),
        )
    assert trial.outcome == "unmeasured" and "gave back memory" in trial.message


def test_a_full_card_on_windows_is_not_believed(machine, pretend_caffe):
    machine.add_card(1010, no_process_memory=1)
    trial = check(load(simple()), headroom=0, caffe=pretend_caffe(200, 900, 1000))
    assert trial.outcome == "unmeasured" and "lends host memory" in trial.message
    trial = check(load(simple()), caffe=pretend_caffe(200, 900, 1000))
    assert (trial.outcome, trial.survived) == ("out_of_memory", False)


def test_a_larger_card_is_held_to_the_budget(machine, pretend_caffe):
    machine.add_card(8192)
    trial = check(load(simple()), memory="1GiB", caffe=pretend_caffe(200, 900, 1000))
    assert (trial.outcome, trial.peak_bytes, trial.survived) == ("out_of_memory", 1000 * MIB, True)


@pytest.mark.parametrize(
    "line",
    [
        "a.cpp:1] Check failed: error == cudaSuccess (8 vs. 0)  invalid device function",
        "a.cpp:1] Check failed: status == CUDNN_STATUS_SUCCESS (4 vs. 0)  "
        "CUDNN_STATUS_INTERNAL_ERROR",
        "syncedmem.hpp:22] Check failed: error == cudaSuccess (2 vs. 0)  out of memory",
    ],
)
def test_other_failures_on_a_card_with_room_are_errors(machine, pretend_caffe, monkeypatch, line):
    machine.add_card(4096)
    monkeypatch.setenv("PRETEND_FAILURE", line)
    trial = check(load(simple()), caffe=pretend_caffe(100, 5000, 0))
    assert trial.outcome == "error" and trial.message.endswith(line)


def test_a_vague_failure_on_a_full_card_is_memory(machine, pretend_caffe, monkeypatch):
    machine.add_card(4096).hold(11, 3900)
    monkeypatch.setenv("PRETEND_FAILURE", "a.cpp:1] Check failed: CUDNN_STATUS_INTERNAL_ERROR")
    assert check(load(simple()), caffe=pretend_caffe(100, 500, 0)).outcome == "out_of_memory"


def test_of_several_cards_the_tightest_is_tried(machine, pretend_caffe):
    machine.add_card(4096).add_card(800)
    trial = check(load(simple()), gpu=[0, 1], caffe=pretend_caffe(200, 900, 900))
    assert (trial.phase, trial.survived, codes(trial.warnings)) == (
        "train",
        False,
        ["several_cards"],
    )


def test_pycaffe_in_python_2(machine, pretend_caffe):
    found = [shutil.which("python2.7"), *Path.home().glob(".pyenv/versions/2.7*/bin/python")]
    working = [it for it in found if it and subprocess.run([it, "-c", ""]).returncode == 0]
    if not working:
        pytest.skip("needs Python 2.7")
    machine.add_card()
    pretend_caffe(200, 900, 1000)
    assert check(load(simple()), caffe=working[0]).peak_bytes == 1000 * MIB


def test_a_cpu_only_build_is_no_proof_for_a_gpu(machine, any_caffe):
    machine.add_card()
    caffe = find_caffe(any_caffe, Path())
    if caffe.engine:
        pytest.skip("needs a CPU-only build")
    assert "CPU-only" in find_target(None, caffe=any_caffe).why_not_runnable()
    assert find_target(None, device="cpu", caffe=any_caffe).why_not_runnable() is None
    with pytest.raises(GpuError, match=r"CPU-only.*--device cpu"):
        check(load(simple()), caffe=any_caffe)


def test_a_command_that_leaves_the_card_alone_is_no_proof_either(machine, caffe_binary):
    machine.add_card()
    trial = check_command([caffe_binary, "train", "-solver", simple(solver_mode="CPU")])
    assert trial.outcome == "error" and "did not use GPU 0" in trial.message


def test_the_solvers_card_must_be_here(machine, pretend_caffe):
    machine.add_card()
    with pytest.raises(GpuError, match="device_id names GPU 2"):
        check(load(simple(device_id=2)), memory="1GiB", caffe=pretend_caffe(1, 1, 1))


def test_no_card_and_no_caffe(pretend_caffe):
    python = pretend_caffe(1, 1, 1)
    target = find_target(None, memory="1GiB", caffe=python)
    assert replace(target, caffe=None).why_not_runnable() == "no Caffe was found"
    assert target.why_not_runnable() == "no GPU was found"
    with pytest.raises(GpuError, match="--device cpu"):
        check(load(simple()), memory="1GiB", caffe=python)


@pytest.mark.gpu
def test_a_real_card_is_measured(gpu_caffe):
    small, large = (check(load(simple(train=batch)), caffe=gpu_caffe) for batch in (2, 202))
    assert (small.outcome, large.outcome) == ("fits", "fits")
    assert 190 * MIB < large.peak_bytes - small.peak_bytes < 450 * MIB


@pytest.mark.gpu
def test_a_real_card_runs_out_in_validation(gpu_caffe):
    tiles = "".join(
        f'layer {{ name: "t{n}" type: "Tile" bottom: "data" top: "t{n}" include {{ phase: TEST }} '
        f'tile_param {{ tiles: 512 }} }} layer {{ name: "s{n}" type: "Silence" bottom: "t{n}" '
        "include { phase: TEST } }"
        for n in range(find_target(None).memory_bytes // (1024 * MIB) + 1)
    )
    trial = check(load(simple(layers=tiles)), caffe=gpu_caffe)
    assert (trial.outcome, trial.phase, trial.survived) == ("out_of_memory", "test", False)
