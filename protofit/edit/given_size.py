"""The size that `--data-shape` gives to inputs whose size is written in the net."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Iterator, NamedTuple

from protofit.edit.crop import Cropping, reshaped_weights
from protofit.edit.resizing import LONGEST_GAP, Proportions, Sides
from protofit.errors import EditError, NetError, OptionError
from protofit.layers import data_rules_of, show
from protofit.machine.real_size import has_a_stand_in
from protofit.memory import Graph, build_nets
from protofit.memory.samples import given_shapes
from protofit.model import Layer, Model, Shape
from protofit.notices import Notice, listed
from protofit.text import Edit, Node, distinct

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
            raise EditError(
                f"at a size of {show(sized.sides)}, the trained weights of "
                f"{listed(map(repr, lost))} would not load. They are for {show(self.written)}, so "
                "leave out --data-shape, or name weights for the new size with --weights",
                self._images[0].layer.location,
            )

    def weights_notice(self) -> Notice | None:
        """Of the given size alone, which edits no layer. The net must accept that size."""
        with suppress(OptionError):  # It gives other channels too, and so is for other weights.
            if lost := self._lost_weights(build_nets(self._model)[0]):
                hint = f"To use that file, resize the images to {show(self.written)}"
                if self._accepts(self.sides) and not self._lost_weights(self._at(self.sides).first):
                    hint = (
                        f"{self._set_command} changes the other layers too, and keeps the weights. "
                        "So does `protofit fit` with --min-crop N"
                    )
                return Notice(
                    "weights_reshaped",
                    f"at the {show(self.sides)} of --data-shape, the weights of "
                    f"{listed(map(repr, lost))} have another shape, so Caffe will not load a "
                    f".caffemodel trained at {show(self.written)}. {hint}",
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
        message = (
            f"{error.message}. Other layers have the input's old size written in them, and "
            f"--data-shape alone leaves those. {self._set_command} changes them too"
        )
        if self._model.mode != "train":
            message += ", and so does `protofit fit` with --min-crop N"
        return NetError(message, error.location)

    @property
    def _set_command(self) -> str:
        return f"`protofit set --crop-size {self.sides[0]}x{self.sides[1]}`"

    def _lost_weights(self, graph: Graph) -> list[str]:
        return reshaped_weights(self._crop.graphs[0], graph) if self._crop else []

    def _is_the_crop(self, image: _Image) -> bool:
        rules = data_rules_of(self._model, self._model.nets[0])
        slots = next(filter(None, (rule.size_slots() for rule in rules)))
        return image.written[-2:] == tuple(slot.value for slot in slots[:2])

    def _refusal(self, error: NetError) -> str:
        message = f"the net does not accept a size of {show(self.sides)}: {error.message}"
        if not (nearest := self._nearest):
            return message
        message += f". The nearest below it is {show(nearest.sides)}"
        hints = []
        if not nearest.has_followers:
            shape = (*self._images[0].given[:-2], *nearest.sides)
            hints.append(f"--data-shape {','.join(map(str, shape))}")
        if self._model.mode != "train":
            hints.append(f"`protofit fit` with a --min-crop of {min(nearest.sides)} or less")
        return f"{message}: use {', or '.join(hints)}" if hints else message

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
                    message = f"'{image.name}' cannot have another size than the other inputs"
                    raise NetError(message, image.layer.location)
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
                raise OptionError(
                    f"--data-shape can change the height and width of {image.layer}, no more"
                )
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
    rules, given = data_rules_of(model, net), given_shapes(model, net)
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
