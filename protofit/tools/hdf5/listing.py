"""The list file that HDF5Data reads: paths from the folder that Caffe is started in."""

from __future__ import annotations

import codecs
import os
from contextlib import suppress
from pathlib import Path

from protofit.errors import FileError, OptionError
from protofit.files import exists
from protofit.files.locating import Locator
from protofit.model import portable_path
from protofit.text.document import MAX_BYTES


def read_list(list_file: Path, root: Path | None) -> tuple[list[Path], Path]:
    """The listed files, and the folder that Caffe is started in."""
    names = _names(list_file)
    root = Locator(list_file, root).root(names)
    files = []
    for name in names:
        places = dict.fromkeys(
            [root / portable_path(name), list_file.absolute().parent / portable_path(name).name]
        )
        found = next(filter(exists, places), None)
        if found is None:
            tried = "".join(f"\n  {place}" for place in places)
            raise FileError(
                f"cannot find {name}, which {list_file} lists. Tried:{tried}\n"
                "Give --root DIR, the folder that Caffe is started in"
            )
        files.append(found.resolve())
    return files, root


def listable(folder: Path, root: Path) -> Path:
    """A way to write `folder` in a list, where Caffe ends a name at any white space."""
    spellings = [folder.resolve()]
    with suppress(ValueError):  # No path leads from one drive to another.
        spellings.append(Path(os.path.relpath(folder.resolve(), root)))
    for spelling in spellings:
        if len(os.fsencode(spelling / "part").split()) == 1:
            return spelling
    raise OptionError(f"Caffe cannot read a listed path with a space in it, as {folder} has")


def _names(list_file: Path) -> list[str]:
    try:
        with list_file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read {list_file}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    if b"\0" in data or len(data) > MAX_BYTES:
        raise FileError(
            f"{list_file} is not a list: give the text file that names the HDF5 files, which is "
            "the source of the HDF5Data layer"
        )
    words = (data[len(codecs.BOM_UTF8) :] if data.startswith(codecs.BOM_UTF8) else data).split()
    if not words:
        raise FileError(f"{list_file} lists no files")
    return [word.decode(errors="surrogateescape") for word in words]
