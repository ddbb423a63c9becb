"""Every example in the manual runs, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from protofit.layers.rule import RULES
from tests import nets
from tests.support import PROJECT, SAMPLES, cli

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def examples(language):
    return [pytest.param(text, id=page.stem) for page in PAGES for text in blocks(page, language)]


@pytest.fixture
def clone(request, monkeypatch):
    """The files that the examples name. Those that run the tiny net get its data and a Caffe."""
    shutil.copytree(SAMPLES, "sample_models", ignore=shutil.ignore_patterns("data"))
    shutil.copy(PROJECT / "tests/diagnose/logs/caffe_gpu_test.txt", "train.log")
    nets.write_hdf5(data=np.zeros((4, 2)))
    Path("list.txt").rename("train.txt")
    example = request.node.callspec.params["example"]
    if "sample_models/tiny" in example:
        monkeypatch.setenv(
            "PATH", str(request.getfixturevalue("caffe_binary").parent), prepend=os.pathsep
        )
        subprocess.run([sys.executable, "sample_models/tiny/make_data.py"], check=True)
    if "gpus" in example:
        request.getfixturevalue("machine").add_card()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("example", examples("python"))
def test_python_examples(example, clone):
    if "import caffe" in example:
        pytest.importorskip("caffe", reason="needs to run in a Python that has pycaffe")
    known = dict(RULES)
    try:
        exec(example, {})
    finally:
        RULES.clear()
        RULES.update(known)


@pytest.mark.parametrize("example", examples("console"))
def test_commands(example, clone):
    commands = re.findall(r"^\$ (.*)", example, re.M)
    assert commands
    run = subprocess.run(["bash", "-e", "-c", "\n".join(commands)], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_readme_shows_the_real_output(no_driver, monkeypatch):
    monkeypatch.chdir(PROJECT)
    monkeypatch.setattr("protofit.machine.target.find_caffe", lambda *_: None)
    arguments = blocks(PAGES[0], "sh")[0].rpartition("/protofit ")[2].split()
    printed = [line.rstrip() for line in cli(*arguments).out.splitlines()]
    assert printed == blocks(PAGES[0], "diff")[0].splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
