"""All that tests/released.py records keeps working. Additions pass, and removals fail."""

import dataclasses
import re
import signal
import subprocess
import sys
import textwrap
from inspect import Parameter, signature
from operator import attrgetter

import numpy as np
import pytest

import protofit
from tests import nets, released
from tests.support import PROJECT, cli, write
from tests.test_notices import CODES

CALLABLES = {**released.FUNCTIONS, **released.METHODS}


def assert_accepts(function, arguments):
    """Every call that was right for the released `arguments` is still right."""
    now = signature(function)
    words = arguments.split()
    by_place = [word.rstrip("?") for word in arguments.partition("*")[0].split()]
    names = [word.rstrip("?") for word in words if word != "*"]
    required = [word for word in words if word in names]
    assert set(names) <= set(now.parameters)
    first = list(now.parameters.values())[: len(by_place)]
    assert [(each.name, each.kind) for each in first] == [
        (name, Parameter.POSITIONAL_OR_KEYWORD) for name in by_place
    ]
    now.bind(**dict.fromkeys(required))
    now.bind(**dict.fromkeys(names))


def test_names_are_still_exported():
    names = {*released.FUNCTIONS, *released.DATACLASSES, *released.ERRORS}
    names |= {"File", "Layer", "Model", "Word"}
    assert names - {"set"} <= set(protofit.__all__)
    assert issubclass(protofit.Word, str)


@pytest.mark.parametrize("name", CALLABLES)
def test_arguments(name):
    assert_accepts(attrgetter(name)(protofit), CALLABLES[name])


@pytest.mark.parametrize("name", released.DATACLASSES)
def test_fields(name):
    kind, fields = getattr(protofit, name), released.DATACLASSES[name]
    assert_accepts(kind, fields)
    names = fields.replace("?", "").split()
    assert [field.name for field in dataclasses.fields(kind)][: len(names)] == names


@pytest.mark.parametrize("name", released.ERRORS)
def test_errors(name):
    error = getattr(protofit, name)(message="why", location=None)
    assert isinstance(error, protofit.ProtofitError)
    assert isinstance(error, Exception)
    assert_accepts(type(error), "message location?")
    assert (error.message, error.location) == ("why", None)


def test_attributes():
    net = nets.inputs("data", 1, 2)
    examples = {
        "a model": protofit.load(net),
        "an estimate": protofit.estimate(net),
        "a file": protofit.load(net).files[0],
        "a notice": protofit.Notice("advice", ""),
        "a prototxt": protofit.read(net),
        "settings": protofit.set(net).settings,
    }
    for what, names in released.ATTRIBUTES.items():
        assert [name for name in names.split() if not hasattr(examples[what], name)] == [], what


def test_what_a_registered_rule_is_given():
    """In a process of its own, since a rule cannot be taken back."""
    script = textwrap.dedent("""
        import sys, protofit
        def needs(layer, bottoms):
            print(*(name for name in sys.argv[2:] if hasattr(layer, name)))
            return protofit.LayerNeeds(tops=bottoms)
        protofit.register_layer("Mine", needs)
        protofit.estimate(protofit.load(sys.argv[1]), engine="caffe")
    """)
    net = nets.inputs("data", 1, 2) + nets.layer("Mine", "x", "data")
    names = released.LAYER_ATTRIBUTES.split()
    found = subprocess.check_output([sys.executable, "-c", script, net, *names], text=True)
    assert set(found.split()) == set(names)


@pytest.mark.parametrize("command", released.FLAGS)
def test_flags(command):
    """An unknown flag, or one that lacks its value, is refused before --help is heard."""
    words = command.split()
    manual = cli(*words, "--help").text
    for flag, takes_value, choices in re.findall(r"(-[\w-]+)(=?)(\S*)", released.FLAGS[command]):
        assert cli(*words, "--help", flag).status == (2 if takes_value else 0), flag
        if takes_value:
            assert cli(*words, "--help", flag, "1").status == 0, flag
        if choices:
            offered = re.search(rf"{flag} \[(\S+)\]", manual)[1]
            assert set(choices.split("|")) <= set(offered.split("|")), flag


@pytest.fixture
def run(machine, pretend_caffe, monkeypatch):
    """Runs a command line among the files that the record names, with a card and a Caffe."""
    machine.add_card().hold(11, 500, "Xorg")
    caffe = pretend_caffe(100, 200, 200)
    shapes = f"dummy_data_param {{ {nets.shape(16, 3, 8, 8)} {nets.shape(16)} }}"
    nets.solver(nets.layer("DummyData", "data", settings=shapes, tops="data label") + nets.BODY)
    write("stored.prototxt", nets.database("", 16, 12) + nets.BODY)
    nets.write_hdf5(data=np.zeros((4, 2)))
    write("train.log", next(PROJECT.glob("tests/**/caffe_gpu_test.txt")).read_bytes())
    log = "Solver scaffolding done.\nOptimization stopped early."
    write("interrupted/caffe", f"#!/bin/sh\necho '{log}'\n").chmod(0o755)

    def run(line):
        ailment, _, words = line.rpartition(": ")
        if ailment:
            pretend_caffe(100, 9000, 9000)
        if ailment == "broken":
            monkeypatch.setenv("PRETEND_FAILURE", "net.cpp:1] Unknown bottom blob 'x'")
        return cli(*(caffe if word == "CAFFE" else word for word in words.split()))

    return run


def keys(value, above=""):
    """Every key at any depth, as a dotted path."""
    if isinstance(value, list):
        return {key for each in value for key in keys(each, above)}
    if isinstance(value, dict):
        below = (keys(each, f"{above}{name}.") for name, each in value.items())
        return {above + name for name in value}.union(*below)
    return set()


@pytest.mark.parametrize("line", released.JSON_KEYS)
def test_json_keys(line, run):
    assert set(released.JSON_KEYS[line].split()) - keys(run(line).json) == set()


@pytest.mark.parametrize("line", released.EXIT_STATUSES)
def test_exit_statuses(line, run):
    assert run(line).status == released.EXIT_STATUSES[line]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", released.SIGNAL_STATUSES)
def test_exit_statuses_after_a_signal(name):
    number = getattr(signal, name)
    with subprocess.Popen(
        [sys.executable, "-m", "protofit", "diagnose", "-"],
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        process.stdin.write(b"more than a pipe holds, so the command has begun to read\n" * 20_000)
        process.stdin.flush()
        process.send_signal(number)
    assert process.returncode == released.SIGNAL_STATUSES[name]


def test_warning_codes():
    """tests/test_notices.py provokes each code in that table."""
    assert set(released.WARNING_CODES.split()) - CODES == set()
