"""With real Caffe: a run is only finished if its last snapshot is whole and its loss is sound."""

from collections import deque
from pathlib import Path

import pytest

from protofit.run.log import RunLog
from protofit.tools.train import train
from protofit.tools.train.progress import Divergence
from tests.run.models import HEAD, codes, hook, simple, solver, with_a_small_disk
from tests.support import cli, write

TINY = "dim: 4"
NOISE = """layer { name: "data" type: "DummyData" top: "data" top: "label"
    dummy_data_param { data_filler { type: "gaussian" } data_filler { }
                       shape { dim: 64 dim: 4 } shape { dim: 64 } } }"""


def spoiled(when):
    """A second loss that is NaN in those passes. Nothing learns from it."""
    write(
        "spoil.py",
        f"""
        import caffe

        class Spoil(caffe.Layer):
            def setup(self, bottom, top): self.n = 0
            def reshape(self, bottom, top): top[0].reshape()
            def backward(self, top, propagates, bottom): pass
            def forward(self, bottom, top):
                top[0].data[...] = float("nan") if {when} else 1
                self.n += 1
        """,
    )
    return """layer { name: "spoil" type: "Python" bottom: "data" top: "spoil" loss_weight: 1
        include { phase: TRAIN } python_param { module: "spoil" layer: "Spoil" } }"""


@pytest.mark.parametrize(
    "fields",
    [{"max_iter": 10**7, "snapshot": 10**7}, {"max_iter": 7}, {"max_iter": 7, "display": 100}],
    ids=["long", "short", "never displayed"],
)
def test_a_rate_that_is_far_too_high(any_caffe, fields):
    file = solver(NOISE + HEAD, base_lr="1e30", weight_decay=0.1, **fields)
    result = cli("train", file, "--device=cpu", "--caffe", any_caffe)
    assert result.status == 3 and "diverged" in result.text and "To go on" not in result.text


def test_the_last_snapshot_from_before_is_named(caffe_binary):
    file = simple(sample=TINY, layers=spoiled("self.n >= 12"), display=1, snapshot=5, max_iter=30)
    run = train(file, device="cpu", caffe=caffe_binary)
    assert (run.outcome, codes(run.warnings)) == ("error", ["diverged"])
    assert run.snapshot.name == "snap_iter_10.solverstate"
    assert "iteration 12" in run.message and "from before is snap_iter_10" in run.message


def test_one_bad_batch_stops_nothing(any_caffe):
    """Though the binary displays NaN from then on."""
    file = simple(sample=TINY, layers=spoiled("self.n == 3"), display=1)
    assert train(file, device="cpu", caffe=any_caffe).outcome == "finished"


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_latest_skips_a_snapshot_of_diverged_weights(caffe_binary, form):
    file = solver(NOISE + HEAD, base_lr="1e30", weight_decay=0.1, max_iter=7, snapshot_format=form)
    assert train(file, device="cpu", caffe=caffe_binary).outcome == "error"
    result = cli("train", file, "--device=cpu", "--caffe", caffe_binary, "--snapshot", "latest")
    assert result.status == 2 and "after the training diverged" in result.text


@pytest.mark.parametrize(
    ("total", "part", "is_lasting"),
    [
        ("87.3365", None, True),
        ("139.738", "87.3366", True),
        ("inf", None, True),
        ("87.4", None, False),
    ],
)
def test_the_loss_that_a_gpu_shows_for_nan(total, part, is_lasting):
    log, divergence = RunLog(), Divergence(0, deque().append)
    for iteration in range(5):
        log.read(f"Iteration {iteration}, loss = {total}")
        if part:
            log.read(f"    Train net output #0: loss1 = {part} (* 0.3 = 26.201 loss)")
    divergence.read(log.displays, is_complete=True)
    assert divergence.is_lasting == is_lasting


FILL = "n == 3 and subprocess.call('cat /dev/zero > small/filler 2> /dev/null', shell=True)"


def test_a_full_disk_under_the_snapshots_is_an_error(caffe_binary):
    file = simple(sample=TINY, layers=hook(FILL), snapshot_prefix='"small/snap"')
    status, result = with_a_small_disk("train", file, caffe_binary)
    assert (status, result["snapshot"]) == (3, None) and "small is full" in result["message"]


def test_a_full_temporary_folder_does_not_hide_the_end(any_caffe):
    file = simple(sample=TINY, layers=hook(FILL), snapshot=50, display=1, max_iter=100)
    status, result = with_a_small_disk("train", file, any_caffe, before='TMPDIR="$PWD/small"')
    (warning,) = result["warnings"]
    assert (status, result["restarts"], warning["code"]) == (0, 0, "log_lost")
    assert "small is full" in warning["message"]
    assert Path(result["snapshot"]).name == "snap_iter_100.solverstate"
