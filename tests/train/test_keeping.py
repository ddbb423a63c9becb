"""What `train` keeps and reports, with real Caffe: earlier snapshots, the log and the scores."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from protofit import set as set_settings
from protofit.errors import FileError
from protofit.files import load
from protofit.tools.train import kept_log, train
from protofit.tools.train.snapshots import read_snapshot
from tests.run import models
from tests.run.models import codes, hook, simple, wait_until
from tests.savings.parts import FIXED, conv, norm, write_weights
from tests.support import cli, write

TINY = "dim: 4"


@pytest.fixture
def run(caffe_binary):
    return lambda file, **options: train(file, device="cpu", caffe=caffe_binary, **options)


def test_run_again_it_keeps_the_earlier_snapshots_and_latest_follows(run):
    run(simple(sample=TINY, snapshot=10))
    before = {path: path.read_bytes() for path in Path().glob("snap_iter_*")}
    again = run(simple(sample=TINY, snapshot=10, base_lr=0.5))
    assert codes(again.warnings) == ["snapshots_kept"]
    assert again.warnings[0].message.endswith("--snapshot snap_iter_20.solverstate")
    assert again.snapshot.name == "snap_run2_iter_20.solverstate"
    longer = run(simple(sample=TINY, snapshot=10, max_iter=30), snapshot="latest")
    assert codes(longer.warnings) == ["resumed"]
    assert longer.snapshot.name == "snap_run2_iter_30.solverstate"
    back = run("solver.prototxt", snapshot="snap_iter_10.solverstate")
    assert back.snapshot.name == "snap_run3_iter_30.solverstate"
    assert back.warnings[0].message.endswith("--snapshot snap_run2_iter_30.solverstate")
    Path("snap_run4").mkdir()
    first_again = run("solver.prototxt", snapshot="snap_iter_20.solverstate")
    assert first_again.snapshot.name == "snap_run5_iter_30.solverstate"
    assert before == {path: path.read_bytes() for path in Path().glob("snap_iter_*")}


@pytest.mark.parametrize("prefix", ["out/", "out", "out/.", ""])
def test_snapshots_are_kept_if_the_prefix_is_a_folder(run, prefix):
    Path("out").mkdir()
    file = simple(sample=TINY, snapshot=10, snapshot_prefix=f'"{prefix}"')
    first = run(file).snapshot
    before = {path: path.read_bytes() for path in Path().rglob("*_iter_*")}
    assert run(file, snapshot="latest").snapshot.samefile(first)
    again = run(file)
    assert Path(again.warnings[0].message.split()[-1]).samefile(first)
    assert again.snapshot.name == "solver_run2_iter_20.solverstate"
    assert before == {path: path.read_bytes() for path in before}


def test_snapshots_that_a_newer_caffe_put_into_a_folder_are_kept(run):
    Path("out").mkdir()
    run(simple(sample=TINY, snapshot=10, snapshot_prefix='"out/solver"'))
    file = simple(sample=TINY, snapshot=10, snapshot_prefix='"out"')
    assert run(file).snapshot.name == "solver_run2_iter_20.solverstate"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*_iter_*")}


def test_a_snapshot_of_another_run_at_max_iter_replaces_nothing(run):
    run(simple(sample=TINY, snapshot_prefix='"other"', base_lr=0.5))
    run(simple(sample=TINY))
    before = contents()
    result = run("solver.prototxt", snapshot="other_iter_20.solverstate")
    assert (result.outcome, result.snapshot.name) == ("finished", "other_iter_20.solverstate")
    assert contents() == before


def test_the_snapshot_that_it_starts_from_is_not_written_again(run):
    written = run(simple(sample=TINY)).snapshot.stat().st_mtime_ns
    assert run("solver.prototxt", snapshot="latest").snapshot.stat().st_mtime_ns == written


def test_nor_is_it_after_ctrl_c_in_the_first_test(run):
    def stop(progress):
        if progress.phase == "test":
            raise KeyboardInterrupt

    written = run(simple(sample=TINY)).snapshot.stat().st_mtime_ns
    file = simple(sample=TINY, max_iter=40, test_iter=10**9)
    result = run(file, snapshot="latest", progress=stop)
    assert (result.outcome, result.snapshot.stat().st_mtime_ns) == ("stopped", written)


@pytest.mark.parametrize("interval", [None, 10])
def test_no_iterations_twice(run, interval):
    file = simple(sample=TINY, max_iter=0, snapshot=interval)
    assert run(file).snapshot.name == "snap_iter_0.solverstate"
    before = contents()
    assert run(file).snapshot.name == "snap_run2_iter_0.solverstate"
    assert before.items() < contents().items()


@pytest.mark.parametrize("name", ["snap_iter_7.caffemodel", "snap_iter_7_score0_0.9.caffemodel"])
def test_weights_without_a_state_are_kept_too(run, name):
    """Ctrl-C could save at any iteration."""
    write(name, "")
    assert run(simple(sample=TINY)).snapshot.name == "snap_run2_iter_20.solverstate"


@pytest.mark.parametrize(
    "layers",
    [conv(more=FIXED) + norm(), conv(more=FIXED * 2, bias=True) + norm(), conv() + norm()],
    ids=["a bias is added", "a layer is gone", "a layer becomes a Scale"],
)
def test_a_folded_net_and_its_original_each_resume_their_own_run(run, layers):
    file = simple(sample="dim: 4 dim: 2 dim: 2", layers=layers, snapshot=10)
    run(file, weights=write_weights(file))
    before = contents()
    set_settings(file, fold=True, weights="snap_iter_20.caffemodel").write("out")
    for snapshot, complaint in (("latest", "of this net"), ("snap_iter_10.solverstate", "layers")):
        with pytest.raises(FileError, match=complaint):
            run("out/solver.prototxt", snapshot=snapshot)
    folded = run("out/solver.prototxt")
    assert folded.snapshot.name == "snap_run2_iter_20.solverstate"
    assert folded.warnings[0].message.endswith("this run saves snap_run2_iter_N")
    assert run("out/solver.prototxt", snapshot="latest").snapshot == folded.snapshot
    original = run(file, snapshot="latest")
    assert (original.outcome, original.snapshot.name) == ("finished", "snap_iter_20.solverstate")
    assert before.items() < contents().items()


@pytest.mark.parametrize(
    ("before", "after"), [('name: "score"', 'name: "other"'), ("", "")], ids=["renamed", "unnamed"]
)
def test_a_run_is_resumed_whatever_its_layers_are_named(run, before, after):
    def named(name, **settings):
        file, net = simple(sample=TINY, **settings), Path("net.prototxt")
        net.write_text(net.read_text().replace('name: "score"', name))
        return file

    run(named(before))
    resumed = run(named(after, max_iter=30), snapshot="latest")
    assert resumed.snapshot.name == "snap_iter_30.solverstate"


def test_a_missing_snapshot_folder_is_made(run):
    result = run(simple(sample=TINY, snapshot_prefix='"a/b/"'))
    assert (result.outcome, result.warnings) == ("finished", ())
    assert (result.snapshot.parent, result.log.name) == (Path("a/b").absolute(), "solver.log")


def test_a_solver_that_would_save_nothing_gets_snapshots(run):
    run(simple(sample=TINY, max_iter=5001, display=5000, snapshot_after_train="false"))
    saved = sorted(int(path.stem.split("_")[-1]) for path in Path().glob("*.solverstate"))
    assert saved == [1000, 2000, 3000, 4000, 5000, 5001]


@pytest.mark.parametrize(("prefix", "own"), [("snap", "snap_run2"), ("./", "solver_run2")])
def test_two_runs_at_once_save_apart(run, prefix, own):
    file = simple(sample=TINY, snapshot=10, snapshot_prefix=f'"{prefix}"')
    # Caffe 1.0 saves both solvers' snapshots under one name if the prefix is a folder.
    other, seconds = write("other.prototxt", file.read_text()), []

    def start_another(_progress):
        if not seconds:
            seconds.append(run(file))

    first, (second,) = run(other, progress=start_another), seconds
    assert (first.outcome, first.warnings, second.outcome) == ("finished", (), "finished")
    assert "another run is training" in second.warnings[0].message
    assert second.snapshot.name == f"{own}_iter_20.solverstate"
    assert first.log != second.log and not list(Path().glob("*.protofit-*"))


def test_a_claim_ends_with_its_process(run):
    code = (
        "import os; from protofit.tools.train.snapshots import Run\n"
        "with Run('.', 'snap', 'snap_run7').claimed(): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(list(Path().glob("*.protofit-*"))) == 2
    assert run(simple(sample=TINY)).snapshot.name == "snap_iter_20.solverstate"
    assert not list(Path().glob("*.protofit-*"))


def test_a_run_that_ended_while_this_one_was_starting_is_kept(run):
    file, firsts = simple(sample=TINY, max_iter="20.0"), []  # That gets an early warning.
    second = run(file, notify=lambda _notice: firsts or firsts.append(run(file)))
    assert firsts[0].snapshot.name == "snap_iter_20.solverstate"
    assert second.snapshot.name == "snap_run2_iter_20.solverstate"


@pytest.mark.parametrize("prefix", ['"snap"', '"../snap"', None])
def test_a_rerun_is_resumed_after_the_project_has_moved(run, prefix, tmp_path, monkeypatch):
    (tmp_path / "old/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "old/model")
    for _ in range(2):
        run(simple(sample=TINY, snapshot_prefix=prefix))
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new") / "model")
    file = simple(sample=TINY, snapshot_prefix=prefix, snapshot=10, max_iter=30)
    resumed = run(file, snapshot="latest")
    assert codes(resumed.warnings) == ["resumed"]
    assert resumed.snapshot.name.endswith("_run2_iter_30.solverstate")


@pytest.mark.parametrize(
    ("victim", "size"), [("caffemodel", 9), ("solverstate.h5", 1000), ("caffemodel.h5", 9)]
)
def test_latest_is_the_furthest_whole_snapshot(run, caffe_binary, victim, size):
    ending = ".h5" * victim.endswith(".h5")
    file = simple(sample=TINY, snapshot=5, snapshot_format="HDF5" if ending else None)
    result = cli("train", file, "--device=cpu", "--caffe", caffe_binary, "--snapshot", "latest")
    assert result.status == 2 and "leave --snapshot out" in result.text
    run(file)
    os.truncate(f"snap_iter_20.{victim}", size)
    resumed = run(file, snapshot="latest")
    assert codes(resumed.warnings) == ["snapshot_skipped", "snapshots_kept", "resumed"]
    assert "iteration 15" in resumed.warnings[2].message
    assert resumed.snapshot.name == f"snap_run2_iter_20.solverstate{ending}"


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_an_hdf5_snapshot_is_whole_only_once_it_is_closed(version):
    h5py, path = pytest.importorskip("h5py"), Path("a.b_iter_3.solverstate.h5")
    with h5py.File(path, "w", libver=version) as file:
        file["history/0"], file["iter"], file["learned_net"] = range(100_000), [3], b"w.h5"
        h5py.File("w.h5", "w").close()
        with pytest.raises(FileError, match="cut short"):
            read_snapshot(path, Path())
    assert read_snapshot(path, Path()).iteration == 3


@pytest.mark.parametrize("has_h5py", [True, False])
def test_an_hdf5_state_is_checked_with_its_weights(run, has_h5py, monkeypatch):
    if not has_h5py:
        monkeypatch.setitem(sys.modules, "h5py", None)
    state = run(simple(sample=TINY, snapshot_format="HDF5")).snapshot
    assert read_snapshot(state, Path()).iteration == 20
    Path("snap_iter_20.caffemodel.h5").unlink()
    with pytest.raises(FileError, match=r"cannot read snap_iter_20\.caffemodel\.h5"):
        read_snapshot(state, Path())


def test_an_hdf5_state_of_the_right_length_may_be_damaged(run):
    state = run(simple(sample=TINY, snapshot_format="HDF5")).snapshot
    state.write_bytes(state.read_bytes()[:96].ljust(state.stat().st_size, b"\0"))
    with pytest.raises(FileError, match="damaged"):
        read_snapshot(state, Path())


def test_hdf5_weights_and_a_garbled_history_are_no_states(run):
    state = run(simple(sample=TINY, snapshot_format="HDF5")).snapshot
    with pytest.importorskip("h5py").File(state, "r+") as file:
        file["history"].create_group("garbled")
    for path in (state, Path("snap_iter_20.caffemodel.h5")):
        with pytest.raises(FileError, match="damaged, or is not a solver's state"):
            read_snapshot(path, Path())


def test_the_last_scores_are_shown(caffe_binary):
    words = (
        "train",
        simple(sample=TINY, test_interval=10),
        "--device=cpu",
        "--caffe",
        caffe_binary,
    )
    (score,) = cli(*words, "--json").json["scores"]
    last = Path("snap.log").read_text().rpartition("output #0: loss = ")[2].split()[0]
    assert score == {"test_net": 0, "iteration": 20, "name": "loss", "value": float(last)}
    assert f"Test at iteration 20: loss {last}" in cli(*words).text


def test_a_test_before_the_first_step_is_no_score(run):
    result = run(simple(sample=TINY, test_interval=50, test_initialization="true"))
    assert "Test net output" in result.log.read_text()
    assert (result.outcome, result.scores) == ("finished", ())


@pytest.mark.parametrize(
    "log",
    [
        *["list.txt", "link", "a b.txt", "mean.txt", "hook.py", "db/LOG", "old.caffemodel"],
        *["unnamed.csv", "link.log", "read me.log", "word.log"],
    ],
)
def test_the_log_is_nothing_that_the_model_reads(caffe_binary, log):
    write("list.txt", "a b.txt 1\n")
    for name in ("a b.txt", "mean.txt", "db/CURRENT", "unnamed.csv", "read me.log", "word.log"):
        write(name, "x")
    Path("link.log").symlink_to("unnamed.csv")
    write("old.caffemodel", b"\x0a\x00")
    Path("link").symlink_to("list.txt")
    images = """layer { name: "i" type: "ImageData" top: "i" top: "j"
        image_data_param { source: "list.txt" } transform_param { mean_file: "mean.txt" } }"""
    code = "open('read me.log')  # from: word.log"
    file = simple(layers=images + models.stored_data("db", phase="TEST") + hook(code))
    before = models.fingerprint()
    result = cli("train", file, "--device=cpu", "--caffe", caffe_binary, "--log", log)
    assert result.status == 2 and f"--log {log} " in result.err
    assert models.fingerprint() == before


def test_an_earlier_log_is_added_to(run):
    write("empty.txt", "")
    write("notes.log", "A note\n")
    for log in ("empty.txt", "empty.txt", "notes.log"):
        run(simple(sample=TINY), log=log)
    assert Path("empty.txt").read_text().count("Starting Optimization") == 2
    assert Path("notes.log").read_text().startswith("A note\nI")


@pytest.mark.skipif(not Path("/dev/stdout").exists(), reason="needs /dev/stdout")
def test_the_log_may_be_the_output_of_a_job(capfd):
    os.write(1, b"The job starts.\n")
    kept_log.require_own_file(Path("/dev/stdout"), load(simple()), [])


@pytest.mark.parametrize(("log", "warned"), [(os.devnull, []), ("/dev/full", ["log_lost"])])
def test_the_run_is_followed_whatever_becomes_of_the_log(run, log, warned):
    if not Path(log).exists():
        pytest.skip(f"needs {log}")
    result = run(simple(sample=TINY, snapshot=10), log=log)
    assert (result.outcome, result.restarts, codes(result.warnings)) == ("finished", 0, warned)


def test_the_log_may_be_a_pipe(run):
    os.mkfifo("pipe")
    heard = []
    reader = threading.Thread(target=lambda: heard.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert run(simple(sample=TINY), log="pipe").outcome == "finished"
    reader.join()
    assert "Optimization Done" in heard[0]


def test_a_pipe_that_no_one_reads_holds_nothing_up(monkeypatch, caffe_binary):
    monkeypatch.setattr(kept_log, "_PATIENCE", 0.01)
    os.mkfifo("pipe")
    result = cli("train", simple(), "--device=cpu", "--caffe", caffe_binary, "--log", "pipe")
    assert result.status == 2 and "nothing reads this pipe" in result.text
    warned, reader = [], os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with kept_log.open_log(Path("pipe"), warned.append) as log:
        log.write(bytes(1 << 22))
    os.close(reader)
    assert codes(warned) == ["log_lost"]


def test_sigterm_still_prints_the_json(caffe_binary):
    layers = hook("n == 3 and open('running', 'w'); time.sleep(0.01)")
    file = simple(sample=TINY, layers=layers, max_iter=10**6)
    with models.start("train", file, "--device=cpu", "--caffe", caffe_binary, "--json") as protofit:
        wait_until(lambda: Path("running").exists() or protofit.poll() is not None)
        protofit.send_signal(signal.SIGTERM)
        result = json.loads(protofit.communicate()[0])
    assert (protofit.returncode, result["outcome"]) == (143, "stopped")
    assert Path(result["snapshot"]).exists()


def test_the_command_to_go_on_works_after_a_refit_elsewhere(caffe_python, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "my model").mkdir()
    monkeypatch.chdir(tmp_path / "my model")
    code = (
        "np.ones(batch << 24, 'u1'); "
        "assert not (os.path.exists('../out/s_iter_1.solverstate') and os.path.exists('broken'))"
    )
    write("broken", "")
    simple(8, 2, hook(code), TINY, snapshot=1, max_iter=2, snapshot_prefix=f'"{tmp_path}/out/s"')
    monkeypatch.chdir(tmp_path)
    words = ("--device=cpu", "--memory=100MiB", "--caffe", caffe_python)
    first = cli("train", "my model/solver.prototxt", *words)
    Path("my model/broken").unlink()
    command = shlex.split(first.out.partition("To go on: protofit")[2])
    assert load(command[1], root="my model").solver.iter_size > 1
    assert "Finished at iteration 2, on the CPU." in cli(*command).text


@pytest.mark.parametrize("options", [[], ["--json"], ["--log=/dev/stdout"]])
def test_ctrl_c_takes_a_snapshot_though_it_also_ends_the_reader(caffe_binary, options):
    layers = hook("n == 3 and open('running', 'w'); time.sleep(0.01)")
    file = simple(sample=TINY, layers=layers, max_iter=10**6, snapshot=10**5)
    with models.start("train", file, "--device=cpu", "--caffe", caffe_binary, *options) as protofit:
        wait_until(lambda: Path("running").exists() or protofit.poll() is not None)
        protofit.stdout.close()
        protofit.stderr.close()
        protofit.send_signal(signal.SIGINT)
    assert protofit.returncode == 130 and list(Path().glob("snap_iter_*.solverstate"))


@pytest.mark.parametrize("output", ["| true", ">&- 2>&-", ">/dev/full", ">/dev/full 2>&1"])
def test_training_goes_on_without_a_display(caffe_binary, output):
    if "/dev/full" in output and not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    words = ["train", simple(sample=TINY), "--device=cpu", "--caffe", caffe_binary]
    command = shlex.join(map(str, [sys.executable, "-m", "protofit", *words]))
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"{command} {output}"], capture_output=True, text=True
    )
    assert done.returncode == 0 and Path("snap_iter_20.solverstate").exists()
    assert ("cannot print" in done.stderr) if output == ">/dev/full" else not done.stderr


@pytest.mark.parametrize("fault", [SystemExit, ValueError])
def test_a_listener_that_fails_does_not_cost_the_snapshot(run, fault):
    def stop(progress):
        if progress.iteration:
            raise KeyboardInterrupt

    def fail(notice):
        raise fault

    layers = hook("time.sleep(0.01)")
    file = simple(sample=TINY, layers=layers, max_iter=10**6, snapshot=10**5, display=1)
    result = run(file, progress=stop, notify=fail)
    assert result.outcome == "stopped" and result.snapshot.exists()


@pytest.mark.parametrize(("form", "ending"), [(None, ""), ("HDF5", ".h5")])
def test_a_moved_snapshot_does_not_get_the_weights_of_another_run(run, form, ending):
    run(simple(sample=TINY, snapshot=10, snapshot_format=form))
    Path("old").mkdir()
    for path in list(Path().glob("snap_iter_*")):
        path.rename("old" / path)
    run(simple(sample=TINY, snapshot=10, base_lr=0.5, snapshot_format=form))
    with pytest.raises(FileError, match=r"--weights old/snap_iter_10\.caffemodel"):
        run("solver.prototxt", snapshot=f"old/snap_iter_10.solverstate{ending}")
