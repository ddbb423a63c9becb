"""The API is hard to misuse: it takes what the command line takes, and its results can be kept."""

import copy
import dataclasses
import inspect
import pickle
import sys
from pathlib import Path
from typing import Mapping

import numpy as np
import pytest

import protofit
from tests.nets import classifier, codes, message
from tests.run.models import simple
from tests.support import cli

WRONG = [object(), [object()], {"a": None}, b"\xff\0", -1.5, "?\0"]
NO_RUN = {"device": "cpu", "caffe": "./caffe"}
CALLS = {
    protofit.estimate: {},
    protofit.set: {},
    protofit.fit: {"memory": "2GiB"},
    protofit.plot: {"path": "memory.svg"},
    protofit.check: NO_RUN,
    protofit.run_training: NO_RUN,
    protofit.check_command: {"command": [sys.executable, "-S", "-c", ""], "device": "cpu"},
}


@pytest.fixture
def solver():
    Path("caffe").write_text("#!/bin/sh\n# Solver scaffolding done\n")
    Path("caffe").chmod(0o755)
    return simple(sample="dim: 4")


def call(function, solver, **changed):
    first = {} if function is protofit.check_command else {"model": solver}
    return function(**{**first, **CALLS[function], **changed})


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_a_wrong_type_raises_protofits_own_error(function, solver):
    for name in inspect.signature(function).parameters:
        for wrong in WRONG:
            with pytest.raises(protofit.ProtofitError) as caught:
                call(function, solver, **{name: wrong})
            assert name == "model" or isinstance(caught.value, protofit.OptionError), (name, wrong)


@pytest.mark.parametrize("function", [protofit.estimate, protofit.set, protofit.fit])
def test_none_means_not_given(function, solver):
    optional = set(inspect.signature(function).parameters) - {"model", *CALLS[function]}
    with_none, without = call(function, solver, **dict.fromkeys(optional)), call(function, solver)
    assert repr(with_none) == repr(without)


@pytest.mark.parametrize(
    ("gpu", "cards"),
    [("0,1", 2), ("0, 1", 2), (1, 1), (0, 1), ("12", 1), (np.arange(4), 4), (np.array(3), 1)],
)
def test_cards_are_named_as_on_the_command_line(gpu, cards):
    assert protofit.set(classifier(), gpu=gpu, trained_on=4).settings.iter_size == 4 // cards


def test_a_profile_is_named_or_checked(solver):
    found = protofit.estimate(solver, profile="pascal")
    assert (
        found.under("hopper").total_bytes == protofit.estimate(solver, profile="hopper").total_bytes
    )
    for wrong in (None, 3, "kepler", []):
        with pytest.raises(protofit.OptionError, match="one of pascal"):
            found.under(wrong)
    with pytest.raises(protofit.OptionError, match="`context`"):
        protofit.estimate(solver, profile=dataclasses.replace(found.profile, context="x"))


@pytest.mark.parametrize(
    ("name", "tiny", "meant"),
    [
        ("overhead", "500", "500B"),
        ("overhead", 500, 0),
        ("headroom", 10, "10%"),
        ("memory", 8, "8G"),
    ],
)
def test_a_size_that_may_have_lost_its_unit_is_named(name, tiny, meant, solver):
    warning = message(call(protofit.fit, solver, **{name: tiny}), "tiny_size")
    assert f"--{name} {tiny} means only {tiny} bytes" in warning
    assert "tiny_size" not in codes(call(protofit.fit, solver, **{name: meant}))


@pytest.mark.parametrize("function", [*CALLS][:-1], ids=lambda function: function.__name__)
@pytest.mark.parametrize("passes", [0, -2])
def test_every_function_refuses_an_iter_size_below_one(function, passes, solver):
    Path(solver).write_text(f"iter_size: {passes}\n{Path(solver).read_text()}")
    with pytest.raises(protofit.NetError, match=f":1:1: iter_size cannot be {passes}"):
        call(function, solver)


def test_a_plot_takes_what_the_command_takes():
    pytest.importorskip("matplotlib")
    cli("estimate", classifier(), "--tests", "skip", "--freeze-to", "conv", "--plot", "cli.png")
    protofit.plot(classifier(), "api.png", tests="skip", freeze_to="conv")
    protofit.plot(classifier(), "plain.png")
    assert (
        Path("api.png").read_bytes()
        == Path("cli.png").read_bytes()
        != Path("plain.png").read_bytes()
    )


def test_numpys_numbers_will_do():
    plan = protofit.set(classifier(), batch_size=np.int64(4))
    assert type(plan.settings.batch_size) is int and plan.settings.iter_size == 4


def test_check_gives_the_command_lines_answer_for_a_file_that_caffe_rejects(caffe_binary):
    file = Path(simple(sample="dim: 4"))
    file.write_bytes(file.read_text().encode("utf-8-sig"))
    trial = protofit.check(file, device="cpu", caffe=caffe_binary)
    printed = cli("check", file, "--device=cpu", "--caffe", caffe_binary, "--json").json
    assert (trial.outcome, trial.phase) == (printed["outcome"], printed["phase"])
    assert (trial.outcome, trial.phase) == ("error", "setup")


def results(machine, solver):
    machine.add_card().hold(11, 100, "Xorg")
    plan = protofit.fit(classifier(), memory="2GiB", min_crop=8)
    edited = protofit.set(plan.model, batch_size=4)
    return [
        plan,
        edited,
        edited.write("out"),
        protofit.estimate(plan.model),
        protofit.read("net.prototxt").set("name", "x"),
        protofit.gpus()[0],
        call(protofit.check, simple()),
        call(protofit.run_training, simple()),
    ]


def test_results_survive_copying(machine, solver):
    for result in results(machine, solver):
        assert dataclasses.asdict(result).keys() == {f.name for f in dataclasses.fields(result)}
        for twin in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
            assert repr(twin) == repr(result)
            if isinstance(result, protofit.Plan):
                assert (twin.diff(), twin.after) == (result.diff(), result.after)


def reached(value):
    """The types of a result and of all that its public fields hold. A model's insides are not."""
    yield type(value)
    if isinstance(value, (protofit.Model, protofit.Prototxt)):
        return
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value))
        value = [getattr(value, name) for name in fields if not name.startswith("_")]
    inner = value.values() if isinstance(value, Mapping) else value
    for each in inner if isinstance(value, (Mapping, list, tuple)) else ():
        yield from reached(each)


def test_every_type_that_reaches_users_is_exported(machine, solver):
    kinds = {kind for kind in reached(results(machine, solver)) if not issubclass(kind, dict)}
    own = {kind for kind in kinds if kind.__module__.startswith("protofit")}
    assert len(own) > 10
    assert own <= {getattr(protofit, name) for name in protofit.__all__}
