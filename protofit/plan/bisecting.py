"""The search that every choice comes down to."""

from __future__ import annotations

from typing import Callable, Sequence, TypeVar

_T = TypeVar("_T")


def last_that(
    holds: Callable[[_T], bool | None],
    rising: Sequence[_T],
    guess: Callable[[], int | None] = lambda: None,
) -> _T | None:
    """The last value for which `holds`, which is true up to some point and false from there on.

    `holds` may give None for a value that is out of the question, which says nothing of the others.
    `guess` may name an index that is better to try next than the middle one.
    """
    best = None
    low, high = 0, len(rising) - 1
    blind_guess = high  # Most often, nothing needs to change.
    while low <= high:
        guessed = guess()
        tried = start = blind_guess if guessed is None else min(max(guessed, low), high)
        verdict = holds(rising[tried])
        while verdict is None and tried > low:
            tried -= 1
            verdict = holds(rising[tried])
        if verdict:
            best = rising[tried]
        if verdict is False:
            high = tried - 1
        else:
            low = start + 1
        blind_guess = (low + high) // 2
    return best
