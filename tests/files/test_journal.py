"""Real processes that are killed, or that write at the same time."""

import errno
import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

import protofit
from protofit import FileError
from protofit.files import journal, locks
from tests import nets
from tests.files.test_writing import contents
from tests.support import write

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(params=["net.prototxt", "nets/net.prototxt"])
def plan(request):
    solver = nets.classifier()
    Path("nets").mkdir()
    Path("net.prototxt").replace(request.param)
    solver.write_text(solver.read_text().replace("net.prototxt", request.param))
    return protofit.set(protofit.load(solver), batch_size=4)


def start(job, owner, step, call, action):
    """Do `job` in another process, which does `action` before that call of `step`."""
    if process := os.fork():
        return process
    real, calls = getattr(owner, step), []

    def watched(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            action()
        return real(*arguments)

    setattr(owner, step, watched)
    try:
        job()
        os._exit(0)
    finally:
        os._exit(1)


def kill(job, owner=Path, step="replace", call=2):
    process = start(job, owner, step, call, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert os.waitpid(process, 0)[1] == signal.SIGKILL


def paused_between_renames(job, seconds):
    reading, writing = os.pipe()
    process = start(job, Path, "replace", 2, lambda: (os.write(writing, b"."), time.sleep(seconds)))
    os.close(writing)
    assert os.read(reading, 1)
    os.close(reading)
    return process


def on_disk(plan):
    return [file.path.read_bytes() for file in plan.model.files]


@pytest.mark.parametrize("first_read", [0, 1])
def test_a_kill_between_renames_is_undone_by_the_next_reader(plan, first_read):
    before = contents()
    kill(plan.write_in_place)
    assert on_disk(plan) == [plan.model.files[0].data, plan.model.files[1].original]
    with pytest.raises(FileError, match=r"solver\.prototxt is as it was before"):
        protofit.load(plan.model.files[first_read].path)
    assert contents() == before


@pytest.mark.parametrize(
    ("owner", "step", "call"), [(os, "fsync", 1), (os, "fsync", 4), (Path, "replace", 1)]
)
def test_a_kill_before_the_first_rename_leaves_nothing_behind(plan, owner, step, call):
    before = contents()
    kill(plan.write_in_place, owner, step, call)
    with journal.locked([Path.cwd(), Path.cwd() / "nets"]):
        assert {
            path: data for path, data in contents().items() if path.name != journal.NAME
        } == before
    assert contents() == before


def test_a_kill_after_the_last_rename_keeps_the_edit_and_the_backups(plan):
    kill(plan.write_in_place, Path, "unlink", 1)
    assert protofit.load("solver.prototxt").solver.param.iter_size == 4
    for file in plan.model.files:
        assert file.path.read_bytes() == file.data
        assert Path(f"{file.path}.bak").read_bytes() == file.original


def test_a_kill_while_undoing_is_undone_too(plan):
    before = contents()
    kill(plan.write_in_place)
    kill(lambda: protofit.load("solver.prototxt"), Path, "unlink", 1)
    protofit.load("solver.prototxt")
    assert contents() == before


def test_a_kill_in_an_output_folder_gives_back_the_other_model(plan):
    write("out/net.prototxt", "# another model\n")
    before = contents()
    kill(lambda: plan.write("out"))
    with pytest.raises(FileError, match="as it was before"):
        protofit.load("out/solver.prototxt")
    assert contents() == before


def test_a_file_edited_after_the_kill_is_not_touched(plan):
    kill(plan.write_in_place)
    write("solver.prototxt", Path("solver.prototxt").read_text() + "# mine\n")
    before = contents()
    for _ in range(2):
        with pytest.raises(FileError, match=r"may not belong together.*solver\.prototxt\.bak"):
            protofit.load("solver.prototxt")
    assert contents() == before


def test_a_copied_folder_is_undone_by_itself(plan, tmp_path_factory):
    kill(plan.write_in_place)
    before, copy = contents(), shutil.copytree(".", tmp_path_factory.mktemp("copy") / "model")
    with suppress(FileError):
        protofit.load(copy / "solver.prototxt")
    assert (copy / "solver.prototxt").read_bytes() == plan.model.files[0].original
    assert contents() == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda notes: notes.update(version=2),
        lambda notes: notes["swaps"][0].update(staged="solver.prototxt.bak"),
        dict.clear,
    ],
)
def test_an_unknown_journal_is_refused(plan, damage):
    kill(plan.write_in_place)
    notes = json.loads(Path(journal.NAME).read_text())
    damage(notes)
    write(journal.NAME, json.dumps(notes))
    before = contents()
    with pytest.raises(FileError, match="cannot read its journal"):
        protofit.load("solver.prototxt")
    assert contents() == before


def test_a_second_writer_waits_and_then_refuses(plan):
    other = protofit.set(protofit.load("solver.prototxt"), batch_size=8)
    process = paused_between_renames(plan.write_in_place, 0.1)
    with pytest.raises(FileError, match="has changed since it was read"):
        other.write_in_place()
    assert os.waitpid(process, 0)[1] == 0
    assert on_disk(plan) == [file.data for file in plan.model.files]


def test_a_reader_waits_for_a_writer(plan):
    process = paused_between_renames(plan.write_in_place, 0.1)
    read = protofit.load("solver.prototxt")
    assert os.waitpid(process, 0)[1] == 0
    assert [file.data for file in read.files] == [file.data for file in plan.model.files]


def test_waiting_has_an_end(plan, monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0)
    process = paused_between_renames(plan.write_in_place, 60)
    try:
        with pytest.raises(FileError, match="another run of protofit is writing"):
            protofit.load("solver.prototxt")
    finally:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_disk_without_locks_is_written_but_never_undone(plan, monkeypatch):
    monkeypatch.setattr("portalocker.portalocker.LOCKER", failing(errno.ENOLCK))
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0)
    protofit.load(plan.write("out").paths[0])
    kill(plan.write_in_place)
    with pytest.raises(FileError, match="check the files there"):
        protofit.load("solver.prototxt")


def test_a_read_only_folder_is_read_unless_it_is_half_written(plan, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(locks, "_take", failing(errno.EROFS))
        protofit.load("solver.prototxt")
    kill(plan.write_in_place)
    monkeypatch.setattr(locks, "_take", failing(errno.EROFS))
    with pytest.raises(FileError, match="half written"):
        protofit.load("solver.prototxt")
