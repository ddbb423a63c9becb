"""Test-runs with mocks of the forks, and on a pretended Jetson."""

from collections import namedtuple
from dataclasses import replace

import psutil
import pytest

from protofit import check, check_command, estimate, fit
from protofit.files import load
from protofit.machine import cards
from protofit.run.log import RunLog
from protofit.sizes import MIB
from tests.run.forks import events, fork  # noqa: F401
from tests.run.models import codes, simple
from tests.support import SAMPLES, find_target, write

# ruff: noqa: F811

DEPLOY = 'input: "x" input_shape { dim: 1 dim: 4 } layer { type: "ReLU" bottom: "x" top: "y" }'


@pytest.mark.parametrize("name", ["nvcaffe-0.16", "nvcaffe-0.17"])
def test_a_test_before_the_step_proves_nothing(fork, name):
    trial = check(simple(), caffe=fork(name, (100, 5000, 100)))
    assert (trial.outcome, trial.phase, events()[-1]) == ("out_of_memory", "train", "test at 0")


@pytest.mark.parametrize(
    "how", [{}, {"mark": "AllocateFindExWorkspace"}, {"python": True}], ids=["log", "library", "py"]
)
def test_it_goes_on_until_the_workspace_is_taken(fork, how):
    trial = check(simple(), caffe=fork("nvcaffe-0.17", **how))
    assert (trial.outcome, trial.peak_bytes, events()[-1]) == ("fits", 2400 * MIB, "test at 3")
    assert codes(trial.warnings) == ["takes_free_memory"]
    assert events().count("test at 0") == (1 if how else 2)


def test_a_workspace_that_leaves_no_room_for_the_test_is_caught(fork):
    trial = check(simple(), caffe=fork("nvcaffe-0.15", (100, 200, 500)))
    assert (trial.outcome, trial.phase, trial.survived) == ("out_of_memory", "test", False)


@pytest.mark.parametrize(("memory", "outcome"), [("1GiB", "fits"), ("400MiB", "out_of_memory")])
def test_taking_what_is_free_is_not_held_against_the_budget(fork, memory, outcome):
    trial = check(simple(), memory=memory, caffe=fork("nvcaffe-0.15", mark="FindExWorkspace"))
    assert (trial.outcome, trial.peak_bytes) == (outcome, 400 * MIB)
    assert "went up to 3915 MiB" in trial.warnings[-1].message


@pytest.mark.parametrize("name", ["nvcaffe-0.16", "nvcaffe-0.17"])
@pytest.mark.parametrize(("test_mib", "outcome"), [(300, "fits"), (5000, "out_of_memory")])
def test_inference_on_nvcaffe(fork, name, test_mib, outcome):
    trial = check(write("d.prototxt", DEPLOY), timeout=30, caffe=fork(name, (100, 0, test_mib)))
    assert trial.outcome == outcome
    assert trial.peak_bytes == 400 * MIB if trial.survived else trial.phase == "test"


@pytest.mark.parametrize("shape", ["input_shape { dim: 1 dim: 4 }", "input_dim: [1, 1, 2, 2]"])
def test_real_caffe_accepts_the_inference_that_nvcaffe_is_given(caffe_binary, shape):
    model = load(write("d.prototxt", DEPLOY.replace("input_shape { dim: 1 dim: 4 }", shape)))
    model = replace(model, fork="NVIDIA/caffe")
    assert check(model, device="cpu", caffe=caffe_binary).outcome == "fits"


@pytest.mark.parametrize("name", ["ssd", "segnet", "tsn", "fast-rcnn", "deeplab"])
def test_the_other_forks_train_and_then_test(fork, name):
    solver = simple(eval_type='"detection"' if name == "ssd" else None)
    trial = check(solver, caffe=fork(name))
    assert (trial.outcome, trial.peak_bytes, events()[1:]) == ("fits", 400 * MIB, ["test at 1"])


def test_nvcaffe_scores_detections_before_it_trains(fork):
    solver = simple(eval_type='"detection"')
    assert check(solver, caffe=fork("nvcaffe-0.17", mark="AllocateFindExWorkspace")).survived


def test_deeplab_refuses_an_iter_size_as_it_would_in_the_real_run(fork):
    trial = check(simple(iter_size=2), caffe=fork("deeplab"))
    assert trial.outcome == "error" and "iter_size" in trial.message


@pytest.mark.parametrize(
    ("name", "tests", "mib"),
    [("segnet", None, 300), ("segnet", "run", 400), ("nvcaffe-0.16", None, 2400)],
)
def test_a_test_net_that_never_runs_is_left_idle(fork, name, tests, mib):
    trial = check(simple(test_interval=10**7), tests=tests, caffe=fork(name))
    assert trial.peak_bytes == mib * MIB
    assert ("test_net_not_run" in codes(trial.warnings)) == (mib == 300)


def test_real_caffe_leaves_it_idle_too(caffe_binary):
    tile = """layer { name: "t" type: "Tile" bottom: "data" top: "t" include { phase: TEST }
                      tile_param { tiles: 75 } } layer { type: "Silence" bottom: "t"
                      include { phase: TEST } }"""
    how = {"device": "cpu", "memory": "80MiB", "caffe": caffe_binary}
    solver = simple(layers=tile, test_interval=10**7)
    assert check(solver, **how).outcome == "fits"
    assert check(solver, tests="run", **how).outcome == "out_of_memory"


def test_an_end_without_a_test_is_no_pass(machine):
    machine.add_card()
    write("caffe", "#!/bin/sh\necho Solver scaffolding done.\necho Optimization Done.").chmod(0o755)
    trial = check(simple(), caffe="./caffe")
    assert trial.outcome == "error" and "nothing is proven" in trial.message


def test_a_command_is_seen_training_on_nvcaffe(fork):
    words = [fork("nvcaffe-0.17"), "train", f"-solver={simple(display=1, max_iter=100)}"]
    trial = check_command(words)
    assert (trial.outcome, codes(trial.warnings)) == ("fits", ["takes_free_memory"])


def test_the_scores_of_an_initial_test_are_not_kept():
    log = RunLog()
    for line in (
        "Iteration 0, Testing net (#0)",
        "    Test net output #0: accuracy = 0.1",
        "[MultiGPU] Initial Test completed",
    ):
        log.read(line)
    assert not log.scores
    log.read("Iteration 8, Testing net (#0)")
    log.read("Test net output mAP #0: detection_eval = 0.7")
    assert [vars(score) for score in log.scores[0]] == [
        {"test_net": 0, "iteration": 8, "name": "detection_eval", "value": 0.7}
    ]


@pytest.fixture
def jetson(monkeypatch):
    """A machine of 4000 MiB. Caffe's script writes what it holds in memory and in swap."""
    usage, state = namedtuple("usage", "total available used"), write("held", "0 0\n")

    def held(place):
        return int(state.read_text().splitlines()[-1].split()[place]) * MIB

    monkeypatch.setattr(cards, "_JETSON_MARK", write("nv_tegra_release", "R32"))
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: usage(4000 * MIB, 3000 * MIB - held(0), 0)
    )
    monkeypatch.setattr(psutil, "swap_memory", lambda: usage(0, 0, held(1)))

    def caffe(script):
        write("caffe", f"#!/bin/sh\necho Solver scaffolding done.\n{script}").chmod(0o755)
        return "./caffe"

    return caffe


def test_on_a_jetson_the_peak_has_the_host_and_the_swap(jetson):
    caffe = jetson("echo 2000 900 >> held; echo 'Iteration 1, Testing net (#1)'; sleep 60")
    assert find_target(None, caffe=caffe).card.shares_host_memory
    trial = check(simple(), caffe=caffe)
    assert (trial.outcome, trial.peak_bytes, trial.survived) == ("out_of_memory", 2900 * MIB, True)
    assert "one memory" in trial.warnings[-1].message


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("echo 'F0102 03:04:05.6 1 a.hpp:1] host allocation of size 9 failed'", "out_of_memory"),
        ("echo 2990 0 >> held; sleep 0.5; kill -9 $$", "out_of_memory"),
        ("kill -9 $$", "error"),
    ],
)
def test_on_a_jetson_the_hosts_memory_is_the_cards(jetson, ending, outcome):
    assert check(simple(), caffe=jetson(ending)).outcome == outcome


def test_on_a_jetson_the_hosts_need_counts_against_the_budget(jetson):
    model = load(SAMPLES / "caffenet/solver.prototxt")
    need = estimate(model)
    assert round(need.overhead_parts["host"] / MIB) == 1652
    on_the_gpu = need.total_bytes - need.host_bytes

    budget = on_the_gpu + 100 * MIB  # Enough for the model as it is on a card of its own.
    plan = fit(model, memory=budget, headroom="0%", verify=False)
    assert plan.before.total_bytes == need.total_bytes
    assert plan.fits and plan.settings.batch_size < 256
    assert plan.after.overhead_parts["host"] == plan.after.host_bytes > 1000 * MIB
    assert plan.after.total_bytes <= budget
