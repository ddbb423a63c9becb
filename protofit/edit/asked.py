"""The edits that the user asks for outright. They come first, and the search starts from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable, Sequence

from protofit.edit.crop import Cropping
from protofit.edit.given_size import GivenSize
from protofit.edit.resizing import Sides
from protofit.edit.savings import SAVINGS, Saving
from protofit.errors import EditError, NetError, OptionError
from protofit.files import Change
from protofit.files.changes import describe, old_lines
from protofit.layers import show
from protofit.memory import Graph, build_nets
from protofit.model import Model
from protofit.notices import Notice, listed
from protofit.options import Options
from protofit.text import Edit, Remove, distinct

_TEST_FIELDS = ("test_net", "test_net_param", "test_iter", "test_state", "test_interval")


@dataclass(frozen=True, eq=False)
class AskedEdits:
    """`model` is the `original` after the `changes`. `before` is what to compare its need with.

    `proportions` is a size that was asked for, where the net accepts only one near it.
    `as_written` is the first net at the size in its file, where another size has been written.
    `why_size_is_unsafe` keeps `fit` from writing that size.
    """

    original: Model
    model: Model
    before: Model
    changes: tuple[Change, ...] = ()
    notices: tuple[Notice, ...] = ()
    summaries: tuple[str, ...] = ()
    proportions: Sides | None = None
    as_written: Graph | None = None
    why_size_is_unsafe: str | None = None

    def then(self, edits: Sequence[Edit], notices: Iterable[Notice] = ()) -> AskedEdits:
        """After further edits of `model`, with all the changes told against the original files."""
        return replace(
            self,
            model=self.model.edited(edits),
            changes=self._followed_by(describe(edits)),
            notices=(*self.notices, *notices),
        )

    def _followed_by(self, later: Sequence[Change]) -> tuple[Change, ...]:
        lines = {
            new.document.source.name: old_lines(old.data, new.data)
            for old, new in zip(self.original.files, self.model.files)
            if old.data != new.data
        }
        changes = list(self.changes)
        places = {(it.file, it.line, it.field, it.new): place for place, it in enumerate(changes)}
        for change in later:
            if old := lines.get(change.file):
                change = replace(change, line=old[min(change.line, len(old)) - 1])
            place = places.pop((change.file, change.line, change.field, change.old), None)
            if place is None:
                changes.append(change)
            else:
                changes[place] = replace(changes[place], new=change.new)
        made = (change for change in changes if change.old != change.new or change.old is None)
        return tuple(sorted(made, key=lambda change: (change.file, change.line)))


def make_asked_edits(model: Model, options: Options) -> AskedEdits:
    if options.tests and model.mode != "train":
        raise OptionError("--tests is about training, but the mode is inference")
    if options.tests == "run":
        model = replace(model, tests="run")
    asked = with_asked_size(model, options)
    if options.tests == "skip":
        asked = _without_tests(asked)
    for kind in SAVINGS:
        if kind.is_asked(options):
            graphs = build_nets(asked.model)
            asked = _with_saving(asked, kind(asked.model, graphs, options))
    return asked


def with_asked_size(model: Model, options: Options) -> AskedEdits:
    """The size of --data-shape is written if other layers must follow it, or with a crop option."""
    asked, given = AskedEdits(model, model, model), GivenSize(model)
    if isinstance(options.crop_size, tuple):
        return _with_sides(asked, given, options.crop_size)
    if not given.images:
        return asked
    resizes = options.crop_size or options.min_crop or options.max_crop
    sized = given.at_most(0 if options.max_crop or options.crop_size else options.min_crop)
    lost = None if options.crop_size else given.lost_weights(sized)
    warnings = (*model.warnings, *filter(None, [lost]))
    if not (resizes or sized.linked):
        warned = replace(model, warnings=warnings)
        return AskedEdits(model, warned, warned)
    if not resizes:
        places = listed(str(edit.node.location) for edit in sized.linked)
        message = (
            f"a size of {show(sized.sides)} needs other edits too ({places}). This answer is for "
            "the net with those edits, which `fit` and `set` make"
        )
        warnings += (Notice("size_needs_edits", message),)
    resized = Notice("resized", f"the input's size is now {show(sized.sides)}", "changed")
    asked = replace(asked, model=replace(given.start, warnings=warnings))
    asked = asked.then(sized.edits, [resized] if sized.edits else [])
    return replace(
        asked,
        before=asked.model,
        proportions=given.sides if sized.sides != given.sides else None,
        as_written=given.as_written if sized.edits else None,
        why_size_is_unsafe=lost.message if lost else None,
    )


def _with_sides(asked: AskedEdits, given: GivenSize, sides: Sides) -> AskedEdits:
    crop = Cropping(given.start, build_nets(given.start), given.start.weights)
    if crop.obstacle:
        raise crop.obstacle
    try:
        edits = distinct([*crop.edits(sides), *given.own_edits(sides)])
    except NetError as error:
        message = f"the net does not accept a size of {show(sides)}: {error.message}"
        raise EditError(message, error.location) from None
    asked = replace(asked, model=given.start, before=given.start)
    return asked.then(edits, crop.notices(sides) if edits else ())


def _without_tests(asked: AskedEdits) -> AskedEdits:
    model = asked.model
    if model.solver and len(model.nets) > 1:
        fields = model.solver.node.children
        asked = asked.then([Remove(node) for node in fields if node.name in _TEST_FIELDS])
    paths = zip(model.solver.net_paths if model.solver else (), model.net_files)
    kept = tuple(index for node, index in paths if node.name not in _TEST_FIELDS)
    return replace(asked, model=replace(asked.model, net_files=kept, tests="skip"))


def _with_saving(asked: AskedEdits, saving: Saving) -> AskedEdits:
    steps = saving.steps()
    asked = asked.then(list(saving.edits(steps)), saving.notices(steps))
    model = replace(asked.model, reweighing=saving.weights() or asked.model.reweighing)
    return replace(asked, model=model, summaries=(*asked.summaries, saving.summary(steps)))
