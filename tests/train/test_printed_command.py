"""The training command that `fit` prints is run as it is printed."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.run.forks import fork  # noqa: F401
from tests.run.models import hook, simple
from tests.run.test_before_a_run import weights
from tests.support import cli, write

# ruff: noqa: F811

TINY = {"sample": "dim: 4", "max_iter": 2}


def printed(file, *options):
    place = [] if "--in-place" in options else ["-o", "my copy"]
    result = cli("fit", file, "--memory=2GiB", "--no-verify", *place, *options)
    assert result.status == 0, result.text
    return next(line for line in result.out.splitlines() if " train " in line and line[0] == " ")


def run(command):
    """Caffe's log, after a shell has run the command."""
    script = f'protofit() {{ {shlex.quote(sys.executable)} -m protofit "$@"; }}\n{command}'
    done = subprocess.run(["bash", "-c", script], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return done.stderr + "".join(log.read_text(errors="replace") for log in Path().glob("*.log"))


@pytest.mark.parametrize(
    ("mode", "program"), [("CPU", "caffe"), ("GPU", "protofit"), (None, "protofit")]
)
def test_on_the_cpu(caffe_binary, mode, program):
    file = simple(solver_mode=mode, **TINY)
    command = printed(
        file, "--device=cpu", "--caffe", caffe_binary, "--weights", weights("score", 2)
    )
    assert Path(shlex.split(command)[0]).name == program
    assert "Finetuning from" in run(command) and Path("snap_iter_2.caffemodel").exists()


@pytest.mark.parametrize("has_python", [False, True], ids=["binary", "protofit"])
def test_set_leaves_a_solver_for_the_cpu_there(caffe_binary, has_python):
    file = simple(layers=hook("1") if has_python else "", solver_mode="CPU", **TINY)
    lines = cli("set", file, "--batch-size=1", "--caffe", caffe_binary, "-o", "new").out
    run(next(line for line in lines.splitlines() if " train " in line and line[0] == " "))
    assert Path("snap_iter_2.caffemodel").exists()


def test_the_check_is_told_of_the_caffe_too(caffe_binary):
    options = ("--memory=2GiB", "--no-verify", "--device=cpu", "--caffe", caffe_binary, "-o", "new")
    lines = cli("fit", simple(**TINY), *options).out.splitlines()
    run(next(line for line in lines if line.startswith("  protofit check ")))


def test_a_snapshot_with_python_layers_is_scored_as_printed(caffe_binary):
    file = simple(layers=hook("1"), solver_mode="CPU", **TINY)
    options = ("--memory=2GiB", "--no-verify", "--device=cpu", "--caffe", caffe_binary)
    lines = cli("fit", file, *options, "--tests=skip", "-o", "new").out.splitlines()
    run(next(line for line in lines if line.startswith("  ") and " train " in line))
    scoring = next(line for line in lines if " test --model " in line)
    assert "Batch 0" in run(scoring.replace("SNAPSHOT", "snap_iter_2"))


def test_a_caffe_for_the_cpu_is_not_named_for_a_gpu(caffe_python):
    command = printed(simple(layers=hook("1"), **TINY), "--caffe", caffe_python)
    assert "protofit train" in command and "--caffe" not in command


@pytest.mark.parametrize("name", ["python", "start.sh"])
def test_with_pycaffe_alone(caffe_python, name):
    script = write(f"env/{name}", f'#!/bin/sh\nexec "{caffe_python}" "$@"\n')
    script.chmod(0o755)
    write("env/caffe", "#!/bin/sh\nexit 1  # Another Caffe's binary.\n").chmod(0o755)
    run(printed(simple(solver_mode="CPU", **TINY), "--device=cpu", "--caffe", script))
    assert Path("snap_iter_2.caffemodel").exists()


def test_with_a_python_layer_and_a_template(caffe_binary):
    file = simple(layers=hook("1"), base_lr="${RATE}", solver_mode="CPU", **TINY)
    run(printed(file, "--device=cpu", "--caffe", caffe_binary, "--define", "RATE=0.1"))
    assert Path("snap_iter_2.caffemodel").exists()


def test_from_another_folder_than_the_root(caffe_binary):
    simple(solver_mode="CPU", **TINY)
    Path("the root").mkdir()
    for name in ("solver.prototxt", "net.prototxt", weights("score", 2)):
        shutil.move(name, "the root")
    options = ["--device=cpu", "--caffe", caffe_binary, "--weights", "the root/w.caffemodel"]
    assert "Finetuning from" in run(printed("the root/solver.prototxt", *options))
    assert Path("the root/snap_iter_2.caffemodel").exists()


def test_a_solver_for_the_cpu_is_sent_to_the_card_that_it_was_fitted_for(pretend_card):
    card = pretend_card({"cudnn": 0}, 2048)
    command = printed(simple(solver_mode="CPU", **TINY), "--caffe", card.caffe)
    assert command.endswith("--gpu 0") and "Optimization Done" in run(command)


def test_a_recipe_that_lists_its_cards_gets_a_process_for_each(fork, machine):
    machine.add_card()
    file = simple(device_id="[0, 1, 2, 3]", richness=200, **TINY)
    words = shlex.split(printed(file, "--gpu=0,1", "--caffe", fork("tsn")))
    assert words[:3] == ["mpirun", "-np", "2"] and "--gpu" not in words


def test_a_python_layer_that_lies_beside_the_original(caffe_binary):
    file = simple(layers=hook("1", folder="model"), **TINY)
    write(file, file.read_text().replace("net.prototxt", "model/net.prototxt"))
    for name in (file, "net.prototxt"):
        shutil.move(str(name), "model")
    run(printed("model/solver.prototxt", "--device=cpu", "--caffe", caffe_binary))
    assert Path("snap_iter_2.caffemodel").exists()


@pytest.mark.parametrize(("path", "options"), [("gone/net", []), ("x", ["--net=net.prototxt"])])
def test_in_place_where_the_solver_does_not_lead_to_its_net(caffe_binary, path, options):
    file = simple(solver_mode="CPU", **TINY)
    write(file, file.read_text().replace('"net.', f'"{path}.'))
    run(printed(file, "--in-place", "--device=cpu", "--caffe", caffe_binary, *options))
    assert Path("snap_iter_2.caffemodel").exists()


@pytest.mark.parametrize("mode", ["CPU", "GPU"])
def test_a_missing_snapshot_folder_is_made_first(caffe_binary, mode):
    file = simple(solver_mode=mode, snapshot_prefix='"a b/c/snap"', **TINY)
    run(printed(file, "--device=cpu", "--caffe", caffe_binary))
    assert Path("a b/c/snap_iter_2.caffemodel").exists()


@pytest.mark.parametrize("prefix", ['"snap"', '"./"', None])
def test_snapshots_that_exist_are_kept(caffe_binary, prefix):
    file = simple(solver_mode="CPU", snapshot_prefix=prefix, **TINY)
    subprocess.run([caffe_binary, "train", "-solver", file], check=True, capture_output=True)
    before = {path: path.read_bytes() for path in Path().glob("*_iter_2.*")}
    lines = cli("set", file, "--batch-size=1", "--caffe", caffe_binary, "-o", "out").out
    run(next(line for line in lines.splitlines() if " train " in line and line[0] == " "))
    assert before == {path: path.read_bytes() for path in before}
    assert len(list(Path().rglob("*_iter_2.caffemodel"))) == 2


def test_solvers_with_one_prefix_save_apart(caffe_binary):
    first = simple(solver_mode="CPU", **TINY)
    second = write("second.prototxt", first.read_text())
    lines = cli("set", first, second, "--batch-size=1", "--caffe", caffe_binary, "-o", "out").out
    for line in lines.splitlines():
        if " train " in line and line[0] == " ":
            run(line)
    assert len(list(Path().glob("*_iter_2.caffemodel"))) == 2


def test_an_mpi_recipe_gets_no_command_that_would_replace_a_snapshot(fork):
    write("snap_iter_2.caffemodel", "")
    file = simple(device_id="[0, 1]", richness=200, **TINY)
    result = cli("set", file, "--batch-size=1", "--caffe", fork("tsn"), "-o", "new")
    assert (
        result.status == 0 and "mpirun" not in result.out and "new snapshot_prefix" in result.text
    )


@pytest.mark.parametrize("mode", ["CPU", "GPU"], ids=["binary", "protofit"])
@pytest.mark.parametrize("name", ["./-x", os.fsdecode(b"caf\xe9")], ids=["dash", "Latin-1"])
def test_with_a_folder_of_an_awkward_name(caffe_binary, name, mode):
    file = simple(solver_mode=mode, snapshot_prefix='"-s/snap"', **TINY)
    options = ("--memory=2GiB", "--no-verify", "--device=cpu", "--caffe", caffe_binary, "-o", name)
    lines = cli("fit", file, *options).out.splitlines()
    check, train = (line for line in lines if line.startswith("  ") and "solver.prototxt" in line)
    run(train)
    run(check)
    assert Path("-s/snap_iter_2.caffemodel").exists()
