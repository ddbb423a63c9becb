"""The edits that the user asks for outright. They come first, and the search starts from them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from protofit.edit.crop import Cropping
from protofit.edit.given_size import GivenSize
from protofit.edit.proportions import Sides
from protofit.edit.sensitivity import effect
from protofit.errors import EditError, NetError, OptionError
from protofit.files import Change
from protofit.files.changes import describe
from protofit.layers import freezing_edits, show
from protofit.memory import Graph, build_nets
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Tests
from protofit.text import Edit, Remove
from protofit.wording import misuse, refusals

_TEST_FIELDS = ("test_net", "test_net_param", "test_iter", "test_state", "test_interval")


class AskedEdits(NamedTuple):
    """`model` is the `original` after the `changes`. `before` is what to compare its need with.

    `proportions` is a size that was asked for, where the net accepts only one near it.
    `as_written` is the first net at the size in its file, where another size has been written.
    """

    original: Model
    model: Model
    changes: tuple[Change, ...] = ()
    notices: tuple[Notice, ...] = ()
    before: Model | None = None
    proportions: Sides | None = None
    as_written: Graph | None = None

    def followed_by(self, later: Sequence[Change]) -> tuple[Change, ...]:
        """Its changes and later ones, all told against the original files."""
        changes = list(self.changes)
        for change in (replace(each, line=self._original_line(each)) for each in later):
            same = (
                place
                for place, first in enumerate(self.changes)
                if changes[place] is first
                and (first.file, first.line, first.field, first.new)
                == (change.file, change.line, change.field, change.old)
            )
            place = next(same, None)
            if place is None:
                changes.append(change)
            else:
                changes[place] = replace(changes[place], new=change.new)
        made = (change for change in changes if change.old != change.new or change.old is None)
        return tuple(sorted(made, key=lambda change: (change.file, change.line)))

    def _original_line(self, change: Change) -> int:
        for old, new in zip(self.original.files, self.model.files) if self.changes else ():
            is_its_file = new.document.source.name == change.file
            if is_its_file and old.data.count(b"\n") != new.data.count(b"\n"):
                from difflib import SequenceMatcher

                matcher = SequenceMatcher(None, old.data.split(b"\n"), new.data.split(b"\n"))
                for _, start, end, new_start, new_end in matcher.get_opcodes():
                    if new_start < change.line <= new_end:
                        return min(start + change.line - new_start, max(end, start + 1))
        return change.line


def make_asked_edits(
    model: Model,
    *,
    tests: Tests | None = None,
    freeze_to: str | None = None,
    weights: Path | None = None,
    sides: Sides | None = None,
) -> AskedEdits:
    """`sides` is a new height and width for the input."""
    if model.mode != "train" and (tests or freeze_to is not None):
        raise OptionError(misuse.only_in_training("--tests" if tests else "--freeze-to"))
    model = replace(model, tests=tests) if tests == "run" else model
    given = GivenSize.of(model) if sides else None
    start = given.without_the_crop() if given else model
    edits: list[Edit] = []
    notices: list[Notice] = []
    if sides:
        written = given.start if given else model  # The files must be right without the option.
        crop = Cropping(written, build_nets(written), weights)
        edits += _resized(crop, sides)
        notices += crop.notices(sides) if edits else ()
    if freeze_to is not None:
        edits += _frozen(build_nets(start)[0], freeze_to)
        notices.append(effect("changed", "frozen", layer=freeze_to, has_weights=bool(weights)))
    if tests == "skip" and start.solver and len(start.nets) > 1:
        edits += (Remove(node) for node in start.solver.node.children if node.name in _TEST_FIELDS)
    edited = start.edited(edits)
    if tests == "skip":
        paths = zip(start.solver.net_paths if start.solver else (), start.net_files)
        kept = tuple(index for node, index in paths if node.name not in _TEST_FIELDS)
        edited = replace(edited, net_files=kept, tests=tests)
    before = given.start if given and not _builds(model) else model
    return AskedEdits(model, edited, describe(edits), tuple(notices), before)


def write_given_size(model: Model, least: int = 0, *, keeps_weights: bool = True) -> AskedEdits:
    """Put the size that `--data-shape` gives written-out inputs into the files.

    If the net refuses it, the nearest below it is written, down to a shorter side of `least`.
    """
    given = GivenSize.of(model)
    if given is None:
        return AskedEdits(model, model)
    sized = given.at_most(least)
    if keeps_weights:
        given.require_same_weights(sized)
    resized = effect("changed", "resized", old=show(given.written), new=sized.sides)
    is_the_crop = sized.first.data_rules[0].top[0].shape[-2:] == sized.sides
    return AskedEdits(
        model,
        given.start.edited(sized.edits),
        describe(sized.edits),
        (resized,) if sized.edits else (),
        proportions=given.sides if is_the_crop and sized.sides != given.sides else None,
        as_written=given.as_written if sized.edits else None,
    )


def _builds(model: Model) -> bool:
    try:
        build_nets(model)
    except NetError:
        return False
    return True


def _resized(crop: Cropping, sides: Sides) -> list[Edit]:
    if crop.obstacle:
        raise crop.obstacle
    try:
        return crop.edits(sides)
    except NetError as error:
        raise EditError(refusals.size_not_accepted(sides, error), error.location) from None


def _frozen(graph: Graph, last: str) -> Iterator[Edit]:
    names = [rule.layer.name for rule in graph.rules]
    if last not in names:
        from difflib import get_close_matches

        raise OptionError(misuse.no_layer_to_freeze(last, get_close_matches(last, names, 1)))
    count = len(names) - names[::-1].index(last)
    trunk, head = graph.rules[:count], graph.rules[count:]
    learning = {spec.name for rule in head for spec in rule.layer.specs if spec.name}
    for rule in trunk:
        if rule.bottom and rule not in graph.ready:
            raise NetError(refusals.weights_not_known(rule.layer), rule.layer.location)
        for name in learning.intersection(spec.name for spec in rule.layer.specs):
            message = refusals.shares_with_the_head(rule.layer, name, last)
            raise EditError(message, rule.layer.location)
        yield from freezing_edits(rule)
    if all(rule in graph.ready and not rule.weights for rule in head):
        raise EditError(refusals.nothing_would_learn(last))
