"""The one writer: files change together or not at all, and what was there is kept."""

from __future__ import annotations

import itertools
import os
import signal
import stat
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Union

from protofit.errors import FileError
from protofit.files import journal
from protofit.files.changes import Change, describe
from protofit.files.fold_mark import SUFFIX, marked, marked_weights
from protofit.files.journal import Swap, real_place
from protofit.files.reading import check_unchanged, exists, short
from protofit.model.model import File, Model
from protofit.notices import Notice
from protofit.text import Edit, Remove

Contents = Union[bytes, Callable[[], Iterable[bytes]]]
"""A file's bytes, or for a large one, a function that gives them in pieces. It is called twice."""


def replace_files(
    contents: Mapping[Path, Contents], *, follow_links: bool = True, based_on: Sequence[File] = ()
) -> dict[Path, Path]:
    """Write every file, or leave all as they were. Returns the backup of each that was different.

    Everything that needs room on the disk happens first; then only renames are left, and each can
    be undone by another rename. Permissions are kept, and a file that already has its bytes is left
    alone. Runs take turns, and the files `based_on` must still be as they were read.
    """
    places = {path: _real_path(path) if follow_links else real_place(path) for path in contents}
    targets = {places[path]: data for path, data in contents.items()}
    folders = {target.parent for target in targets}
    target = next(iter(targets), Path())
    try:
        with ExitStack() as undo:
            for target in targets:
                make_folder(target.parent, undo)
            with journal.locked(folders) as streams:
                for file in based_on:
                    check_unchanged(file)
                swaps = []
                for target, data in targets.items():
                    old, new = journal.fingerprint_at(target), journal.fingerprint(_chunks(data))
                    if old != new:
                        swaps.append(_planned(target, old, new, targets))
                with _signals_held(), journal.noting(swaps, streams):
                    for swap in swaps:
                        target = swap.target
                        _stage(swap, targets[target])
                    for swap in swaps:
                        target = swap.target
                        swap.beside(swap.staged).replace(target)
                    undo.pop_all()
    except OSError as error:
        raise FileError(
            f"cannot write {target}: {error.strerror or error}; no file was changed"
        ) from None
    backups = {swap.target: short(swap.beside(swap.backup)) for swap in swaps if swap.old}
    return {path: backups[place] for path, place in places.items() if place in backups}


def replaced_notices(backups: Mapping[Path, Path]) -> tuple[Notice, ...]:
    return tuple(
        Notice("replaced", f"{path} was another file, which is kept as {backup}")
        for path, backup in backups.items()
    )


def _real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _chunks(data: Contents) -> Iterable[bytes]:
    return [data] if isinstance(data, bytes) else data()


def _planned(target: Path, old: str | None, new: str, taken: Collection[Path]) -> Swap:
    if not target.is_symlink() and target.exists():
        if old is None:
            raise FileError(f"{short(target)} is not a plain file; no file was changed")
        # A rename would replace a read-only file, and root may write to any.
        if not target.stat().st_mode & 0o222 or not os.access(target, os.W_OK):
            raise FileError(
                f"{short(target)} is read-only; no file was changed. Make it writable, or write to "
                "another folder"
            )
    names = (target.with_name(f"{target.name}.bak{number or ''}") for number in itertools.count())
    free = (path.name for path in names if not os.path.lexists(path) and path not in taken)
    return Swap(target, old, new, staged=journal.temporary_name(), backup=next(free))


def _stage(swap: Swap, data: Contents) -> None:
    like = None
    if swap.target.is_symlink():
        swap.beside(swap.backup).symlink_to(os.readlink(swap.target))
    elif swap.old:
        like = swap.target.stat()
        _create(swap.beside(swap.staged), journal.chunks_of(swap.target), like)
        swap.beside(swap.staged).rename(swap.beside(swap.backup))  # No kill leaves half a backup.
    _create(swap.beside(swap.staged), _chunks(data), like)


def _create(path: Path, chunks: Iterable[bytes], like: os.stat_result | None) -> None:
    with path.open("xb") as stream:
        if like:
            path.chmod(stat.S_IMODE(like.st_mode))
            # Only root may give a file away, and Windows has no chown.
            with suppress(OSError, AttributeError):
                os.chown(path, like.st_uid, like.st_gid)
        stream.writelines(chunks)
        stream.flush()
        os.fsync(stream.fileno())


def make_folder(folder: Path, undo: ExitStack) -> None:
    for each in (*reversed(folder.parents), folder):
        if not os.path.lexists(each):
            each.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, each)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _signals_held() -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass(frozen=True)
class Written:
    """`paths` has the model's files, the solver first, and then any that were written with them.

    `changes` are those that writing itself made: the solvers' paths to their files. `solvers` has
    the first file of each model.
    """

    model: Model
    paths: tuple[Path, ...]
    backups: tuple[Path, ...] = ()
    changes: tuple[Change, ...] = ()
    warnings: tuple[Notice, ...] = ()
    solvers: tuple[Path, ...] = ()


def write_to(model: Model, folder: Path, others: Sequence[Model] = ()) -> Written:
    """Write every file into `folder`, the solvers' paths leading from the root to the new nets.

    A net that the `others` share is written once, and a folded net with its new weights. A
    different file of the same name is kept as a backup. So is a link, which is not followed.
    """
    models = (model, *others)
    files, more = _distinct_files(models), _new_weights(model)
    names = _distinct_names([*(file.path for file in files.values()), *more])
    paths = [folder / name for name in names]
    _spare_inputs(paths, models)
    path_of = dict(zip(files, paths))
    contents: dict[Path, Contents] = dict(zip(paths[len(files) :], more.values()))
    weights = paths[-1].absolute() if more else None
    moved, edits = [], []
    for each in models:
        own = [path_of[_identity(file)] for file in each.files]
        new_paths = _path_edits(each, own, weights)
        edits += new_paths
        each = each.edited(new_paths)
        if named := weights or marked_weights(each):
            each = marked(each, named, folder)
        moved.append(replace(each, weights=weights, reweighing=None) if weights else each)
        contents.update((path, file.data) for path, file in zip(own, moved[-1].files))
    backups = replace_files({path: contents[path] for path in paths}, follow_links=False)
    renamed = (
        Notice("renamed", f"two files are called {old.name}, so {old} is written as {new}")
        for old, new in zip((file.path for file in files.values()), paths)
        if new.name != old.name
    )
    return Written(
        model=moved[0],
        paths=tuple(paths),
        backups=tuple(backups.values()),
        changes=describe(edits),
        warnings=(*replaced_notices(backups), *renamed),
        solvers=tuple(path_of[_identity(each.files[0])] for each in models),
    )


def write_in_place(model: Model, others: Sequence[Model] = ()) -> Written:
    """Overwrite the files that changed, and keep a backup beside each."""
    if model.reweighing:
        raise FileError("a folded net needs new weights, so it is never written in place")
    models = (model, *others)
    files = list(_distinct_files(models).values())
    changed = {file.path: file.data for file in files if file.data != file.original}
    backups = replace_files(changed, based_on=files)
    return Written(
        model=model,
        paths=tuple(file.path for file in files),
        backups=tuple(backups.values()),
        solvers=tuple(each.files[0].path for each in models),
    )


def _identity(file: File) -> Path | File:
    return file if file.original is None else _real_path(file.path)


def _distinct_files(models: Sequence[Model]) -> dict[Path | File, File]:
    files: dict[Path | File, File] = {}
    for file in (file for model in models for file in model.files):
        if files.setdefault(_identity(file), file).data != file.data:
            raise FileError(f"the solvers need different edits of {file.path}; nothing was written")
    return files


def _spare_inputs(paths: Sequence[Path], models: Sequence[Model]) -> None:
    inputs = [file.path for model in models for file in model.files if file.original is not None]
    inputs += [model.weights for model in models if model.weights]
    for path, source in itertools.product(filter(exists, paths), filter(exists, inputs)):
        if path.samefile(source):
            other = "" if models[0].reweighing else ", or --in-place"
            raise FileError(
                f"writing to {path.parent} would overwrite {source}; choose another folder{other}"
            )


def _new_weights(model: Model) -> dict[Path, Contents]:
    if model.reweighing is None:
        return {}
    if model.weights is None:
        raise FileError("a folded net cannot be written without --weights, to make its own from")
    return {Path(model.weights.stem + SUFFIX): partial(model.reweighing, model.weights)}


def _path_edits(model: Model, paths: Sequence[Path], weights: Path | None) -> list[Edit]:
    solver = model.solver
    if solver is None:
        return []
    leads = [(node, paths[index]) for node, index in zip(solver.net_paths, model.net_files)]
    edits: list[Edit] = []
    if weights and (old := solver.find_all("weights")):
        leads.append((old[0], weights))
        edits += map(Remove, old[1:])
    for node, path in leads:
        edits += solver.replace(node, _as_written(path, model.root))
    return edits


def _as_written(net: Path, root: Path) -> str:
    """Refuses a path that would not be read back as it is."""
    path = short(net, root)
    if not str(path).isascii() and path.drive == root.drive:  # Caffe on Windows opens only ASCII.
        relative = Path(os.path.relpath(root / path, root))
        path = relative if str(relative).isascii() else path
    text = path.as_posix()
    if any(character < " " or character == "\\" for character in text):
        raise FileError(
            f"the solver cannot name its net as {text!r}, with a control character or a backslash "
            "in it; choose another folder. Nothing was written"
        )
    return text


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    own = {path.name.casefold() for path in paths}
    taken: set[str] = set()
    names = []
    for path in paths:
        name = path.name
        if name.casefold() in taken:
            numbered = (f"{path.stem}_{number}{path.suffix}" for number in itertools.count(2))
            name = next(name for name in numbered if name.casefold() not in taken | own)
        taken.add(name.casefold())
        names.append(name)
    return names
