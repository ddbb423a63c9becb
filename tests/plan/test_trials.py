"""`fit` with its test-runs: real Caffe, under a real cap on the CPU."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import protofit
from protofit.memory import estimate
from protofit.sizes import MIB
from tests import nets
from tests.nets import codes, layer, shape
from tests.support import SAMPLES, cli, write

HOARDER = """
    import caffe, numpy

    class Hoarder(caffe.Layer):
        def setup(self, bottom, top):
            open("runs", "a").write("%d\\n" % bottom[0].num)
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].data.shape)
        def forward(self, bottom, top):
            self.hoard = numpy.ones((FIXED + EACH * bottom[0].num) << 20, "uint8")
            top[0].data[...] = bottom[0].data
        def backward(self, top, propagate_down, bottom):
            pass
"""


def hoarding(each, fixed=0):
    write("hoarder.py", HOARDER.replace("EACH", str(each)).replace("FIXED", str(fixed)))
    data = layer(
        "DummyData",
        "data",
        settings=f"dummy_data_param {{ {shape(64, 4)} {shape(64)} }}",
        tops="data label",
    )
    hoarder = layer(
        "Python", "hoarder", "data", 'python_param { module: "hoarder" layer: "Hoarder" }'
    )
    return protofit.load(
        nets.solver(data + hoarder + nets.dense("score", "hoarder") + nets.softmax_loss())
    )


@pytest.fixture
def on_cpu(caffe_python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    return {"device": "cpu", "caffe": caffe_python, "headroom": 0}


def test_a_model_that_dies_is_fitted_in_one_run_and_then_learns(caffe_python, caffe_binary):
    shutil.copytree(SAMPLES / "tiny", "sample_models/tiny", ignore=shutil.ignore_patterns("data"))
    subprocess.run([sys.executable, "sample_models/tiny/make_data.py"], check=True)
    solver, options = (
        "sample_models/tiny/solver.prototxt",
        ["--device", "cpu", "--memory", "48MiB", "--caffe", caffe_python],
    )
    died = cli("check", solver, *options, "--json")
    assert (died.status, died.json["outcome"]) == (1, "out_of_memory")

    fitted = cli("fit", solver, *options, "-o", "fitted", "--json")
    assert (fitted.status, fitted.json["fits"], fitted.json["verified"], fitted.json["trials"]) == (
        0,
        True,
        "cpu",
        1,
    )
    assert fitted.json["settings"]["batch_size"] < 256

    trained = subprocess.run(
        [caffe_binary, "train", "--solver", "fitted/solver.prototxt"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert float(re.findall(r"accuracy = ([\d.]+)", trained.stderr)[-1]) > 0.95
    again = cli("fit", "fitted/solver.prototxt", *options)
    assert "It fits as it is, on the CPU" in again.text
    assert "no proof for a GPU" in again.text


@pytest.mark.parametrize(("each", "fixed", "batch"), [(16, 0, 16), (100, 0, 2), (4, 200, 32)])
def test_a_python_layer_that_no_rule_knows_is_fitted_within_four_runs(each, fixed, batch, on_cpu):
    plan = protofit.fit(hoarding(each, fixed), memory="380MiB", **on_cpu)
    runs = [int(line) for line in Path("runs").read_text().split()]
    assert (plan.fits, plan.verified, plan.settings.batch_size) == (True, "cpu", batch)
    assert 1 < plan.trials <= 4
    assert len(runs) - plan.trials in (1, 2)  # The first ones learn the layer's shapes.
    assert batch in runs[-plan.trials :]
    assert plan.peak_bytes <= 380 * MIB
    assert "trial_failed" in codes(plan)


def test_a_run_that_survives_over_the_budget_does_not_fit(on_cpu):
    plan = protofit.fit(hoarding(3), memory="400MiB", **{**on_cpu, "headroom": "250MiB"})
    assert (plan.settings.batch_size, plan.trials) == (32, 2)


def test_what_no_batch_cures_does_not_fit(on_cpu):
    plan = protofit.fit(hoarding(1, fixed=500), memory="200MiB", **on_cpu)
    assert (plan.fits, plan.verified, plan.changes) == (False, None, ())
    assert plan.trials <= 4
    assert any("even at a batch of 1" in line for line in plan.advice)


def test_a_run_has_the_last_word_over_the_allowance(on_cpu, monkeypatch):
    monkeypatch.setattr(estimate, "_CPU_PROCESS", 1024 * MIB)
    model = protofit.load(nets.classifier())
    assert protofit.fit(model, memory="200MiB", verify=False, **on_cpu).fits is False
    plan = protofit.fit(model, memory="200MiB", **on_cpu)
    assert (plan.fits, plan.changes, plan.trials) == (True, (), 2)


def test_any_other_failure_stops_with_caffes_own_line(caffe_python):
    nets.solver(nets.inputs("data", 8, 3) + layer("Mystery", "odd", "data", "loss_weight: 1"))
    result = cli(
        "fit",
        "solver.prototxt",
        "--device",
        "cpu",
        "--memory",
        "1GiB",
        "--caffe",
        caffe_python,
        "-o",
        "out",
    )
    assert result.status == 3
    assert "Unknown layer type: Mystery" in result.err
    assert not Path("out").exists()


def test_on_a_card_the_budget_is_the_least_free_and_the_run_is_made_there(machine, pretend_caffe):
    machine.add_card(8000).add_card(4000).hold(4242, 2000, "browser", card=1)
    model = protofit.load(SAMPLES / "caffenet/solver.prototxt")
    plan = protofit.fit(model, gpu=[0, 1], profile="pascal", caffe=pretend_caffe(500, 1400, 1500))
    assert plan.budget_bytes == 1800 * MIB
    prefetched = (each.parts.get("prefetch", 0) for net in plan.after.nets for each in net.layers)
    assert plan.peak_bytes == 1500 * MIB + sum(prefetched)  # The data is not here.
    assert (plan.fits, plan.verified, plan.trials) == (True, "gpu", 1)
    assert plan.settings.batch_size * plan.settings.iter_size == 256


def test_a_cpu_only_build_is_no_proof_for_a_gpu(caffe_python):
    plan = protofit.fit(protofit.load(nets.classifier()), memory="2GiB", caffe=caffe_python)
    if plan.verified == "gpu":
        pytest.skip("this Caffe has a GPU to run on")
    assert (plan.fits, plan.verified, plan.trials) == (True, None, 0)
    assert plan.unverified


def test_a_run_that_was_not_measured_counts_as_none(machine, pretend_caffe, monkeypatch):
    machine.add_card(4000)
    unmeasured = protofit.Trial("unmeasured", "gpu", None, None, "no figure", survived=True)
    monkeypatch.setattr("protofit.plan.confirming.run_trial", lambda *_: unmeasured)
    caffe, net = pretend_caffe(1, 1, 1), nets.inputs("data", 2, 3, 64, 64)
    plan = protofit.fit(net + nets.conv("c", "data"), caffe=caffe)
    assert (plan.fits, plan.verified, plan.unverified) == (True, None, "no figure")
    with pytest.raises(protofit.EditError, match=r"cannot tell how much fits.*no figure"):
        protofit.fit(net + layer("Mystery", "odd", "data"), caffe=caffe, max_batch=64)
    shown = cli("fit", nets.classifier(), "--caffe", caffe, "--memory=200MiB")
    assert shown.status == 1 and "This is a prediction" in shown.text
