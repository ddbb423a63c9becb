"""Test-runs with real Caffe, on the CPU."""

import os
from pathlib import Path

import pytest

from protofit import check
from protofit.errors import FileError, OptionError
from protofit.files import load
from protofit.run import run_trial
from protofit.sizes import MIB
from tests.run import models
from tests.run.models import HEAD, codes, hook, simple
from tests.support import find_target, pycaffe, write


def on_cpu(file, caffe, memory="500MiB", loading=None, **options):
    model = load(file, **(loading or {}))
    return check(model, device="cpu", caffe=caffe, memory=memory, **options)


def test_the_peak_is_what_the_run_adds_to_an_idle_caffe(any_caffe):
    trial = on_cpu(simple(train=60, test=40), any_caffe)
    assert (trial.outcome, trial.device, trial.phase) == ("fits", "cpu", None)
    assert trial.survived
    assert 100 * MIB < trial.peak_bytes < 130 * MIB


def test_the_python_of_a_binary_does_not_count_against_the_model(any_caffe):
    assert on_cpu(simple(layers=hook("1")), any_caffe).peak_bytes < 25 * MIB


def test_running_out_in_validation_alone_is_caught(any_caffe):
    trial = on_cpu(models.solver(hungry_test_net()), any_caffe, "80MiB")
    assert (trial.outcome, trial.phase) == ("out_of_memory", "test")


def hungry_test_net():
    """Little until the test net runs, which tiles each sample 150 times."""
    tile = """layer { name: "tile" type: "Tile" bottom: "data" top: "tiled" include { phase: TEST }
                      tile_param { tiles: 150 } }
              layer { name: "drop" type: "Silence" bottom: "tiled" include { phase: TEST } }"""
    return models.dummy_data(1, "TRAIN") + models.dummy_data(1, "TEST") + tile + HEAD


def test_the_cap_makes_caffes_own_allocation_fail(caffe_python):
    trial = on_cpu(simple(train=200), caffe_python, "100MiB")
    assert (trial.outcome, trial.phase) == ("out_of_memory", "setup")
    assert "host allocation of size 209715200 failed" in trial.message


def test_a_python_layer_that_runs_out_in_training(caffe_python):
    trial = on_cpu(simple(layers=hook("np.ones(50_000_000)")), caffe_python, "100MiB")
    assert (trial.outcome, trial.phase) == ("out_of_memory", "train")
    assert "MemoryError" in trial.message


def test_surviving_over_the_budget_does_not_fit_and_a_brief_peak_counts(any_caffe):
    file = simple(layers=hook("np.ones(100 << 20, 'u1')"))
    trial = on_cpu(file, any_caffe, "400MiB", headroom="320MiB")
    assert (trial.outcome, trial.survived) == ("out_of_memory", True)
    assert trial.peak_bytes > 100 * MIB
    assert "over the budget of 80 MiB" in trial.message


def test_one_step_and_one_pass_of_every_test_net(any_caffe):
    staged = hook("open('passes', 'a').write('B')", "TEST stage: 'b'").replace('"hook" t', '"b" t')
    layers = hook("open('passes', 'a').write('T')") + hook("open('passes', 'a').write('t')", "TEST")
    file = simple(layers=layers + staged, iter_size=5000, test_iter="[9000, 7000]", max_iter=10**6)
    write(file, file.read_text() + "test_state { stage: 'a' } test_state { stage: 'b' }")
    assert on_cpu(file, any_caffe).outcome == "fits"
    assert Path("passes").read_text() == "TttB"


def test_any_other_failure_is_an_error_with_caffes_line(any_caffe):
    trial = on_cpu(simple(layers='layer { name: "x" type: "Nonesuch" }'), any_caffe)
    assert (trial.outcome, trial.phase) == ("error", "setup")
    assert "Unknown layer type: Nonesuch" in trial.message


def test_a_python_layers_exception_is_an_error(caffe_python):
    trial = on_cpu(simple(layers=hook("raise KeyError('oops')", "TEST")), caffe_python)
    assert (trial.outcome, trial.phase, trial.message) == ("error", "test", "KeyError: 'oops'")


def test_a_forks_field_is_reported_on_its_line(caffe_binary):
    file = simple(layers='\n\nlayer { name: "x" type: "ReLU" hole: 2 }')
    line = Path("net.prototxt").read_text().split("hole")[0].count("\n") + 1
    write("start", f'#!/bin/sh\nexec {caffe_binary} "$@"').chmod(0o755)  # It hides the library.
    message = on_cpu(file, "./start").message
    assert f"NetParameter: {line}:" in message and '"hole"' in message


@pytest.mark.parametrize(("outputs", "outcome"), [(2, "fits"), (3, "error")])
def test_weights_are_loaded(any_caffe, caffe_python, outputs, outcome):
    file = simple(sample="dim: 4")
    pycaffe(caffe_python, "caffe.Net('net.prototxt', caffe.TRAIN).save('w.caffemodel')")
    net = Path("net.prototxt")
    write(net, net.read_text().replace("num_output: 2", f"num_output: {outputs}"))
    trial = on_cpu(file, any_caffe, weights="w.caffemodel")
    assert trial.outcome == outcome
    assert ("shape mismatch" in trial.message) == (outcome == "error")


@pytest.mark.parametrize(("kind", "kib"), [("binary", 24), ("python", 36)])
def test_a_disk_with_room_for_the_files_but_not_the_log_is_named(request, kind, kib):
    caffe, there = request.getfixturevalue(f"caffe_{kind}"), 'TMPDIR="$PWD/small"'
    status, result = models.with_a_small_disk("check", simple(sample="dim: 4"), caffe, there, kib)
    assert status == 2 and "small is full, so Caffe cannot write its log" in result["error"]


def test_a_disk_that_fills_during_the_run_is_named(caffe_python):
    fill = "subprocess.call('cat /dev/zero > small/filler; yes | head -c 9999 >&2', shell=True)"
    file = simple(sample="dim: 4", layers=hook(fill))
    status, result = models.with_a_small_disk("check", file, caffe_python, 'TMPDIR="$PWD/small"')
    assert status == 2 and "small is full" in result["error"]


def test_bad_options_are_refused(caffe_binary):
    with pytest.raises(FileError, match=r"--weights names gone\.caffemodel"):
        on_cpu(simple(), caffe_binary, weights="gone.caffemodel")
    with pytest.raises(OptionError, match="timeout"):
        on_cpu(simple(), caffe_binary, timeout=float("inf"))


def test_the_model_in_memory_runs_with_its_placeholders_filled(caffe_binary):
    model = load(simple(train="${BATCH}"), define={"BATCH": 50})
    Path("net.prototxt").unlink()
    shown = []
    target = find_target(model, device="cpu", caffe=caffe_binary, progress=shown.append)
    trial = run_trial(model, target)
    assert trial.outcome == "fits" and trial.peak_bytes > 50 * MIB
    assert shown[0].startswith("test-run on the CPU: ")


def test_a_net_inside_the_solver(caffe_binary):
    net = models.dummy_data(30, "TRAIN") + models.dummy_data(20, "TEST") + HEAD
    file = write(
        "s.prototxt", f"lr_policy: 'fixed' test_iter: 9 test_interval: 9 net_param {{{net}}}"
    )
    assert on_cpu(file, caffe_binary).peak_bytes > 50 * MIB


def test_a_training_net_alone_runs_with_the_costliest_solver(caffe_python):
    """Its weights take 20 MiB, and Adam keeps one more copy than SGD."""
    net = models.dummy_data(1, "TRAIN") + HEAD.replace("num_output: 2", "num_output: 20")
    sgd = on_cpu(models.solver(net, test_iter=None), caffe_python).peak_bytes
    assert on_cpu("net.prototxt", caffe_python).peak_bytes - sgd > 15 * MIB


def test_a_training_net_alone_with_its_stage(caffe_binary):
    staged = models.dummy_data(30, "TRAIN stage: 'big'") + models.dummy_data(20, "TEST")
    trial = on_cpu(write("net.prototxt", staged + HEAD), caffe_binary, loading={"stage": "big"})
    assert trial.outcome == "fits" and trial.peak_bytes > 50 * MIB


@pytest.mark.parametrize(
    "layer",
    [
        'layer { name: "r" type: "ReLU" bottom: "x" top: "y" }',
        'layers { type: RELU bottom: "x" top: "y" }',
    ],
)
def test_a_deploy_net_runs_forward_without_logging_its_outputs(any_caffe, layer):
    file = write("deploy.prototxt", f'input: "x" input_shape {{ dim: 20 {models.SAMPLE} }} {layer}')
    trial = on_cpu(file, any_caffe)
    assert trial.outcome == "fits"
    assert 19 * MIB < trial.peak_bytes < 55 * MIB


@pytest.mark.parametrize("place", ["beside the net", "relative PYTHONPATH"])
def test_python_layers_import_from_another_root(any_caffe, place, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "layers", prepend=os.pathsep)
    folder = "project/nets" if place == "beside the net" else "layers"
    write(
        "project/nets/net.prototxt", models.dummy_data(1, "TRAIN") + hook("1", folder=folder) + HEAD
    )
    file = write("project/nets/solver.prototxt", 'net: "nets/net.prototxt" lr_policy: "fixed"')
    assert on_cpu(file, any_caffe).outcome == "fits"


def test_absent_data_is_stood_in_for_and_its_prefetch_allowed_for(caffe_python):
    net = models.stored_data("train_db", 20) + models.stored_data("test_db", 10, "TEST") + HEAD
    file = models.solver(net)
    stood_in = on_cpu(file, caffe_python, loading={"data_shape": "1,512,512"})
    assert (stood_in.outcome, codes(stood_in.warnings)) == ("fits", ["stand_in_data"])
    assert "train_db is not here" in stood_in.warnings[0].message
    assert "90 MiB for the batches" in stood_in.warnings[0].message
    models.make_lmdb("train_db", 512)
    models.make_lmdb("test_db", 512)
    real = on_cpu(file, caffe_python)
    assert not real.warnings
    assert real.peak_bytes == pytest.approx(stood_in.peak_bytes, abs=25 * MIB)


@pytest.mark.parametrize(
    "data",
    [
        'layer { type: "ImageData" top: "data" top: "label" image_data_param { source: "list" } }',
        'layer { type: "MemoryData" top: "data" top: "label" memory_data_param '
        "{ batch_size: 2 channels: 3 height: 8 width: 8 } }",
        'layer { type: "Data" top: "data" top: "label" data_param { batch_size: 2 } }',
        'layers { type: DATA top: "data" top: "label" data_param { source: "db" batch_size: 2 } }',
    ],
)
def test_other_data_layers_are_stood_in_for(caffe_binary, data):
    write("list", "gone.png 1\n")
    head = 'layers { type: SILENCE bottom: "data" }' if "layers" in data else HEAD
    file = models.solver(data + head)
    trial = on_cpu(file, caffe_binary, loading={"data_shape": "3,8,8"})
    assert (trial.outcome, codes(trial.warnings)) == ("fits", ["stand_in_data"])


def test_absent_data_of_unknown_shape_asks_for_it(caffe_binary):
    file = models.solver(models.stored_data("train_db") + HEAD, test_iter=None)
    with pytest.raises(FileError, match=r"train_db is not here.*--data-shape"):
        on_cpu(file, caffe_binary)
