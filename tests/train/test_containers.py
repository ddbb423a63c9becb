"""Training with real Caffe behind scripts that behave as `docker run` does."""

import signal
from pathlib import Path

import pytest

from protofit.tools.train import train
from tests.run import models
from tests.run.models import codes, hook, simple, wait_until
from tests.run.test_containers import behind  # noqa: F401
from tests.support import pycaffe

# ruff: noqa: F811

TINY = "dim: 4"
DIE_ONCE = "n == 13 and first_time('killed') and os.kill(os.getpid(), 9)"


@pytest.mark.parametrize("wrapper", ["plain-shell", "not-a-child"])
def test_after_a_kill_it_resumes_with_the_same_batch(behind, wrapper):
    file = simple(sample=TINY, layers=hook(DIE_ONCE), snapshot=5)
    run = train(file, device="cpu", caffe=behind(wrapper))
    assert (run.outcome, run.solver, codes(run.warnings)) == (
        "finished",
        file,
        ["crashed", "resumed"],
    )
    assert "iteration 10" in run.warnings[1].message and not list(Path().glob(".protofit-*"))


def test_a_caffe_that_sees_only_the_project(behind, any_caffe, caffe_python, tmp_path_factory):
    file, weights = simple(sample=TINY), tmp_path_factory.mktemp("outside") / "w.caffemodel"
    pycaffe(caffe_python, f"caffe.Net('net.prototxt', caffe.TEST).save('{weights}')")
    how = {"device": "cpu", "caffe": behind("only-this-folder", any_caffe)}
    assert train(file, weights=weights, **how).outcome == "finished"
    longer = train(simple(sample=TINY, max_iter=30), snapshot="latest", **how)
    assert (longer.outcome, longer.snapshot.name) == ("finished", "snap_iter_30.solverstate")
    assert not list(Path().glob(".protofit-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
@pytest.mark.parametrize("wrapper", ["plain-shell", "not-a-child"])
def test_caffe_saves_and_ends_with_protofit(behind, wrapper, number):
    layers = hook("n == 3 and open('pid', 'w').write(str(os.getpid())); time.sleep(0.01)")
    file = simple(sample=TINY, layers=layers, max_iter=10**6, snapshot_after_train="false")
    with models.start("train", file, "--device=cpu", "--caffe", behind(wrapper)) as protofit:
        wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        protofit.send_signal(number)
        out, _ = protofit.communicate()
    wait_until(lambda: models.is_gone(int(Path("pid").read_text())))
    assert len(list(Path().glob("snap_iter_*.solverstate"))) == 1
    assert (b"a snapshot was taken" in out) == (number == signal.SIGINT)
