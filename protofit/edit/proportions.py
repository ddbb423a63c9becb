"""Keeps an image's proportions at another size, as nearly as a net allows."""

from __future__ import annotations

from fractions import Fraction
from typing import Callable, Tuple

from protofit.memory import Graph

Sides = Tuple[int, int]

LONGEST_GAP = 128  # Between two sizes that a net accepts.

_USUAL_DENOMINATOR = 9  # As in 16:9.


class Proportions:
    """Those of the sides `like`, for a net that is known to accept the sides `known`.

    A net's strides limit each side by itself, so the sides are tried one at a time.
    """

    def __init__(self, like: Sides, known: Sides, accepts: Callable[[Sides], bool]) -> None:
        self._like = like
        self._is_wide = like[1] >= like[0]
        self._known_longer = known[self._is_wide]
        self._accepts = accepts
        self._refused_longer: set[int] = set()

    def exact(self, shorter: int) -> Sides:
        return self._sides(shorter, in_proportion(max(self._like), min(self._like), shorter))

    def nearest(self, shorter: int) -> Sides | None:
        """For when `exact` is refused: with the nearest longer side that is not, if any."""
        if len(set(self._like)) == 1 or not self._accepts(self._sides(shorter, self._known_longer)):
            return None
        exact = max(self.exact(shorter))
        reach = min(exact // 3, LONGEST_GAP // 2)  # The next multiple of a stride is no farther.
        near = range(max(exact - reach, shorter), exact + reach + 1)
        for longer in sorted(near, key=lambda each: abs(each - exact)):
            if longer not in self._refused_longer and self._accepts(self._sides(shorter, longer)):
                return self._sides(shorter, longer)
            self._refused_longer.add(longer)
        return None

    def _sides(self, shorter: int, longer: int) -> Sides:
        return (shorter, longer) if self._is_wide else (longer, shorter)


def in_proportion(length: int, old: int, new: int) -> int:
    """By the usual ratio that `length` was rounded from, if any, so that roundings don't add up."""
    ratio = Fraction(length, old)
    usual = ratio.limit_denominator(_USUAL_DENOMINATOR)
    return round(new * (usual if round(usual * old) == length else ratio))


def reductions(graph: Graph) -> dict[str, set[tuple[int, int]]]:
    """For each output map, the offsets and strides by which both its sides follow the input's.

    An offset of 1 is for nets that keep the corners, and so take sizes such as 8n + 1.
    """

    def ways(outer: int, inner: int) -> set[tuple[int, int]]:
        return {
            (offset, (outer - offset) // (inner - offset))
            for offset in (0, 1)
            if inner > offset and (outer - offset) % (inner - offset) == 0
        }

    size = graph.data_rules[0].top[0].shape[-2:]
    return {
        name: set.intersection(*map(ways, size, blob.shape[-2:]))
        for name, blob in graph.blobs.items()
        if blob not in graph.read_blobs and len(blob.shape) > 3 and min(blob.shape[-2:]) > 1
    }
