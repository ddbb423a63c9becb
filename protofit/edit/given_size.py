"""The size that `--data-shape` gives to inputs whose size is written in the net."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Iterator, NamedTuple

from protofit.edit.crop import Cropping, reshaped_weights
from protofit.edit.proportions import LONGEST_GAP, Proportions, Sides
from protofit.edit.sensitivity import effect
from protofit.errors import EditError, NetError, OptionError
from protofit.layers import rules_of
from protofit.machine.real_size import has_a_stand_in
from protofit.memory import Graph, build_nets
from protofit.memory.samples import given_shapes
from protofit.model import Layer, Model, Shape
from protofit.notices import Notice
from protofit.text import Edit, Node, distinct
from protofit.wording import misuse, refusals

_OFTEN_ACCEPTED = ((512, 512), (513, 513))  # By a net that refuses the stand-in in its own file.


class _Image(NamedTuple):
    """An input's top, its dims in the file, and the sample's shape that it is given."""

    name: str
    layer: Layer
    dims: list[Node]
    given: Shape

    @property
    def written(self) -> Shape:
        return tuple(map(self.layer.read_integer, self.dims[1:]))


class Sized(NamedTuple):
    """`has_followers` if other layers have the size written in them, and are edited too."""

    sides: Sides
    edits: list[Edit]
    first: Graph
    has_followers: bool


class GivenSize:
    """`sides` are those given to the first such input, and `written` those in its file."""

    def __init__(self, model: Model, images: list[_Image]) -> None:
        self._model = model
        self._images = images
        self.sides = _sides(images[0].given)
        self.written = _sides(images[0].written)

    @classmethod
    def of(cls, model: Model) -> GivenSize | None:
        images = list(_given_images(model)) if model.data_shapes else []
        return cls(model, images) if images else None

    @cached_property
    def start(self) -> Model:
        """The model with all these inputs at their written sizes."""
        return self._without(self._images)

    def without_the_crop(self) -> Model:
        """The model with only those inputs at their written size that a new crop changes."""
        return self._without([it for it in self._images if self._is_the_crop(it)])

    @property
    def as_written(self) -> Graph | None:
        """The first net at the size in its file, if that is a real one."""
        crop = self._crop
        return crop.graphs[0] if crop and not has_a_stand_in(crop.graphs) else None

    def at_most(self, least: int) -> Sized:
        """At the given size, or else the nearest below it whose shorter side is `least` or more."""
        try:
            return self._at(self.sides)
        except NetError as error:
            if self._nearest and min(self._nearest.sides) >= least:
                return self._nearest
            raise EditError(self._refusal(error), error.location) from None

    def require_same_weights(self, sized: Sized) -> None:
        if lost := self._lost_weights(sized.first):
            message = refusals.given_size_loses_weights(sized.sides, self.written, lost)
            raise EditError(message, self._images[0].layer.location)

    def weights_effect(self) -> Notice | None:
        """Of the given size alone, which edits no layer. The net must accept that size."""
        with suppress(OptionError):  # It gives other channels too, and so is for other weights.
            if lost := self._lost_weights(build_nets(self._model)[0]):
                keeps = self._accepts(self.sides) and not self._lost_weights(
                    self._at(self.sides).first
                )
                return effect(
                    "identical",
                    "weights_reshaped",
                    given=self.sides,
                    written=self.written,
                    names=lost,
                    set_keeps_them=keeps,
                )
        return None

    def explained(self, error: NetError) -> NetError:
        """With what would work, if the given size is at fault."""
        try:
            sized = self._at(self.sides)
        except NetError:
            return NetError(self._refusal(error), error.location) if self._nearest else error
        except OptionError:
            return error
        if not sized.has_followers:
            return error
        message = refusals.size_is_written_elsewhere(error, self.sides, self._model.mode != "train")
        return NetError(message, error.location)

    def _lost_weights(self, graph: Graph) -> list[str]:
        return reshaped_weights(self._crop.graphs[0], graph) if self._crop else []

    def _is_the_crop(self, image: _Image) -> bool:
        rules = rules_of(self._model, self._model.nets[0], self._model.nets[0].data_layers)
        slots = next(filter(None, (rule.size_slots() for rule in rules)))
        return image.written[-2:] == tuple(slot.value for slot in slots[:2])

    def _refusal(self, error: NetError) -> str:
        message = refusals.size_not_accepted(self.sides, error)
        if self._nearest:
            message += refusals.nearest_size(
                (*self._images[0].given[:-2], *self._nearest.sides),
                by_data_shape=not self._nearest.has_followers,
                by_fit=self._model.mode != "train",
            )
        return message

    @cached_property
    def _nearest(self) -> Sized | None:
        known = next(filter(self._accepts, (self.written, *_OFTEN_ACCEPTED)), None)
        if known is None:
            return None
        proportions = Proportions(self.sides, known, self._accepts)
        for shorter in range(min(self.sides), 0, -1)[:LONGEST_GAP]:
            exact = proportions.exact(shorter)
            if sides := exact if self._accepts(exact) else proportions.nearest(shorter):
                return self._at(sides)
        return None

    @cached_property
    def _crop(self) -> Cropping | None:
        with suppress(NetError):
            return Cropping(self.start, build_nets(self.start), None)
        return None

    def _accepts(self, sides: Sides) -> bool:
        try:
            self._at(sides)
        except NetError:
            return False
        return True

    def _at(self, sides: Sides) -> Sized:
        """Every input that was given the first one's size takes these sides. Raises NetError."""
        wanted = [sides if _sides(it.given) == self.sides else it.given[-2:] for it in self._images]
        own = [
            edit
            for image, size in zip(self._images, wanted)
            for node, side in zip(image.dims[-2:], size)
            for edit in image.layer.replace(node, side)
        ]

        def built(linked: list[Edit]) -> Sized:
            edits = distinct([*linked, *own])
            first = build_nets(self.start.previewed(edits))[0]
            for image, size in zip(self._images, wanted):
                if _input_shapes(first)[image.name][-2:] != size:
                    raise NetError(refusals.size_is_tied(image.name), image.layer.location)
            return Sized(sides, edits, first, len(edits) > len(distinct(own)))

        crop = self._crop
        if crop is None or crop.obstacle:
            return built([])
        # In a stand-in, a pool covers a whole map only by chance.
        if self.as_written and self._is_the_crop(self._images[0]):
            with suppress(NetError):
                return built(crop.edits(sides))
        with suppress(NetError):
            return built([])
        return built(crop.edits(sides))

    def _without(self, images: list[_Image]) -> Model:
        for image in images:
            if image.written[:-2] != image.given[:-2]:
                raise OptionError(misuse.other_channels(image.layer))
        model, names = self._model, {image.name for image in images}
        left = given_shapes(model, model.nets[0]).keys() - names
        shapes = {
            name: shape
            for name, shape in model.data_shapes.items()
            if name not in names and (name or left - model.data_shapes.keys())
        }
        return replace(model, data_shapes=shapes)


@contextmanager
def blaming_the_given_size(model: Model) -> Iterator[None]:
    """Where the net refuses the size of `--data-shape`, the error says what would work."""
    try:
        yield
    except NetError as error:
        given = GivenSize.of(model)
        raise (given.explained(error) if given else error) from None


def _given_images(model: Model) -> Iterator[_Image]:
    net = model.nets[0]
    rules, given = rules_of(model, net, net.data_layers), given_shapes(model, net)
    if all(rule.is_written_out or rule.written_shapes() for rule in rules):
        for rule in (each for each in rules if each.size_slots()):
            for name, dims in zip(rule.layer.tops, cycle(rule.written_shapes())):
                if len(dims) > 3 and len(given.get(name, ())) > 2:
                    yield _Image(name, rule.layer, dims, given[name])


def _input_shapes(graph: Graph) -> dict[str, Shape]:
    tops = (each for rule in graph.data_rules for each in zip(rule.layer.tops, rule.top))
    return {name: top.shape for name, top in tops}


def _sides(shape: Shape) -> Sides:
    return shape[-2], shape[-1]
