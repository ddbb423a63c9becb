"""Several solvers of one net, as in staged training, which must change together."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Sequence

from protofit.edit.editor import Editor
from protofit.errors import EditError, OptionError, ProtofitError
from protofit.files import Input, load, short
from protofit.files.journal import real_place
from protofit.model import File, Model
from protofit.notices import listed
from protofit.text import text_of

_LARGEST_SOLVER = 1 << 16
_SUFFIXES = (".prototxt", ".pt", ".txt", ".pbtxt", ".solver")


class SolversLeftBehind(EditError):
    """`solvers` would train on other batches, with the `iter_size` and `test_iter` of the old."""

    solvers: Sequence[Path] = ()


def load_all(given: Model | Input | Sequence[Model | Input]) -> list[Model]:
    if not (isinstance(given, (list, tuple)) and given):
        return [load(given)]
    models = list(map(load, given))
    solvers = {model.files[0].path.resolve() for model in models if model.solver}
    if len(models) > 1 and len(solvers) < len(models):
        raise OptionError("each must be a solver in a file of its own; a net goes with --deploy")
    if len({model.root for model in models}) > 1:
        raise OptionError("these solvers seem to start in different folders; give --root DIR")
    return models


def require_no_other_solver(models: Sequence[Model]) -> None:
    """Before their net is overwritten."""
    files = {file.path.resolve(): file for model in models for file in model.files}
    changed = {path: file for path, file in files.items() if file.data != file.original}
    names = {path.name for path in changed}
    left = [
        short(path)
        for path in (_small_files(models[0]) if changed else ())
        if path not in files and _mentions(path, names) and _is_affected(path, models[0], changed)
    ]
    if left:
        error = SolversLeftBehind(
            f"this net is also trained by {listed(map(str, left))}, which would get the new batch "
            "but keep its iter_size. Nothing was written. Change all its solvers together"
        )
        error.solvers = left
        raise error


def with_files(model: Model, files: dict[Path, File]) -> Model:
    """With these versions of its files, by their whole paths."""
    return replace(model, files=tuple(files.get(it.path.resolve(), it) for it in model.files))


def _small_files(model: Model) -> list[Path]:
    found: set[Path] = set()
    for own in {it for file in model.files for it in (real_place(file.path), file.path.resolve())}:
        found.update(own.parent.glob("*"))
        # From a folder beside its own, only a path that names its folder leads to it.
        beside = (it for it in own.parent.parent.glob("*/*") if it.suffix in _SUFFIXES)
        found.update(it for it in beside if _mentions(it, {f"{own.parent.name}/{own.name}"}))
    for folder, inner, names in os.walk(model.root):
        inner[:] = [name for name in inner if not name.startswith(".")]
        found.update(Path(folder, name) for name in names if name.endswith(_SUFFIXES))
    return sorted({Path(os.path.realpath(path)) for path in found if path.suffix in _SUFFIXES})


def _mentions(path: Path, names: set[str]) -> bool:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size < _LARGEST_SOLVER:
            return any(map(text_of(path.read_bytes()).__contains__, names))
    return False


def _is_affected(path: Path, like: Model, changed: dict[Path, File]) -> bool:
    for model in _readings(path, like):
        if model.solver and any(file.path.resolve() in changed for file in model.files):
            with suppress(ProtofitError):
                old, new = Editor(model), Editor(with_files(model, changed))
                return old.current.batch_sizes != new.current.batch_sizes
    return False


def _readings(path: Path, like: Model) -> Iterator[Model]:
    for root in (like.root, None):
        with suppress(ProtofitError):
            yield load(path, root=root, define=like.defines)
