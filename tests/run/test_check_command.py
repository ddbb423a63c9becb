"""`protofit check`, for a file and for the user's own command."""

import os
import sys
from pathlib import Path

import pytest

from protofit import check, check_command, fit, load
from protofit.sizes import MIB
from tests.run.models import codes, hook, simple, wait_until
from tests.support import cli, pycaffe, write


@pytest.mark.parametrize(
    ("model", "status", "outcome", "text"),
    [
        ({}, 0, "fits", "A run on the CPU is no proof for a GPU"),
        ({"train": 300}, 1, "out_of_memory", "Out of memory"),
        ({"layers": 'layer { type: "Nonesuch" }'}, 3, "error", "Failed during set-up, on the CPU"),
    ],
)
def test_outcomes(caffe_binary, model, status, outcome, text):
    words = ["check", simple(**model), "--device=cpu", "--memory=100MiB", "--caffe", caffe_binary]
    result = cli(*words, "--json")
    assert (result.status, result.json["outcome"], result.json["device"]) == (
        status,
        outcome,
        "cpu",
    )
    assert {"peak_bytes", "phase", "message", "warnings"} <= set(result.json)
    assert text in cli(*words).text


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["solver.prototxt", "--caffe", "gone"], "--caffe names 'gone'"),
        (["--device=cpu", "--"], "a command must follow"),
        (["solver.prototxt", "--", "true"], "unexpected extra argument"),
        (["--device=cpu", "--", "no-such-program"], "cannot start no-such-program"),
    ],
)
def test_bad_input(words, text):
    simple()
    result = cli("check", *words)
    assert result.status == 2 and text in result.text


def test_a_script_that_runs_out(caffe_python):
    layers = hook("np.ones(300 << 20, 'u1'); time.sleep(600)")
    script = f"import caffe; caffe.get_solver('{simple(layers=layers, solver_mode='CPU')}').step(9)"
    options = ["--device=cpu", "--memory=100MiB", "--caffe", caffe_python, "--json"]
    result = cli("check", *options, "--", caffe_python, "-c", script)
    assert (result.status, result.json["outcome"]) == (1, "out_of_memory")


def test_a_command_that_is_training_when_the_time_is_up_fits(caffe_binary, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".", prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(caffe_binary.parent), prepend=os.pathsep)
    started = hook("n > 1 and open('new', 'w').write(str(os.getpid())) and os.rename('new', 'pid')")
    file = simple(train=50, layers=started, solver_mode="CPU", max_iter=10**9, display=1)
    trial = check_command(
        [caffe_binary, "train", "-solver", file],
        device="cpu",
        caffe=caffe_binary,
        timeout=0.2,
        progress=lambda _text: wait_until(Path("pid").exists),
    )
    assert (trial.outcome, codes(trial.warnings)) == ("fits", ["stopped"])
    assert "before it ran a test net" in trial.warnings[0].message
    assert 50 * MIB < trial.peak_bytes < 150 * MIB
    assert not list(Path().glob("snap*"))


@pytest.mark.parametrize(
    ("script", "timeout", "outcome", "text"),
    [
        ("pass", 100, "fits", "it peaked"),
        ("import time; time.sleep(600)", 0.2, "timeout", "no finished iteration"),
        ("raise SystemExit('no roidb')", 100, "error", "status 1; its last line was: no roidb"),
    ],
)
def test_other_ends_of_a_command(script, timeout, outcome, text):
    trial = check_command([sys.executable, "-c", script], device="cpu", timeout=timeout)
    assert trial.outcome == outcome and text in trial.message


def test_a_silent_command_that_takes_time_but_no_memory_is_not_measured(monkeypatch):
    monkeypatch.setattr("protofit.run.trial._AT_ONCE", 0.1)
    assert check_command(["sleep", "0.3"], device="cpu").outcome == "unmeasured"


def test_a_death_behind_tee_is_seen(caffe_binary):
    file = simple(layers='layer { type: "Nonesuch" }', solver_mode="CPU")
    script = f"{caffe_binary} train -solver {file} 2>&1 | tee log"
    trial = check_command(["sh", "-c", script], device="cpu", caffe=caffe_binary)
    assert trial.outcome == "error" and "Nonesuch" in trial.message


def test_what_the_real_run_would_refuse_does_not_pass(caffe_binary):
    how = ["--device=cpu", "--caffe", caffe_binary]
    assert "test_interval" in cli("check", simple(test_interval=None), *how).out
    file = Path(simple())
    file.write_bytes(file.read_text().encode("utf-8-sig"))
    assert cli("check", file, *how).status == 3


STAND_IN = """input: "x" input_dim: [1, 3, 1, 1]
layer { name: "c" type: "Convolution" bottom: "x" top: "c"
        convolution_param { num_output: 32 kernel_size: 3 pad: 1 } }
"""
RESIZED_BY_SCRIPT = """input: "data" input_shape { dim: [1, 3, 224, 224] }
input: "rois" input_shape { dim: [1, 5] }
layer { name: "r" type: "ReLU" bottom: "data" top: "r" }
"""


@pytest.mark.parametrize(
    ("net", "why"), [(STAND_IN, "only a stand-in"), (RESIZED_BY_SCRIPT, "its own script")]
)
def test_a_run_at_a_size_that_is_never_used_says_so(caffe_binary, net, why):
    how = {"device": "cpu", "caffe": caffe_binary}
    trial = check(write("d.prototxt", net), **how)
    assert trial.message.endswith("but not at its real size")
    assert trial.warnings[0].code == "not_real_size" and why in trial.warnings[0].message
    text = cli("check", "d.prototxt", "--device=cpu", "--caffe", caffe_binary).text
    assert text.startswith("It is not known whether it fits") and "--data-shape" in text


@pytest.mark.parametrize(
    "inputs",
    [
        'input: "x" input_dim: [1, 3, 1, 1]',
        'layer { type: "Input" top: "x" input_param { shape { dim: [1, 3, 20, 20] } } }',
    ],
)
def test_an_input_runs_at_the_size_that_is_given(caffe_binary, inputs):
    file = write("d.prototxt", inputs + STAND_IN[STAND_IN.index("\n") :])
    model = load(file, data_shape="3,500,500")
    trial = check(model, device="cpu", caffe=caffe_binary)
    assert (trial.outcome, trial.warnings) == ("fits", ())
    assert trial.peak_bytes > 4 * (32 + 27) * 500 * 500 * 0.9  # The output and the columns.
    assert fit(model, device="cpu", caffe=caffe_binary).peak_bytes > 50 * MIB


def test_a_size_that_cannot_be_written_confirms_nothing(caffe_binary):
    net = 'layer { type: "Input" top: "x" top: "y" input_param { shape { dim: [1, 3, 20, 20] } } }'
    model = load(write("d.prototxt", net + STAND_IN[STAND_IN.index("\n") :]), data_shape="3,99,99")
    how = {"device": "cpu", "caffe": caffe_binary}
    assert codes(check(model, **how).warnings) == ["not_real_size"]
    assert fit(model, **how).trials == 0


def test_a_given_size_runs_with_the_edits_that_it_needs(caffe_python):
    net = """input: "x" input_shape { dim: [1, 3, 32, 32] }
    layer { name: "p" type: "Pooling" bottom: "x" top: "p"
            pooling_param { pool: AVE kernel_size: 32 } }
    layer { name: "f" type: "InnerProduct" bottom: "p" top: "f"
            inner_product_param { num_output: 2 } }"""
    model = load(write("d.prototxt", net), data_shape="3,64,48")
    pycaffe(caffe_python, "caffe.Net('d.prototxt', caffe.TEST).save('w')")
    trial = check(model, weights="w", device="cpu", caffe=caffe_python)
    assert trial.outcome == "fits" and "size_needs_edits" in codes(trial.warnings)
