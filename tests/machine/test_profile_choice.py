"""Which profile is used: the one given, the one kept, or the worst that is possible."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

import protofit
from protofit.machine.profile_choice import kept_path, profile_text
from protofit.memory import PROFILES
from protofit.sizes import MIB, format_size
from tests.nets import codes, conv, inputs, message
from tests.support import cli, find_target, write

NET = inputs("data", 8, 3, 32, 32) + conv("conv", "data")
CORE = "Solver scaffolding done\0error == cudaSuccess\0status == CUDNN_STATUS_SUCCESS\0"
PORT = "cuDNN did not return a suitable algorithm"
MEASURED = replace(PROFILES["volta"], name="mine", basis="calibrated", context=777 * MIB)

# As the first release that wrote such a file did. It must open in every later one.
FORMAT_1 = """{
  "format": 1, "name": "GeForce GTX 970", "basis": "calibrated", "context": 100000000, "cudnn": 7,
  "thread": 5, "handle": 3, "stream": 2, "workspace": "uncapped", "algorithm": "copies",
  "measured_with": {"card": "GeForce GTX 970", "driver": "470.1", "library": {"path": "/opt/x.so"}}
}"""


def caffe(*marks):
    write("caffe", (CORE + "\0".join(marks)).encode()).chmod(0o755)
    return Path("caffe").absolute()


def calibrated(machine):
    machine.add_card(capability=61, driver="470.1")
    target = find_target(None, caffe=caffe("libcudart.so.8.0"))
    path = kept_path(target.card, target.caffe)
    return write(path, profile_text(MEASURED, target.card, target.caffe))


OLD, NEW = "pascal volta", "ampere ampere-uncapped hopper hopper-uncapped"
STOCK = "cudnnGetConvolutionForwardAlgorithm"


@pytest.mark.parametrize(
    ("capability", "driver", "marks", "names"),
    [
        (None, None, None, f"{OLD} {NEW}"),
        (52, "580.1", None, f"pascal {NEW}"),
        (52, "470.1", None, "pascal ampere ampere-uncapped"),
        (35, "580.1", None, "pascal ampere ampere-uncapped"),
        (52, "430.1", None, "pascal"),
        (75, "430.1", None, "volta"),
        (86, "580.1", None, NEW),
        (120, "580.1", None, "hopper hopper-uncapped"),
        (61, "580.1", ["libcudart.so.8.0", "libcudnn.so.5"], "pascal"),
        (61, "580.1", ["libcudart.so.10.1", "libcudnn.so.7"], "pascal"),
        (75, "580.1", ["libcudart.so.10.1", "libcudnn.so.7"], "volta"),
        (61, "580.1", ["libcudart.so.10.2", "libcudnn.so.7", STOCK], "ampere"),
        (86, "580.1", ["libcudart.so.12", "libcudnn.so.8"], "hopper hopper-uncapped"),
        (None, None, ["libcudart.so.9.0"], OLD),
        (None, None, ["libcudnn.so.7", STOCK], f"{OLD} ampere"),
        (None, None, ["libcudnn.so.9", f"{STOCK}_v7"], "hopper"),
        (None, None, ["cudart64_102.dll", "cudnn64_7.dll", STOCK], "ampere"),
        (None, None, ["cudart64_80.dll", "cudnn64_5.dll"], "pascal"),
        (None, None, ["libcudart.so.13", PORT], "hopper-uncapped"),
        (53, "470.1", [PORT], "ampere-uncapped"),
    ],
)
def test_what_is_known_narrows_the_profiles(machine, capability, driver, marks, names):
    if capability:
        machine.add_card(capability=capability, driver=driver)
    found = protofit.estimate(NET, caffe=marks and caffe(*marks))
    target = find_target(None, "estimate", caffe=marks and caffe(*marks))
    assert [profile.name for profile in target.profiles] == names.split()
    assert found.total_bytes == max(found.under(each).total_bytes for each in target.profiles)


@pytest.mark.parametrize(
    ("mark", "workspace"),
    [
        ("AdjustWorkSpaces", "pooled"),
        ("ComputeFindExWorkspaceSize", "shared"),
        ("AllocateFindExWorkspace", "shared"),
    ],
)
def test_a_forks_library_says_how_it_keeps_the_workspace(mark, workspace):
    assert protofit.estimate(NET, caffe=caffe(mark)).profile.workspace == workspace


def test_with_nothing_known_the_need_on_an_old_stack_is_given_too(no_driver):
    found, old = protofit.estimate(NET), protofit.estimate(NET, profile="pascal")
    said = message(found, "assumed_profile")
    assert f"--profile pascal needs only {format_size(old.total_bytes)}" in said
    assert "nvcc -V" in said and "assumed_profile" not in codes(old)


def test_several_profiles_can_be_named():
    both = protofit.estimate(NET, profile="pascal,hopper")
    assert both.total_bytes == protofit.estimate(NET, profile="hopper").total_bytes


@pytest.mark.parametrize(
    ("name", "basis"),
    [("hopper", "measured on another"), ("volta", "fitted"), ("ampere", "reported by users")],
)
def test_every_command_names_the_profile_and_its_basis(name, basis):
    net = write("net.prototxt", NET)
    expected = protofit.estimate(net, profile=name).total_bytes
    assert cli("estimate", net, "--profile", name, "--json").json["profile"] == name
    for words in (["set", "--batch-size", 4], ["fit", "--memory", "8GiB"]):
        before = cli(*words, net, "--profile", name, "--json").json["before"]
        assert (before["profile"], before["total_bytes"]) == (name, expected)
        assert f"{name} ({basis}" in cli(*words, net, "--profile", name).text
    assert f"{name} ({basis}" in cli("estimate", net, "--profile", name, "--plot", "a.svg").text
    assert f"profile {name}" in Path("a.svg").read_text()


def test_a_calibration_is_used_here_and_can_be_taken_elsewhere(machine):
    path = calibrated(machine)
    assert protofit.estimate(NET, caffe="./caffe").profile == MEASURED
    assert protofit.estimate(NET, caffe="./caffe", profile="hopper").profile.name == "hopper"
    assert protofit.estimate(NET, profile=path).profile == replace(MEASURED, basis="measured")
    write(machine.folder / "0/name", "Another card")
    assert protofit.estimate(NET, caffe="./caffe").profile.name == "pascal"


@pytest.mark.parametrize("what", ["driver", "library"])
def test_a_calibration_is_dropped_when_the_machine_changes(machine, what):
    calibrated(machine)
    if what == "driver":
        write(machine.folder / "0/driver", "535.2")
    else:
        os.utime("caffe", (1, 1))
    found = protofit.estimate(NET, caffe="./caffe")
    assert found.profile.name == "pascal"
    assert what in message(found, "calibration_dropped")


def test_the_first_format_opens_whole():
    profile = protofit.estimate(NET, profile=write("old.json", FORMAT_1)).profile
    assert profile == protofit.Profile(
        "GeForce GTX 970", "measured", 100000000, 7, 5, 3, 2, "uncapped", "copies"
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (FORMAT_1[:60], r"p.json:2:\d+: .*not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        ("[" * 60_000, "not valid JSON"),
        ("[]", "no `format`"),
        (json.dumps({**json.loads(FORMAT_1), "format": 2}), "format 2.*upgrade protofit"),
        (FORMAT_1.replace('"handle": 3', '"handle": -3'), "`handle`"),
        (FORMAT_1.replace('"handle": 3', '"handle": "3"'), "`handle`"),
        (FORMAT_1.replace('"thread": 5,', ""), "`thread` is missing"),
        (FORMAT_1.replace('"uncapped"', "[]"), "`workspace`"),
    ],
    ids=range(9),
)
def test_a_damaged_or_newer_file_is_an_error(text, complaint):
    with pytest.raises(protofit.FileError, match=complaint):
        protofit.estimate(NET, profile=write("p.json", text))


def test_a_damaged_kept_file_says_where_it_is_and_what_to_do(machine):
    path = calibrated(machine)
    path.write_text("{")
    result = cli("estimate", write("net.prototxt", NET), "--caffe", "./caffe")
    assert result.status == 2 and str(path) in result.err and "calibrate" in result.err


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(protofit.OptionError, match=r"pascal, volta.*'kepler' is neither"):
        protofit.estimate(NET, profile="kepler")
