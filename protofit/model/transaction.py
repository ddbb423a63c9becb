"""Replaces several files together or not at all."""

from __future__ import annotations

import itertools
import os
import signal
import stat
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator, Mapping

from protofit.errors import FileError


def replace_files(contents: Mapping[Path, bytes], *, keep_backups: bool = False) -> list[Path]:
    """Write every file, or leave all as they were. Returns the backups, if they are kept.

    Everything that needs room on the disk happens first; then only renames are left, and each can
    be undone by another rename. Links are followed and permissions kept.
    """
    targets = {Path(os.path.realpath(path)): data for path, data in contents.items()}
    target = Path()
    try:
        with ExitStack() as undo:
            staged, backups = {}, {}
            for target, data in targets.items():
                _make_folder(target.parent, undo)
                if target.exists():
                    name = _free_backup_name(target) if keep_backups else _temporary_name(target)
                    backups[target] = _create(name, target.read_bytes(), target, undo)
                staged[target] = _create(_temporary_name(target), data, target, undo)
            with _signals_held():
                for target, new in staged.items():
                    new.replace(target)
                    undo.callback(_restore, target, backups.get(target))
                undo.pop_all()
    except OSError as error:
        raise FileError(
            f"cannot write {target}: {error.strerror or error}; no file was changed"
        ) from None
    if keep_backups:
        return list(backups.values())
    for backup in backups.values():
        _discard(backup)
    return []


def _create(path: Path, data: bytes, like: Path, undo: ExitStack) -> Path:
    with path.open("xb") as stream:
        undo.callback(_discard, path)
        if like.exists():
            path.chmod(stat.S_IMODE(like.stat().st_mode))
            with suppress(
                OSError, AttributeError
            ):  # Only root may give a file away, and Windows has no chown.
                os.chown(path, like.stat().st_uid, like.stat().st_gid)
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    return path


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.exists():
        _make_folder(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)


def _restore(target: Path, backup: Path | None) -> None:
    if backup is None:
        _discard(target)
    else:
        backup.replace(target)


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _temporary_name(target: Path) -> Path:
    return target.with_name(f".protofit-{os.urandom(6).hex()}")


def _free_backup_name(target: Path) -> Path:
    names = (target.with_name(f"{target.name}.bak{number or ''}") for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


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
