"""Training with real Caffe that is killed, runs out of memory or is stopped."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from protofit.files import load
from protofit.sizes import MIB
from protofit.tools.train import attempt, train
from tests.run import models
from tests.run.models import codes, hook, is_gone, simple, wait_until
from tests.support import cli, find_target, pycaffe, write

COUNT = "open('passes', 'a').write('.'); "
DIE = "os.kill(os.getpid(), 9)"
TINY = "dim: 4"


def on_cpu(file, caffe, **options):
    return train(load(file), device="cpu", caffe=caffe, **options)


def passes():
    return len(Path("passes").read_text())


def message_of(run, code):
    return next(notice.message for notice in run.warnings if notice.code == code)


def test_a_quiet_run_keeps_the_log_and_shows_progress(any_caffe, temp_folder):
    seen = []
    file = simple(sample=TINY, snapshot=10, solver_mode="GPU", device_id=3)
    run = on_cpu(file, any_caffe, progress=seen.append)
    assert (run.outcome, run.iteration, run.restarts, run.warnings) == ("finished", 20, 0, ())
    assert run.snapshot == Path("snap_iter_20.solverstate").absolute()
    assert "Optimization Done" in Path("snap.log").read_text()
    assert (seen[-1].iteration, seen[-1].max_iter) == (20, 20) and 0 < seen[-1].loss < 0.7
    assert not list(temp_folder.iterdir())


def test_killed_midway_it_ends_at_max_iter_without_starting_over(any_caffe):
    layers = hook(COUNT + f"n == 13 and first_time('killed') and {DIE}")
    file = simple(sample=TINY, layers=layers, snapshot=5, momentum=0.9, display=7)
    run = on_cpu(file, any_caffe)
    assert (run.outcome, run.restarts, passes()) == ("finished", 1, 13 + 10)
    assert codes(run.warnings) == ["crashed", "resumed"]
    assert "SIGKILL" in message_of(run, "crashed")
    assert "iteration 10" in message_of(run, "resumed")
    assert "from its beginning" in message_of(run, "resumed")


@pytest.mark.parametrize(
    "name", ["模型".encode("gbk"), "表示".encode("shift_jis")], ids=["GBK", "SJIS"]
)
def test_it_resumes_from_a_folder_that_is_not_named_in_utf8(any_caffe, name):
    layers = hook(COUNT + f"n == 13 and first_time('killed') and {DIE}")
    file = simple(sample=TINY, layers=layers, snapshot=5, snapshot_prefix='"NAME/snap"')
    write(file, file.read_bytes().replace(b"NAME", name.replace(b"\\", b"\\\\")))
    run = on_cpu(file, any_caffe)
    assert (run.outcome, codes(run.warnings)) == ("finished", ["crashed", "resumed"])
    assert os.fsencode(run.snapshot.parent.name) == name and passes() == 13 + 11


@pytest.mark.parametrize(
    ("kind", "victim", "size"),
    [
        ("BINARYPROTO", "solverstate", 40),
        ("BINARYPROTO", "caffemodel", 0),
        ("BINARYPROTO", "caffemodel", 99),
        ("HDF5", "solverstate.h5", 999),
    ],
)
def test_a_snapshot_that_was_cut_short_is_skipped(caffe_binary, kind, victim, size):
    damage = f"(os.truncate('snap_iter_10.{victim}', {size}), {DIE})"
    layers = hook(COUNT + f"n == 11 and first_time('killed') and {damage}")
    file = simple(sample=TINY, layers=layers, snapshot=5, snapshot_format=kind, display=7)
    run = on_cpu(file, caffe_binary)
    assert (run.outcome, passes()) == ("finished", 11 + 15)
    assert "snap_iter_10" in message_of(run, "snapshot_skipped")


def test_a_snapshot_that_only_caffe_finds_damaged_is_skipped(caffe_binary):
    weights = "'snap_iter_10.caffemodel.h5'"
    damage = f"(os.pwrite(os.open({weights}, os.O_WRONLY), bytes(999), 96), {DIE})"
    layers = hook(COUNT + f"n == 11 and first_time('killed') and {damage}")
    file = simple(sample=TINY, layers=layers, snapshot=5, snapshot_format="HDF5", display=7)
    run = on_cpu(file, caffe_binary)
    assert (run.outcome, passes()) == ("finished", 11 + 15)
    assert "Caffe cannot load snap_iter_10" in message_of(run, "snapshot_skipped")


def test_it_resumes_from_weights_and_a_prefix_that_is_not_written(caffe_binary, caffe_python):
    layers = hook(f"n == 8 and first_time('killed') and {DIE}")
    file = simple(sample=TINY, layers=layers, snapshot=5, snapshot_prefix=None)
    pycaffe(caffe_python, "caffe.Net('net.prototxt', caffe.TEST).save('w.caffemodel')")
    run = on_cpu(file, caffe_binary, weights="w.caffemodel")
    assert (run.outcome, run.snapshot.name) == ("finished", "solver_iter_20.solverstate")
    assert Path("solver.log").read_text().count("Finetuning from") == 1


def test_two_deaths_without_progress_end_it(caffe_binary):
    run = on_cpu(simple(sample=TINY, layers=hook(COUNT + f"n == 3 and {DIE}")), caffe_binary)
    assert (run.outcome, passes(), run.snapshot) == ("error", 6, None)
    assert codes(run.warnings) == ["crashed", "started_over"]


def test_an_exception_in_mid_run_gets_one_more_chance(caffe_python):
    layers = hook(COUNT + "assert not os.path.exists('snap_iter_5.solverstate'), 'bad sample'")
    run = on_cpu(simple(sample=TINY, layers=layers, snapshot=5), caffe_python)
    assert (run.outcome, passes(), run.snapshot.name) == ("error", 7, "snap_iter_5.solverstate")
    assert run.message.endswith("AssertionError: bad sample")


def test_any_number_of_deaths_with_progress_do_not(caffe_binary):
    run = on_cpu(simple(sample=TINY, layers=hook(f"n == 7 and {DIE}"), snapshot=5), caffe_binary)
    assert (run.outcome, run.restarts) == ("finished", 3)


def test_a_fault_in_the_model_ends_it_at_once(caffe_binary):
    file = simple(layers='layer { type: "Nonesuch" }')
    result = cli("train", file, "--device=cpu", "--caffe", caffe_binary, "--json")
    assert (result.status, result.json["outcome"], result.json["restarts"]) == (3, "error", 0)
    assert "Unknown layer type: Nonesuch" in result.json["message"]


def test_out_of_memory_is_refitted_on_a_copy_and_finishes(any_caffe):
    noise = 'data_filler { type: "constant" value: 0.001 } data_filler { } shape'
    file = simple(train=120, max_iter=2, snapshot=1)
    net = write("net.prototxt", Path("net.prototxt").read_text().replace("{ shape", "{ " + noise))
    before = file.read_bytes(), net.read_bytes()
    run = on_cpu(file, any_caffe, memory="100MiB")
    assert (run.outcome, run.restarts, run.snapshot.name) == (
        "finished",
        1,
        "snap_iter_2.solverstate",
    )
    assert (file.read_bytes(), net.read_bytes()) == before
    copy = load(run.solver)
    batch = copy.nets[0].layers[0].integer("dummy_data_param.shape.dim")
    assert batch < 120 and batch * copy.solver.iter_size == 120
    assert f"dim 120 to {batch}" in message_of(run, "refitted")


def test_a_need_that_comes_late_halves_the_batch_and_resumes(caffe_python):
    late = "os.path.exists('snap_iter_5.solverstate') and n > 1 and np.ones(batch << 24, 'u1')"
    run = on_cpu(simple(8, 2, hook(late), TINY, snapshot=5), caffe_python, memory="100MiB")
    assert (run.outcome, codes(run.warnings)[:2]) == ("finished", ["crashed", "refitted"])
    assert "iteration 5" in message_of(run, "resumed")
    assert load(run.solver).solver.iter_size == 2


def test_a_late_need_in_validation_halves_the_test_batch(caffe_python):
    late = hook("n > 1 and np.ones(batch << 24, 'u1')", "TEST")
    file = simple(2, 9, late, TINY, test_iter=2, test_interval=15, snapshot=5)
    run = on_cpu(file, caffe_python, memory="100MiB")
    assert run.outcome == "finished"
    assert "dim 9 to 3" in message_of(run, "refitted")
    assert (load(run.solver).solver.iter_size, load(run.solver).solver.param.test_iter) == (1, [6])


def test_when_nothing_fits_it_says_so(caffe_python):
    file = simple(1, 1, hook("np.ones(200 << 20, 'u1')"), TINY)
    result = cli("train", file, "--device=cpu", "--memory=100MiB", "--caffe", caffe_python)
    assert result.status == 1 and "It cannot be refitted" in result.text


@pytest.mark.parametrize(
    ("number", "after_train"), [(signal.SIGINT, "false"), (signal.SIGTERM, "true")]
)
def test_an_interrupt_snapshots_and_stops(any_caffe, temp_folder, number, after_train):
    layers = hook("n == 3 and open('pid', 'w').write(str(os.getpid())); time.sleep(0.01)")
    file = simple(sample=TINY, layers=layers, max_iter=10**6, snapshot_after_train=after_train)
    with models.start("train", file, "--device=cpu", "--caffe", any_caffe) as protofit:
        wait_until(lambda: Path("pid").exists() or protofit.poll() is not None)
        protofit.send_signal(number)
        out, err = protofit.communicate()
    assert (protofit.returncode, err) == (128 + number, b"")
    (state,) = Path().glob("snap_iter_*.solverstate")
    assert is_gone(int(Path("pid").read_text())) and not list(temp_folder.iterdir())
    if number == signal.SIGINT:
        reached = int(state.stem.rpartition("_")[2])
        write(file, file.read_text().replace("1000000", str(reached + 2)))
        result = cli(*shlex.split(out.decode().partition("To go on: protofit")[2]))
        assert f"resuming from iteration {reached}" in result.text
        assert f"Finished at iteration {reached + 2}, on the CPU." in result.text


def test_where_caffe_hears_ctrl_c_itself_as_on_windows_it_gets_time_to_save(
    caffe_binary, monkeypatch
):
    def press_ctrl_c(progress):
        if progress.loss is not None:
            os.kill(int(Path("pid").read_text()), signal.SIGINT)
            raise KeyboardInterrupt

    monkeypatch.setattr(attempt, "sys", SimpleNamespace(platform="win32"))
    layers = hook("n == 1 and open('pid', 'w').write(str(os.getpid())); n == 2 and time.sleep(1)")
    run = on_cpu(
        simple(sample=TINY, layers=layers, max_iter=10**6), caffe_binary, progress=press_ctrl_c
    )
    assert run.outcome == "stopped" and run.snapshot and "a snapshot was taken" in run.message


def test_a_closed_terminal_gives_a_snapshot_and_training_goes_on(any_caffe):
    wait = "n == 3 and open('running', 'w'); glob('snap_iter_*.solverstate') or time.sleep(0.05)"
    file = simple(sample=TINY, layers=hook(f"from glob import glob; {wait}"), max_iter=900)
    terminal, its_end = os.openpty()
    words = [sys.executable, "-m", "protofit", "train", file, "--device=cpu", "--caffe", any_caffe]
    with subprocess.Popen(words, stdin=its_end, stdout=its_end, stderr=its_end) as protofit:
        wait_until(lambda: Path("running").exists() or protofit.poll() is not None)
        os.close(terminal)
        os.close(its_end)
        protofit.send_signal(signal.SIGHUP)
    assert protofit.returncode == 0 and Path("snap_iter_900.solverstate").exists()
    assert len(list(Path().glob("*.solverstate"))) == 2


@pytest.mark.gpu
def test_on_a_real_card_it_survives_a_kill(gpu_caffe):
    layers = hook(f"n == 13 and first_time('killed') and {DIE}")
    run = train(load(simple(layers=layers, snapshot=5)), caffe=gpu_caffe)
    assert (run.outcome, run.restarts) == ("finished", 1), run.message


@pytest.mark.gpu
def test_on_a_real_card_it_is_refitted(gpu_caffe):
    tiles = "".join(
        f'layer {{ name: "t{n}" type: "Tile" bottom: "data" top: "t{n}" '
        f'tile_param {{ tiles: 16 }} }} layer {{ name: "s{n}" type: "Silence" bottom: "t{n}" }}'
        for n in range(find_target(None).memory_bytes // (1024 * MIB) + 1)
    )
    run = train(load(simple(64, 1, tiles, max_iter=2)), caffe=gpu_caffe)
    assert run.outcome == "finished" and "refitted" in codes(run.warnings)


def test_a_layer_that_exits_quietly_has_not_finished_the_run(caffe_python):
    file = simple(sample=TINY, layers=hook("n == 3 and os._exit(0)"))
    assert cli("train", file, "--device=cpu", "--caffe", caffe_python).status == 3


def test_the_log_is_never_one_of_the_models_files(caffe_binary):
    file = simple(sample=TINY)
    result = cli("train", file, "--device=cpu", "--caffe", caffe_binary, "--log", "net.prototxt")
    assert result.status == 2 and "own files" in result.err
