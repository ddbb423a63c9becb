"""Replaces several files together or not at all."""

from __future__ import annotations

import itertools
import os
import signal
import stat
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from protofit.errors import FileError
from protofit.files import journal
from protofit.files.journal import Swap
from protofit.files.locating import short
from protofit.files.reading import check_unchanged
from protofit.model.file import File


def replace_files(
    contents: Mapping[Path, bytes],
    *,
    keep_backups: bool = False,
    follow_links: bool = True,
    based_on: Sequence[File] = (),
) -> dict[Path, Path]:
    """Write every file, or leave all as they were. Returns each file's backup, if they are kept.

    Everything that needs room on the disk happens first; then only renames are left, and each can
    be undone by another rename. Permissions are kept, and a file that already has its bytes is left
    alone. Runs take turns, and the files `based_on` must still be as they were read.
    """
    place = _real_path if follow_links else journal.real_place
    targets = {place(path): data for path, data in contents.items()}
    folders = {target.parent for target in targets}
    read = {_real_path(file.path).parent for file in based_on if file.original is not None}
    target = next(iter(targets), Path())
    try:
        with ExitStack() as undo:
            for target in targets:
                _make_folder(target.parent, undo)
            with journal.locked(folders, read if targets else ()) as notes:
                for file in based_on:
                    check_unchanged(file)
                swaps = []
                for target, data in targets.items():
                    if not _holds(target, data):
                        swaps.append(_planned(target, data, keep_backups, targets))
                with _signals_held(), notes.noting(swaps):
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
    return {swap.target: swap.beside(swap.backup) for swap in swaps if keep_backups and swap.old}


def _real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


def _planned(target: Path, data: bytes, keep_backup: bool, taken: Mapping[Path, bytes]) -> Swap:
    if not target.is_symlink() and target.exists():
        if not target.is_file():
            raise FileError(f"{short(target)} is not a plain file; no file was changed")
        # A rename would replace a read-only file, and root may write to any.
        if not target.stat().st_mode & 0o222 or not os.access(target, os.W_OK):
            raise FileError(
                f"{short(target)} is read-only; no file was changed. Make it writable, or write to "
                "another folder"
            )
    names = (target.with_name(f"{target.name}.bak{number or ''}") for number in itertools.count())
    free = (path.name for path in names if not os.path.lexists(path) and path not in taken)
    swap = Swap(
        target,
        old=journal.fingerprint_at(target),
        new=journal.fingerprint(data),
        staged=journal.temporary_name(),
        backup=next(free) if keep_backup else journal.temporary_name(),
    )
    if swap.old and journal.is_too_long(swap.beside(swap.backup)):
        raise FileError(
            f"the name of {short(target)} is too long to add .bak for its backup; no file was "
            "changed. Shorten the name, or write to a new folder"
        )
    return swap


def _stage(swap: Swap, data: bytes) -> None:
    like = None
    if swap.target.is_symlink():
        swap.beside(swap.backup).symlink_to(os.readlink(swap.target))
    elif swap.old:
        like = swap.target.stat()
        _create(swap.beside(swap.backup), swap.target.read_bytes(), like)
    _create(swap.beside(swap.staged), data, like)


def _create(path: Path, data: bytes, like: os.stat_result | None) -> None:
    stream = path.open("xb")
    try:
        with stream:
            if like:
                path.chmod(stat.S_IMODE(like.st_mode))
                # Only root may give a file away, and Windows has no chown.
                with suppress(OSError, AttributeError):
                    os.chown(path, like.st_uid, like.st_gid)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException:
        path.unlink()
        raise


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.exists():
        _make_folder(folder.parent, undo)
        folder.mkdir(exist_ok=True)
        undo.callback(_remove_if_empty, folder)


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
