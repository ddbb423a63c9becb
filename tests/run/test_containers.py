"""Caffe behind scripts that behave as `docker run` does. None of them starts a container."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from protofit import check, check_command, fit, load
from protofit.machine import find_caffe
from protofit.run import monitor
from protofit.run.monitor import running
from protofit.run.process import Job, scratch_folder
from protofit.sizes import MIB
from tests.run import models
from tests.run.models import HEAD, codes, fingerprint, hook, is_gone, simple, wait_until
from tests.support import cli, find_target, pycaffe, write

WRAPPERS = Path(__file__).with_name("wrappers")


@pytest.fixture
def behind(monkeypatch, caffe_binary):
    def wrapper(name, real=caffe_binary):
        monkeypatch.setenv("REAL_CAFFE", str(real))
        monkeypatch.setenv("PATH", str(real.parent), prepend=os.pathsep)
        return WRAPPERS / name

    return wrapper


def on_cpu(file, caffe, **options):
    return check(file, device="cpu", memory="500MiB", caffe=caffe, **options)


def test_a_caffe_that_sees_only_the_project(behind, any_caffe, temp_folder):
    models.make_lmdb("db", 512)
    layers = hook("1", folder="nets") if any_caffe.name == "python" else ""
    file = models.solver(models.stored_data("db", 10) + layers + HEAD, test_iter=None)
    file = file.rename("nets/solver.prototxt") if layers else file
    before = fingerprint()
    trial = on_cpu(file, behind("only-this-folder", any_caffe))
    assert trial.outcome == "fits" and 10 * MIB < trial.peak_bytes < 80 * MIB
    assert fingerprint() == before and not list(temp_folder.iterdir())


def test_fit_is_confirmed_by_it_with_weights_from_outside(behind, caffe_python, tmp_path_factory):
    file, weights = simple(train=64), tmp_path_factory.mktemp("outside") / "w.caffemodel"
    pycaffe(caffe_python, f"caffe.Net('net.prototxt', caffe.TEST).save('{weights}')")
    plan = fit(
        file, device="cpu", memory="60MiB", weights=weights, caffe=behind("only-this-folder")
    )
    assert plan.fits and plan.settings.batch_size < 64 and 16 * MIB < plan.peak_bytes < 54 * MIB


def test_no_path_that_caffe_is_given_names_the_projects_folder(behind, caffe_binary, tmp_path):
    """A container may have the project under another name."""
    models.make_lmdb("db")
    dump = """layer { name: "dump" type: "HDF5Output" bottom: "data" bottom: "label"
                      hdf5_output_param { file_name: "features.h5" } }"""
    file = models.solver(models.stored_data("db") + dump + HEAD, test_iter=None)
    script = f"""#!/bin/sh
    if echo "$@" | grep -r {tmp_path} - .protofit-*/*.prototxt .protofit-*/*/*.prototxt ||
       find . -lname '/*' | grep .; then exit 1; fi
    exec {caffe_binary} "$@"
    """
    write("start", script).chmod(0o755)
    assert on_cpu(file, "./start").outcome == "fits"


def test_the_binary_leaves_no_log_files_without_our_variables(caffe_binary, temp_folder):
    write("start", f'#!/bin/sh\nexec env -i TMPDIR={temp_folder} {caffe_binary} "$@"').chmod(0o755)
    assert on_cpu(simple(), "./start").outcome == "fits"
    assert not list(temp_folder.iterdir())


def test_a_caffe_that_is_no_descendant_is_not_measured(behind):
    words = ["check", simple(train=50), "--device=cpu", "--caffe", behind("not-a-child")]
    result = cli(*words, "--json")
    assert (result.status, result.json["outcome"]) == (3, "unmeasured")
    assert (result.json["survived"], result.json["peak_bytes"]) == (True, None)
    assert cli(*words).text.startswith("It is not known whether it fits")


def test_nor_is_it_in_a_command(behind):
    words = [behind("not-a-child"), "train", "-solver", simple(train=50, solver_mode="CPU")]
    assert check_command(words, device="cpu", caffe=words[0]).outcome == "unmeasured"


def test_fit_then_gives_its_prediction(behind):
    plan = fit(simple(train=64), device="cpu", memory="100MiB", caffe=behind("not-a-child"))
    assert plan.fits and plan.peak_bytes is None and "could not be measured" in plan.unverified


def test_a_tiny_net_behind_a_shell_is_measured(behind):
    assert on_cpu(simple(sample="dim: 4"), behind("plain-shell")).outcome == "fits"


@pytest.mark.parametrize("wrapper", ["plain-shell", "not-a-child"])
def test_a_kill_alone_is_no_lack_of_memory(behind, wrapper, monkeypatch):
    monkeypatch.setattr(monitor, "_KERNEL_COUNTS", write("vmstat", "oom_kill 7\n"))
    trial = on_cpu(simple(layers=hook("os.kill(os.getpid(), 9)")), behind(wrapper))
    assert (trial.outcome, trial.phase) == ("error", "train")


def test_a_kill_that_the_kernel_counts_is(behind, monkeypatch):
    monkeypatch.setattr(monitor, "_KERNEL_COUNTS", write("vmstat", "oom_kill 7\n"))
    layers = hook("os.system('echo oom_kill 8 > vmstat'); os.kill(os.getpid(), 9)")
    assert on_cpu(simple(layers=layers), behind("plain-shell")).outcome == "out_of_memory"


def endless():
    started = "n == 1 and open('new', 'w').write(str(os.getpid())) and os.rename('new', 'pid')"
    return simple(layers=hook(started), sample="dim: 4", max_iter=10**9, solver_mode="CPU")


def snapshots():
    return [path for path in Path().glob("snap_iter_*.solverstate") if path.stat().st_size]


@pytest.mark.parametrize("wrapper", ["plain-shell", "not-a-child"])
def test_if_protofit_is_killed_caffe_saves_and_ends(behind, wrapper):
    with models.start("train", endless(), "--device=cpu", "--caffe", behind(wrapper)) as protofit:
        wait_until(Path("pid").exists)
        protofit.kill()
    wait_until(lambda: is_gone(int(Path("pid").read_text())) and not list(Path().glob(".proto*")))
    assert snapshots()


@pytest.mark.parametrize(("wrapper", "is_reached"), [("plain-shell", True), ("not-a-child", False)])
def test_signals_reach_caffe_and_it_is_waited_for(behind, wrapper, is_reached):
    model = load(endless())
    target = find_target(model, device="cpu", caffe=behind(wrapper))
    with scratch_folder(model.root, target.caffe) as folder:
        job = Job(Path(shutil.copy("solver.prototxt", folder)), keep=[].append)
        with running(job, model, target, folder) as watch:
            next(_ for _ in watch.ticks(100) if Path("pid").exists() and watch.log.phase != "setup")
            assert watch.hang_up() == is_reached
            wait_until(lambda: len(snapshots()) == is_reached)
            watch.process.interrupt()
            list(watch.ticks(100))
    assert watch.log.stopped_early and len(snapshots()) == 1 + is_reached


def test_a_containers_first_process_is_ended_too(any_caffe):
    """It hears no signal that it does not handle, and our SIGKILL reaches only the client."""
    alone = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs to make a PID namespace")
    script = f"""#!/bin/bash
    setsid env --default-signal=INT {" ".join(alone)} {any_caffe} "$@" & group=$!
    echo $group > group
    trap 'kill -INT -$group' INT; trap 'kill -TERM -$group' TERM
    while kill -0 $group 2>/dev/null || kill -0 -$group 2>/dev/null; do sleep 0.02; done
    """
    write("start", script).chmod(0o755)
    assert on_cpu(simple(), "./start").survived
    group = int(Path("group").read_text())
    with pytest.raises(ProcessLookupError):
        for _ in range(100):  # A killed process stays in its group until it is reaped.
            os.killpg(group, 0)
            time.sleep(0.05)
        os.killpg(group, signal.SIGKILL)


def test_the_card_has_its_own_number_where_no_variable_passes(machine, monkeypatch):
    machine.add_card().add_card().add_card()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    script = '#!/bin/sh\necho "I0102 03:04:05.6 1 a.cpp:1] "; echo "$@" > words'
    write("start", script).chmod(0o755)
    check(simple(), gpu=1, caffe="./start")
    assert "-gpu=1" in Path("words").read_text().split()
    check(simple(), gpu=0, caffe="./start")
    assert "-gpu=2" in Path("words").read_text().split()


def test_a_temporary_folder_outside_ascii_is_not_used(caffe_binary, temp_folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(write(temp_folder / "José/x", "").parent))
    with scratch_folder(Path.cwd(), find_caffe(caffe_binary, Path())) as folder:
        assert folder.parent == Path.cwd()


def test_weights_with_a_name_that_pycaffe_cannot_take(caffe_python):
    file = simple(sample="dim: 4")
    pycaffe(caffe_python, "caffe.Net('net.prototxt', caffe.TEST).save('w')")
    weights = Path("w").rename(os.fsdecode(b"caf\xe9.caffemodel"))
    trial = on_cpu(file, caffe_python, weights=weights)
    assert (trial.outcome, codes(trial.warnings)) == ("fits", [])
