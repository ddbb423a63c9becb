"""Keeps two runs that train at the same time from saving under one prefix."""

from __future__ import annotations

import glob
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator

from protofit.files.locks import held_if_free

_ENDING = ".protofit-lock"


@contextmanager
def claimed(*prefixes: str) -> Iterator[bool]:
    """Whether they are all ours until the block ends. If not, none is held."""
    with ExitStack() as locks:
        if all(locks.enter_context(held_if_free(Path(it + _ENDING))) for it in prefixes):
            yield True
            return
    yield False


def others_are_training(first: str, own: str) -> bool:
    """Under `first`, or a later run's prefix. Looking also removes what killed runs have left."""
    later = glob.glob(f"{glob.escape(first)}_run*{_ENDING}")  # noqa: PTH207
    found = False
    for prefix in {first, *(path[: -len(_ENDING)] for path in later)} - {own}:
        with claimed(prefix) as is_free:
            found |= not is_free
    return found
