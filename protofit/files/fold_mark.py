"""The first line of a folded net's files, which names the weights that it must be run with."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from protofit.errors import FileError, OptionError
from protofit.files.reading import exists, short
from protofit.files.weights import weight_shapes
from protofit.model.model import File, Model
from protofit.text import Document, decode, encode

_START, _END = b"# Folded by protofit. Load only the weights ", b", or snapshots trained from them."
SUFFIX = "_folded.caffemodel"
_MARK = re.compile(rb'%s(".*")%s\r?\n' % (re.escape(_START), re.escape(_END)))


def marked_weights(model: Model) -> Path | None:
    """None unless its nets were folded. A solver may have been copied from elsewhere."""
    nets = model.files[1:] if model.solver and model.net_files else model.files
    marks = {file.path: mark[1] for file in nets if (mark := _MARK.match(file.data))}
    if marks and (other := next((file.path for file in nets if file.path not in marks), None)):
        raise OptionError(f"{min(marks)} was folded, but {other} was not; fold all nets in one run")
    return next((path.parent / str(decode(name)) for path, name in marks.items()), None)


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
    if own and given and (given.stem + SUFFIX == own.name or _are_unfolded(given, own, model)):
        raise OptionError(
            f"this net was folded, so {given.name} would give wrong results. Give "
            f"--weights {short(own)}"
        )
    solver_has_some = model.solver and model.solver.find("weights")
    return given or (short(own) if own and exists(own) and not solver_has_some else None)


def _are_unfolded(given: Path, own: Path, model: Model) -> bool:
    """Whether they have a BatchNorm's three blobs for a layer that is gone, or has others now."""
    layers = {layer.name for net in model.definitions for layer in net.layers}
    with suppress(FileError):  # The check of the weights says what is wrong with them.
        new = weight_shapes(own) if exists(own) else {}
        norms = (name for name, blobs in weight_shapes(given).items() if blobs[2:] == [(1,)])
        return any(len(new[name]) < 3 if name in new else name not in layers for name in norms)
    return False


def _starting_with(line: bytes, file: File) -> File:
    rest = file.data.partition(b"\n")[2] if file.data.startswith(_START) else file.data
    data = line + (b"\r\n" if b"\r\n" in rest else b"\n") + rest
    return replace(file, document=Document.parse(data, file.document.source.name))
