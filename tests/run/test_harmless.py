"""A test-run changes no file, and leaves nothing behind however it ends."""

import os
import signal
from pathlib import Path

import h5py
import pytest

from protofit import check
from protofit.files import load
from protofit.run.trial_files import Schedule, write_trial_files
from tests.run import models
from tests.run.forks import fork  # noqa: F401
from tests.run.models import HEAD, codes, fingerprint, hook, is_gone, simple, wait_until
from tests.support import find_target, write

# ruff: noqa: F811

# It starts a child in a session of its own, says who they are, and hangs.
HANG = (
    "child = subprocess.Popen(['sleep', '600'], start_new_session=True); "
    "open('new', 'w').write('%d %d' % (os.getpid(), child.pid)); os.rename('new', 'pids'); "
    "time.sleep(600)"
)


def pids():
    return [int(pid) for pid in Path("pids").read_text().split()]


def test_no_file_is_created_locked_or_changed(any_caffe, temp_folder):
    plyvel = pytest.importorskip("plyvel")
    models.make_lmdb("train_db")
    in_use = plyvel.DB("test_db", create_if_missing=True)  # Its lock is held throughout.
    in_use.put(b"0", models.record())
    with h5py.File("extra.h5", "w") as file:
        file["extra"] = [[1.0], [2.0]]
    write("extra.txt", "extra.h5\n")
    write("features.h5", "a week's work")
    write("snap_iter_1.caffemodel", "another week's")
    layers = """
        layer { name: "extra" type: "HDF5Data" top: "extra"
                hdf5_data_param { source: "extra.txt" batch_size: 2 } }
        layer { name: "dump" type: "HDF5Output" bottom: "data" bottom: "label"
                hdf5_output_param { file_name: "features.h5" } }"""
    data = models.stored_data("train_db") + models.stored_data("test_db", 2, "TEST", "LEVELDB")
    file = models.solver(data + layers + hook("1") + HEAD, snapshot=1, snapshot_after_train="true")
    before = fingerprint()
    with h5py.File("extra.h5", "r"):
        trial = check(load(file), device="cpu", caffe=any_caffe)
    assert (trial.outcome, codes(trial.warnings)) == ("fits", [])
    assert fingerprint() == before
    assert not list(temp_folder.iterdir())
    in_use.close()


def test_a_forks_outputs_are_diverted_and_its_inputs_are_not(tmp_path):
    layers = """
        layer { name: "ssd" type: "DetectionOutput" bottom: "data" detection_output_param {
                save_output_param { output_directory: "results" name_size_file: "sizes.txt" } } }
        layer { name: "mat" type: "MatWrite" bottom: "data"
                mat_write_param { prefix: "features/" } }"""
    write("sizes.txt", "")
    model = load(simple(layers=layers))
    folder = tmp_path / "scratch"
    folder.mkdir()
    target = find_target(model, device="cpu")
    write_trial_files(model, target, folder, Schedule.of(model, target))
    ssd, mat = load(folder / "solver.prototxt").nets[1].layers[1:3]
    saving = "detection_output_param.save_output_param."
    assert folder in model.path(ssd.text(saving + "output_directory")).parents
    assert folder in model.path(mat.text("mat_write_param.prefix")).parents
    assert ssd.text(saving + "name_size_file") == "sizes.txt"


def test_a_hung_run_times_out_and_leaves_nothing(caffe_binary, temp_folder):
    def let_it_hang_first(_text):
        wait_until(Path("pids").exists)

    model = load(simple(layers=hook(HANG)))
    trial = check(model, device="cpu", caffe=caffe_binary, timeout=0.2, progress=let_it_hang_first)
    assert (trial.outcome, trial.phase) == ("timeout", "train")
    wait_until(lambda: all(map(is_gone, pids())))
    assert not list(temp_folder.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(caffe_binary, temp_folder, number):
    with start_hanging(caffe_binary) as protofit:
        protofit.send_signal(number)
        assert protofit.wait() == 128 + number
        assert b"Traceback" not in protofit.stderr.read()
    wait_until(lambda: all(map(is_gone, pids())))
    assert not list(temp_folder.iterdir())


def test_caffe_does_not_outlive_a_killed_protofit(caffe_binary, temp_folder):
    with start_hanging(caffe_binary) as protofit:
        protofit.kill()
    caffe, its_child = pids()
    os.kill(its_child, signal.SIGKILL)
    wait_until(lambda: is_gone(caffe) and not list(temp_folder.iterdir()))


def start_hanging(caffe):
    file = simple(layers=hook(HANG))
    protofit = models.start("check", file, "--device", "cpu", "--caffe", caffe)
    wait_until(lambda: Path("pids").exists() or protofit.poll() is not None)
    return protofit


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"snapshot_prefix": '"gone/snap"'}, ["snapshot_folder_missing"]),
        ({"snapshot_prefix": '"gone/"'}, ["snapshot_folder_missing"]),
        ({"snapshot_prefix": '"gone/snap"', "snapshot_after_train": "false"}, []),
        ({"snapshot_prefix": '"closed/snap"'}, ["snapshot_folder_read_only"]),
        ({"snapshot_prefix": None}, []),
        ({"device_id": "[0, 1]"}, ["several_cards"]),
    ],
)
def test_what_one_step_cannot_show(fork, fields, expected):
    Path("closed").mkdir(0o555)
    assert codes(check(simple(**fields), caffe=fork("tsn")).warnings) == expected
