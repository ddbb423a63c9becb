"""Finds the nets that a solver names, and the folder that Caffe is started in."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable

from protofit.errors import FileError, Location
from protofit.model import portable_path
from protofit.model.templates import how_to_define, placeholder_names
from protofit.notices import Code, Notice


def exists(path: str | Path) -> bool:
    """`Path.exists` raises for a name that is too long or a folder that is closed."""
    return os.path.exists(path)  # noqa: PTH110


class Locator:
    """Tries the roots that a solver's paths may start from, and keeps those that lead to nets."""

    def __init__(self, file: Path, root: Path | None) -> None:
        self.folder = file.absolute().parent
        if root is not None and not (exists(root) and root.is_dir()):
            raise FileError(f"the root {root} is not a folder")
        guesses = [Path.cwd(), self.folder.resolve(), *self.folder.resolve().parents]
        self.roots = [root.resolve()] if root else list(dict.fromkeys(guesses))
        self.warnings: list[Notice] = []

    def net(self, written: str, location: Location) -> Path:
        path = portable_path(written)
        roots = [root for root in self.roots if exists(root / path)]
        if roots:
            found = roots[0] / path
            others = [root for root in roots if not found.samefile(root / path)]
            if others:
                self._warn(
                    "ambiguous_net",
                    f"{location}: {written} is taken to be {found}, but {others[0] / path} exists "
                    "too; choose with --root",
                )
            self.roots = [root for root in roots if root not in others]
            return short(found)
        beside = self.folder / path.name
        if path.name and exists(beside):
            self._warn(
                "net_path",
                f"{location}: {written} leads nowhere, so {short(beside)} is used; -o writes a "
                "solver whose paths lead to its nets",
            )
            return short(beside)
        tried = "".join(
            f"\n  {place}"
            for place in dict.fromkeys([*(root / path for root in self.roots), beside])
        )
        cure = "--root DIR (the folder that Caffe is started in), --net FILE or --test-net FILE"
        if placeholder_names(written):
            cure = f"{how_to_define(written)}, or {cure}"
        raise FileError(f"cannot find the net {written}. Tried:{tried}\nGive {cure}", location)

    def root(self, data_paths: Iterable[str]) -> Path:
        """The likeliest root that is left: the one from which most of the data is found."""
        paths = [
            path for path in map(portable_path, data_paths) if path.name and not path.is_absolute()
        ]
        return max(self.roots, key=lambda root: sum(exists(root / path) for path in paths))

    def _warn(self, code: Code, message: str) -> None:
        self.warnings.append(Notice(code, message))


def short(path: Path, start: Path | None = None) -> Path:
    """The path from `start` (the current folder) if it lies below it, else the whole path."""
    whole = Path(os.path.realpath(path.parent), path.name)  # `resolve` raises on a loop of links.
    try:
        return whole.relative_to((start or Path.cwd()).resolve())
    except ValueError:
        return whole
