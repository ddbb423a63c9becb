"""The crops that `fit` may choose from, and what ends them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Iterator

from protofit.edit import Editor, Settings
from protofit.edit.resizing import LONGEST_GAP
from protofit.errors import EditError
from protofit.notices import Notice, listed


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
        return size == self._current or not self._why_not(size)

    def farthest(self, start: int, limit: int) -> int:
        return self._crop.farthest(start, limit, self.allows)

    def require_any(self) -> None:
        """Raise EditError if the options leave no crop that may be written."""
        if self._editor.asked.why_size_is_unsafe:
            raise EditError(self._editor.asked.why_size_is_unsafe)
        if not self.sizes:
            near = self._nearest_asked
            raise EditError(
                f"--{'min' if near[0] > self._current else 'max'}-crop {near[0]} leaves no crop: "
                f"{self._why_not(next(filter(self._crop.accepts, near), near[0]))}. The nearest "
                f"crop that works is {self.farthest(self._current, near[0])}"
            )

    def notices(self, chosen: Settings | None) -> Iterator[Notice]:
        """Where the options ask for a crop that cannot be had."""
        if (self._least or self._most) and (why := self._what_holds_it(chosen)):
            yield Notice("crop_impossible", why)

    def remarks(self, chosen: Settings | None) -> Iterator[str]:
        """Where the crop can change, but not as far as the options ask."""
        if list(self.sizes[:2]) != [self._current] and (why := self._why_it_stops(chosen)):
            yield f"The size stops at {self.sizes[-1 if chosen else 0]}: past it, {why}."

    def _what_holds_it(self, chosen: Settings | None) -> str | None:
        crop = self._crop
        if crop.obstacle:
            return f"the crop cannot change: {crop.obstacle.message}"
        if not crop.size:
            return "the crop cannot change until the images' size is known: give --data-shape C,H,W"
        other = next((size for size in (self.sizes[-1], self.sizes[0]) if size != crop.size), None)
        if other is None:
            why = self._why_it_stops(chosen)
            return why and f"the size stops at {crop.size}: past it, {why}"
        if names := crop.inputs_left_behind(other):
            return (
                f"the size of {listed(map(repr, names))} cannot change: --min-crop and --max-crop "
                "change only the first input, and those that must follow it"
            )
        return None

    def _why_it_stops(self, chosen: Settings | None) -> str | None:
        """Above the largest if that fits, or below the least if nothing does."""
        side, way = (-1, 1) if chosen else (0, -1)
        end, limit = self.sizes[side], self._asked[side]
        if end == limit or (chosen.crop_size != end if chosen else not self._least):
            return None
        beyond = [end + way * 2**power for power in range(abs(limit - end).bit_length())]
        return self._why_not(next(filter(self._crop.accepts, beyond), beyond[0]))

    def _why_not(self, size: int) -> str | None:
        crop = self._crop
        if refusal := crop.refusal(size):
            return refusal.message
        if layer := self._editor.uncounted(replace(self._editor.current, crop_size=size)):
            return (
                f"the shapes of {layer} are not known, since those that Caffe showed do not hold "
                f"for other sizes. To try one, write it with `protofit set --crop-size {size}`, "
                "and fit that file"
            )
        if crop.must_load_weights and (lost := crop.lost_weights(size)):
            return f"the trained weights of {listed(map(repr, lost))} would not load"
        return None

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
