import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from protofit.cli.app import app
from tests import nets
from tests.nets import BODY, classifier, conv, inputs, layer
from tests.support import SAMPLES, cli, write

CAFFENET = SAMPLES / "caffenet/solver.prototxt"
ESTIMATE_KEYS = {
    "buffer_bytes",
    "cudnn_handles",
    "overhead_bytes",
    "total_bytes",
    "host_bytes",
    "complete",
    "nets",
    "warnings",
}
SET_KEYS = {"changes", "before", "after", "training", "warnings"}


@pytest.fixture
def caffenet():
    shutil.copytree(SAMPLES / "caffenet", "sample_models/caffenet")
    return "sample_models/caffenet/solver.prototxt"


def process(*arguments, **environment):
    command = [sys.executable, "-m", "protofit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, env={**os.environ, **environment})


def test_estimate_as_json():
    found = cli("estimate", CAFFENET, "--engine", "cudnn", "--overhead", "1MiB", "--json").json
    assert found.keys() >= ESTIMATE_KEYS
    assert found["total_bytes"] == found["buffer_bytes"] + 2**20
    assert [(net["phase"], net["batch_size"], net["blobs"]["fc8"]) for net in found["nets"]] == [
        ("train", 256, [256, 1000]),
        ("test", 50, [50, 1000]),
    ]
    assert found["warnings"][0].keys() == {"code", "message"}


def test_estimate_shows_where_the_memory_goes_within_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli("estimate", CAFFENET)
    for words in (
        "weights",
        "gradients",
        "solver history",
        "activations",
        "scratch",
        "prefetch",
        "test nets",
        "overhead",
        "conv1",
        "with cuDNN",
        "--profile pascal",
    ):
        assert words in result.text
    assert max(map(len, result.out.splitlines())) <= 80


def test_set_as_json():
    found = cli("set", classifier(), "--batch-size", 8, "-o", "out", "--json").json
    assert found.keys() >= SET_KEYS
    assert found["changes"][0] == {
        "file": "net.prototxt",
        "line": 7,
        "field": "batch_size",
        "old": 16,
        "new": 8,
    }
    assert [change["field"] for change in found["changes"]] == ["batch_size", "iter_size", "net"]


def test_fit_without_a_destination_shows_the_diff_and_writes_nothing(caffenet):
    before = Path(caffenet).read_bytes()
    result = cli("fit", caffenet, "--memory", "2GiB")
    assert result.status == 0
    assert "-    batch_size: 256\n" in result.out
    for words in (
        "before",
        "after",
        "budget 1843 MiB",
        "Training is identical",
        "This is a prediction",
        "Nothing was written",
    ):
        assert words in result.text
    assert Path(caffenet).read_bytes() == before
    assert sorted(path.name for path in Path().iterdir()) == ["sample_models"]


def test_fitting_twice_changes_nothing_the_second_time(caffenet):
    first, second = (
        cli("fit", caffenet, "--memory", "2GiB", "--in-place", "--json").json for _ in range(2)
    )
    assert first.keys() >= SET_KEYS | {"fits", "budget_bytes", "verified", "trials"}
    assert (first["fits"], first["verified"], first["trials"], len(first["backups"])) == (
        True,
        None,
        0,
        2,
    )
    assert (second["fits"], second["changes"], second["backups"]) == (True, [], [])
    assert second["before"] == first["after"]


def test_the_printed_commands_are_quoted_and_start_from_the_root(monkeypatch):
    monkeypatch.setattr("protofit.machine.installation._usual_places", lambda _root: ())
    write("my models/net.prototxt", nets.database(None, 8) + BODY)
    solver = write("my models/solver.prototxt", 'net: "net.prototxt" snapshot_prefix: "s"')
    lines = cli(
        "fit", solver, "--memory", "2GiB", "--data-shape", "3,9,9", "-o", "my models/it's"
    ).out.splitlines()
    root = str(Path("my models").resolve())
    (check,) = (shlex.split(line) for line in lines if "protofit check" in line)
    assert check == [
        "protofit",
        "check",
        "my models/it's/solver.prototxt",
        "--data-shape",
        "3,9,9",
        "--memory",
        "2GiB",
        "--root",
        root,
    ]
    assert shlex.split(lines[-1]) == [
        "cd",
        root,
        "&&",
        "caffe",
        "train",
        "--solver",
        "it's/solver.prototxt",
    ]


def test_what_does_not_fit_exits_1_and_writes_nothing():
    result = cli("fit", CAFFENET, "--memory", "500MiB", "-o", "out")
    assert result.status == 1
    assert "The least that would do" in result.text
    assert not Path("out").exists()


def test_an_incomplete_estimate_never_says_that_it_fits():
    solver = classifier(body=layer("Mystery", "odd", "data", "loss_weight: 1"))
    result = cli("fit", solver, "--memory", "2GiB")
    assert result.status == 0
    assert result.text.startswith("It may fit")
    assert cli("fit", solver, "--memory", "2GiB", "--json").json["fits"] is None


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("fit solver.prototxt --memory lots", "like 2GiB"),
        ("fit solver.prototxt --memory 2G --headroom much", "10%"),
        ("fit solver.prototxt --memory 2G --in-place", "contradict"),
        ("fit solver.prototxt --memory 2G --gpu first", "0,1"),
        ("fit solver.prototxt --memory 2G --weights absent", "absent"),
        ("fit solver.prototxt --memory 2G --root absent", "not a folder"),
        ("fit absent.prototxt --memory 2G", "cannot read absent.prototxt"),
        ("set solver.prototxt", "nothing to set"),
        ("set solver.prototxt --batch-size 5", "4 and 8"),
        ("set solver.prototxt --batch-size 0", "whole number from 1"),
        ("set solver.prototxt --batch-size 4 --define N", "NAME=VALUE"),
        ("set solver.prototxt --batch-size 4 --net broken", "broken:2:7: expected a value for top"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, complaint):
    classifier()
    write("broken", "layer {\n top: }")
    result = cli(*arguments.split(), "-o", "out")
    assert (result.status, result.out) == (2, "")
    assert complaint in result.err
    assert not Path("out").exists()


def test_an_error_is_one_json_object_too():
    result = cli("estimate", "absent", "--json")
    assert (result.status, list(result.json)) == (2, ["error"])


@pytest.mark.parametrize("name", ["[bold red]x[/]", "\\033[31mred\\007", "$\\\\frac{$"])
def test_a_name_is_only_ever_text(name):
    path = write(
        "net.prototxt",
        inputs("data", 1, 3, 64, 64) + conv("c", "data").replace('name: "c"', f'name: "{name}"'),
    )
    shown = cli("estimate", path, "--plot", "plot.svg").out
    assert name.replace("\\033", "\\x1b").replace("\\007", "\\x07").replace("\\\\", "\\") in shown
    assert "\x1b" not in shown


def test_plots():
    assert cli("estimate", CAFFENET, "--memory", "2GiB", "--plot", "memory.png").status == 0
    assert Image.open("memory.png").size == (1100, 480)
    cli("estimate", CAFFENET, "--memory", "2GiB", "--plot", "memory.svg")
    for words in ("conv1", "crop 227", "crop 170", "worst card", "budget, 1843 MiB"):
        assert words in Path("memory.svg").read_text()
    assert cli("estimate", CAFFENET, "--plot", "memory.txt").status == 2


def test_a_plot_names_the_backup_of_a_file_that_it_replaces():
    write("old.svg", "precious")
    shown = cli(
        "estimate",
        write("net.prototxt", inputs("data", 1, 2)),
        "--profile=pascal",
        "--plot",
        "old.svg",
    )
    assert "kept as old.svg.bak" in shown.text and Path("old.svg.bak").read_text() == "precious"
    assert "worst" not in Path("old.svg").read_text()


@pytest.mark.parametrize("command", ["", *app.list_commands(None)])
def test_every_help_has_an_example(command):
    assert f"protofit {command}" in cli(*command.split(), "--help").out.partition("Example")[2]


def test_a_console_that_is_not_utf_8():
    path = write("net.prototxt", inputs("данные", 1, 3, 64, 64) + conv("畳み込み", "данные"))
    result = process("estimate", path, PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"\\u7573" in result.stdout
    assert b"####" in result.stdout


def test_colour_only_where_it_is_wanted():
    arguments = ("set", classifier(), "--batch-size", "4")
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert b"\x1b[32m+iter_size: 4" in process(*arguments, **terminal).stdout
    assert b"\x1b[32m" not in process(*arguments, **{**terminal, "NO_COLOR": "1"}).stdout
    assert b"\x1b" not in process(*arguments).stdout


@pytest.mark.parametrize("json", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(json):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "protofit", "estimate", CAFFENET, *json]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_version_and_completion():
    assert process("--version").stdout.startswith(b"protofit 0.")
    words = {"COMP_WORDS": "protofit fit --mi", "COMP_CWORD": "2"}
    assert process(_PROTOFIT_COMPLETE="bash_complete", **words).stdout.split() == [
        b"plain,--min-batch",
        b"plain,--min-crop",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
@pytest.mark.parametrize(
    ("start", "unit", "count", "complaint"),
    [
        (b"", b" ", 65 << 20, b"larger than 64 MiB"),
        (b"", b"layer {", 1 << 20, b"nested more than 64"),
        (b"input_dim: [", b"1,", 30 << 20, b"more than 500,000 fields"),
        (b'name: "', b"\\n", 30 << 20, b"10,000 escapes"),
        (b"name: ", b"a", 60 << 20, b"longer than 1 MiB"),
        (b"name: ", b"$", 60 << 20, b"expected"),
        (
            b'layer { type: "Input" top: "x" input_param { shape { dim: [1' + b",1" * 40,
            b"] } } }",
            1,
            b"32 axes",
        ),
    ],
    ids=["size", "nesting", "fields", "escapes", "value", "word", "axes"],
)
def test_limits_hold_under_a_cap_of_1_gib(start, unit, count, complaint):
    write("net.prototxt", start + unit * count)
    command = (
        f"ulimit -v {1 << 20}; exec {shlex.quote(sys.executable)} -m protofit estimate net.prototxt"
    )
    result = subprocess.run(["sh", "-c", command], capture_output=True)
    Path("net.prototxt").unlink()
    assert result.returncode == 2
    assert complaint in result.stderr


def test_a_folder_that_links_to_itself_is_an_error():
    Path("loop").symlink_to("loop")
    assert cli("set", classifier(), "--batch-size", "4", "-o", "loop").status == 2


def test_a_wrong_option_is_json_too():
    words = [sys.executable, "-m", "protofit", "estimate", "--json", "--nonesuch"]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "--nonesuch" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize("tests", ["run", "skip"])
def test_the_next_command_finds_a_test_nets_python_layer_only_if_that_net_stays(tests):
    settings = 'python_param { module: "own" layer: "Own" } include { phase: TEST }'
    data = inputs("data", 4, 3) + inputs("label", 4)
    net = data + nets.dense("score", "data") + nets.softmax_loss()
    write("model/own.py", "")
    write("model/net.prototxt", net + layer("Python", "own", "score", settings))
    write("model/solver.prototxt", 'net: "model/net.prototxt" test_iter: 1 test_interval: 1')
    options = ("--memory", "2GiB", "--no-verify", "--tests", tests, "-o", "out")
    lines = cli("fit", "model/solver.prototxt", *options).out.splitlines()
    (check,) = (line for line in lines if "protofit check" in line)
    assert ("PYTHONPATH=" in check) == (tests == "run")
