import os

import pytest

from protofit.machine import shell


@pytest.mark.parametrize(
    ("is_windows", "expected"),
    [
        (False, f"mkdir -p 'a b' && PYTHONPATH='old{os.pathsep}a b' caffe 'a b'"),
        (True, f'mkdir "a b" && set "PYTHONPATH=old{os.pathsep}a b" && caffe "a b"'),
    ],
)
def test_commands_are_written_for_the_systems_shell(is_windows, expected, monkeypatch):
    monkeypatch.setattr(shell, "_IS_WINDOWS", is_windows)
    monkeypatch.setenv("PYTHONPATH", "old")
    command = shell.importing_from(["a b"]) + shell.quoted("caffe", "a b")
    assert f"{shell.making_folder('a b')} && {command}" == expected
