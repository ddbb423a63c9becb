"""The edits that give a model another input size, and keep all that follows it in proportion."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain, cycle, permutations
from operator import gt
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple, Union

from protofit.edit.other_phases import IdleNet, idle_nets
from protofit.errors import NetError
from protofit.layers import Blob, DataRule, Slot, shaping, show, staged_deploys
from protofit.memory import Graph, build_deploy, build_nets
from protofit.memory.graph import Adapt
from protofit.memory.passes import share_weights
from protofit.memory.samples import pins_size
from protofit.model import Layer, Model, Net, Shape
from protofit.text import Edit, distinct

Sides = Tuple[int, int]
NewSize = Union[int, Sides]
"""The shorter side, which keeps the proportions, or the height and the width."""

LONGEST_GAP = 128  # Between two sizes that a net accepts.

_MOST_CORRECTIONS = 6
_USUAL_DENOMINATOR = 9  # As in 16:9.


class _Outcome(NamedTuple):
    edits: list[Edit]
    first: Graph


class Resizing:
    """`size` is the current crop of the first net (of a non-square input, the shorter side).

    It is 0 where nothing is cropped yet and the images' size is unknown, and None where no size
    can be written at all. A new shorter side keeps the proportions of `like`, or else the input's.
    `meant` is the first net before a given size was written: it shows how the outputs are meant
    to follow the input.
    """

    def __init__(
        self, model: Model, graphs: Sequence[Graph], like: Sides | None, meant: Graph
    ) -> None:
        self.model = model
        self.graphs = graphs
        self.size = size_of(graphs[0])
        self._like = like
        self._meant = meant
        self._outcomes: dict[NewSize, _Outcome | NetError] = {}

    def edits(self, size: NewSize) -> list[Edit]:
        """Raises NetError if a net does not accept the size."""
        return [] if size == self.size else self._outcome(size).edits

    def accepts(self, size: NewSize) -> bool:
        return self.refusal(size) is None

    def refusal(self, size: NewSize) -> NetError | None:
        try:
            self.edits(size)
        except NetError as error:
            return error
        return None

    def graph_at(self, size: NewSize | None) -> Graph:
        """The first net."""
        return self.graphs[0] if not size or size == self.size else self._outcome(size).first

    def keeps_proportions(self, size: NewSize) -> bool:
        """Whether each output that is a map is as many times smaller than the input as before."""
        old, new = _reductions(self._meant), _reductions(self.graph_at(size))
        return all(ways & new.get(name, ways) for name, ways in old.items() if ways)

    @cached_property
    def _deploys(self) -> list[Graph]:
        return [build_deploy(self.model, net) for net in _deploy_nets(self.model)]

    @cached_property
    def _following(self) -> list[Graph]:
        return list(filter(self._must_follow, self._deploys))

    def _must_follow(self, deploy: Graph) -> bool:
        return size_of(deploy) in map(size_of, self.graphs) or pins_size(deploy)

    @cached_property
    def _idle(self) -> list[tuple[IdleNet, Graph]]:
        """The phases and stages that are not run here, and do not count as deploy nets."""
        layers = {layer for net in self.model.nets for layer in net.layers}
        inputs = {layer for net in staged_deploys(self.model) for layer in net.data_layers} - layers
        found = idle_nets(self.model, self.graphs, layers)
        return [(net, graph) for net, graph in found if inputs.isdisjoint(graph.net.data_layers)]

    @cached_property
    def _proportions(self) -> Proportions | None:
        """None unless every input that follows the size has the same height and width."""
        idle = [graph for _, graph in self._idle] if self.model.mode == "train" else []
        sized = filter(size_of, (*self.graphs, *self._following, *idle))
        rules = (rule for graph in sized for rule in resizable(graph))
        written = {tuple(slot.value for slot in rule.size_slots()[:2]) for rule in rules}
        if [len(sides) for sides in written] != [2]:
            return None
        height, width = written.pop()
        return Proportions(self._like or (height, width), (height, width), self.accepts)

    @cached_property
    def _as_meant(self) -> Proportions | None:
        """After a given size: only the sides at which the outputs follow as they did before it."""
        if self._meant is self.graphs[0] or self._proportions is None:
            return None
        return Proportions(
            self._like or sides_of(self.graphs[0]),
            sides_of(self._meant),
            lambda sides: self.accepts(sides) and self.keeps_proportions(sides),
        )

    def _outcome(self, size: NewSize) -> _Outcome:
        proportions = self._proportions
        if not (proportions and isinstance(size, int)):
            return self._outcome_at(size)
        if self._as_meant and (sides := self._as_meant.nearest(size)):
            return self._outcome_at(sides)
        try:
            return self._outcome_at(proportions.exact(size) if self._like else size)
        except NetError:
            if sides := proportions.nearest(size):
                return self._outcome_at(sides)
            raise

    def _outcome_at(self, size: NewSize) -> _Outcome:
        if size not in self._outcomes:
            try:
                self._outcomes[size] = self._resize(size)
            except NetError as error:
                self._outcomes[size] = error
        outcome = self._outcomes[size]
        if isinstance(outcome, NetError):
            raise outcome
        return outcome

    def _resize(self, size: NewSize) -> _Outcome:
        if self.model.mode == "train":
            return self._resize_with(size, self._idle)
        # Inference leaves the other phases alone, unless it reaches into them.
        outcome = self._resize_with(size, ())
        model = self.model.previewed(outcome.edits) if self._idle else self.model
        reached = []
        for net, old in self._idle:
            with suppress(NetError):
                if self._rebuilt(net, old, model, outcome.first).shapes == old.shapes:
                    continue
            reached.append((net, old))
        return self._resize_with(size, reached) if reached else outcome

    def _rebuilt(self, net: IdleNet, old: Graph, model: Model, first: Graph) -> Graph:
        """Raises NetError if it breaks, or can no longer use the first net's weights."""
        trained = self.graphs[0].weight_shapes()
        with net.blamed():
            new = net.build(model)
            if all(trained.get(name, own) == own for name, own in old.weight_shapes().items()):
                share_weights(new, first.weight_shapes())
        return new

    def _resize_with(self, size: NewSize, idle: Sequence[tuple[IdleNet, Graph]]) -> _Outcome:
        def net_after(place: int, more: list[Edit]) -> Net:
            model = self.model.previewed(distinct([*edits, *more]))
            nets = *model.nets, *(net.select(model) for net, _ in idle), *_deploy_nets(model)
            return nets[place]

        olds = [*self.graphs, *(graph for _, graph in idle)]
        edits = [
            edit for graph in (*olds, *self._following) for edit in self._input_edits(graph, size)
        ]
        for place, old in enumerate((*olds, *self._deploys)):
            edits += _edits_of_other_inputs(old, partial(net_after, place))
        # The deploy nets go first, because the other nets may take their samples' shape from them.
        resized = self.model.previewed(distinct(edits))
        for old, net in zip(self._deploys, _deploy_nets(resized)):
            build_deploy(resized, net, _follower(old, edits))
        resized = self.model.previewed(distinct(edits))
        first, *tests = build_nets(
            resized, adapts=[_follower(graph, edits) for graph in self.graphs]
        )
        for test in tests:
            share_weights(test, first.weight_shapes())
        for other, old in idle:
            with other.blamed():
                other.build(resized, _follower(old, edits))
        # No estimate builds these, so nothing else would see them under the other nets' edits.
        resized = self.model.previewed(distinct(edits)) if idle else resized
        tests += (self._rebuilt(other, old, resized, first) for other, old in idle)
        for old, new in zip(olds, (first, *tests)):
            for was, now in zip(old.data_rules, new.data_rules):
                _require_room_in_every_image(was, now)
        return _Outcome(distinct(edits), first)

    def _input_edits(self, graph: Graph, size: NewSize) -> Iterator[Edit]:
        """Every net keeps the difference between its own size and the first net's."""
        own = size_of(graph)
        if own is None:
            return
        rules = resizable(graph)
        sees_whole_images = not rules[0].size_slots()[0].written and own not in (0, self.size)
        if sees_whole_images and resizable(self.graphs[0])[0].size_slots()[0].written:
            return
        difference = own - self.size if own and self.size else 0
        sides = [side + difference for side in ((size,) if isinstance(size, int) else size)]
        rules[0].require(min(sides) > 0, f"would be left with a size of {min(sides)}")
        for rule in rules:
            slots = rule.size_slots()
            rule.require(len(slots) > 1 or len(set(sides)) == 1, "can only give squares")
            for slot, side in zip(slots, cycle(sides)):
                is_scaled = own and len(sides) == 1
                yield from slot.write(_in_proportion(slot.value, own, side) if is_scaled else side)


class Proportions:
    """Those of the sides `like`, for a net that is known to accept the sides `known`.

    A net's strides limit each side by itself, so the sides are tried one at a time.
    """

    def __init__(self, like: Sides, known: Sides, accepts: Callable[[Sides], bool]) -> None:
        self._like = like
        self._is_wide = like[1] >= like[0]
        self._known_longer = known[self._is_wide]
        self._accepts = accepts
        self._refused_longer: set[int] = set()

    def exact(self, shorter: int) -> Sides:
        return self._sides(shorter, _in_proportion(max(self._like), min(self._like), shorter))

    def nearest(self, shorter: int) -> Sides | None:
        """For when `exact` is refused: with the nearest longer side that is not, if any."""
        if len(set(self._like)) == 1 or not self._accepts(self._sides(shorter, self._known_longer)):
            return None
        exact = max(self.exact(shorter))
        reach = min(exact // 3, LONGEST_GAP // 2)  # The next multiple of a stride is no farther.
        near = range(max(exact - reach, shorter), exact + reach + 1)
        for longer in sorted(near, key=lambda each: abs(each - exact)):
            if longer not in self._refused_longer and self._accepts(self._sides(shorter, longer)):
                return self._sides(shorter, longer)
            self._refused_longer.add(longer)
        return None

    def _sides(self, shorter: int, longer: int) -> Sides:
        return (shorter, longer) if self._is_wide else (longer, shorter)


def _in_proportion(length: int, old: int, new: int) -> int:
    """By the usual ratio that `length` was rounded from, if any, so that roundings don't add up."""
    ratio = Fraction(length, old)
    usual = ratio.limit_denominator(_USUAL_DENOMINATOR)
    return round(new * (usual if round(usual * old) == length else ratio))


def _reductions(graph: Graph) -> dict[str, set[tuple[int, int]]]:
    """For each output map, the offsets and strides by which both its sides follow the input's.

    An offset of 1 is for nets that keep the corners, and so take sizes such as 8n + 1.
    """

    def ways(outer: int, inner: int) -> set[tuple[int, int]]:
        return {
            (offset, (outer - offset) // (inner - offset))
            for offset in (0, 1)
            if inner > offset and (outer - offset) % (inner - offset) == 0
        }

    size = graph.data_rules[0].top[0].shape[-2:]
    return {
        name: set.intersection(*map(ways, size, blob.shape[-2:]))
        for name, blob in graph.blobs.items()
        if blob not in graph.read_blobs and len(blob.shape) > 3 and min(blob.shape[-2:]) > 1
    }


def _require_room_in_every_image(old: DataRule, new: DataRule) -> None:
    """That takes a look through all the images, so it is only done for a window that grows."""
    before, crop = old.crop(), new.crop()
    if crop and (not before or any(map(gt, crop, before))) and (smallest := new.smallest_image()):
        new.require(
            not any(map(gt, crop, smallest)),
            f"cannot cut {show(crop)} out of all its images: some have a side of {min(smallest)}",
        )


def _deploy_nets(model: Model) -> tuple[Net, ...]:
    return model.deploys + staged_deploys(model)


def _shorter_side(slots: list[Slot]) -> int | None:
    return min((slot.value for slot in slots), default=None)


def size_of(graph: Graph) -> int | None:
    return _shorter_side(graph.data_rules[0].size_slots()) if graph.data_rules else None


def sides_of(graph: Graph) -> Sides:
    slots = cycle(graph.data_rules[0].size_slots())
    return next(slots).value, next(slots).value


def resizable(graph: Graph) -> list[DataRule]:
    """The first data layer, and the others that give maps of its size."""
    lead, *others = graph.data_rules
    size = size_of(graph)
    return [lead, *(rule for rule in others if size and _shorter_side(rule.size_slots()) == size)]


def _follower(old: Graph, edits: list[Edit], shapes: dict[Blob, Shape] | None = None) -> Adapt:
    """Lets each layer adapt to its new bottoms just before it is set up, and adds to `edits`.

    `shapes` gets the new shape of each of the old net's blobs that is reached.
    """
    sizes: dict[Shape, Shape] = {}

    def adapt(index: int, layer: Layer, bottoms: list[Blob]) -> Layer:
        rule = old.rules[index]
        if not bottoms or rule not in old.ready or not all(blob.known for blob in bottoms):
            return layer
        for was, now in zip(rule.bottom, bottoms):
            if shapes is not None:
                shapes[was] = now.shape
            if len(was.shape) > 3:
                sizes[was.shape[-2:]] = now.shape[-2:]
        own = rule.follow_size(bottoms[0].shape, sizes)
        edits.extend(own)
        return rule.layer.previewed(own) if own else layer

    return adapt


def _edits_of_other_inputs(old: Graph, net_after: Callable[[list[Edit]], Net]) -> list[Edit]:
    """Each written-out input keeps its relation to the map that it meets, as a label to a score.

    Inputs of one size change together. Layers may lie between an input and the place where it
    meets that map, so its size is corrected until the net shows that it is right.
    """
    inputs = _other_inputs(old)
    sizes = {top.shape[-2:]: top.shape[-2:] for top in inputs}

    def edits() -> list[Edit]:
        sides = (zip(slots, sizes[top.shape[-2:]]) for top, slots in inputs.items())
        return [
            edit for slot, side in chain(*sides) if side != slot.value for edit in slot.write(side)
        ]

    for written, own, other in _meetings(old, inputs) if inputs else ():
        for _ in range(_MOST_CORRECTIONS):
            new: dict[Blob, Shape] = {}
            with suppress(NetError):
                Graph(replace(old.context, net=net_after(edits())), _follower(old, [], new))
            if own not in new or other not in new:
                break
            was, now = own.shape[-2:], new[own][-2:]
            wanted = [was[axis] + new[other][axis] - other.shape[axis] for axis in (-2, -1)]
            if tuple(wanted) == now:
                break
            sizes[written] = tuple(map(_corrected, written, was, sizes[written], now, wanted))
    return edits()


def _corrected(old_side: int, old_map: int, side: int, map_: int, wanted: int) -> int:
    """An input's side that should give the `wanted` map, by the maps that two other sides gave."""
    stride = (side - old_side) / (map_ - old_map) if map_ != old_map else old_side / old_map
    return max(side + round((wanted - map_) * stride), 1)


def _other_inputs(graph: Graph) -> dict[Blob, list[Slot]]:
    """The height and width of each written-out map that does not simply take the crop's."""
    return {
        top: [rule.slot(node) for node in dims[-2:]]
        for rule in graph.data_rules
        for name, top, dims in zip(rule.layer.tops, rule.top, cycle(rule.written_shapes()))
        if len(top.shape) > 1 and min(top.shape[-2:]) > 1 and name not in graph.context.given
        if len(dims) < 4 or min(top.shape[-2:]) != size_of(graph) or rule not in resizable(graph)
    }


def _meetings(graph: Graph, inputs: Iterable[Blob]) -> Iterator[tuple[Shape, Blob, Blob]]:
    """An input's size, a map that has its size from that input, and the map that it must match."""
    sized_by = {top: top.shape[-2:] for top in inputs}
    unflattened: dict[Blob, Blob] = {}
    for rule in (each for each in graph.steps if each.bottom):
        maps = [unflattened.get(it, it) for it in rule.bottom]
        cuts = isinstance(rule, shaping.Crop)
        for own, other in permutations(maps, 2):
            if own not in sized_by or other in sized_by or len(other.shape) < 4:
                continue
            written, sides = sized_by[own], list(zip(own.shape[-2:], other.shape[-2:]))
            if cuts and all(max(pair) < 2 * min(pair) for pair in sides):  # It trims a border.
                yield written, own, other
            elif own.shape[-2:] == other.shape[-2:]:
                yield written, own, other
                sized_by = {blob: size for blob, size in sized_by.items() if size != written}
        source = maps[-1] if cuts else maps[0]
        for top in rule.top:
            is_same = top.shape[-2:] == source.shape[-2:]
            is_a_map = len(top.shape) > 3 and min(top.shape[-2:]) > 1
            if rule.is_view and not (is_same or is_a_map):
                unflattened[top] = source
            elif source in sized_by and (is_same or (is_a_map and len(source.shape) > 3)):
                sized_by[top] = sized_by[source]
