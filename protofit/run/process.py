"""Starts Caffe in a child process, and leaves nothing running behind it."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, Sequence

from protofit.errors import FileError, OptionError
from protofit.files import exists
from protofit.layers import python_rules, trial_layers
from protofit.machine import Caffe, Gpu
from protofit.machine.build import forbid_core_dumps
from protofit.model import Model

if TYPE_CHECKING:
    import psutil

_CHILD = Path(__file__).with_name("child.py")
_ALWAYS = {
    "GLOG_logtostderr": "1",  # The log is how a run is followed, and it must not litter /tmp.
    "GLOG_minloglevel": "0",
    "GLOG_colorlogtostderr": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_GRACE = 2.0
_LONGEST_LINE = 1 << 16
_MOST_AT_ONCE = 1 << 22
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Job:
    """A solver to run. It is on the CPU without `devices`, which count among the visible cards.

    `max_iter` makes pycaffe train a step at a time, so that it can be stopped with a snapshot.
    """

    solver: Path
    devices: tuple[int, ...] = ()
    weights: Path | None = None
    snapshot: Path | None = None
    cap_bytes: int | None = None
    max_iter: int | None = None
    level: int = 0

    def command(self, caffe: Caffe) -> list[str]:
        if caffe.identity.is_python:
            job = {**vars(self), "warm_up_net": trial_layers.WARM_UP_NET}
            return [str(caffe.path), str(_CHILD), json.dumps(job, default=str)]
        flags = {
            "solver": self.solver,
            "gpu": ",".join(map(str, self.devices)),
            "weights": self.weights,
            "snapshot": self.snapshot,
            "level": self.level,  # The binary puts this in place of the solver's own.
        }
        return [str(caffe.path), "train", *(f"-{name}={it}" for name, it in flags.items() if it)]


class Process:
    """Its output is appended to `log`. It gets `orphan_signal` if protofit is killed outright.

    It has a session of its own, so that Ctrl-C reaches protofit alone, which decides what follows.
    `copy` is given the output as it is read.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        log: Path,
        orphan_signal: int = signal.SIGTERM,
        copy: Callable[[bytes], None] = lambda _output: None,
    ) -> None:
        self._copy = copy
        self._last_byte: int | None = None
        self._unfinished_line = b""
        self._relatives: dict[int, psutil.Process] = {}
        with ExitStack() as undo:
            try:
                output = undo.enter_context(log.open("ab"))
                self._reader = undo.enter_context(log.open("rb"))
                self._reader.seek(0, os.SEEK_END)
            except OSError as error:
                raise FileError(f"cannot write the log {log}: {error.strerror}") from None
            try:
                self._popen = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    preexec_fn=_preparation(orphan_signal),
                )
            except OSError as error:
                raise OptionError(f"cannot start {command[0]}: {error.strerror}") from None
            undo.callback(self._stop)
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
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)

    @property
    def is_over(self) -> bool:
        """Whether it has ended, and all that it wrote has been read."""
        return self._last_byte is not None and self._reader.tell() >= self._last_byte

    def new_lines(self) -> list[str]:
        """What it has written since the last call, or the next few megabytes of that."""
        if self._last_byte is None and self.status is not None:
            # What it started may write on for ever.
            self._last_byte = os.fstat(self._reader.fileno()).st_size
        output = self._reader.read(_MOST_AT_ONCE)
        self._copy(output)
        data, ended = self._unfinished_line + output, self.is_over
        *lines, rest = data.split(b"\n")
        self._unfinished_line = b"" if ended else rest[-_LONGEST_LINE:]
        if ended and rest:
            lines.append(rest)
        return [line[:_LONGEST_LINE].decode(errors="replace").rstrip("\r") for line in lines]

    def family(self) -> list[psutil.Process]:
        """The process and all that it has been seen to start, as far as they still run."""
        import psutil

        if self.status is None:
            with suppress(psutil.Error):
                head = psutil.Process(self._popen.pid)
                self._relatives.update((one.pid, one) for one in (head, *head.children(True)))
        self._relatives = {pid: one for pid, one in self._relatives.items() if one.is_running()}
        return list(self._relatives.values())

    def signal(self, number: int) -> None:
        """Signal it, and whatever shares its process group. Windows has neither."""
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, number)

    def _stop(self) -> None:
        import psutil

        family = self.family()
        try:
            if sys.platform != "win32":
                self.signal(signal.SIGTERM)
                self.wait(_GRACE)
        finally:
            if sys.platform != "win32":
                self.signal(signal.SIGKILL)
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
            self._popen.kill()
            self._popen.wait()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="protofit-") as name:
        yield Path(name)


def environment(
    model: Model | None = None, cards: Sequence[Gpu] = (), program: Path | None = None
) -> dict[str, str]:
    """The user's environment, in which `cards` are CUDA's devices 0, 1 and so on."""
    variables = {**os.environ, **_ALWAYS}
    if cards and all(card.uuid for card in cards):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(str(card.uuid) for card in cards)
    if program and shutil.which("python3", path=program.parent):
        # A binary's embedded Python takes its packages from the first Python on PATH.
        variables["PATH"] = os.pathsep.join([str(program.parent), *os.get_exec_path()])
    folders = _import_folders(model) if model else []
    if folders:
        variables["PYTHONPATH"] = os.pathsep.join(folders)
    return variables


def device_numbers(cards: Sequence[Gpu]) -> tuple[int, ...]:
    """What `cards` are called in their `environment`."""
    by_uuid = all(card.uuid for card in cards)
    return tuple(place if by_uuid else card.number or 0 for place, card in enumerate(cards))


def module_folders(model: Model) -> list[Path]:
    """Where the modules of the model's Python layers may lie. Empty if it has none."""
    modules = {rule.python_module.partition(".")[0] for rule in python_rules(model)} - {""}
    folders = [model.root] if modules else []
    for folder in (*(file.path.absolute().parent for file in model.files), Path.cwd()):
        if any(exists(folder / name) or exists(folder / f"{name}.py") for name in modules):
            folders.append(folder)
    return list(dict.fromkeys(folders))


def _import_folders(model: Model) -> list[str]:
    """PYTHONPATH as seen from here and from the root, then where Python layers' modules lie."""
    listed = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    folders = [*(Path(entry).absolute() for entry in listed), *map(Path, listed)]
    return list(dict.fromkeys(map(str, [*folders, *module_folders(model)])))


def _preparation(orphan_signal: int) -> Callable[[], None] | None:
    """What the child does before it becomes Caffe."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        forbid_core_dumps()
        prctl(_PR_SET_PDEATHSIG, int(orphan_signal))

    return prepare
