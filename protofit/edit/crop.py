"""Changes the input's size in every place that depends on it."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from itertools import combinations, count, cycle
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence, Union

from protofit.edit.alignment import must_line_up
from protofit.edit.other_phases import IdleNet, idle_nets
from protofit.edit.proportions import LONGEST_GAP, Proportions, Sides, in_proportion, reductions
from protofit.edit.tracking import blob_shapes
from protofit.errors import EditError, NetError
from protofit.files.weights import layer_names
from protofit.layers import Blob, Rule, Slot, mixes_sizes, show, staged_deploys
from protofit.memory import Graph, build_deploy, build_nets
from protofit.memory.graph import Adapt
from protofit.memory.passes import share_weights
from protofit.memory.samples import pins_size
from protofit.model import Layer, Model, Net, Shape
from protofit.notices import Notice, listed
from protofit.text import Edit, distinct

NewSize = Union[int, Sides]
"""The shorter side, which keeps the proportions, or the height and the width."""

_MOST_GROWTH = 4


class _Outcome(NamedTuple):
    """`cutting` has the data layers that cut a larger window than before, or none before."""

    edits: list[Edit]
    first: Graph
    cutting: list[Rule]


class _OtherImage(NamedTuple):
    """An input that has another size than the crop."""

    name: str
    sides: list[Slot]


class Cropping:
    """`size` is the current crop of the first net (of a non-square input, the shorter side).

    It is 0 where nothing is cropped yet and the images' size is unknown, and None where no size
    can be written at all. A new shorter side keeps the proportions of `like`, or else the input's.
    `as_written` is the first net before a given size was written: it shows how the outputs are
    meant to follow the input. `trained` names the layers in the file of `weights`.
    """

    def __init__(
        self,
        model: Model,
        graphs: Sequence[Graph],
        weights: Path | None,
        like: Sides | None = None,
        as_written: Graph | None = None,
    ) -> None:
        self.model = model
        self.graphs = graphs
        self.weights = weights
        self.size = _size_of(graphs[0])
        self._like = like
        self._meant = as_written or graphs[0]
        self.trained = layer_names(weights) if weights else set()
        self._outcomes: dict[NewSize, _Outcome | NetError] = {}

    @property
    def largest(self) -> int:
        """The stored images' size, or failing that, as far as it is worth looking."""
        lead = self.graphs[0].data_rules[0]
        stored = lead.stored if lead.crops else None
        return min(stored[1:]) if stored else _MOST_GROWTH * (self.size or 0)

    @property
    def is_an_example(self) -> bool:
        """Whether a script feeds images of any size: the output has the size of the input."""
        graph = self.graphs[0]
        fed = bool(self.size) and graph.complete and graph.data_rules[0].fed_by_script
        return fed and bool(_outputs_of_input_size(self._meant))

    @property
    def would_cut(self) -> bool:
        """Whether no crop is written, and one of `size` would not leave the images as they are."""
        lead = self.graphs[0].data_rules[0]
        if lead.size_slots()[0].written:
            return False
        return len(set(lead.top[0].shape[-2:])) > 1 or bool(mixes_sizes(lead))

    @property
    def must_load_weights(self) -> bool:
        """In inference they are trained ones, even if no file is named."""
        return bool(self.weights) or self.model.mode == "inference"

    def edits(self, size: NewSize) -> list[Edit]:
        """Raises NetError if a net does not accept the size."""
        if size == self.size:
            return []
        edits, _, cutting = self._outcome(size)
        for rule in cutting:
            _require_room_in_every_image(rule)
        return edits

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
        old, new = reductions(self._meant), reductions(self.graph_at(size))
        return all(ways & new.get(name, ways) for name, ways in old.items() if ways)

    def lost_weights(self, size: NewSize) -> list[str]:
        """The layers whose weights no longer load at a size that the net accepts.

        Without a `.caffemodel` to look into, every layer is taken to have weights in it.
        """
        reshaped = reshaped_weights(self.graphs[0], self.graph_at(size))
        return [name for name in reshaped if name in self.trained or not self.trained]

    def weights_effect(self, size: NewSize) -> Notice | None:
        lost = self.lost_weights(size)
        if not lost:
            return None
        names = listed(f"'{name}'" for name in lost)
        suffix = size if isinstance(size, int) else size[0]
        renamed = listed(f"'{name}' to '{name}_{suffix}'" for name in lost)
        return Notice(
            "weights_reshaped",
            f"at a crop of {_shown(size)}, the weights of {names} have another shape, so Caffe "
            f"will not load {self.weights or 'a .caffemodel trained at the old size'}. Crops from "
            f"{self._last_kept(-1)} to {self._last_kept(1)} keep them. To load the other layers "
            f"and train these from the start, rename {renamed}",
            "changed",
        )

    @cached_property
    def obstacle(self) -> EditError | None:
        """Why no other size is possible at all, if that is so."""
        graph = self.graphs[0]
        if self.size is None:
            layer = graph.data_rules[0].layer if graph.data_rules else graph.net.layers[0]
            message = f"{layer} has no crop or size in the files that could be changed"
            return EditError(message, layer.location)
        readers = [rule for rule in graph.data_rules if rule.reads_images]
        if self.size == 0 and len(readers) > 1:
            layer = readers[1].layer
            return EditError(
                f"{layer} may have to line up with the images; give both shapes with --data-shape",
                layer.location,
            )
        cutting = [rule for rule in _resizable(graph) if rule.crops and rule.training]
        for one, other in combinations(cutting, 2):
            if must_line_up(graph, one.top[0], other.top[0]):
                return EditError(
                    f"{other.layer} and {one.layer} would each crop at a random place of their "
                    "own, so their maps (an image and its label map, say) would no longer line "
                    "up; store smaller samples instead",
                    other.layer.location,
                )
        return None

    def notices(self, size: NewSize) -> Iterator[Notice]:
        lead = _resizable(self.graphs[0])[0]
        if lead.crops:
            window = show((size, size) if isinstance(size, int) else size)
            message = (
                f"a crop cuts a window and does not resize: the net now sees {window} of each "
                "image, at the same scale"
            )
            yield Notice("crop_cuts", message, "changed")
        else:
            message = f"the input's size goes from {self.size} to {_shown(size)}"
            yield Notice("resized", message, "changed")
        tests = (graph.data_rules[0] for graph in self.graphs[1:] if _size_of(graph))
        for rule in (each for each in tests if each.reads_images):
            if lead.crops != rule.crops and rule.size_slots()[0].written:
                message = (
                    f"one net cuts its images and another resizes them ({rule.layer}), so training "
                    "and testing now see things at different scales"
                )
                yield Notice("scales_differ", message, "changed")
        yield from self.effects_on_outputs(size)
        if not all(graph.complete for graph in (self.graph_at(size), *self.graphs[1:])):
            message = "some shapes are unknown, so the new size could not be checked in every layer"
            yield Notice("crop_unchecked", message, "changed")
        for graph in self._deploys:
            if graph not in self._following:
                message = (
                    f"{graph.net.definition.node.source.name} keeps its size, which is not the "
                    "crop and is not fixed by its weights"
                )
                yield Notice("deploy_kept", message, "changed")
        yield from filter(None, [self.weights_effect(size)])

    def effects_on_outputs(self, size: NewSize) -> Iterator[Notice]:
        kept = _outputs_of_input_size(self.graph_at(size))
        for name in _outputs_of_input_size(self._meant):
            if name not in kept:
                message = (
                    f"'{name}' had the input's height and width, and at {_shown(size)} it no "
                    "longer has"
                )
                yield Notice("output_size", message, "changed")

    def inputs_left_behind(self, size: int) -> list[str]:
        """In inference, the other images that a script feeds, and that keep their size."""
        old, new = self.graphs[0].blobs, self.graph_at(size).blobs
        return [it.name for it in self._other_images if old[it.name].shape == new[it.name].shape]

    def _last_kept(self, step: int) -> int:
        """The farthest size in one direction at which the weights still load."""
        kept = self.size or 0
        for size in count(kept + step, step):
            if not 0 < size <= self.largest or abs(size - kept) > LONGEST_GAP:
                break
            with suppress(NetError):
                if self.lost_weights(size):
                    break
                kept = size
        return kept

    @cached_property
    def _deploys(self) -> list[Graph]:
        return [build_deploy(self.model, net) for net in _deploy_nets(self.model)]

    @cached_property
    def _following(self) -> list[Graph]:
        sizes = {_size_of(graph) for graph in self.graphs}
        return [graph for graph in self._deploys if _size_of(graph) in sizes or pins_size(graph)]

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
        sized = filter(_size_of, (*self.graphs, *self._following, *idle))
        rules = (rule for graph in sized for rule in _resizable(graph))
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
            self._like or _sides_of(self.graphs[0]),
            _sides_of(self._meant),
            lambda sides: self.accepts(sides) and self.keeps_proportions(sides),
        )

    @cached_property
    def _other_images(self) -> list[_OtherImage]:
        graph = self.graphs[0]
        if self.model.mode != "inference" or not self.size:
            return []
        return [
            _OtherImage(name, [rule.slot(node) for node in dims[-2:]])
            for rule in graph.data_rules
            if rule.fed_by_script
            for name, top, dims in zip(rule.layer.tops, rule.top, rule.written_shapes())
            if len(dims) > 3 and name not in graph.context.given
            if min(top.shape[-2:]) > 1 and min(top.shape[-2:]) != self.size
        ]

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
        try:
            return self._resize_for_inference(size, ())
        except NetError:
            if not self._other_images:
                raise
        return self._resize_for_inference(size, list(self._others_in_proportion(size)))

    def _others_in_proportion(self, size: NewSize) -> Iterator[Edit]:
        """For an input that meets a map inside the net, such as a flow at half the size."""
        old = _sides_of(self.graphs[0])
        new = size if isinstance(size, tuple) else [in_proportion(it, min(old), size) for it in old]
        for image in self._other_images:
            for slot, was, now in zip(image.sides, old, new):
                yield from slot.write(-(-slot.value * now // was))

    def _resize_for_inference(self, size: NewSize, more: Sequence[Edit]) -> _Outcome:
        """It leaves the other phases alone, unless it reaches into them."""
        outcome = self._resize_with(size, (), more)
        model = self.model.previewed(outcome.edits) if self._idle else self.model
        reached = []
        for net, old in self._idle:
            with suppress(NetError):
                if blob_shapes(self._rebuilt(net, old, model, outcome.first)) == blob_shapes(old):
                    continue
            reached.append((net, old))
        return self._resize_with(size, reached, more) if reached else outcome

    def _rebuilt(self, net: IdleNet, old: Graph, model: Model, first: Graph) -> Graph:
        """Raises NetError if it breaks, or can no longer use the first net's weights."""
        trained = self.graphs[0].weight_shapes()
        with net.blamed():
            new = net.build(model)
            if all(trained.get(name, own) == own for name, own in old.weight_shapes().items()):
                share_weights(new, first.weight_shapes())
        return new

    def _resize_with(
        self, size: NewSize, idle: Sequence[tuple[IdleNet, Graph]], more: Sequence[Edit] = ()
    ) -> _Outcome:
        olds = [*self.graphs, *(graph for _, graph in idle)]
        edits = [
            edit for graph in (*olds, *self._following) for edit in self._input_edits(graph, size)
        ]
        edits += more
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
        cutting = [
            now
            for old, new in zip(olds, (first, *tests))
            for was, now in zip(old.data_rules, new.data_rules)
            if _cuts_more(was, now)
        ]
        return _Outcome(distinct(edits), first, cutting)

    def _input_edits(self, graph: Graph, size: NewSize) -> Iterator[Edit]:
        """Every net keeps the difference between its own size and the first net's."""
        own = _size_of(graph)
        if own is None:
            return
        rules = _resizable(graph)
        sees_whole_images = not rules[0].size_slots()[0].written and own not in (0, self.size)
        if sees_whole_images and _resizable(self.graphs[0])[0].size_slots()[0].written:
            return
        difference = own - self.size if own and self.size else 0
        sides = [side + difference for side in ((size,) if isinstance(size, int) else size)]
        rules[0].require(min(sides) > 0, f"would be left with a size of {min(sides)}")
        for rule in rules:
            slots = rule.size_slots()
            rule.require(len(slots) > 1 or len(set(sides)) == 1, "can only give squares")
            for slot, side in zip(slots, cycle(sides)):
                is_scaled = own and len(sides) == 1
                yield from slot.write(in_proportion(slot.value, own, side) if is_scaled else side)


def reshaped_weights(old: Graph, new: Graph) -> list[str]:
    """The layers whose weights have another shape."""
    now = new.weight_shapes()
    return [name for name, shapes in old.weight_shapes().items() if now.get(name, shapes) != shapes]


def _shown(size: NewSize) -> str:
    return str(size) if isinstance(size, int) else show(size)


def _cuts_more(old: Rule, new: Rule) -> bool:
    return new.crops and any(
        now.written and (now.value > was.value or not was.written)
        for was, now in zip(cycle(old.size_slots()), new.size_slots())
    )


def _require_room_in_every_image(rule: Rule) -> None:
    if smallest := rule.smallest_image():
        crop = rule.top[0].shape[2:]
        rule.require(
            all(side <= room for side, room in zip(crop, smallest)),
            f"cannot cut {show(crop)} out of all its images: some have a side of {min(smallest)}",
        )


def _deploy_nets(model: Model) -> tuple[Net, ...]:
    return model.deploys + staged_deploys(model)


def _shorter_side(slots: list[Slot]) -> int | None:
    return min((slot.value for slot in slots), default=None)


def _size_of(graph: Graph) -> int | None:
    return _shorter_side(graph.data_rules[0].size_slots()) if graph.data_rules else None


def _sides_of(graph: Graph) -> Sides:
    slots = cycle(graph.data_rules[0].size_slots())
    return next(slots).value, next(slots).value


def _resizable(graph: Graph) -> list[Rule]:
    """The first data layer, and the others that give maps of its size."""
    lead, *others = graph.data_rules
    size = _size_of(graph)
    return [lead, *(rule for rule in others if size and _shorter_side(rule.size_slots()) == size)]


def _follower(old: Graph, edits: list[Edit]) -> Adapt:
    """Lets each layer adapt to its new bottoms just before it is set up, and adds to `edits`."""
    sizes: dict[Shape, Shape] = {}

    def adapt(index: int, layer: Layer, bottoms: list[Blob]) -> Layer:
        rule = old.rules[index]
        if not bottoms or rule not in old.ready or not all(blob.known for blob in bottoms):
            return layer
        sizes.update(
            (was.shape[-2:], now.shape[-2:])
            for was, now in zip(rule.bottom, bottoms)
            if len(was.shape) > 3
        )
        own = rule.follow_size(bottoms[0].shape, sizes)
        edits.extend(own)
        return rule.layer.previewed(own) if own else layer

    return adapt


def _outputs_of_input_size(graph: Graph) -> list[str]:
    """The maps that no layer reads and that have the first input's height and width."""
    size = graph.data_rules[0].top[0].shape[2:]
    return [
        name
        for name, blob in graph.blobs.items()
        if size and blob not in graph.read_blobs and blob.shape[2:] == size
    ]
