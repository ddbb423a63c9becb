"""The size that `--data-shape` gives to inputs whose size is written in the net."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Iterator, NamedTuple

from protofit.edit.crop import Cropping, reshaped_weights
from protofit.edit.resizing import LONGEST_GAP, Proportions, Sides, sides_of
from protofit.errors import EditError, NetError
from protofit.layers import data_rules_of, show
from protofit.machine import shell
from protofit.machine.real_size import has_a_stand_in
from protofit.memory import Graph, build_nets
from protofit.memory.pretrained import require_loadable
from protofit.memory.samples import given_shapes
from protofit.model import Layer, Model, Shape
from protofit.notices import Notice, listed
from protofit.text import Edit, Node, distinct

_OFTEN_ACCEPTED = ((512, 512), (513, 513))  # By a net that refuses the stand-in in its own file.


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


class Sized(NamedTuple):
    """The `linked` edits are those of other layers and inputs. `first` is the net after all."""

    sides: Sides
    edits: list[Edit]
    linked: list[Edit]
    first: Graph


class GivenSize:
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

    @classmethod
    def of(cls, model: Model) -> GivenSize | None:
        return None

    def weights_notice(self) -> Notice | None:
        return None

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

    def at_most(self, least: int | None) -> Sized:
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

    def lost_weights(self, sized: Sized) -> Notice | None:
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
            return Cropping(self.start, build_nets(self.start), self.start.weights)
        return None

    @property
    def _written(self) -> Sides:
        crop = self._crop
        return sides_of(crop.graphs[0]) if crop and crop.size else self.images[0].written

    def _at(self, sides: Sides) -> Sized:
        """Raises NetError."""
        crop, own = self._crop, distinct(self.own_edits(sides))

        def built(more: list[Edit]) -> Sized:
            edits = distinct([*more, *own])
            nodes = [node for image in self.images for node in image.dims]
            linked = [edit for edit in edits if edit.node not in nodes]
            return Sized(sides, edits, linked, build_nets(self.start.previewed(edits))[0])

        if crop is None or crop.obstacle:
            return built([])
        if self.as_written:
            with suppress(NetError):
                return built(crop.edits(sides))
            return built([])
        with suppress(NetError):  # In a stand-in, a pool covers a whole map only by chance.
            return built([])
        return built(crop.edits(sides))

    def _nearest(self) -> Sized | None:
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


@contextmanager
def blaming_the_given_size(model: Model) -> Iterator[None]:
    yield


def _given_images(model: Model) -> Iterator[_Image]:
    net = model.nets[0]
    rules, given = data_rules_of(model, net), given_shapes(model, net)
    if all(rule.is_written_out or rule.written_shapes() for rule in rules):
        for rule in (each for each in rules if each.size_slots()):
            for name, dims in zip(rule.layer.tops, cycle(rule.written_shapes())):
                if len(dims) > 3 and len(given.get(name, ())) == len(dims) - 1:
                    yield _Image(name, rule.layer, dims[1:], given[name])
