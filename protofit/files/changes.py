"""Edits as the user is told of them: a list of changes, and a unified diff.

Nets repeat themselves, which makes difflib slow. But each layer has a line that no other has, its
name. Such lines are matched first, and only the short gaps between them are compared.
"""

from __future__ import annotations

import io
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Iterable, Iterator, NamedTuple, Sequence

from protofit.model import File
from protofit.text import Add, Edit, Node, Replace, Value, decode

_CONTEXT = 2
_LONGEST_LINE = 1 << 18


class _Gap(NamedTuple):
    """The old lines from `start` to `end`, and the new lines that stand in their place."""

    start: int
    end: int
    new_start: int
    new_end: int


def unified_diff(name: str, before: bytes, after: bytes) -> str:
    if before == after:
        return ""
    old, new = list(io.BytesIO(before)), list(io.BytesIO(after))
    hunks: list[list[_Gap]] = []
    for change in _changes(old, new):
        if not hunks or change.start - hunks[-1][-1].end > 2 * _CONTEXT:
            hunks.append([])
        hunks[-1].append(change)
    lines = (pair for hunk in hunks for pair in _hunk_lines(hunk, old, new))
    return f"--- {name}\n+++ {name}\n" + "".join(mark + _shown(line) for mark, line in lines)


def old_lines(before: bytes, after: bytes) -> list[int]:
    """For each line of `after`, the number of the line of `before` that it was, or was put at."""
    old, new = list(io.BytesIO(before)), list(io.BytesIO(after))
    numbers: list[int] = []
    place = 0
    for start, end, new_start, new_end in _changes(old, new):
        numbers += range(place + 1, start + 1)
        numbers += (
            min(start + step, max(end - 1, start)) + 1 for step in range(new_end - new_start)
        )
        place = end
    return [*numbers, *range(place + 1, len(old) + 1)]


def _shown(line: bytes) -> str:
    text = line[:_LONGEST_LINE].decode(errors="replace")
    if len(line) > _LONGEST_LINE:
        return text + "\n\\ This line is too long, and the rest is left out\n"
    return text if text.endswith("\n") else text + "\n\\ No newline at end of file\n"


def _changes(old: list[bytes], new: list[bytes]) -> Iterator[_Gap]:
    start = new_start = 0
    for end, new_end in (*_landmarks(old, new), (len(old), len(new))):
        if old[start:end] != new[new_start:new_end]:
            yield from _changes_in(_Gap(start, end, new_start, new_end), old, new)
        start, new_start = end + 1, new_end + 1


def _landmarks(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The old and new places of the lines that each side has once, as many as keep their order."""
    old_places, new_places = _places_of_unique(old), _places_of_unique(new)
    pairs = [(place, new_places[line]) for line, place in old_places.items() if line in new_places]
    # The longest rising subsequence: `ends[n]` is the lowest end of one with n + 1 pairs.
    ends: list[int] = []
    ranks = []
    for _, place in pairs:
        rank = bisect_left(ends, place)
        ends[rank : rank + 1] = [place]
        ranks.append(rank)
    kept: list[tuple[int, int]] = []
    for pair, rank in zip(reversed(pairs), reversed(ranks)):
        if rank == len(ends) - len(kept) - 1:
            kept.append(pair)
    return kept[::-1]


def _places_of_unique(lines: list[bytes]) -> dict[bytes, int]:
    counts = Counter(lines)
    return {line: place for place, line in enumerate(lines) if counts[line] == 1}


def _changes_in(gap: _Gap, old: list[bytes], new: list[bytes]) -> Iterator[_Gap]:
    start, end, new_start, new_end = gap
    while start < end and new_start < new_end and old[start] == new[new_start]:
        start, new_start = start + 1, new_start + 1
    while start < end and new_start < new_end and old[end - 1] == new[new_end - 1]:
        end, new_end = end - 1, new_end - 1
    removed, added = old[start:end], new[new_start:new_end]
    if not removed or not added:
        back = _openers_behind(removed or added, old[gap.start : start])
        yield _Gap(start - back, end - back, new_start - back, new_end - back)
    else:
        for tag, a, b, c, d in SequenceMatcher(None, removed, added).get_opcodes():
            if tag != "equal":
                yield _Gap(start + a, start + b, new_start + c, new_start + d)


def _openers_behind(changed: Sequence[bytes], above: Sequence[bytes]) -> int:
    """How far to move whole blocks up, so that they start with `layer {` and do not end with it."""
    count = 0
    for line, earlier in zip(reversed(changed), reversed(above)):
        if line != earlier or not line.rstrip().endswith(b"{"):
            break
        count += 1
    return count


def _hunk_lines(
    changes: list[_Gap], old: list[bytes], new: list[bytes]
) -> Iterator[tuple[str, bytes]]:
    first, last = changes[0], changes[-1]
    above, below = min(_CONTEXT, first.start), min(_CONTEXT, len(old) - last.end)
    old_range = _range(first.start - above, last.end + below)
    yield f"@@ -{old_range} +{_range(first.new_start - above, last.new_end + below)} @@", b"\n"
    place = first.start - above
    for change in changes:
        yield from ((" ", line) for line in old[place : change.start])
        yield from (("-", line) for line in old[change.start : change.end])
        yield from (("+", line) for line in new[change.new_start : change.new_end])
        place = change.end
    yield from ((" ", line) for line in old[place : place + below])


def _range(start: int, end: int) -> str:
    """Lines count from 1, and an empty range names the line before it."""
    return str(end) if end - start == 1 else f"{min(start + 1, end)},{end - start}"


_NAME = re.compile(rb"\w+")


@dataclass(frozen=True)
class Change:
    """One field. `old` is None for a field that was added, and `new` for one that was removed.

    `line` counts in the file as it was; an added field has the line that it takes there.
    """

    file: str
    line: int
    field: str
    old: Value | None
    new: Value | None


def describe(edits: Sequence[Edit]) -> tuple[Change, ...]:
    changes = (change for edit in edits for change in _changes_of(edit))
    return tuple(sorted(changes, key=lambda change: (change.file, change.line)))


def diff(files: Iterable[File]) -> str:
    """A unified diff of each file against its text when it was read."""
    return "".join(unified_diff(str(file.path), file.first_text, file.data) for file in files)


def _changes_of(edit: Edit) -> Iterator[Change]:
    node, source = edit.node, edit.node.source
    if isinstance(edit, Add):
        neighbour = edit.after or (node.children[-1] if node.children else None)
        last = source.line(neighbour.end - 1 if neighbour else max(node.value_start, 0))
        line = last if neighbour and neighbour.indent is None else last + 1
        for added in edit.parsed():
            for leaf in (leaf for leaf in (added, *added.walk()) if leaf.raw):
                yield Change(source.name, line, leaf.name, None, _value(leaf.raw))
    else:
        new = _value(edit.raw) if isinstance(edit, Replace) else None
        line = source.line(node.value_start)
        yield Change(source.name, line, _written_name(node), _value(node.raw), new)


def _written_name(node: Node) -> str:
    """The name in the file's own dialect."""
    match = _NAME.match(node.source.data, node.start)
    return match[0].decode() if match else node.name


def _value(raw: bytes | None) -> Value | None:
    value = decode(raw) if raw else None
    return str(value) if isinstance(value, str) else value
