"""The edits that the user asks for outright. They come first, and the search starts from them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import Iterable, Iterator, NamedTuple, Sequence

from protofit.edit.crop import Cropping, reshaped_weights
from protofit.edit.resizing import LONGEST_GAP, Proportions, Sides, sides_of
from protofit.edit.savings import SAVINGS, Saving
from protofit.errors import EditError, NetError, OptionError
from protofit.files import Change
from protofit.files.changes import describe, old_lines
from protofit.layers import data_rules_of, show
from protofit.machine import shell
from protofit.machine.real_size import has_a_stand_in
from protofit.memory import Graph, build_nets
from protofit.memory.pretrained import require_loadable
from protofit.memory.samples import given_shapes
from protofit.model import Layer, Model, Shape
from protofit.notices import Notice, listed
from protofit.options import Options, flag
from protofit.text import Edit, Node, Remove, distinct

_OFTEN_ACCEPTED = ((512, 512), (513, 513))  # By a net that refuses the stand-in in its own file.
_FOR_TRAINING = ("tests", "trained_on", "effective_batch", "freeze_to")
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
    for name in _FOR_TRAINING if model.mode != "train" else ():
        if getattr(options, name) is not None:
            raise OptionError(f"{flag(name)} is about training, but the mode is inference")
    if options.tests == "run":
        model = replace(model, tests="run")
    asked = with_asked_size(model, options)
    if options.tests == "skip":
        asked = _without_tests(asked)
    for kind in SAVINGS:
        if kind.is_asked(options):
            asked = _with_saving(asked, kind(asked.model, options))
    return asked


def with_asked_size(model: Model, options: Options) -> AskedEdits:
    """The size of --data-shape is written if other layers must follow it, or with a crop option."""
    asked, given = AskedEdits(model, model, model), _GivenSize(model)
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
            "the net with those edits, which `protofit fit` writes"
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


def _with_sides(asked: AskedEdits, given: _GivenSize, sides: Sides) -> AskedEdits:
    crop = Cropping(given.start, build_nets(given.start))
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


class _Image(NamedTuple):
    """An input's top, its dims in the file after the batch, and the shape that it is given."""

    name: str
    layer: Layer
    dims: list[Node]
    given: Shape

    @property
    def written(self) -> Sides:
        height, width = map(self.layer.read_integer, self.dims[-2:])
        return height, width


class _Sized(NamedTuple):
    """The `linked` edits are those of other layers and inputs. `first` is the net after all."""

    sides: Sides
    edits: list[Edit]
    linked: list[Edit]
    first: Graph


class _GivenSize:
    """`start` is the model with these inputs as they are written. `sides` are the crop's."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.images = list(_given_images(model)) if model.data_shapes else []
        names = {image.name for image in self.images}
        left = given_shapes(model, model.nets[0]).keys() - names - model.data_shapes.keys()
        kept = {name: it for name, it in model.data_shapes.items() if name not in names}
        if names and not left:
            kept.pop("", None)
        self.start = replace(model, data_shapes=kept) if names else model

    @cached_property
    def sides(self) -> Sides:
        crops = (image.given[-2:] for image in self.images if image.written == self._written)
        height, width = next(crops, self._written)
        return height, width

    @property
    def as_written(self) -> Graph | None:
        """The first net at the size in its file, if that is a real one."""
        crop = self._crop
        return crop.graphs[0] if crop and not has_a_stand_in(crop.graphs) else None

    def own_edits(self, sides: Sides) -> list[Edit]:
        """Of the inputs alone. Those that were given the crop's size take these sides."""
        return [
            edit
            for image in self.images
            for node, dim in zip(image.dims, self._shape(image, sides))
            for edit in image.layer.replace(node, dim)
        ]

    def at_most(self, least: int | None) -> _Sized:
        """At the given size, or else the nearest below it whose shorter side is `least` or more."""
        try:
            return self._at(self.sides)
        except NetError as error:
            nearest = self._nearest()
            if nearest is None:
                raise
            if least is not None and min(nearest.sides) >= least:
                return nearest
            words = [word for image in self.images for word in self._words(image, nearest.sides)]
            words += [] if least is None else ["--min-crop", str(min(nearest.sides))]
            raise (NetError if least is None else EditError)(
                f"the net does not accept a size of {show(self.sides)}: {error.message}. For the "
                f"nearest below it, use {shell.quoted(*words)}",
                error.location,
            ) from None

    def lost_weights(self, sized: _Sized) -> Notice | None:
        """If trained weights are for the size in the file. Raises EditError for those named."""
        crop, weights = self._crop, self._model.weights
        lost = reshaped_weights(crop.graphs[0], sized.first) if crop else []
        if not (crop and crop.must_load_weights and lost):
            return None
        message = (
            f"at the {show(sized.sides)} of --data-shape, the trained weights of "
            f"{listed(map(repr, lost))} would not load. To use them, give the net inputs of "
            f"{show(crop.graphs[0].data_rules[0].top[0].shape[1:])}, and leave out --data-shape"
        )
        if weights is None:
            return Notice("weights_reshaped", message)
        try:
            require_loadable(sized.first, weights)
        except EditError as error:
            require_loadable(crop.graphs[0], weights)  # Only then is the size alone at fault.
            raise EditError(message, error.location) from None
        return None

    @cached_property
    def _crop(self) -> Cropping | None:
        with suppress(NetError):
            return Cropping(self.start, build_nets(self.start))
        return None

    @property
    def _written(self) -> Sides:
        crop = self._crop
        return sides_of(crop.graphs[0]) if crop and crop.size else self.images[0].written

    def _at(self, sides: Sides) -> _Sized:
        """Raises NetError."""
        crop, own = self._crop, distinct(self.own_edits(sides))

        def built(more: list[Edit]) -> _Sized:
            edits = distinct([*more, *own])
            nodes = [node for image in self.images for node in image.dims]
            linked = [edit for edit in edits if edit.node not in nodes]
            return _Sized(sides, edits, linked, build_nets(self.start.previewed(edits))[0])

        if crop is None or crop.obstacle:
            return built([])
        if self.as_written:
            with suppress(NetError):
                return built(crop.edits(sides))
            return built([])
        with suppress(NetError):  # In a stand-in, a pool covers a whole map only by chance.
            return built([])
        return built(crop.edits(sides))

    def _nearest(self) -> _Sized | None:
        def accepts(sides: Sides) -> bool:
            with suppress(NetError):
                return bool(self._at(sides))
            return False

        known = next(filter(accepts, (self._written, *_OFTEN_ACCEPTED)), None)
        if known is None:
            return None
        proportions = Proportions(self.sides, known, accepts)
        for shorter in range(min(self.sides), 0, -1)[:LONGEST_GAP]:
            exact = proportions.exact(shorter)
            if sides := exact if accepts(exact) else proportions.nearest(shorter):
                return self._at(sides)
        return None

    def _shape(self, image: _Image, sides: Sides) -> Shape:
        follows = image.written == self._written and image.given[-2:] == self.sides
        return (*image.given[:-2], *sides) if follows else image.given

    def _words(self, image: _Image, sides: Sides) -> list[str]:
        name = f"{image.name}=" if image.name in self._model.data_shapes else ""
        return ["--data-shape", name + ",".join(map(str, self._shape(image, sides)))]


def _given_images(model: Model) -> Iterator[_Image]:
    net = model.nets[0]
    rules, given = data_rules_of(model, net), given_shapes(model, net)
    if all(rule.is_written_out or rule.written_shapes() for rule in rules):
        for rule in (each for each in rules if each.size_slots()):
            for name, dims in zip(rule.layer.tops, cycle(rule.written_shapes())):
                if len(dims) > 3 and len(given.get(name, ())) == len(dims) - 1:
                    yield _Image(name, rule.layer, dims[1:], given[name])
