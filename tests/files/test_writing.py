import errno
import os
import stat
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import protofit
from protofit import FileError
from protofit.files.writing import write_in_place, write_to
from tests import nets
from tests.nets import BODY, codes, database
from tests.support import pycaffe, write


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def plan():
    return protofit.set(protofit.load(nets.classifier()), batch_size=4)


def test_only_the_values_bytes_change():
    net = (
        b"# \x83\x65\x83\x58\x83\x67\r\n#batch_size: 99\r\nfork_only { a: [1,2] b: WORD }\r\n"
        + (database(None, "0x10 # why\r\n", 12) + BODY).encode()
    )
    solver = nets.solver(net, "richness:200;")
    old_solver = solver.read_bytes()
    protofit.set(protofit.load(solver), batch_size=4).write_in_place()
    assert Path("net.prototxt").read_bytes() == net.replace(b"0x10", b"4")
    assert solver.read_bytes() == old_solver.replace(
        b"max_iter: 10\n", b"max_iter: 10\niter_size: 4\n"
    )


def test_a_folder_gets_the_whole_set_with_the_solver_leading_to_the_new_net():
    deploy = write("deploy.prototxt", nets.inputs("data", 1, 3, 12, 12) + nets.conv("conv", "data"))
    model = protofit.load(nets.classifier(), deploy=deploy)
    before = contents()
    written = protofit.set(model, batch_size=16).write("a/b")
    assert [path.as_posix() for path in written.paths] == [
        "a/b/solver.prototxt",
        "a/b/net.prototxt",
        "a/b/deploy.prototxt",
    ]
    assert [(each.old, each.new) for each in written.changes] == [
        ("net.prototxt", "a/b/net.prototxt")
    ]
    assert protofit.load(written.paths[0]).files[1].path == Path("a/b/net.prototxt")
    assert before.items() <= contents().items()


def test_a_folder_outside_the_root_is_named_in_full(plan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere").resolve()
    assert (
        protofit.read(plan.write(folder).paths[0]).get("net")
        == (folder / "net.prototxt").as_posix()
    )


def test_a_name_above_the_root_that_is_not_ascii_stays_out_of_the_solver():
    write("José/project/net.prototxt", nets.database(None, 8, 12) + BODY)
    model = protofit.load(write("José/project/solver.prototxt", 'net: "net.prototxt"'))
    assert write_to(model, Path("José/out")).paths[0].read_text() == 'net: "../out/net.prototxt"'


def test_a_folder_never_overwrites_an_input(plan):
    Path("out").mkdir()
    Path("out/net.prototxt").symlink_to("../net.prototxt")
    before = contents()
    for folder in (".", "out"):
        with pytest.raises(FileError, match="would overwrite"):
            plan.write(folder)
    assert contents() == before


def test_a_folder_keeps_a_different_file_but_not_the_same_one(plan):
    write("out/solver.prototxt", "# another model\n")
    first, again = plan.write("out"), plan.write("out")
    assert first.backups == (Path("out/solver.prototxt.bak"),)
    assert first.backups[0].read_text() == "# another model\n"
    assert codes(first) == ["replaced"]
    assert (again.backups, again.warnings) == ((), ())
    assert len(list(Path("out").iterdir())) == 3


@pytest.mark.parametrize("leads_to", ["../other.prototxt", "../missing.prototxt"])
def test_a_folder_is_not_written_through_links(plan, leads_to):
    other = write("other.prototxt", "# another model\n")
    Path("out").mkdir()
    Path("out/net.prototxt").symlink_to(leads_to)
    os.link(other, "out/solver.prototxt")
    written = plan.write("out")
    assert other.read_text() == "# another model\n"
    assert not Path("missing.prototxt").exists()
    assert written.paths[1].read_bytes() == plan.model.files[1].data
    assert os.readlink(written.backups[1]) == leads_to


def test_in_place_refuses_a_read_only_file(plan):
    Path("net.prototxt").chmod(0o444)
    before = contents()
    with pytest.raises(FileError, match=r"net\.prototxt is read-only"):
        plan.write_in_place()
    assert contents() == before


def test_two_files_of_one_name_do_not_collide():
    write("train/net.prototxt", database(None, 8, 12) + BODY)
    write("test/net.prototxt", database(None, 5, 12) + BODY)
    solver = write(
        "s.prototxt", 'train_net: "train/net.prototxt" test_net: "test/net.prototxt" test_iter: 1'
    )
    written = protofit.set(protofit.load(solver), batch_size=4).write("out")
    assert codes(written) == ["renamed"]
    assert [net.batch_size for net in protofit.estimate(protofit.load(written.paths[0])).nets] == [
        4,
        5,
    ]


def test_in_place_keeps_links_permissions_and_every_backup():
    solver = nets.classifier()
    original = Path("net.prototxt").replace("real.prototxt").read_bytes()
    Path("net.prototxt").symlink_to("real.prototxt")
    Path("real.prototxt").chmod(0o640)
    first, second = (
        protofit.set(protofit.load(solver), batch_size=size).write_in_place() for size in (8, 4)
    )
    assert Path("net.prototxt").is_symlink()
    assert stat.S_IMODE(Path("real.prototxt").stat().st_mode) == 0o640
    assert first.backups[1].read_bytes() == original
    assert second.backups[1].read_bytes() == original.replace(b"size: 16", b"size: 8")


def test_a_file_that_changed_since_it_was_read_is_kept(plan):
    write("net.prototxt", "# mine\n")
    before = contents()
    with pytest.raises(FileError, match="has changed since"):
        plan.write_in_place()
    assert contents() == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("owner", "step", "calls"), [*((os, "fsync", n) for n in (1, 2, 3)), (Path, "replace", 2)]
)
@pytest.mark.parametrize("in_place", [True, False])
def test_files_change_together_or_not_at_all(
    plan, monkeypatch, failure, owner, step, calls, in_place
):
    before, real, seen = contents(), getattr(owner, step), []

    def failing(*arguments):
        seen.append(arguments)
        if len(seen) == calls:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(owner, step, failing)
    with pytest.raises((FileError, KeyboardInterrupt)):
        plan.write_in_place() if in_place else plan.write("new/folder")
    assert contents() == before


def test_a_name_that_is_too_long_for_a_backup_leaves_nothing_behind():
    name = "n" * (os.pathconf(".", "PC_NAME_MAX") - 2)
    model = protofit.load(write(name, nets.inputs("data", 8, 3, 12, 12)))
    plan, before = protofit.set(model, batch_size=4), contents()
    with pytest.raises(FileError, match="too long; no file was changed"):
        plan.write_in_place()
    assert contents() == before
    plan.write("new")
    assert [path.name for path in Path("new").iterdir()] == [name]


@pytest.mark.parametrize("folder", ["a\nb", "a\tb/c", "a\\b"])
def test_a_folder_that_the_solver_cannot_name_is_refused(plan, folder):
    before = contents()
    with pytest.raises(FileError, match="cannot name its net"):
        plan.write(folder)
    assert contents() == before


def test_one_file_keeps_what_was_there():
    net = protofit.read(write("net.prototxt", BODY)).set("name", "new")
    assert net.write("other.prototxt") is net.write("other.prototxt") is None
    assert net.write("net.prototxt").read_text() == BODY


def folded(plan, pieces):
    return replace(plan.model, weights=Path("w.caffemodel"), reweighing=lambda _old: pieces())


def test_a_large_file_is_streamed_with_the_set(plan):
    write("out/w_folded.caffemodel", "old")
    written = write_to(folded(plan, lambda: [b"a", b"b"]), Path("out"))
    assert written.paths[-1].read_bytes() == b"ab"
    assert [path.read_text() for path in written.backups] == ["old"]


@pytest.mark.parametrize("failing_call", [1, 2])
def test_a_stream_that_fails_writes_nothing(plan, failing_call):
    before, calls = contents(), []

    def pieces():
        calls.append(True)
        yield b"a"
        if len(calls) == failing_call:
            raise FileError("damaged")

    with pytest.raises(FileError, match="damaged"):
        write_to(folded(plan, pieces), Path("out"))
    assert contents() == before


def test_the_given_weights_are_never_replaced(plan):
    Path("w.caffemodel").symlink_to(write("out/w_folded.caffemodel", "trained"))
    with pytest.raises(FileError, match="would overwrite"):
        write_to(folded(plan, lambda: [b"folded"]), Path("out"))


def test_solvers_of_one_net_are_written_together(plan):
    second = write("later/solver.prototxt", Path("solver.prototxt").read_text() + "iter_size: 2")
    other = protofit.set(second, batch_size=4).model
    with pytest.raises(FileError, match="different edits"):
        write_in_place(plan.model, [protofit.load(second)])
    for written in write_to(plan.model, Path("out"), [other]), write_in_place(plan.model, [other]):
        models = [protofit.load(solver) for solver in written.solvers]
        assert len(written.paths) == 3
        assert [model.solver.iter_size for model in models] == [4, 8]
        assert {model.files[1].path for model in models} == {written.paths[1]}


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
@pytest.mark.parametrize("folder", ["./-x", os.fsdecode(b"caf\xe9"), 'a "b" $c'])
def test_caffe_finds_the_net_in_a_folder_with_an_odd_name(folder, caffe_python):
    net = 'layer { name: "d" type: "DummyData" top: "d" dummy_data_param { shape { dim: 7 } } }'
    solver = protofit.set(nets.solver(net), batch_size=1).write(folder).paths[0]
    assert protofit.load(solver).files[1].path == Path(folder, "net.prototxt")
    solver.replace("moved.prototxt")
    script = "print(caffe.get_solver('moved.prototxt').net.blobs['d'].count)"
    assert pycaffe(caffe_python, script) == 1
