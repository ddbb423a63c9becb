"""Other solvers that train a net which is about to be overwritten."""

from __future__ import annotations

import os
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Iterator

from protofit.edit.editor import Editor
from protofit.errors import ProtofitError
from protofit.files import load, short
from protofit.model import Model
from protofit.notices import Notice

_LARGEST_SOLVER = 1 << 16
_SUFFIXES = (".prototxt", ".pt", ".txt", ".pbtxt", ".solver")


class Siblings:
    """Made before the files are overwritten, and asked afterwards."""

    def __init__(self, model: Model) -> None:
        self._model = model
        nets = model.files[1:] if model.solver else model.files
        self._changed = {file.path.resolve() for file in nets if file.data != file.original}
        self._before = {path: self._editor(path) for path in self._candidates()}

    def notices(self) -> Iterator[Notice]:
        for path, before in self._before.items():
            after = self._editor(path) if before else None
            needs = list(_needs(before, after)) if before and after else []
            if needs:
                fields = ", ".join(f"{name}: {float(value):g}" for name, value in needs)
                message = f"{short(path)} names a net that was changed, and now needs {fields}"
                yield Notice("sibling_solver", message)

    def _candidates(self) -> list[Path]:
        own = {file.path.resolve() for file in self._model.files}
        folders = {path.parent for path in own} if self._changed else set()
        beside = (path for folder in folders for path in folder.glob("*"))
        return sorted(
            path for path in beside if path.resolve() not in own and self._mentions_a_net(path)
        )

    def _mentions_a_net(self, path: Path) -> bool:
        with suppress(OSError):
            if (
                path.suffix in _SUFFIXES
                and path.is_file()
                and path.stat().st_size < _LARGEST_SOLVER
            ):
                text = path.read_bytes()
                return any(os.fsencode(net.name) in text for net in self._changed)
        return False

    def _editor(self, path: Path) -> Editor | None:
        for root in (self._model.root, None):
            with suppress(ProtofitError):
                model = load(path, root=root, define=self._model.defines)
                paths = {file.path.resolve() for file in model.files}
                if model.solver and paths & self._changed:
                    return Editor(model)
        return None


def _needs(before: Editor, after: Editor) -> Iterator[tuple[str, Fraction | float]]:
    old, new = before.current, after.current
    fields = [("iter_size", old.iter_size), *(("test_iter", count) for count in old.test_iters)]
    for (name, count), was, now in zip(fields, old.batch_sizes, new.batch_sizes):
        if was and now and was != now:
            yield name, Fraction(count * was, now)
            clip = before.solver.param.clip_gradients if before.solver else -1
            if name == "iter_size" and clip >= 0:
                yield "clip_gradients", clip * was / now
