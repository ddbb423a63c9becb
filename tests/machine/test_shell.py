import os
import subprocess
from pathlib import Path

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


@pytest.mark.parametrize("name", [b"-x", b"caf\xe9 '$x'", b"\x83\x65\\", b"a\x1b[2J%s"])
def test_any_folder_works_when_pasted(name):
    folder = Path(os.fsdecode(name))
    command = f"{shell.making_folder(folder)} && {shell.changing_folder(folder)} && touch done"
    assert command.isprintable()
    subprocess.run(command, shell=True, check=True)
    assert (folder / "done").exists()


def test_cmd_changes_the_drive_too_and_does_not_act_on_a_name(monkeypatch):
    monkeypatch.setattr(shell, "_IS_WINDOWS", True)
    assert shell.changing_folder("D:\\R&D") == 'cd /d "D:\\R&D"'
