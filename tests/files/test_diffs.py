import difflib
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import protofit
from protofit import Word
from protofit.files import changes
from protofit.files.changes import unified_diff
from tests.nets import inputs


def relu(index):
    return f'layer {{\n  name: "r{index}"\n  type: "ReLU"\n  bottom: "x"\n  top: "x"\n}}\n'


def scrambled(chance, lines):
    lines = list(lines)
    for _ in range(chance.randint(1, 5)):
        start = chance.randint(0, len(lines))
        choices = [*lines, "new\n", "b {\n"]
        lines[start : start + chance.randint(0, 3)] = chance.choices(
            choices, k=chance.randint(0, 3)
        )
    return lines


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_patch_takes_every_diff_at_its_own_lines():
    chance, wanted, diff = random.Random(0), {}, ""
    kinds = ["a {\n", "}\n", "}\r\n", "\n"] * 4 + [f"name: {number}\n" for number in range(16)]
    for name in map("f{}".format, range(400)):
        lines = chance.choices(kinds, k=chance.randint(0, 30))
        before, wanted[name] = (
            "".join(each).encode()[: chance.choice([None, -1])]
            for each in (lines, scrambled(chance, lines))
        )
        Path(name).write_bytes(before)
        diff += unified_diff(name, before, wanted[name])
    said = subprocess.check_output(["patch", "-p0", "-F0", "--binary", "-f"], input=diff.encode())
    assert b"Hunk" not in said
    assert {name: Path(name).read_bytes() for name in wanted} == wanted


@pytest.mark.parametrize(
    ("before", "after"),
    [("", "a\n"), ("a\n", ""), ("a\n", "b\n"), ("a\nb\nc\nd\ne\nf\ng\n", "A\nb\nc\nd\ne\nf\nG\n")],
)
def test_the_format_is_difflibs(before, after):
    lines = (text.splitlines(keepends=True) for text in (before, after))
    wanted = "".join(difflib.unified_diff(*lines, "f", "f", n=2))
    assert unified_diff("f", before.encode(), after.encode()) == wanted


@pytest.mark.parametrize("index", [0, 11, 12, 13, 50])
def test_an_edit_in_a_long_file_has_its_context(index):
    before = "".join(map(relu, range(100)))
    after = before.replace(f'"r{index}"', '"other"')
    sides = (text.splitlines(keepends=True) for text in (before, after))
    wanted = "".join(difflib.unified_diff(*sides, "f", "f", n=2))
    assert unified_diff("f", before.encode(), after.encode()) == wanted


def test_a_whole_layer_is_shown_from_its_first_line():
    two, three = (relu(0) + relu(2)).encode(), (relu(0) + relu(1) + relu(2)).encode()
    for sign, pair in (("+", (two, three)), ("-", (three, two))):
        lines = unified_diff("f", *pair).splitlines(keepends=True)[2:]
        assert "".join(line[1:] for line in lines if line[0] == sign) == relu(1)


def test_one_line_for_each_of_many_layers(monkeypatch):
    monkeypatch.delattr(changes, "SequenceMatcher")  # It takes quadratic time.
    model = protofit.load(inputs("x", 1, 3, 4, 4) + "\n" + "".join(map(relu, range(300))))
    relus = model.nets[0].layers[1:]
    edits = [edit for each in relus for edit in each.assign("relu_param.engine", Word("CAFFE"))]
    edited = model.edited(edits)
    for result in (model.previewed(edits), edited):
        assert [each.param.relu_param.engine for each in result.nets[0].layers[1:]] == [1] * 300
    changed = [line for line in changes.diff(edited.files).splitlines()[2:] if line[0] in "+-"]
    assert changed == ["+  relu_param { engine: CAFFE }"] * 300
    lines = enumerate(model.files[0].data.splitlines(), 1)
    closers = [number for number, line in lines if line == b"}"][-300:]
    assert [change.line for change in changes.describe(edits)] == closers


def test_a_preview_shares_the_layers_that_it_leaves_alone():
    model = protofit.load(inputs("x", 1, 3, 4, 4) + relu(0) + relu(1))
    old = model.nets[0].layers
    new = model.previewed(old[1].assign("name", "other")).nets[0].layers
    assert [one is other for one, other in zip(old, new)] == [True, False, True]


def test_each_new_line_is_traced_to_an_old_one():
    assert changes.old_lines(b"a\nb\nc\nd\ne\n", b"a\nx\nb\ny\nz\nd\n") == [1, 2, 2, 3, 3, 4]
