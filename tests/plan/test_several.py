"""Several solvers of one net change together, and none is left behind."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import protofit
from tests import nets
from tests.support import SAMPLES, cli, write

EXACT = {"engine": "caffe", "overhead": 0}
WORDS = ["--engine", "caffe", "--overhead", "0", "--headroom", "0", "--no-verify"]


def solvers(*fields, folder="."):
    nets.classifier(batch=12, test_batch=8, crop=64).unlink()
    texts = (f'net: "net.prototxt"\nmax_iter: 9\n{each}\n' for each in fields)
    return [write(f"{folder if n else '.'}/s{n}.prototxt", text) for n, text in enumerate(texts)]


def counts(solver):
    """The samples in a step, and those that a test scores."""
    settings = protofit.set(protofit.load(solver, root=".")).settings
    scored = [size * count for size, count in zip(settings.test_batch_sizes, settings.test_iters)]
    return settings.batch_size * settings.iter_size, scored


def need(solver, **values):
    return protofit.set(solver, **EXACT, **values).after.total_bytes


def test_each_keeps_its_own_samples_and_each_fits():
    tests = "test_interval: 3 test_iter:"
    files = solvers(f"iter_size: 5 {tests} 5", f'type: "Adam" {tests} 2', "iter_size: 2")
    before, memory = list(map(counts, files)), need(files[0], batch_size=5, test_batch_size=2)
    plan = protofit.fit(files, memory=memory, headroom=0, verify=False, **EXACT)
    assert (plan.fits, plan.training, plan.settings.batch_size) == (True, "identical", 4)
    assert [each.settings.iter_size for each in (plan, *plan.others)] == [15, 3, 6]
    written = plan.write("out").solvers
    assert list(map(counts, written)) == before
    assert max(map(need, written)) == plan.after.total_bytes <= memory


def test_nothing_fits_if_one_solver_does_not():
    files = solvers("", 'type: "Adam"')
    memory = need(files[0], batch_size=1)
    fits = [
        protofit.fit(each, memory=memory, headroom=0, verify=False, **EXACT).fits
        for each in (files[0], files)
    ]
    assert fits == [True, False]


def test_set_refuses_a_batch_that_one_solver_cannot_keep():
    files = solvers("iter_size: 2", "iter_size: 3")
    assert [it.settings.iter_size for it in protofit.set(files, batch_size=6).others] == [6]
    with pytest.raises(protofit.EditError, match="effective batch of 36"):
        protofit.set(files, batch_size=8)


@pytest.mark.parametrize("folder", [".", "stage 2"])
@pytest.mark.parametrize("action", ["fit", "set"])
def test_in_place_leaves_no_solver_behind_and_the_printed_command_works(action, folder):
    files = solvers("", "iter_size: 3 clip_gradients: 5", folder=folder)
    write("unrelated.prototxt", f'net: "{write("my_net.prototxt", nets.inputs("x", 8, 2))}"')
    words = (
        ["--batch-size", 3]
        if action == "set"
        else ["--memory", need(files[0], batch_size=3), *WORDS]
    )
    refused = cli(action, files[0], *words, "--in-place")
    assert refused.status == 2 and "s1.prototxt" in refused.err and "unrelated" not in refused.err
    assert protofit.set(files[0]).settings.batch_size == 12

    done = cli(*shlex.split(refused.err.splitlines()[-1])[1:])
    assert done.status == 0 and done.out.count("train") >= 2
    assert ("put them back" in done.text) == (action == "fit")
    assert [counts(each)[0] for each in files] == [12, 36]
    assert protofit.set(files[0]).settings.batch_size == 3
    assert protofit.read(files[1]).get("clip_gradients") == 20


def test_a_solver_in_the_next_folder_is_not_left_behind(monkeypatch):
    (own,) = solvers("")
    for folder in ("first", "twin"):
        for name in (own, "net.prototxt"):
            write(f"{folder}/{name}", Path(name).read_text())
    write("second/s.prototxt", 'net: "../first/net.prototxt" max_iter: 9')
    monkeypatch.chdir("first")
    refused = cli("set", own, "--batch-size=3", "--in-place")
    assert refused.status == 2 and "second" in refused.err and "twin" not in refused.err
    assert cli(*shlex.split(refused.err.splitlines()[-1])[1:]).status == 0
    assert counts("../second/s.prototxt")[0] == 12


def test_a_solver_beside_a_link_to_the_net_is_not_left_behind(monkeypatch):
    write("store/net.prototxt", nets.classifier(batch=12).with_name("net.prototxt").read_text())
    write("linked/other.prototxt", 'net: "net.prototxt" max_iter: 9')
    Path("linked/net.prototxt").symlink_to("../store/net.prototxt")
    write("run/s.prototxt", 'net: "../linked/net.prototxt" max_iter: 9')
    monkeypatch.chdir("run")
    with pytest.raises(protofit.EditError, match=r"also trained by .*other\.prototxt"):
        protofit.set("s.prototxt", batch_size=3).write_in_place()


def test_a_net_alone_is_not_changed_under_its_solver():
    solvers("")
    with pytest.raises(protofit.EditError, match=r"also trained by s0\.prototxt"):
        protofit.set("net.prototxt", batch_size=3).write_in_place()


def test_a_second_file_that_is_no_solver_is_refused():
    with pytest.raises(protofit.OptionError, match="--deploy"):
        protofit.set([*solvers(""), "net.prototxt"], batch_size=3)


def test_the_least_memory_that_is_named_does_for_every_solver():
    files = solvers("", 'type: "Adam"')
    write("net.prototxt", Path("net.prototxt").read_text().replace("output: 3", "output: 300"))
    memory = re.search(r"that is --memory (\w+)", cli("fit", *files, "--memory=9KiB", *WORDS).out)[
        1
    ]
    assert cli("fit", *files, "--memory", memory, *WORDS).status == 0


def test_a_saving_is_dropped_where_another_solver_lowers_the_batch_anyway():
    body = nets.conv("a", "data", 16) + nets.layer("ReLU", "r", "a") + nets.dense("score", "r")
    nets.classifier(batch=7, crop=64, body=body + nets.softmax_loss())
    sgd, adam = (write(it, f'net: "net.prototxt" type: "{it}"') for it in ("SGD", "Adam"))
    how = {"headroom": 0, "verify": False, **EXACT}
    memory = protofit.fit(sgd, memory=need(sgd) - 1, **how).after.total_bytes
    alone, both = (protofit.fit(it, memory=memory, **how) for it in (sgd, [sgd, adam]))
    assert (alone.settings.batch_size, alone.savings) == (7, ("1 ReLU layer in place",))
    assert (both.settings.batch_size, both.savings) == (1, ())


def test_a_solver_without_tests_goes_along_with_one_that_has_them():
    files = solvers("", "test_interval: 3 test_iter: 5")
    written = protofit.set(files, test_batch_size=4).write("smaller").solvers
    assert [counts(each) for each in written] == [(12, []), (12, [40])]
    assert protofit.set(written[1]).settings.test_batch_sizes == (4,)
    skipped = cli("set", *files, "--tests=skip", "--batch-size=6", "-o", "out")
    assert "--model out/net.prototxt" in skipped.text


def test_no_command_gives_a_folded_net_its_old_weights():
    shutil.copytree(SAMPLES / "resnet", "r")
    runpy.run_path("r/make_weights.py", run_name="__main__")
    files = [write(f"s{n}.prototxt", f'net: "r/train_val.prototxt" iter_size: {n}') for n in (1, 2)]
    words = ["--fold", "--freeze-norm", "--weights=r/random.caffemodel", "--memory=8GiB", *WORDS]
    assert "--weights" not in cli("fit", *files, *words).out
    named = re.findall(r"--weights (\S+)", cli("fit", *files, *words, "-o", "out").out)
    assert named == ["out/random_folded.caffemodel"] * 4


def test_a_solver_in_utf16_is_not_left_behind():
    first, second = map(Path, solvers("", ""))
    second.write_bytes(second.read_text().encode("utf-16"))
    with pytest.raises(protofit.EditError, match=f"also trained by {second}"):
        protofit.set(first, batch_size=3).write_in_place()


def test_each_test_net_from_a_script_gets_its_own_command():
    solvers("")
    net = Path("net.prototxt").read_text()
    model = protofit.load("test_iter: 2 test_iter: 7 test_interval: 5", net=net, test_net=[net] * 2)
    first, second = protofit.set(model, tests="skip").write("out").warnings
    assert "out/test.prototxt" in first.message and "out/test_2.prototxt" in second.message
