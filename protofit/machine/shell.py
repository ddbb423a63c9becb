"""Commands for the user to copy, written for this system's shell."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Sequence

_IS_WINDOWS = os.name == "nt"


def quoted(*words: object) -> str:
    texts = list(map(str, words))
    if _IS_WINDOWS:
        from subprocess import list2cmdline

        return list2cmdline(texts)
    return shlex.join(texts)


def making_folder(folder: Path) -> str:
    return quoted("mkdir", folder) if _IS_WINDOWS else quoted("mkdir", "-p", folder)


def importing_from(folders: Sequence[Path]) -> str:
    """What goes before a command, so that its Python finds modules in these folders too."""
    if not folders:
        return ""
    value = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, folders)]))
    return f'set "PYTHONPATH={value}" && ' if _IS_WINDOWS else f"PYTHONPATH={quoted(value)} "
