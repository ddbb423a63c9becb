"""An installed Caffe, found by looking at files alone, which is quick enough for every command."""

from __future__ import annotations

import os
import re
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Iterator, Sequence

from protofit.errors import OptionError
from protofit.files import exists
from protofit.machine.build import A_CAFFE, Build, ask_build, linked_python, read_build
from protofit.options import Engine, as_path

_IN_CHECKOUT = ("build/tools/caffe", "build/tools/Release/caffe.exe")
_IN_PREFIX = ("bin/python", "python.exe", "bin/caffe")
_PYTHONS = ("python3", "python", "python2")
_PACKAGES = ("lib/python*/*-packages", "local/lib/python*/*-packages", "Lib/site-packages")


@dataclass(frozen=True)
class Caffe:
    """A Python that has pycaffe, or a `caffe` binary. Only `identity` ever starts it.

    `module` is pycaffe's compiled part, where it could be found from outside that Python.
    """

    path: Path
    module: Path | None = None

    @cached_property
    def build(self) -> Build | None:
        """What its library tells, if that can be found."""
        if _is_named_python(self.path):
            return read_build(self.module, is_python=True) if self.module else None
        return read_build(self.path, is_python=False)

    @cached_property
    def identity(self) -> Build:
        """How it is started, and whether it can use a GPU. Raises OptionError if it is no Caffe."""
        return self.build or ask_build(self.path, python_first=_is_named_python(self.path))

    @property
    def engine(self) -> Engine | None:
        """The kind of GPU build. None for a CPU-only build, or when it is not known."""
        return self.build.engine if self.build else None

    @property
    def has_iter_size(self) -> bool | None:
        return self.build.has_iter_size if self.build else None

    @property
    def binary(self) -> Path | None:
        """The `caffe` binary of this installation, if it has one."""
        if not _is_named_python(self.path):
            return self.path
        places = [self.path.with_name("caffe" + self.path.suffix * (os.name == "nt"))]
        if self.module:
            places.append(self.module.parent.parent.parent / "build/tools/caffe")
        return next(filter(_is_program, places), None)

    def may_run_on(self, device: str | None) -> bool:
        """If not, the commands that are printed are for a Caffe on another machine."""
        return device == "cpu" or not (self.build and self.build.cpu_only)

    def train_command(
        self, solver: Path, weights: str | os.PathLike[str] | None = None, gpus: Sequence[int] = ()
    ) -> list[str]:
        """The command that trains `solver`, for the user to run from the root."""
        options = {"weights": os.fspath(weights or ""), "gpu": ",".join(map(str, gpus))}
        given = [word for name, value in options.items() if value for word in (f"--{name}", value)]
        if self.binary:
            return [str(self.binary), "train", "--solver", str(solver), *given]
        return ["protofit", "train", str(solver), "--caffe", str(self.path), *given]


def find_caffe(path: str | os.PathLike[str] | None, root: Path) -> Caffe | None:
    """The Caffe at `path` or `PROTOFIT_CAFFE`, or else the first one in the usual places."""
    if path is not None:
        return _named(as_path("--caffe", path), "--caffe")
    if os.environ.get("PROTOFIT_CAFFE"):
        return _named(os.environ["PROTOFIT_CAFFE"], "PROTOFIT_CAFFE")
    return next(filter(None, map(_plausible, _usual_places(root))), None)


def _named(written: str, origin: str) -> Caffe:
    path = Path(shutil.which(written) or written).absolute()
    if not written or not exists(path):
        problem = "does not exist"
    elif path.is_dir():
        inside = (_plausible(path / place) for place in (*_IN_CHECKOUT, *_IN_PREFIX))
        found = next(filter(None, inside), None)
        if found:
            return found
        problem = "is a folder with no Caffe in it"
    elif _is_program(path):
        return Caffe(path, _pycaffe_of(path) if _is_named_python(path) else None)
    else:
        problem = "is not a program"
    raise OptionError(f"{origin} names {written!r}, which {problem}; give {A_CAFFE}")


def _usual_places(root: Path) -> Iterator[Path]:
    yield Path(sys.executable)
    yield from map(Path, filter(None, map(shutil.which, ("caffe", *_PYTHONS))))
    for checkout in (os.environ.get("CAFFE_ROOT") or root, root):
        yield from (Path(checkout, place) for place in _IN_CHECKOUT)


def _plausible(path: Path) -> Caffe | None:
    if not _is_program(path):
        return None
    if not _is_named_python(path):
        return Caffe(path.absolute())
    module = _pycaffe_of(path)
    return Caffe(path.absolute(), module) if module else None


def _pycaffe_of(python: Path) -> Path | None:
    """pycaffe's compiled module. PYTHONPATH often leads to one that is for another Python."""
    version = re.search(r"\d\.\d+", python.resolve().name)
    for folder in _import_path(python):
        if exists(folder / "caffe.py"):  # It hides those further on.
            return None
        for module in (*folder.glob("caffe/_caffe*.so"), *folder.glob("caffe/_caffe*.pyd")):
            if not version or linked_python(module) in (None, version[0]):
                return module.absolute()
    return None


def _import_path(python: Path) -> list[Path]:
    folders = list(map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))
    if python == Path(sys.executable):
        folders += map(Path, sys.path)
    else:
        prefix = python.parent.parent if python.parent.name in ("bin", "Scripts") else python.parent
        folders += [folder for pattern in _PACKAGES for folder in prefix.glob(pattern)]
    return list(filter(exists, folders))


def _is_named_python(path: Path) -> bool:
    return "python" in path.name.lower()


def _is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()
