"""The crops that `fit` may choose from, and what ends them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Iterator

from protofit.edit import Editor, Settings
from protofit.edit.resizing import LONGEST_GAP
from protofit.errors import EditError, NetError
from protofit.model import Layer
from protofit.notices import Notice, listed
from protofit.plan.bisecting import last_that


class CropRange:
    """`least` and `most` are --min-crop and --max-crop. A crop is 0 where the files hold none."""

    def __init__(self, editor: Editor, least: int | None, most: int | None) -> None:
        self._editor, self._crop = editor, editor.crop
        self._least, self._most = least, most
        self._current = editor.current.crop_size or 0

    @cached_property
    def sizes(self) -> range:
        """The first and the last are allowed. Only --min-crop lets it go lower than it must."""
        asked = self._asked
        near = [self._current] if self._current in asked else self._nearest_asked
        home = next(filter(self.allows, near), None)
        if home is None:
            return range(0)
        least = self.farthest(home, asked[0]) if self._least else home
        return range(least, self.farthest(home, asked[-1]) + 1)

    def allows(self, size: int) -> bool:
        return size == self._current or bool(self._is_safe(size))

    def farthest(self, start: int, limit: int) -> int:
        """The last allowed one on the way to `limit`, from one that is allowed."""
        step = 1 if limit > start else -1
        return last_that(self._is_safe, range(start + step, limit + step, step)) or start

    def require_any(self) -> None:
        """Raise EditError if the options rule out the current crop, and no other is allowed."""
        if self.sizes:
            return
        near = self._nearest_asked
        accepted = next(filter(self._crop.accepts, near), None)
        why = "the net accepts no size near it"
        if accepted and (layer := self._uncounted(accepted)):
            why = f"the shapes of {layer} are not known there"
        elif accepted and (lost := self._crop.lost_weights(accepted)):
            why = f"the trained weights of {listed(map(repr, lost))} would not load"
        raise EditError(
            f"--{'min' if near[0] > self._current else 'max'}-crop {near[0]} leaves no crop: "
            f"{why}. The nearest crop that works is {self.farthest(self._current, near[0])}"
        )

    def notices(self, chosen: Settings | None) -> Iterator[Notice]:
        """Where the options ask for a crop that cannot be had."""
        if (self._least or self._most) and (why := self._what_holds_it(chosen)):
            yield Notice("crop_impossible", why)

    def stopped_by_weights(self, chosen: Settings | None) -> tuple[int, list[str]] | None:
        """The crop at which the search had to end, and the layers that would not load past it."""
        if not self._crop.must_load_weights:
            return None
        size = self._first_beyond(chosen)
        lost = self._crop.lost_weights(size) if size else []
        return (self.sizes[-1 if chosen else 0], lost) if lost else None

    def _what_holds_it(self, chosen: Settings | None) -> str | None:
        crop = self._crop
        if not (crop.size or crop.obstacle):
            return "the crop cannot change until the images' size is known: give --data-shape"
        beyond = self._first_beyond(chosen) if self._editor.model.learned else None
        if beyond and (layer := self._uncounted(beyond)):
            return (
                f"the size cannot go further: Caffe showed the shapes of {layer}, but they do not "
                "hold for other sizes. To try one, write it with `protofit set --crop-size N`, and "
                "fit that file"
            )
        if obstacle := crop.obstacle or self._refusal():
            return f"the crop cannot change: {obstacle.message}"
        other = next((size for size in (self.sizes[-1], self.sizes[0]) if size != crop.size), None)
        if other and (names := crop.inputs_left_behind(other)):
            return (
                f"the size of {listed(map(repr, names))} cannot change: --min-crop and --max-crop "
                "change only the first input, and those that must follow it"
            )
        return None

    def _refusal(self) -> NetError | None:
        """Why the net refuses them, if it refuses all the other crops that were asked for."""
        ends = (self._asked[-1], self._asked[0])
        other = next((size for size in ends if size != self._current), None)
        if other is None or list(self.sizes[:2]) != [self._current]:
            return None
        near = range(self._current - LONGEST_GAP, self._current + LONGEST_GAP)
        sizes = (size for size in near if size in self._asked and size != self._current)
        return None if any(map(self._crop.accepts, sizes)) else self._crop.refusal(other)

    @property
    def _asked(self) -> range:
        current, most = self._current, self._most or self._current
        if self._crop.obstacle or not current:
            return range(current, current + 1)
        least = current if most >= current else max(most - LONGEST_GAP, 1)
        return range(min(self._least or least, most), most + 1)

    @property
    def _nearest_asked(self) -> range:
        """Where the options rule out the current crop: those next to it, going away from it."""
        asked = self._asked
        return (asked if asked[0] > self._current else asked[::-1])[:LONGEST_GAP]

    def _first_beyond(self, chosen: Settings | None) -> int | None:
        """The next that the net accepts: above the largest if that fits, or below the least."""
        asked, end = self._asked, self.sizes[-1 if chosen else 0]
        if chosen and chosen.crop_size != end:
            return None
        beyond = range(end + 1, asked[-1] + 1) if chosen else range(end - 1, asked[0] - 1, -1)
        return next(filter(self._crop.accepts, beyond[:LONGEST_GAP]), None)

    def _is_safe(self, size: int) -> bool | None:
        """Whether it can be counted, and the weights load. None for a crop that the net refuses."""
        crop = self._crop
        if not crop.accepts(size):
            return None
        if self._uncounted(size):
            return False
        return not (crop.must_load_weights and crop.lost_weights(size))

    def _uncounted(self, size: int) -> Layer | None:
        return self._editor.uncounted(replace(self._editor.current, crop_size=size))
