"""Where a model's batches are written, which nets change theirs together, and how cards share."""

from __future__ import annotations

from fractions import Fraction
from typing import Hashable, Iterable, Iterator, NamedTuple, Sequence

from protofit.edit.other_phases import IdleNet, at_level_0, idle_nets
from protofit.edit.tracking import Ties, Tracking, constants_of
from protofit.errors import EditError, NetError
from protofit.layers import DataRule, Rule
from protofit.memory import Graph
from protofit.model import Model, Solver
from protofit.model.forks import fork_of
from protofit.notices import Notice
from protofit.text import Add, Edit, Remove, distinct, encode


class NetBatch:
    """The batch of a net that runs, and the numbers that are in proportion to it.

    Nets of one `group` share a layer that holds the batch. The first of them takes along the
    group's `idle` nets, which the solver doesn't run, and the training net its twin `at_level_0`,
    which gets the same `iter_size`. `clash` says why no other batch is possible.
    """

    def __init__(
        self,
        model: Model,
        tracking: Tracking,
        group: int,
        idle: Sequence[tuple[IdleNet, Tracking]],
        clash: NetError | None,
        at_level_0: Sequence[tuple[IdleNet, Tracking]],
    ) -> None:
        self.tracking = tracking
        self.graph, self.size, self.slots = tracking.graph, tracking.size, tracking.slots
        self.group = group
        self.idle, self.at_level_0 = idle, at_level_0
        self._model = model
        self._clash = clash
        self._edits: dict[int, list[Edit]] = {}

    def require_samples(self) -> None:
        """No number is in proportion to a batch of 0, and no figure for it says what fits."""
        if self.size == 0:
            layer = self.graph.data_rules[0].layer
            raise EditError(
                f"{layer} has a batch of 0; write a real batch there first", layer.location
            )

    def edits(self, size: int | None) -> list[Edit]:
        """Raises NetError for a batch that would change a blob's shape for one sample."""
        if size is None or self.size is None or size == self.size:
            return []
        self.require_samples()
        if self._clash:
            raise self._clash
        if size not in self._edits:
            self._edits[size] = self._scaled(Fraction(size, self.size))
        return self._edits[size]

    def _scaled(self, factor: Fraction) -> list[Edit]:
        edits = list(_numbers_scaled(self.tracking, factor))
        # A crop may make room for the first net's batch to grow, so `fit` and `set` see to that.
        if factor < 1 or self.graph.net is not self._model.nets[0]:
            require_one_size(_varying(self.graph), factor)
        followers = [*self.at_level_0, *self.idle]
        for net, tracking in followers:
            with net.blamed():
                require_one_size(_varying(tracking.graph), factor)
                edits += _numbers_scaled(tracking, factor)
        edits = distinct(edits)
        # No estimate builds the idle nets, so the search would not see them break.
        for net, tracking in followers:
            with net.blamed():
                tracking.change_to(net.build(self._model.previewed(edits)))
        return edits


def _numbers_scaled(tracking: Tracking, factor: Fraction) -> Iterator[Edit]:
    old, new = tracking.size, (tracking.size or 0) * factor
    for layer, slots in tracking.slots.items():
        for slot in slots:
            if (slot.value * factor).denominator != 1:
                raise NetError(
                    f"{layer} has a {slot.value} that follows the batch, and {factor} of that is "
                    "no whole number",
                    layer.location,
                )
            yield from slot.write(int(slot.value * factor))
    for rule, groups in tracking.groupings:
        if (groups * factor).denominator != 1:
            raise NetError(
                f"{rule.layer} makes {groups} group(s) of a batch of {old}, and a batch of {new} "
                "would cut through a group",
                rule.layer.location,
            )


def require_one_size(rules: Iterable[Rule], factor: Fraction) -> None:
    """Images of several sizes may be sorted into batches, which only equal parts leave unmixed."""
    mixing = (rule for rule in rules if isinstance(rule, DataRule) and rule.mixes_sizes())
    if factor.numerator > 1 and (rule := next(mixing, None)):
        resizing = ", or with new_height and new_width" if rule.takes_new_size else ""
        raise NetError(
            f"{rule.layer} reads images of several sizes, and Caffe stops at the first batch that "
            f"mixes them. Keep its batch of {rule.batch_slots()[0].value}, or give the images one "
            f"size with --crop-size{resizing}",
            rule.layer.location,
        )


def _varying(graph: Graph) -> Iterator[DataRule]:
    """The data layers whose source is worth looking through."""
    return (rule for rule in graph.data_rules if rule.size_may_vary)


def find_batches(model: Model, graphs: Sequence[Graph]) -> list[NetBatch]:
    """One for each of the nets that run."""
    running = _track(graphs)
    twins = [(net, _track([graph], graphs)[0]) for net, graph in at_level_0(model, graphs[0])]
    twinned = [tracking for _, tracking in twins]
    holders = {layer for tracking in (*running, *twinned) for layer in tracking.slots}
    idle = [
        (net, graph)
        for net, graph in idle_nets(model, graphs, holders)
        if all(graph.net.layers != twin.graph.net.layers for twin in twinned)
    ]
    trackings = [*running, *_track([graph for _, graph in idle], beside=graphs), *twinned]
    groups = _groups(trackings, twinned)
    clashes = dict(_clashes(trackings, groups))
    followers: dict[int, list[tuple[IdleNet, Tracking]]] = {}
    for index, (net, _) in enumerate(idle, len(running)):
        followers.setdefault(groups[index], []).append((net, trackings[index]))
    return [
        NetBatch(
            model,
            tracking,
            group,
            followers.get(index, ()),
            clashes.get(group),
            () if index else twins,
        )
        for index, (tracking, group) in enumerate(zip(running, groups))
    ]


def linked_groups(batches: Sequence[NetBatch]) -> dict[int, list[int]]:
    """By the first of them, the indices of the nets that share a layer that holds the batch."""
    groups: dict[int, list[int]] = {}
    for index, batch in enumerate(batches):
        groups.setdefault(batch.group, []).append(index)
    return groups


def _track(graphs: Sequence[Graph], beside: Sequence[Graph] = ()) -> list[Tracking]:
    """What is a constant in one net is so in all, unless a net needs it to be the batch."""
    if not graphs:
        return []
    trackings = [Tracking(graph) for graph in graphs]
    found = [constants_of(tracking) for tracking in (*trackings, *map(Tracking, beside))]
    constants = {source for doubted, _ in found for source in doubted}
    constants.difference_update(*(certain for _, certain in found))
    return [Tracking(graph, constants) for graph in graphs] if constants else trackings


def _groups(trackings: Sequence[Tracking], twins: Sequence[Tracking]) -> list[int]:
    """For each net, the first of those that it is linked to."""
    ties = Ties()
    for index, tracking in enumerate(trackings):
        if tracking in twins:
            ties.tie(0, index)
        for layer in tracking.slots:
            ties.tie(layer, index)
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(ties.root(index), index) for index in range(len(trackings))]


def _clashes(
    trackings: Sequence[Tracking], groups: Sequence[int]
) -> Iterator[tuple[int, NetError]]:
    """The groups with a number that is the batch in one net, and something else in another."""
    held = {
        layer: (group, [slot.value for slot in slots])
        for tracking, group in zip(trackings, groups)
        for layer, slots in tracking.slots.items()
    }
    for tracking, own in zip(trackings, groups):
        for rule in tracking.unchecked():
            message = (
                f"{rule.layer} may work only at the current batch, and the shape of "
                f"'{rule.layer.bottoms[0]}' is not known; give it with --data-shape"
            )
            yield own, NetError(message, rule.layer.location)
        for layer in filter(held.__contains__, tracking.graph.net.layers):
            group, values = held[layer]
            if values != [slot.value for slot in tracking.slots.get(layer, ())]:
                message = (
                    f"{layer} has a number that is the batch in one net but not in another; give "
                    "each phase or stage a layer of its own"
                )
                yield group, NetError(message, layer.location)


class Sharing(NamedTuple):
    """BVLC Caffe gives each card a whole batch. NVCaffe `divides` the batch among them.

    TSN's fork has them `listed` in the solver's `device_id`, and runs the tests on each.
    """

    before: int
    ids: tuple[int, ...]
    divides: bool
    listed: bool
    divides_tests: bool

    @classmethod
    def of(cls, model: Model, gpu: Sequence[int], trained_on: int | None) -> Sharing:
        written = model.solver.device_ids if model.solver else [0]
        ids = tuple(gpu or written)[: None if model.mode == "train" else 1]
        listed = len(written) > 1 and model.mode == "train"
        before = trained_on or (len(written) if listed else len(ids))
        fork = fork_of(model)
        return cls(before, ids, fork.cards == "batch_divided", listed, fork.divides_tests)

    @property
    def after(self) -> int:
        return len(self.ids)

    @property
    def batches_before(self) -> int:
        """The batches that one pass takes, over all the cards."""
        return 1 if self.divides else self.before

    @property
    def batches_after(self) -> int:
        return 1 if self.divides else self.after

    def edits(self, solver: Solver) -> Iterator[Edit]:
        nodes = solver.find_all("device_id") if self.listed else []
        for node, number in zip(nodes, self.ids):
            yield from solver.replace(node, number)
        yield from map(Remove, nodes[self.after :])
        for number in self.ids[len(nodes) :] if nodes else ():
            yield Add(solver.node, "device_id", encode(number), nodes[-1])

    def notices(self) -> Iterator[Notice]:
        if self.divides and self.after > 1:
            yield Notice(
                "several_cards",
                f"NVCaffe divides each batch among the {self.after} cards, and the figures are "
                "for one",
            )
        elif self.listed and self.before == self.after:
            yield Notice(
                "several_cards",
                f"the solver lists {self.after} cards, and the figures are for each of them; "
                "--gpu 0 moves the recipe to one",
            )
        if self.divides and self.before != self.after:
            message = "under NVCaffe each card now runs another share of the batch"
            yield Notice("several_cards", message, "unknown")
