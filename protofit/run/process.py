"""Starts Caffe in a child process, and leaves nothing running behind it."""

from __future__ import annotations

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

import psutil

from protofit.errors import FileError, OptionError
from protofit.files import short
from protofit.layers import small_nets
from protofit.machine import Caffe, Gpu
from protofit.machine.build import STDERR_FLAGS, prepare_child
from protofit.machine.cards import as_cuda_numbers_them

_CHILD = Path(__file__).with_name("child.py")
_ALWAYS = {
    "GLOG_logtostderr": "1",  # The log is how a run is followed, and it must not litter /tmp.
    "GLOG_minloglevel": "0",
    "GLOG_colorlogtostderr": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "FOR_DISABLE_CONSOLE_CTRL_HANDLER": "1",  # Or SciPy's Fortran aborts at Ctrl-C on Windows.
}
_GRACE = 2.0
_BLOCK = 1 << 12
_LONGEST_LINE = 1 << 16
_MOST_AT_ONCE = 1 << 22

# As a container's first process, Caffe does not hear SIGTERM.
_ENDING = (signal.SIGTERM, signal.SIGINT)
# Its input ends when protofit dies, and the pipe in place of its output when Caffe has gone too.
_GUARD = """read never
for number in $1; do kill -$number -$2; done
read never <&1
rm -rf -- "$3"
"""


@dataclass(frozen=True)
class Job:
    """A solver in a scratch folder. It runs on the CPU without `cards`.

    `max_iter` makes pycaffe train a step at a time, so that it can be stopped with a snapshot.
    Only a real training has `keep`, which is given its log.
    """

    solver: Path
    weights: Path | None = None
    snapshot: Path | None = None
    cap_bytes: int | None = None
    max_iter: int | None = None
    keep: Callable[[bytes], None] | None = None
    level: int = 0
    cards: Sequence[Gpu] = ()
    modules: Sequence[Path] = ()  # The folders of its Python layers.
    hides_cards: bool = False  # A GPU build takes memory on a card even when it runs on the CPU.

    def start(self, caffe: Caffe, root: Path, scratch: Path) -> Process:
        """Caffe needs none of the variables, and no file but those below `root` or `scratch`."""
        listed = [Path(it) for it in os.environ.get("PYTHONPATH", "").split(os.pathsep) if it]
        # An entry of PYTHONPATH may be meant from here, or from the root.
        imports = [*(it.absolute() for it in listed), *listed, *self.modules, scratch]
        variables = {**environment(caffe.path), "PYTHONPATH": os.pathsep.join(map(str, imports))}
        devices, uuids = as_cuda_numbers_them(self.cards)
        if uuids or self.hides_cards:
            variables["CUDA_VISIBLE_DEVICES"] = uuids
        if not self.keep:
            variables.update(TMPDIR=str(scratch), HDF5_USE_FILE_LOCKING="FALSE")
        words = self._words(caffe, root, scratch, devices)
        return Process([str(caffe.path), *words], root, variables, scratch, self.keep)

    def _words(self, caffe: Caffe, root: Path, scratch: Path, devices: list[int]) -> list[str]:
        paths = {"solver": self.solver, "weights": self.weights, "snapshot": self.snapshot}
        files = {name: it and _within_reach(it, root, scratch) for name, it in paths.items()}
        if not caffe.identity.is_python:
            # The binary puts its own level in place of the solver's.
            flags = {**files, "gpu": ",".join(map(str, devices)), "level": self.level}
            return ["train", *(f"-{name}={it}" for name, it in flags.items() if it), *STDERR_FLAGS]
        job = {"devices": devices, "cap_bytes": self.cap_bytes, "max_iter": self.max_iter, **files}
        modules = [caffe_path(folder, root) for folder in self.modules]
        script = Path(shutil.copyfile(_CHILD, scratch / "protofit_child.py"))
        script.with_suffix(".json").write_text(json.dumps({**job, "modules": modules}))
        script.with_suffix(".prototxt").write_text(small_nets.WARM_UP_NET)
        return [caffe_path(script, root)]


class Process:
    """Its output goes to a file in `scratch`, and a real training's to `keep` as it is read.

    It has a session of its own, so that Ctrl-C reaches protofit alone, which decides what follows.
    If protofit is killed, it is ended (a training only interrupted), and `scratch` is removed.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        scratch: Path,
        keep: Callable[[bytes], None] | None = None,
    ) -> None:
        self.scratch, self.keep = scratch, keep
        self._last_byte: int | None = None
        self._unfinished_line = b""
        self._relatives: dict[int, psutil.Process] = {}
        with ExitStack() as undo:
            gone, alive = (undo.enter_context(os.fdopen(end, "rb", 0)) for end in os.pipe())
            try:
                output = undo.enter_context((scratch / "log").open("ab"))
                self._reader = undo.enter_context((scratch / "log").open("rb", buffering=0))
                self._popen = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    preexec_fn=None if sys.platform == "win32" else prepare_child,
                    pass_fds=() if sys.platform == "win32" else [alive.fileno()],
                )
            except OSError as error:
                raise OptionError(f"cannot start {command[0]}: {error.strerror}") from None
            self.pid = self._popen.pid
            undo.callback(self._stop)
            if sys.platform != "win32":
                numbers = " ".join(str(int(it)) for it in ([signal.SIGINT] if keep else _ENDING))
                guard = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD, "protofit", numbers, str(self.pid), str(scratch)],
                    stdin=subprocess.PIPE,
                    stdout=gone,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                undo.callback(undo.enter_context(guard).kill)
            self._undo = undo.pop_all()

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    @property
    def status(self) -> int | None:
        """None while it runs. A death by a signal is the signal's number, negated."""
        return self._popen.poll()

    def wait(self, seconds: float) -> None:
        if self._is_outlived:
            time.sleep(seconds)
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)

    @property
    def _is_outlived(self) -> bool:
        """A shell dies of SIGINT at once, while the Caffe that it started goes on to save."""
        return self.status == -signal.SIGINT and bool(self.family())

    @property
    def is_over(self) -> bool:
        """Whether it has ended, and all that it wrote has been read."""
        return self._last_byte is not None and self._reader.tell() >= self._last_byte

    def new_lines(self) -> list[str]:
        """What it has written since the last call, or the next few megabytes of that."""
        if self._last_byte is None and self.status is not None and not self._is_outlived:
            # What it started may write on for ever.
            self._last_byte = os.fstat(self._reader.fileno()).st_size
        self._reader.seek(0, os.SEEK_CUR)  # Wine's C library reads nothing after an end it met.
        output = self._reader.read(_MOST_AT_ONCE)
        if self.keep:
            self.keep(output)
        data, ended = self._unfinished_line + output, self.is_over
        *lines, rest = data.split(b"\n")
        self._unfinished_line = b"" if ended else rest[-_LONGEST_LINE:]
        if ended and rest:
            lines.append(rest)
        return [line[:_LONGEST_LINE].decode(errors="replace").rstrip("\r") for line in lines]

    def family(self) -> list[psutil.Process]:
        """The process and all that it has been seen to start, as far as they still run."""
        if self.status is None:
            with suppress(psutil.Error):
                head = psutil.Process(self._popen.pid)
                self._relatives.update((one.pid, one) for one in (head, *head.children(True)))
        self._relatives = {pid: one for pid, one in self._relatives.items() if _is_alive(one)}
        return list(self._relatives.values())

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def _signal(self, number: int) -> None:
        """Signal it, and whatever shares its process group. Windows has neither."""
        self.family()  # A wrapper that dies of it can no longer be asked for its children.
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def _stop(self) -> None:
        """A container's client needs a moment to pass the signals on."""
        deadline = time.monotonic() + _GRACE
        try:
            for number in _ENDING:
                self._signal(number)
            while sys.platform != "win32" and self.family() and time.monotonic() < deadline:
                time.sleep(0.005)
        finally:
            if sys.platform != "win32":
                self._signal(signal.SIGKILL)
            for member in self.family():
                with suppress(psutil.Error):
                    member.kill()
            self._popen.kill()
            self._popen.wait()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def scratch_folder(root: Path | None = None, caffe: Caffe | None = None) -> Iterator[Path]:
    """A folder whose files `caffe` can open, when it is started in `root`.

    A container sees only the root. On Windows, Caffe opens no path with a name such as José in it.
    """
    try:
        is_hidden = (caffe and caffe.is_script) or not tempfile.gettempdir().isascii()
        parent = root if is_hidden and root and os.access(root, os.W_OK) else None
        folder = tempfile.TemporaryDirectory(prefix=".protofit-", dir=parent)
    except OSError as error:
        raise FileError(f"cannot make a temporary folder: {error}") from None
    with folder as name:
        try:
            yield Path(name)
        except OSError:
            if is_full(Path(name)):
                raise FileError(f"the disk of {Path(name).parent} is full") from None
            raise


def is_full(folder: Path) -> bool:
    """It tries to write, since the free space that a disk reports knows nothing of quotas."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_BLOCK))
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False


def caffe_path(path: Path, root: Path) -> str:
    """From the root where it can be, since a container may have the root under another name."""
    return short(path, root).as_posix()


def _within_reach(file: Path, root: Path, scratch: Path) -> str:
    """A name under which Caffe can open `file`. If its own will not do, it gets another."""
    name = caffe_path(file, root)
    is_out_of_sight = root == scratch.parent and root not in file.resolve().parents
    if scratch in file.parents or (name.isascii() and not is_out_of_sight):
        return name
    link = scratch / f"given{file.suffix}"  # Caffe tells HDF5 by the ending.
    try:
        os.link(file.resolve(), link)
    except OSError:
        shutil.copyfile(file, link)
    return caffe_path(link, root)


def environment(program: Path | None = None) -> dict[str, str]:
    variables = {**os.environ, **_ALWAYS}
    if program and shutil.which("python3", path=program.parent):
        # A binary's embedded Python takes its packages from the first Python on PATH.
        variables["PATH"] = os.pathsep.join([str(program.parent), *os.get_exec_path()])
    return variables
