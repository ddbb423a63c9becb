"""The first line of a folded net's files, which names the weights that it must be run with."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from protofit.errors import OptionError
from protofit.files.reading import exists, short
from protofit.model.model import File, Model
from protofit.text import Document, decode, encode

_START, _END = b"# Folded by protofit. Load only the weights ", b", or snapshots trained from them."
_MARK = re.compile(rb'%s(".*")%s\r?\n' % (re.escape(_START), re.escape(_END)))


def folded_name(weights: Path) -> str:
    return f"{weights.stem}_folded.caffemodel"


def marked_weights(model: Model) -> Path | None:
    """None unless the model was folded."""
    for file in model.files:
        if mark := _MARK.match(file.data):
            return file.path.parent / str(decode(mark[1]))
    return None


def marked(model: Model, weights: Path, folder: Path) -> Model:
    """The model for that folder, with a first line in each file that leads to these weights."""
    path = weights.resolve()
    if path.drive == folder.resolve().drive:
        path = Path(os.path.relpath(path, folder.resolve()))
    line = _START + encode(path.as_posix()) + _END
    return replace(model, files=tuple(_starting_with(line, file) for file in model.files))


def weights_for(model: Model, given: Path | None) -> Path | None:
    """The weights to run it with. A folded net has its own, and the old ones would be wrong."""
    own = marked_weights(model)
    if own and given and folded_name(given) == own.name:
        raise OptionError(
            f"this net was folded, so {given.name} would give wrong results. Give "
            f"--weights {short(own)}"
        )
    solver_has_some = model.solver and model.solver.find("weights")
    return given or (short(own) if own and exists(own) and not solver_has_some else None)


def _starting_with(line: bytes, file: File) -> File:
    rest = file.data.partition(b"\n")[2] if file.data.startswith(_START) else file.data
    data = line + (b"\r\n" if b"\r\n" in rest else b"\n") + rest
    return replace(file, document=Document.parse(data, file.document.source.name))
