"""Commands for the user to paste: into cmd.exe on Windows, and into any `sh` elsewhere."""

from __future__ import annotations

import os
import re
import shlex
from itertools import groupby
from pathlib import Path, PurePath
from subprocess import list2cmdline
from typing import Sequence

from protofit.notices import printable

_IS_WINDOWS = os.name == "nt"


def quoted(*words: object) -> str:
    """A word that is a `Path` is never taken for an option."""
    texts = (
        f".{os.sep}{word}" if isinstance(word, PurePath) and str(word)[0] == "-" else str(word)
        for word in words
    )
    return " ".join(map(_for_cmd if _IS_WINDOWS else _for_sh, texts))


def making_folder(folder: Path) -> str:
    return quoted("mkdir", folder) if _IS_WINDOWS else quoted("mkdir", "-p", folder)


def changing_folder(folder: Path) -> str:
    return quoted("cd", "/d", folder) if _IS_WINDOWS else quoted("cd", folder)


def importing_from(folders: Sequence[Path]) -> str:
    """What goes before a command, so that its Python finds modules in these folders too."""
    if not folders:
        return ""
    value = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, folders)]))
    return f'set "PYTHONPATH={value}" && ' if _IS_WINDOWS else f"PYTHONPATH={quoted(value)} "


def _for_sh(word: str) -> str:
    """What a terminal cannot show, such as a name in Latin-1, is left for printf to spell."""
    if printable(word) == word:
        return shlex.quote(word)
    pieces = []
    for is_shown, letters in groupby(word, lambda letter: printable(letter) == letter):
        text = "".join(letters)
        octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
        pieces.append(shlex.quote(text) if is_shown else f"\"$(printf '{octal}')\"")
    return "".join(pieces)


def _for_cmd(word: str) -> str:
    """`list2cmdline` knows how a program splits its words, but not what cmd.exe acts on first."""
    if re.search(r"[&|<>^()]", word):
        return '"' + list2cmdline([f" {word}"])[2:]  # The space makes it quote.
    return list2cmdline([word])
