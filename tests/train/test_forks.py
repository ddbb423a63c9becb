"""Training with mocks of the forks."""

import shlex
import time
from pathlib import Path

import pytest

from protofit.errors import OptionError
from protofit.files import load
from protofit.run.monitor import Watch
from protofit.tools.train import train
from tests.run.forks import events, fork  # noqa: F401
from tests.run.models import codes, simple, wait_until
from tests.support import cli, write

# ruff: noqa: F811

LONG = {"max_iter": 10**6, "snapshot": 10**5, "test_interval": 10**5}


def interrupted(solver, caffe):
    """The run, and the warnings that came before its first iteration was seen."""
    warned, early = [], []

    def progress(state):
        if state.loss is not None:
            early.extend(warned)
            raise KeyboardInterrupt

    return train(solver, caffe=caffe, progress=progress, notify=warned.append), codes(early)


@pytest.mark.parametrize(
    ("name", "python"), [("nvcaffe-0.16", False), ("nvcaffe-0.17", False), ("nvcaffe-0.17", True)]
)
def test_nvcaffe_is_followed_to_its_end_with_no_further_tests(fork, name, python):
    seen = []
    solver = simple(snapshot=10, display=5)
    run = train(solver, caffe=fork(name, python=python), progress=seen.append)
    assert (run.outcome, run.restarts, run.snapshot.name) == (
        "finished",
        0,
        "snap_iter_20.solverstate",
    )
    assert (seen[-1].loss, [score.value for score in run.scores]) == (0.5, [0.2])
    assert [event for event in events() if "test" in event] == ["test at 0", "test at 20"]


def test_ssds_plateau_is_never_stepped(fork):
    solver = simple(lr_policy='"plateau"', average_loss=10, snapshot=10)
    run = train(solver, caffe=fork("ssd", python=True))
    assert (run.outcome, events().count("smoothed loss forgotten")) == ("finished", 1)
    assert codes(run.warnings) == ["no_snapshot_on_stop"]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("nvcaffe-0.15", {}),
        ("nvcaffe-0.16", {}),
        ("nvcaffe-0.17", {}),
        ("fast-rcnn", {}),
        ("ssd", {"python": True}),
        ("ssd", {"mark": "dense_image_data_param Need a solver definition to train sigint_effect"}),
    ],
)
def test_ctrl_c_takes_a_snapshot(fork, name, how):
    run, _ = interrupted(simple(**LONG), fork(name, **how))
    assert (run.outcome, run.message, codes(run.warnings)) == (
        "stopped",
        "it was stopped, and a snapshot was taken",
        ["stopping"],
    )
    assert run.snapshot.exists()


@pytest.mark.parametrize(
    ("name", "how", "fields"),
    [
        ("segnet", {"mark": "dense_image_data_param"}, {}),
        ("segnet", {"python": True}, {}),
        ("tsn", {}, {"richness": 100}),
        ("deeplab", {"mark": "Need a solver definition to train"}, {}),
        ("fast-rcnn", {"python": True}, {}),
    ],
)
def test_where_it_cannot_that_is_said_first_and_none_is_claimed(fork, name, how, fields):
    run, early = interrupted(simple(**LONG, **fields), fork(name, **how))
    assert early == codes(run.warnings) == ["no_snapshot_on_stop"]
    assert (run.outcome, run.snapshot) == ("stopped", None) and "no snapshot" in run.message


@pytest.mark.parametrize("how", [{}, {"mark": "dense_image_data_param"}])
def test_one_of_the_solvers_own_snapshots_is_not_claimed(fork, how):
    def progress(state):
        if state.loss is not None:
            saved = len(list(Path().glob("*.solverstate")))
            wait_until(lambda: len(list(Path().glob("*.solverstate"))) > saved + 1)
            raise KeyboardInterrupt

    solver = simple(**{**LONG, "snapshot": 1})
    run = train(solver, caffe=fork("segnet", **how), progress=progress)
    assert run.snapshot.exists() and "no snapshot was taken" in run.message


def test_nvcaffe_that_someone_else_interrupts_has_not_finished(machine):
    machine.add_card()
    lines = ["Solver scaffolding done.", " Optimization stopped early.", "Optimization Done in 3s"]
    log = "\n".join(f"I0102 03:04:05.678901  1234 solver.cpp:1] {line}" for line in lines)
    write("caffe", f"#!/bin/sh\necho '{log}'\n").chmod(0o755)
    assert train(simple(), caffe="./caffe").outcome == "stopped"


def test_none_is_claimed_of_an_unknown_caffe_that_takes_none(fork):
    run, _ = interrupted(simple(**LONG), fork("segnet"))
    assert run.snapshot is None and "no snapshot was taken" in run.message


def test_a_tsn_recipe_for_several_cards_is_refused_with_a_cure_that_works(fork):
    caffe, solver = fork("tsn"), simple(device_id="[0, 1, 2, 3]", richness=200, iter_size=2)
    with pytest.raises(OptionError, match="lists 4 cards") as refusal:
        train(solver, caffe=caffe)
    assert not events()
    assert cli(*shlex.split(refusal.value.message.split("`")[3])[1:]).status == 0
    copy = load("one_card/solver.prototxt")
    assert (
        copy.nets[0].layers[0].integer("dummy_data_param.shape.dim") * copy.solver.iter_size == 16
    )
    assert train(copy, caffe=caffe).outcome == "finished"


def test_tsn_takes_one_card(fork, machine):
    machine.add_card()
    with pytest.raises(OptionError, match="uses one card"):
        train(simple(), gpu="0,1", caffe=fork("tsn", mark="AdjustWorkSpaces"))


def test_a_listener_that_fails_does_not_cost_the_work(fork):
    def progress(state):
        if state.loss is not None:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        train(simple(**LONG), caffe=fork("ssd"), progress=progress)
    assert list(Path().glob("snap_iter_*.solverstate"))


def test_a_snapshot_counts_if_nvcaffe_learns_on_until_it_is_stopped(fork, monkeypatch):
    hang_up = Watch.hang_up
    monkeypatch.setattr(Watch, "hang_up", lambda watch: (hang_up(watch), time.sleep(0.5)))
    run, _ = interrupted(simple(**LONG), fork("nvcaffe-0.17"))
    assert run.message == "it was stopped, and a snapshot was taken"
