"""The search that every choice comes down to."""

from __future__ import annotations

from bisect import bisect_right
from math import isfinite
from typing import Callable, Sequence, TypeVar

_T = TypeVar("_T")
_MOST_CUTS = 6  # If a line has not found it by then, halving will.


def last_that(
    holds: Callable[[_T], bool | None],
    rising: Sequence[_T],
    where_next: Callable[[], int | None] = lambda: None,
) -> _T | None:
    """The last value for which `holds`, which is true up to some point and false from there on.

    `holds` may give None for a value that is out of the question, which says nothing of the others.
    `where_next` may name an index that is better to try than the middle one.
    """
    best = None
    low, high = 0, len(rising) - 1
    middle = high  # Most often, nothing needs to change.
    while low <= high:
        wished = where_next()
        start = middle if wished is None else min(max(wished, low), high)
        tried, verdict = start, holds(rising[start])
        while verdict is None and tried > low:
            tried -= 1
            verdict = holds(rising[tried])
        if verdict:
            best = rising[tried]
        if verdict is False:
            high = tried - 1
        else:
            low = start + 1
        middle = (low + high) // 2
    return best


def last_with_room(spare: Callable[[int], float | None], rising: Sequence[int]) -> int | None:
    """The last size that leaves memory to `spare`.

    Memory is close to a straight line, so after the two ends it cuts where that line reaches zero.
    """
    points: list[tuple[int, float]] = []

    def has_room(size: int) -> bool | None:
        left = spare(size)
        if left is None:
            return None
        points.append((size, left))
        return left >= 0

    def crossing() -> int | None:
        if len(points) < 2:
            return len(rising) if points else 0
        if len(points) > _MOST_CUTS:
            return None
        (far, far_left), (near, near_left) = points[-2:]
        if far_left == near_left or not isfinite(far_left + near_left):
            return None
        return bisect_right(rising, near + near_left * (far - near) / (near_left - far_left)) - 1

    return last_that(has_room, rising, crossing)
