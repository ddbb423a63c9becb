"""Lays out mock_fork.py as a fork's binary or as its pycaffe, with a card of 4000 MiB."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import write

MOCK = Path(__file__).with_name("mock_fork.py")


@pytest.fixture
def fork(machine, monkeypatch, tmp_path_factory):
    """With a `mark`, the binary's own text tells the fork. Without, only its log does."""
    machine.add_card(4000)
    folder = tmp_path_factory.mktemp("fork")

    def lay_out(name, mib=(100, 200, 100), python=False, mark=None):
        monkeypatch.setenv("MOCK_FORK", name)
        monkeypatch.setenv("MOCK_MIB", " ".join(map(str, mib)))
        if python:
            shutil.copy(MOCK, folder / "caffe.py")
            monkeypatch.setenv("PYTHONPATH", str(folder))
            return sys.executable
        marks = f"# Solver scaffolding done. {mark}\n" if mark else ""
        start = shlex.join([sys.executable, "-I", "-S", str(MOCK)])
        binary = write(folder / "caffe", f'#!/bin/sh\n{marks}exec {start} "$@"\n')
        binary.chmod(0o755)
        return binary

    return lay_out


def events():
    return Path("events").read_text().splitlines() if Path("events").exists() else []
