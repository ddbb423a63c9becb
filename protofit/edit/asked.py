"""The edits that the user asks for outright. They come first, and the search starts from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable, Sequence

from protofit.edit.crop import Cropping
from protofit.edit.given_size import GivenSize, blaming_the_given_size
from protofit.edit.resizing import Sides
from protofit.edit.savings import SAVINGS, Saving
from protofit.errors import EditError, NetError, OptionError
from protofit.files import Change
from protofit.files.changes import describe, old_lines
from protofit.layers import show
from protofit.memory import Graph, build_nets
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Options
from protofit.text import Edit, Remove

_TEST_FIELDS = ("test_net", "test_net_param", "test_iter", "test_state", "test_interval")


@dataclass(frozen=True, eq=False)
class AskedEdits:
    """`model` is the `original` after the `changes`. `before` is what to compare its need with.

    `proportions` is a size that was asked for, where the net accepts only one near it.
    `as_written` is the first net at the size in its file, where another size has been written.
    """

    original: Model
    model: Model
    before: Model
    changes: tuple[Change, ...] = ()
    notices: tuple[Notice, ...] = ()
    summaries: tuple[str, ...] = ()
    proportions: Sides | None = None
    as_written: Graph | None = None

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
            with blaming_the_given_size(asked.model):
                graphs = build_nets(asked.model)
            asked = _with_saving(asked, kind(asked.model, graphs, options))
    return asked


def with_asked_size(model: Model, options: Options) -> AskedEdits:
    """With a crop option, the size that `--data-shape` gives an input goes into the files."""
    asked, given = AskedEdits(model, model, model), GivenSize.of(model)
    if isinstance(options.crop_size, tuple):
        return _with_sides(asked, given, options.crop_size)
    resizes = options.crop_size or options.min_crop or options.max_crop
    if given is None or model.mode != "inference" or not resizes:
        return asked
    sized = given.at_most(0 if options.max_crop else options.min_crop or 0)
    if not (options.crop_size or model.weights):
        given.require_same_weights(sized)
    message = f"the input's size goes from {show(given.written)} to {show(sized.sides)}"
    notices = [Notice("resized", message, "changed")] if sized.edits else []
    asked = replace(asked, model=given.start).then(sized.edits, notices)
    is_the_crop = sized.first.data_rules[0].top[0].shape[-2:] == sized.sides
    return replace(
        asked,
        before=asked.model,
        proportions=given.sides if is_the_crop and sized.sides != given.sides else None,
        as_written=given.as_written if sized.edits else None,
    )


def _with_sides(asked: AskedEdits, given: GivenSize | None, sides: Sides) -> AskedEdits:
    written = given.start if given else asked.model  # The files must be right without the option.
    crop = Cropping(written, build_nets(written), written.weights)
    if crop.obstacle:
        raise crop.obstacle
    try:
        edits = crop.edits(sides)
    except NetError as error:
        message = f"the net does not accept a size of {show(sides)}: {error.message}"
        raise EditError(message, error.location) from None
    if given:
        before = asked.model if _builds(asked.model) else written
        asked = replace(asked, model=given.without_the_crop(), before=before)
    return asked.then(edits, crop.notices(sides) if edits else ())


def _builds(model: Model) -> bool:
    try:
        build_nets(model)
    except NetError:
        return False
    return True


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
    return replace(asked, summaries=(*asked.summaries, saving.summary(steps)))
