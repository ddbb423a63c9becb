"""What a Caffe was built with: read from its library, or failing that, asked of it."""

from __future__ import annotations

import mmap
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple

from protofit.errors import OptionError
from protofit.memory import Workspace
from protofit.model.forks import FORKS, fork_in_log
from protofit.options import Engine

A_CAFFE = "a Python that has pycaffe, or a caffe binary"

# Or the binary leaves log files behind. A container gets no variable, and some glogs have no flags.
STDERR_FLAGS = ("-logtostderr", "-undefok=logtostderr")

# Text that only such a build holds: the messages of its checks, and the names in its code.
_ANY_CAFFE = b"Solver scaffolding done"
_CPU_ONLY = b"Cannot use GPU in CPU-only Caffe"
_CUDA = b"error == cudaSuccess"
_CUDNN = b"status == CUDNN_STATUS_SUCCESS"
_ITER_SIZE = b"iter_size"
_UNCAPPED = b"cuDNN did not return a suitable algorithm"
_CAPPED = (b"cudnnGetConvolutionForwardAlgorithm", b"findOptimalAlgorithm")
_ANY_BINARY = b"Need a solver definition to train"
_SIGNALS = b"sigint_effect"

_LINKED_CAFFE = rb"(libcaffe[\w.-]*?\.(?:so(?:\.[\w.-]+)?|dylib))"
_LINKED_PYTHON = rb"libpython(\d\.\d+)"
_LINKED_CUDA = rb"cudart(?:\.so\.|\.|64_)(1\d|[5-9])\.?(\d?)"  # Windows writes 10.2 as 102.
_LINKED_CUDNN = rb"cudnn(?:\.so\.|\.|64_)(\d\d?)"
_NEAR_PROGRAM = ("../lib", "../lib64", "../../build/lib", "../../..", "../../../*-linux-gnu")
_ON_SYSTEM = ("usr/local/lib", "usr/lib", "usr/lib64", "usr/lib/*-linux-gnu")

_PATIENCE = 30
_LONGEST_QUOTE = 200
_ANSWER = r"protofit: pycaffe |[IF]\d{4,8} .* \w+\.[ch]pp:\d+\] "
# A mere folder called caffe imports too, so it must do something.
_ASK_PYCAFFE = (
    "import sys; sys.path[:] = filter(None, sys.path); import caffe; caffe.set_mode_cpu(); "
    "sys.stderr.write('protofit: pycaffe %s\\n' % getattr(caffe, '__version__', 'of old')); "
    "sys.stderr.flush(); caffe.set_device(0)"
)


class Build(NamedTuple):
    """What its `library` does not tell is None. `fork` names a row in the table of forks."""

    is_python: bool
    cpu_only: bool
    library: Path | None = None
    engine: Engine | None = None
    has_iter_size: bool | None = None
    cuda: tuple[int, int] | None = None
    cudnn: int | None = None
    workspace: Workspace | None = None
    fork: str | None = None


def read_build(program: Path, is_python: bool) -> Build | None:
    """The build behind a `caffe` binary or pycaffe's `_caffe` module, if its library is found."""
    with suppress(OSError, ValueError):
        name = _linked(program, _LINKED_CAFFE)
        library = next(_libraries(name, program.resolve().parent), program) if name else program
        with mapped(library) as data:
            return _build_in(data, library.resolve(), is_python)
    return None


def ask_build(program: Path, python_first: bool) -> Build:
    """A wrapper script may stand for either kind of Caffe, so both are tried."""
    last_lines = []
    for is_python in (python_first, not python_first):
        query = ["-c", _ASK_PYCAFFE] if is_python else ["device_query", "-gpu=0", *STDERR_FLAGS]
        said = _output_of([str(program), *query])
        if any(re.match(_ANSWER, line) for line in said):
            text = "\n".join(said)
            fork = fork_in_log(text)
            return Build(is_python, "CPU-only" in text, fork=fork.name if fork else None)
        last_lines.append(said[-1] if said else "")
    problem = "cannot import caffe" if python_first else "does not answer as Caffe does"
    if last_lines[0]:
        problem += f" ({last_lines[0].strip()[:_LONGEST_QUOTE]})"
    raise OptionError(f"{program} {problem}; give --caffe {A_CAFFE}")


def hears_signals(binary: Path) -> bool | None:
    """Whether a `caffe` binary can be told to take a snapshot. None for a script around it."""
    with suppress(OSError, ValueError), mapped(binary) as data:
        if data.find(_ANY_BINARY, 0) >= 0:
            return data.find(_SIGNALS, 0) >= 0
    return None


def linked_python(module: Path) -> str | None:
    """The version of Python, such as `2.7`, that a compiled module names."""
    with suppress(OSError, ValueError):
        return _linked(module, _LINKED_PYTHON)
    return None


def prepare_child() -> None:
    """For a child that is about to become Caffe, whose every failed check would dump core."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A script cannot pass on one that is ignored.


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _build_in(data: mmap.mmap, library: Path, is_python: bool) -> Build | None:
    def holds(text: bytes) -> bool:
        return data.find(text, 0) >= 0

    if not holds(_ANY_CAFFE):
        return None
    fork = next((each for each in FORKS if any(map(holds, each.library_marks))), None)
    name = fork.name if fork else None
    if holds(_CPU_ONLY):
        return Build(is_python, True, library, has_iter_size=holds(_ITER_SIZE), fork=name)
    engine: Engine | None = "cudnn" if holds(_CUDNN) else "caffe" if holds(_CUDA) else None
    cuda, cudnn = (re.search(pattern, data) for pattern in (_LINKED_CUDA, _LINKED_CUDNN))
    workspace: Workspace | None = fork.workspace if fork else None
    if not workspace and holds(_UNCAPPED):
        workspace = "uncapped"
    elif not workspace and (any(map(holds, _CAPPED)) or (cudnn and int(cudnn[1]) < 8)):
        workspace = "capped"
    return Build(
        is_python=is_python,
        cpu_only=False,
        library=library,
        engine=engine,
        has_iter_size=holds(_ITER_SIZE),
        cuda=(int(cuda[1]), int(cuda[2] or 0)) if cuda else None,
        cudnn=int(cudnn[1]) if cudnn else None,
        workspace=workspace,
        fork=name,
    )


def _linked(program: Path, pattern: bytes) -> str | None:
    with mapped(program) as data:
        match = re.search(pattern, data)
        return match[1].decode() if match else None


def _libraries(name: str, folder: Path) -> Iterator[Path]:
    for near in _NEAR_PROGRAM:
        yield from folder.glob(f"{near}/{name}")
    for listed in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield from Path(listed).glob(name)
    for system in _ON_SYSTEM:
        yield from Path("/").glob(f"{system}/{name}")


def _output_of(command: list[str]) -> list[str]:
    # With the cards hidden, a GPU build takes nothing, and fails otherwise than a CPU-only one.
    quiet = {"CUDA_VISIBLE_DEVICES": "", "GLOG_logtostderr": "1", "GLOG_minloglevel": "0"}
    try:
        said = subprocess.run(
            command,
            env={**os.environ, **quiet, "PYTHONDONTWRITEBYTECODE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_PATIENCE,
            preexec_fn=None if sys.platform == "win32" else prepare_child,
        ).stdout
    except subprocess.TimeoutExpired:
        raise OptionError(f"{command[0]} gave no answer in {_PATIENCE} s; is it Caffe?") from None
    except OSError as error:
        raise OptionError(f"cannot start {command[0]}: {error.strerror}") from None
    return [line for line in said.decode(errors="replace").splitlines() if line.strip()]
