"""Follows the samples of a batch through one net, from the data layers to every blob."""

from __future__ import annotations

from itertools import cycle
from typing import Collection, Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from protofit.errors import EditError
from protofit.layers import (
    MIXES_SAMPLES,
    Blob,
    DataRule,
    Dependence,
    Flow,
    Layout,
    Rule,
    Samples,
    Slot,
    Total,
)
from protofit.memory import Graph
from protofit.model import Layer, Shape
from protofit.text import Node

Source = Tuple[Layer, int]
"""A data layer, and the place of one of its batch slots."""

_FEEDS_ON = MIXES_SAMPLES._replace(
    reason="works on a figure for the whole batch, so its result depends on which samples come "
    "together"
)


class ShapeChange(NamedTuple):
    """One net's batch and the shapes of its blobs, before and after an edit of the batch alone."""

    old_batch: int | None
    new_batch: int | None
    old_shapes: Mapping[str, Shape]
    new_shapes: Mapping[str, Shape]


class Tracking:
    """`constants` are the written-out dims that are not the batch.

    `slots` has the numbers that are in proportion to the batch. `groupings` has the layers after
    which it can be split into fewer equal parts than before, each with that number.
    """

    def __init__(self, graph: Graph, constants: Collection[Source] = ()) -> None:
        self.graph = graph
        self.size = graph.batch_size
        self.slots: dict[Layer, list[Slot]] = {}
        self.groupings: list[tuple[Rule, int]] = []
        self.bottoms: dict[Rule, list[Layout]] = {}
        self._flows: dict[Rule, Flow] = {}
        self._fewest = self.size or 1
        layouts: dict[Blob, Layout] = {}
        for rule in graph.steps:
            bottoms = self.bottoms[rule] = [layouts.get(blob) for blob in rule.bottom]
            if isinstance(rule, DataRule) and rule.top:
                flow = self._read(rule, constants)
            else:
                flow = self._pass(rule, bottoms)
            self._flows[rule] = flow
            layouts.update(zip(rule.top, flow.tops))
            if flow.slots and self.size:
                self.slots[rule.layer] = list(flow.slots)
        for layer, slot in self._later_dims():
            self.slots.setdefault(layer, []).append(slot)

    @property
    def may_refuse_a_batch(self) -> bool:
        """Whether a batch at which all its numbers are whole may still break the net."""
        return any(
            flow.dependence or (any(self.bottoms[rule]) and not all(self.bottoms[rule]))
            for rule, flow in self._flows.items()
        )

    def top(self, rule: Rule, place: int) -> Layout:
        tops = self._flows[rule].tops
        return tops[place] if place < len(tops) else None

    def lost_in(self, rule: Rule) -> Dependence | None:
        """Why the samples cannot be followed through this layer, if that is so."""
        return self._flows[rule].dependence

    def rows(self, rule: Rule) -> int | None:
        """What the layer takes for its batch. None if its first bottom holds no samples."""
        samples = next(iter(self.bottoms[rule]), None)
        return samples.length if isinstance(samples, Samples) else None

    def groups_samples(self, rule: Rule) -> bool:
        """Whether the layer has fewer rows than any data layer gives."""
        return (self.rows(rule) or self._fewest) < self._fewest

    def unchecked(self) -> Iterator[Rule]:
        """The layers of unknown shape that may cut the batch, or lay it against another axis."""
        for rule, bottoms in self.bottoms.items():
            if any(bottoms) and rule.may_cut_samples():
                yield rule
            elif bottoms and not rule.bottom[0].known and self.lost_in(rule) is MIXES_SAMPLES:
                is_laid = (
                    isinstance(each, Samples) and blob.known and rule.meets_at(place)
                    for place, (blob, each) in enumerate(zip(rule.bottom, bottoms))
                )
                if any(is_laid) or (len(bottoms) == 1 and (rule.has_weights or rule.filler_block)):
                    yield rule

    def change_to(self, edited: Graph) -> ShapeChange:
        """Raises EditError if the edited net has other weights."""
        for old, new in zip(self.graph.rules, edited.rules):
            if [blob.shape for blob in old.weights] != [blob.shape for blob in new.weights]:
                raise EditError(
                    f"{old.layer} has weights whose shape depends on the batch, so another batch "
                    "would be another model",
                    old.layer.location,
                )
        return ShapeChange(self.size, edited.batch_size, self.graph.shapes, edited.shapes)

    def first_misshapen(self, change: ShapeChange, rules: Iterable[Rule]) -> Rule | None:
        """The first of `rules` with a top whose shape for one sample is not what it was."""
        batches = change.old_batch or 1, change.new_batch or 1
        for rule in rules:
            for place, name in enumerate(rule.layer.tops if rule.bottom else ()):
                old, new = change.old_shapes.get(name, ()), change.new_shapes.get(name, ())
                if old != new and not _is_scaled(old, new, self.top(rule, place), *batches):
                    return rule
        return None

    def _read(self, rule: DataRule, constants: Collection[Source]) -> Flow:
        slots = rule.batch_slots()
        if not rule.is_written_out:
            batch = max(slots[0].value, 1) if slots else 1
            self._fewest = min(self._fewest, batch)
            stays = self.size and not slots
            return Flow(
                [_rows(top, batch) for top in rule.top], MIXES_SAMPLES if stays else None, slots
            )
        following = {
            place: slot for place, slot in enumerate(slots) if (rule.layer, place) not in constants
        }
        tops = [
            _rows(top, following[place].value) if place in following else None
            for top, place in zip(rule.top, _slot_of_each_top(rule, len(slots)))
        ]
        return Flow(tops, None, list(following.values()))

    def _later_dims(self) -> Iterator[tuple[Layer, Slot]]:
        """Where a written-out constant meets the samples beyond its first axis, as T×N does."""
        written: dict[Blob, tuple[Rule, list[Node]]] = {}
        found: dict[Node, Rule] = {}
        fixed: set[Node] = set()  # Another reader would get other values.
        for rule, bottoms in self.bottoms.items():
            lead = next(iter(bottoms), None)
            if isinstance(rule, DataRule) and rule.is_written_out:
                shapes = zip(rule.top, cycle(rule.written_shapes()))
                written.update((top, (rule, dims)) for top, dims in shapes)
            elif rule.is_implicit and rule.bottom[0] in written:
                written.update(dict.fromkeys(rule.top, written[rule.bottom[0]]))
            else:
                for place, blob in enumerate(rule.bottom):
                    if bottoms[place] or blob not in written:
                        continue
                    source, dims = written[blob]
                    is_laid = not (self.lost_in(rule) or rule.meets_at(place))
                    if (
                        is_laid
                        and isinstance(lead, Samples)
                        and lead.axis
                        and blob.shape[lead.axis :][:1] == (lead.length,)
                    ):
                        found.update(dict.fromkeys(dims[lead.axis :][:1], source))
                    else:
                        fixed.update(dims)
        return ((it.layer, it.slot(node)) for node, it in found.items() if node not in fixed)

    def _pass(self, rule: Rule, bottoms: Sequence[Layout]) -> Flow:
        if not (rule.top and any(bottoms)):
            return Flow([None] * len(rule.top))
        held = [each if isinstance(each, Samples) else None for each in bottoms]
        total = next((each for each in bottoms if isinstance(each, Total)), None)
        flow = rule.follow(held) if any(held) else Flow([total] * len(rule.top))
        if total and not rule.is_view:
            return flow._replace(dependence=_FEEDS_ON)
        old, new = held[0], flow.tops[0]
        is_kept = rule.is_view and not flow.dependence
        if is_kept and old and isinstance(new, Samples) and new.parts % old.parts:
            self.groupings.append((rule, new.parts))
        return flow


def constants_of(tracking: Tracking) -> tuple[set[Source], set[Source]]:
    """The written-out first dims that are not the batch, and those that must be.

    `tracking` takes them all for the batch. A dim is the batch if its blob meets the samples row
    by row. It is a constant if a layer lays it against weights or another axis. Failing both, a
    multiple of the batch is taken for it.
    """
    graph = tracking.graph
    values = {
        (rule.layer, place): slot.value
        for rule in graph.data_rules
        if rule.is_written_out
        for place, slot in enumerate(rule.batch_slots())
    }
    size = graph.batch_size
    if not (values and size):
        return set(values), set()
    readers = [rule for rule in graph.data_rules if not rule.is_written_out]
    read = {slot.value for rule in readers for slot in rule.batch_slots()}
    ties, pinned = _ties(tracking)
    leads = [(rule.layer, 0) for rule in readers] or list(values)[:1]
    batch, fixed = ({ties.root(source) for source in each} for each in (leads, pinned))
    fixed.update(
        ties.root(source)
        for source, value in values.items()
        if value not in (size, *read) and (size == 1 or value % size)
    )
    certain = {source for source in values if ties.root(source) in batch}
    return {source for source in values if ties.root(source) in fixed} - certain, certain


class Ties:
    """Sets of things that must change together. Each set is known by one of them, its root."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def root(self, member: Hashable) -> Hashable:
        while (parent := self._parents.get(member, member)) != member:
            member = parent
        return member

    def tie(self, one: Hashable, other: Hashable) -> None:
        self._parents[self.root(other)] = self.root(one)


def _ties(tracking: Tracking) -> tuple[Ties, list[Source]]:
    """With every first dim taken for the batch: which of them meet, and which cannot change."""
    ties = Ties()
    pinned: list[Source] = []
    origins: dict[Blob, Source] = {}
    for data in tracking.graph.data_rules:
        places = _slot_of_each_top(data, len(data.batch_slots()) if data.is_written_out else 1)
        origins.update((top, (data.layer, place or 0)) for top, place in zip(data.top, places))
    for rule in tracking.graph.steps:
        held = [
            (origins[blob], (rule.meets_at(place) + samples.axis, samples.length))
            for place, (blob, samples) in enumerate(zip(rule.bottom, tracking.bottoms[rule]))
            if isinstance(samples, Samples) and blob in origins
        ]
        if not (held and rule.top):
            continue
        (lead, rows), lost = held[0], tracking.lost_in(rule) is MIXES_SAMPLES
        apart = [origin for origin, other in held if other != rows]
        for origin, other in held:
            if other == rows:
                ties.tie(lead, origin)
        if lost and (apart or rule.weights):
            pinned += (lead, *apart)
        origins.update(dict.fromkeys(rule.top, lead))
    return ties, pinned


def _slot_of_each_top(rule: Rule, slots: int) -> Iterator[int | None]:
    """Tops have a shape each, or share one. A scalar has no first dim."""
    place = 0
    for top in rule.top:
        has_dims = slots and (top.shape or not top.known)
        yield min(place, slots - 1) if has_dims else None
        place += bool(has_dims)


def _rows(top: Blob, batch: int) -> Samples | None:
    """A data layer's top that has not as many rows for each sample is a list of its own."""
    rows = top.shape[0] if top.shape else 0 if top.known else batch
    return Samples(0, (rows,)) if rows > 0 and batch > 0 and rows % batch == 0 else None


def _is_scaled(old: Shape, new: Shape, layout: Layout, old_batch: int, new_batch: int) -> bool:
    if not isinstance(layout, Samples) or layout.axis >= len(old):
        return False
    axis = layout.axis
    rows, rest = divmod(old[axis] * new_batch, old_batch)
    return not rest and new == (*old[:axis], rows, *old[axis + 1 :])
