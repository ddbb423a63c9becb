"""A short run of scripts/fuzz_training.py, and proof that it can fail."""

import importlib
from functools import partial

import pytest

from protofit.edit.sensitivity import Sensitivity
from tests.support import PROJECT


@pytest.fixture
def fuzz(caffe_python, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "scripts")
    script = importlib.import_module("fuzz_training")
    return partial(script.fuzz, str(caffe_python))


def test_no_promise_is_broken_and_most_edits_stay_identical(fuzz):
    kinds, faults = fuzz(30, first_seed=100)
    assert faults == {}
    assert kinds["identical"] > 15
    assert kinds["scored"] > 3


def test_it_finds_other_weights_and_other_scores(fuzz, monkeypatch):
    for method in ("notices", "notices_on_results", "notices_of_loss_edits"):
        monkeypatch.setattr(Sensitivity, method, lambda *_: ())
    found = " ".join(fuzz(12)[1].values())
    assert "the weights differ" in found
    assert "the scores" in found
