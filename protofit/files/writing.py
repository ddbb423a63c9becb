"""Writes a model's files: into a folder as a set that belongs together, or over themselves."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path

from protofit.errors import FileError
from protofit.files.changes import Change, describe
from protofit.files.journal import real_place
from protofit.files.locating import exists, short
from protofit.files.transaction import replace_files
from protofit.model.file import File
from protofit.model.model import Model
from protofit.notices import Notice


@dataclass(frozen=True)
class Written:
    """`paths` has one entry for each of the model's files, the solver first.

    `changes` are those that writing itself made: the solver's paths to its nets.
    """

    model: Model
    paths: tuple[Path, ...]
    backups: tuple[Path, ...] = ()
    changes: tuple[Change, ...] = ()
    warnings: tuple[Notice, ...] = ()


def write_to(model: Model, folder: Path) -> Written:
    """Write every file into `folder`, the solver's paths leading from the root to the new nets.

    A different file of the same name is kept as a backup. So is a link, which is not followed.
    """
    paths = [folder / name for name in _distinct_names(model.files)]
    inputs = [file.path for file in model.files if file.original is not None and exists(file.path)]
    for path, source in itertools.product(filter(exists, paths), inputs):
        if path.samefile(source):
            raise FileError(
                f"writing to {folder} would overwrite {source}; choose another folder, or "
                "--in-place"
            )
    solver = model.solver
    edits = (
        [
            edit
            for node, index in zip(solver.net_paths, model.net_files)
            for edit in solver.replace(node, _as_written(paths[index], model.root))
        ]
        if solver
        else []
    )
    moved = model.edited(edits)
    contents = {path: file.data for path, file in zip(paths, moved.files)}
    backups = replace_files(contents, keep_backups=True, follow_links=False)
    kept = {
        path: folder / backups[real_place(path)].name
        for path in paths
        if real_place(path) in backups
    }
    replaced = tuple(
        Notice("replaced", f"{path} was another file, which is kept as {backup}")
        for path, backup in kept.items()
    )
    renamed = tuple(
        Notice(
            "renamed", f"two files are called {file.path.name}, so {file.path} is written as {path}"
        )
        for path, file in zip(paths, model.files)
        if path.name != file.path.name
    )
    return Written(moved, tuple(paths), tuple(kept.values()), describe(edits), replaced + renamed)


def write_in_place(model: Model) -> Written:
    """Overwrite the files that changed, and keep a backup beside each."""
    changed = {file.path: file.data for file in model.files if file.data != file.original}
    backups = replace_files(changed, keep_backups=True, based_on=model.files).values()
    return Written(model, tuple(file.path for file in model.files), tuple(map(short, backups)))


def _as_written(net: Path, root: Path) -> str:
    """Refuses a path that would not be read back as it is."""
    text = short(net, root).as_posix()
    if any(character < " " or character == "\\" for character in text):
        raise FileError(
            f"the solver cannot name its net as {text!r}, with a control character or a backslash "
            "in it; choose another folder. Nothing was written"
        )
    return text


def _distinct_names(files: tuple[File, ...]) -> list[str]:
    own = {file.path.name.casefold() for file in files}
    taken: set[str] = set()
    names = []
    for file in files:
        name = file.path.name
        if name.casefold() in taken:
            numbered = (
                f"{file.path.stem}_{number}{file.path.suffix}" for number in itertools.count(2)
            )
            name = next(name for name in numbered if name.casefold() not in taken | own)
        taken.add(name.casefold())
        names.append(name)
    return names
