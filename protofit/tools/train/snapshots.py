"""The snapshots on disk: which are whole, and where a run can save without replacing any.

None is ever moved, since each names its weights by their path. A run whose prefix has snapshots
that it does not go on from takes the next free one: PREFIX_run2, PREFIX_run3 and so on.
"""

from __future__ import annotations

import filecmp
import glob
import math
import os
import posixpath
import re
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Callable, Iterator, List, NamedTuple, Tuple, Union

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message

from protofit.errors import EditError, FileError, ProtofitError
from protofit.files import exists, short
from protofit.files.locks import held_if_free
from protofit.memory import build_nets
from protofit.memory.pretrained import require_weights_to_match
from protofit.model import Model
from protofit.model.schema import message_class
from protofit.notices import Notice
from protofit.options import PathLike, as_file

# NVCaffe may add its scores to the name.
_NAME = re.compile(r"_iter_(\d+)(?:_score.*)?\.(?:caffemodel|solverstate)(?:\.h5)?$")
_RUN = re.compile(r"_run([1-9]\d*)(?:_iter_|\.protofit-lock)")
_LOCK = ".protofit-lock"
_CAFFES_PATHS = "mbcs" if sys.platform == "win32" else sys.getfilesystemencoding()
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 96
_VALUES_READ = 1000  # Of each blob. One step spreads a NaN over all of them.

_State = Tuple[int, Union[str, bytes], List[List[float]]]
"""The iteration, the weights' path as Caffe wrote it, and the start of each blob of history."""


class Snapshot(NamedTuple):
    path: Path
    iteration: int
    weights: Path
    history_blobs: int  # 0 if the state could not be read.


class Run:
    """The snapshots of one run. `written` is its prefix, as a solver has it.

    Caffes differ on a prefix that is a folder, so the `other` spellings count as the same run.
    """

    def __init__(self, root: Path, written: str, *other: str) -> None:
        self.root, self.written = root, written
        self.prefixes = [_on_disk(root, each) for each in (written, *other)]
        self.prefix = self.prefixes[0]
        self.folder = Path(self.prefix + "_").parent

    def files(self) -> dict[Path, int]:
        """Its weights and solver states, whole or not, each with its iteration."""
        return {
            Path(path): int(match[1])
            for prefix in self.prefixes
            for path in _starting_with(prefix + "_iter_")
            if (match := _NAME.match(path, len(prefix)))
        }

    def whole(
        self, skipped: Callable[[Notice], None], last: float = math.inf
    ) -> Iterator[Snapshot]:
        """Those that training can go on from, up to the iteration `last`. The furthest first."""
        for path, iteration in sorted(self.files().items(), key=lambda file: -file[1]):
            if ".solverstate" in path.suffixes[-2:] and iteration <= last:
                try:
                    yield read_snapshot(path, self.root)
                except FileError as error:
                    message = f"{error.message}, so that snapshot is skipped"
                    skipped(Notice("snapshot_skipped", message))

    def ends_with(self, snapshot: Snapshot) -> bool:
        files = {short(path): iteration for path, iteration in self.files().items()}
        return files.get(short(snapshot.path)) == max(files.values(), default=-1)

    def is_unused(self) -> bool:
        return not self.files() and not any(exists(prefix + _LOCK) for prefix in self.prefixes)

    def numbered(self, number: int) -> Run:
        return Run(self.root, f"{self.written}_run{number}")

    @contextmanager
    def claimed(self) -> Iterator[bool]:
        """Whether it is ours until the block ends. If not, another process is training it."""
        with ExitStack() as locks:
            yield all(locks.enter_context(held_if_free(Path(it + _LOCK))) for it in self.prefixes)


class Runs:
    """The runs of the solver that lies in `file`."""

    def __init__(self, model: Model, file: Path) -> None:
        self._model = model
        if not (model.solver and model.solver.find("snapshot_prefix")):
            self.first = Run(model.root, short(file.with_suffix(""), model.root).as_posix())
            return
        written = model.solver.text("snapshot_prefix")
        if written.endswith("/") or os.path.isdir(_on_disk(model.root, written)):  # noqa: PTH112
            # Caffes after 1.0 add the solver's name. The others take the prefix as it is.
            self.first = Run(model.root, posixpath.join(written, file.stem), written)
        else:
            self.first = Run(model.root, written)

    def named(self, given: PathLike, skipped: Callable[[Notice], None]) -> Snapshot:
        """The snapshot that --snapshot names."""
        root = self.first.root
        if str(given) != "latest" or Path("latest").is_file():
            snapshot = read_snapshot(as_file("--snapshot", given, root), root)
            if _is_of_another_net(snapshot, self._model):
                raise FileError(
                    f"{short(snapshot.path)} is of a net with other layers or shapes, so Caffe "
                    "cannot resume it; give it to the solver that saved it"
                )
            return snapshot
        if latest := self._latest(skipped):
            return latest
        names = (f"{short(Path(it + '_iter_N'))}.solverstate" for it in self.first.prefixes)
        raise FileError(
            f"--snapshot latest finds no whole {' or '.join(names)} of this net; leave --snapshot "
            "out to start from the beginning"
        )

    def _latest(self, skipped: Callable[[Notice], None]) -> Snapshot | None:
        """The furthest whole snapshot of the last run of this net that has one."""
        for snapshot in filter(None, (next(it.whole(skipped), None) for it in self._all()[::-1])):
            if not _is_of_another_net(snapshot, self._model):
                return snapshot
            message = f"{short(snapshot.path)} is of another net, so that run is skipped"
            skipped(Notice("snapshot_skipped", message))
        return None

    def others_are_training(self, own: Run) -> bool:
        """Looking also removes the locks that killed runs have left."""
        free = []
        for run in self._all():
            if run.prefix != own.prefix:
                with run.claimed() as is_free:
                    free.append(is_free)
        return not all(free)

    @contextmanager
    def claim(self, start: Snapshot | None, notify: Callable[[Notice], None]) -> Iterator[Run]:
        """Where a run from `start` can save. No other run takes it until the block ends.

        Ctrl-C saves at any iteration, so every file further on than `start` would be at risk.
        """
        last = next((run for run in reversed(self._all()) if run.files()), self.first)
        with last.claimed() as is_ours:
            if is_ours and (not last.files() or (start and last.ends_with(start))):
                yield last
                return
        for run in map(self.first.numbered, count(max([2, *self._numbers()]))):
            with run.claimed() as is_free:
                # Caffes differ on a prefix that is a folder.
                if is_free and not run.files() and not exists(run.prefix):
                    notify(self._kept(run, start, in_use=not is_ours))
                    yield run
                    return

    def _numbers(self) -> list[int]:
        prefix = self.first.prefix
        matches = (_RUN.match(path, len(prefix)) for path in _starting_with(prefix + "_run"))
        return sorted({int(match[1]) for match in matches if match})

    def _all(self) -> list[Run]:
        return [self.first, *map(self.first.numbered, self._numbers())]

    def _kept(self, free: Run, start: Snapshot | None, *, in_use: bool) -> Notice:
        saves = f"this run saves {short(Path(free.prefix))}_iter_N"
        if in_use:
            message = f"another run is training with this snapshot_prefix now, so {saves}"
            return Notice("snapshots_kept", message)
        message = f"the earlier snapshots are kept, and {saves}"
        latest = self._latest(skipped=lambda _notice: None)
        if latest and not (start and short(start.path) == short(latest.path)):
            message += f"; to resume the earlier run instead, give --snapshot {short(latest.path)}"
        return Notice("snapshots_kept", message)


def read_snapshot(path: Path, root: Path) -> Snapshot:
    """Raises FileError unless the state and its weights are whole, and have not diverged."""
    is_hdf5 = path.suffix == ".h5"
    iteration, learned_net, history = _hdf5_state(path) if is_hdf5 else _state(path)
    if not all(math.isfinite(sum(values)) for values in history):
        raise FileError(f"{short(path)} was saved after the training diverged")
    weights = Path(_on_disk(root, learned_net))
    beside = path.with_name(weights.name)
    if exists(beside) and not (exists(weights) and filecmp.cmp(beside, weights)):
        raise FileError(
            f"{short(path)} was moved, so Caffe would load {short(weights)} in place of "
            f"{short(beside)}. Move both files back, or start again with --weights {short(beside)}"
        )
    if is_hdf5:
        _require_whole_hdf5(weights)
    else:
        _parse(weights, Empty())
    return Snapshot(path, iteration, weights, len(history))


def _is_of_another_net(snapshot: Snapshot, model: Model) -> bool:
    """Whether Caffe is sure to refuse it, as after folding. It takes a layer that was renamed."""
    try:
        require_weights_to_match(replace(model, weights=snapshot.weights))
        graph = build_nets(model)[0]
    except ProtofitError as error:  # What cannot be read or counted is left to Caffe.
        return isinstance(error, EditError)
    is_derived = graph.context.fork or any(rule.derived_from() for rule in graph.rules)
    blobs = len(list(graph.learnable()))  # A solver keeps one blob of history for each, or two.
    return graph.complete and not is_derived and snapshot.history_blobs not in (0, blobs, 2 * blobs)


def _state(path: Path) -> _State:
    state = message_class("SolverState")()
    _parse(path, state)
    if not (state.HasField("iter") and state.learned_net):
        raise FileError(f"{short(path)} is not a solver's state; --snapshot takes a .solverstate")
    return state.iter, state.learned_net, [blob.data[:_VALUES_READ] for blob in state.history]


def _hdf5_state(path: Path) -> _State:
    _require_whole_hdf5(path)
    try:
        import h5py

        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            history = [it[...].flat[:_VALUES_READ].tolist() for it in file["history"].values()]
            return int(file["iter"][0]), file["learned_net"][()], history
    except ImportError:  # It is an extra. Without it, the file's name must tell.
        named, weights = _NAME.search(path.name), path.with_suffix("").with_suffix(".caffemodel.h5")
        return int(named[1]) if named else 0, str(weights.absolute()), []
    except Exception:  # h5py has many kinds of error for a damaged file.
        raise FileError(f"{short(path)} is damaged, or is not a solver's state") from None


def _on_disk(root: Path, written: str | bytes) -> str:
    """What Caffe opens when it is given these bytes. A backslash may be half of a character."""
    raw = written if isinstance(written, bytes) else written.encode(errors="surrogateescape")
    return os.path.join(root, raw.decode(_CAFFES_PATHS, "surrogateescape"))  # noqa: PTH118


def _starting_with(start: str) -> list[str]:
    """Spelled as `start` is, which glob does not promise."""
    name = os.path.basename(start)  # noqa: PTH119
    found = glob.glob(glob.escape(start) + "*")  # noqa: PTH207
    return [start + Path(path).name[len(name) :] for path in found]


def _parse(path: Path, message: Message) -> None:
    data, _ = _read(path)
    with suppress(DecodeError):
        if data and message.MergeFromString(data) == len(data):
            return
    raise _damaged(path)


def _require_whole_hdf5(path: Path) -> None:
    """Its superblock says where it ends, and is only brought up to date when the file is closed."""
    block, size = _read(path, _SUPERBLOCK_BYTES)
    if len(block) < _SUPERBLOCK_BYTES or not block.startswith(_HDF5):
        raise _damaged(path)
    version = block[len(_HDF5)]
    width, addresses = (block[13], 24 + 4 * version) if version < 2 else (block[9], 12)
    if int.from_bytes(block[addresses + 2 * width :][:width], "little") != size:  # The third.
        raise _damaged(path)


def _read(path: Path, most: int | None = None) -> tuple[bytes, int]:
    """Its first bytes, or all, and its size."""
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            return stream.read(most or size), size
    except OSError as error:
        raise FileError(f"cannot read {short(path)}: {error.strerror}") from None


def _damaged(path: Path) -> FileError:
    return FileError(f"{short(path)} was cut short or is damaged")
