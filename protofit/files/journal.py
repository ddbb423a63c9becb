"""Notes which files are about to be replaced, so that a killed run can be undone by the next.

Each folder that is written to has a journal while the writing lasts, which is also its lock. It is
JSON: `{"version": 1, "swaps": [...]}`, with the fields of `Swap` for every file of the run, and
each `target` as a path from the journal's folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Collection, Iterable, Iterator, NamedTuple, Sequence

from protofit.errors import FileError
from protofit.sizes import MIB

NAME = ".protofit-journal"
_VERSION = 1
_TEMPORARY = r"\.protofit-[0-9a-f]{12}"


class Swap(NamedTuple):
    """One file's replacement. `old` and `new` are fingerprints, and `old` is None for a new file.

    `staged` and `backup` name the files beside `target` that hold the new and the old contents.
    """

    target: Path
    old: str | None
    new: str
    staged: str
    backup: str

    def beside(self, name: str) -> Path:
        return self.target.with_name(name)


@contextmanager
def locked(folders: Collection[Path]) -> Iterator[dict[Path, IO[bytes]]]:
    """Wait for other runs, and settle what a killed one left. Raises FileError if that undid any.

    The folders are real paths. Each is given with its open journal.
    """
    from protofit.files.locks import held

    with ExitStack() as locks:
        # One order, so that no two runs block each other.
        streams = {folder: locks.enter_context(held(folder / NAME)) for folder in sorted(folders)}
        left = {folder: _decoded(stream, folder) for folder, stream in streams.items()}
        more = {swap.target.parent for swaps in left.values() for swap in swaps} - set(streams)
        if not more:
            undone = [path for swaps in left.values() for path in _settle(swaps)]
            for stream in streams.values():
                stream.truncate(stream.seek(0))
            if undone:
                raise FileError(
                    "an earlier run was stopped with only some of its files written. Now "
                    f"{', '.join(map(str, undone))} is as it was before that run, and nothing is "
                    "lost. Run the command again"
                )
            yield streams
            return
    with locked({*folders, *more}) as streams:
        yield streams


@contextmanager
def noting(swaps: Sequence[Swap], streams: dict[Path, IO[bytes]]) -> Iterator[None]:
    """However the block ends, all the files are new afterwards or all are old."""
    folders = {swap.target.parent for swap in swaps}
    try:
        for folder in folders:
            stream, rest = streams[folder], _encoded(swaps, folder)
            while rest:
                rest = rest[stream.write(rest) :]
            os.fsync(stream.fileno())
        yield
    finally:
        _settle(swaps)
        for folder in folders:
            streams[folder].truncate(0)


def wait_for_writers(path: Path) -> None:
    """Call before reading `path`. Only a journal with something in it makes this write at all."""
    for folder in {Path(os.path.realpath(path)).parent, real_place(path).parent}:
        try:
            if not (folder / NAME).stat().st_size:
                continue
        except OSError:
            continue
        try:
            with locked([folder]):
                pass
        except OSError as error:
            raise FileError(
                f"another run may have left the files in {folder} half written, and they cannot be "
                f"put back ({error}). Run this as a user who may write there, or check the files "
                f"and delete {folder / NAME}"
            ) from None


def real_place(path: Path) -> Path:
    """With the links among its folders followed, but not the file's own."""
    return Path(os.path.realpath(path.parent), path.name)


def temporary_name() -> str:
    return f".protofit-{os.urandom(6).hex()}"


def fingerprint(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def fingerprint_at(path: Path) -> str | None:
    """None if there is no file. A link's is that of the path in it."""
    if os.path.islink(path):  # noqa: PTH114  Path's own tests raise for a name that is too long.
        return f"link to {fingerprint([os.readlink(os.fsencode(path))])}"
    return fingerprint(chunks_of(path)) if os.path.isfile(path) else None  # noqa: PTH113


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while chunk := stream.read(MIB):
            yield chunk


def _settle(swaps: Sequence[Swap]) -> list[Path]:
    """Unless every file was replaced, put back those that were, and return them.

    It goes by what the files hold, so it can be interrupted and done again.
    """
    found = {swap: fingerprint_at(swap.target) for swap in swaps}
    replaced = [
        swap
        for swap in swaps
        if found[swap] != swap.old and not os.path.lexists(swap.beside(swap.staged))
    ]
    undone = replaced if len(replaced) < len(swaps) else []
    for swap in undone:
        if found[swap] != swap.new or fingerprint_at(swap.beside(swap.backup)) != swap.old:
            raise _changed_since(swap, swaps)
    for swap in undone:
        if swap.old is None:
            swap.target.unlink()
        else:
            swap.beside(swap.backup).replace(swap.target)
    for swap in swaps:
        _discard(swap.beside(swap.staged))
        backup = swap.beside(swap.backup)
        is_spare = found[swap] == swap.old and fingerprint_at(backup) == swap.old
        if is_spare or re.fullmatch(_TEMPORARY, swap.backup):  # As 0.1.0 named some backups.
            _discard(backup)
    return [swap.target for swap in undone]


def _changed_since(changed: Swap, swaps: Sequence[Swap]) -> FileError:
    backups = (swap.beside(swap.backup) for swap in swaps)
    journals = dict.fromkeys(str(swap.beside(NAME)) for swap in swaps)
    return FileError(
        f"an earlier run was stopped while it wrote {', '.join(str(swap.target) for swap in swaps)}"
        f", so they may not belong together. {changed.target} or its backup has changed since, so "
        "nothing is put back. Check the files (the backups: "
        f"{', '.join(map(str, filter(os.path.lexists, backups))) or 'none'}), then delete "
        f"{' and '.join(journals)}"
    )


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _encoded(swaps: Sequence[Swap], folder: Path) -> bytes:
    entries = [{**swap._asdict(), "target": _from(folder, swap.target)} for swap in swaps]
    return json.dumps({"version": _VERSION, "swaps": entries}, indent=2).encode()


def _from(folder: Path, path: Path) -> str:
    """Relative, so that the journal in a copied folder speaks of the copies."""
    try:
        return os.path.relpath(path, folder)
    except ValueError:  # No path leads from one drive to another.
        return str(path)


def _decoded(stream: IO[bytes], folder: Path) -> list[Swap]:
    text = stream.read()
    if not text:
        return []
    with suppress(ValueError, TypeError, LookupError):
        journal = json.loads(text)
        swaps = [
            Swap(**{**entry, "target": real_place(folder / entry["target"])})
            for entry in journal["swaps"]
        ]
        if journal["version"] == _VERSION and all(map(_has_our_names, swaps)):
            return swaps
    raise FileError(
        f"an earlier run may have left the files in {folder} half written, and this version of "
        f"protofit cannot read its journal. Check the files, then delete {folder / NAME}"
    )


def _has_our_names(swap: Swap) -> bool:
    """Files of these names get deleted, so a damaged journal must not name others."""
    backup = rf"{_TEMPORARY}|{re.escape(swap.target.name)}\.bak\d*"
    return bool(re.fullmatch(_TEMPORARY, swap.staged) and re.fullmatch(backup, swap.backup))
