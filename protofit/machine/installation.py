"""An installed Caffe, found by looking at files alone, which is quick enough for every command."""

from __future__ import annotations

import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Iterator

from protofit.errors import OptionError
from protofit.files import exists
from protofit.layers import python_rules
from protofit.machine.build import A_CAFFE, Build, ask_build, linked_python, read_build
from protofit.model import Model
from protofit.options import Engine, as_path

_BUILT = (
    "build/tools/caffe",
    "build/tools/caffe.exe",
    "build/tools/Release/caffe.exe",
    "scripts/build/tools/Release/caffe.exe",
    "Build/x64/Release/caffe.exe",
)
_INSTALLED = ("bin/caffe", "bin/caffe.exe", "Library/bin/caffe.exe", "caffe", "caffe.exe")
_BATCH_FILES = (".bat", ".cmd")
_PREFIX_PYTHONS = ("bin/python", "python.exe")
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

    @cached_property
    def is_script(self) -> bool:
        """A script in place of Caffe, which may start it anywhere, such as in a container."""
        with suppress(OSError), self.path.open("rb") as stream:
            return not self.build and (stream.read(2) == b"#!" or self.path.suffix in _BATCH_FILES)
        return False

    @property
    def engine(self) -> Engine | None:
        """The kind of GPU build. None for a CPU-only build, or when it is not known."""
        return self.build.engine if self.build else None

    @property
    def has_iter_size(self) -> bool | None:
        return self.build.has_iter_size if self.build else None

    @property
    def binary(self) -> Path | None:
        """The `caffe` binary of the same build. A Python may lie beside another Caffe's."""
        if not _is_named_python(self.path):
            return self.path
        if not self.module:
            return None
        package = self.module.parent.resolve()
        places = [package.parent.parent / place for place in (*_BUILT, *_INSTALLED)]
        if _prefix(self.path).resolve() in package.parents:
            places += [_prefix(self.path) / place for place in _INSTALLED]
        return next((it for it in places if _is_program(it) and self._may_be_twin(it)), None)

    def _may_be_twin(self, binary: Path) -> bool:
        """A build without a shared library leaves nothing to compare."""
        own, other = self.build, Caffe(binary).build
        return not own or not other or other.library in (own.library, binary.resolve())

    def may_run_on(self, device: str | None) -> bool:
        """If not, the commands that are printed are for a Caffe on another machine."""
        return device == "cpu" or not (self.build and self.build.cpu_only)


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
        inside = (_plausible(path / place) for place in (*_BUILT, *_PREFIX_PYTHONS, *_INSTALLED))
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
        yield from (Path(checkout, place) for place in _BUILT)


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
        folders += [folder for pattern in _PACKAGES for folder in _prefix(python).glob(pattern)]
    return list(filter(exists, folders))


def _prefix(python: Path) -> Path:
    return python.parent.parent if python.parent.name in ("bin", "Scripts") else python.parent


def _is_named_python(path: Path) -> bool:
    return "python" in path.name.lower()


def _is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()


def module_folders(model: Model) -> list[Path]:
    """Where the modules of the model's Python layers may lie. Empty if it has none."""
    modules = {rule.python_module.partition(".")[0] for rule in python_rules(model)} - {""}
    folders = [model.root] if modules else []
    for folder in (*(file.path.absolute().parent for file in model.files), Path.cwd()):
        if any(exists(folder / name) or exists(folder / f"{name}.py") for name in modules):
            folders.append(folder)
    return list(dict.fromkeys(folders))
