"""A model seen as settings: which are allowed, and the linked edits that each of them takes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import ceil, isqrt
from pathlib import Path
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from protofit.edit.asked import AskedEdits
from protofit.edit.batches import find_batches, linked_groups
from protofit.edit.crop import Cropping
from protofit.edit.given_size import blaming_the_given_size
from protofit.edit.sensitivity import Sensitivity, scaled
from protofit.edit.sharing import Sharing
from protofit.errors import EditError, NetError, OptionError
from protofit.layers import INT_MAX, Slot, mixes_sizes
from protofit.memory import build_nets, lacks_loss
from protofit.model import Layer, Model, Solver
from protofit.text import Edit, distinct
from protofit.wording import misuse, refusals


@dataclass(frozen=True)
class Settings:
    """A batch or crop is None where the files do not hold it. There is one entry for each test net.

    Without a solver, `iter_size` and `test_iters` are the factors to multiply its values by.
    `prefetch` caps the batches that a data layer keeps. `plain_layers` names the layers that get
    `engine: CAFFE`, and `plain_convolutions` counts the convolutions among them.
    """

    batch_size: int | None
    iter_size: int
    test_batch_sizes: tuple[int | None, ...]
    test_iters: tuple[int, ...]
    crop_size: int | None
    prefetch: int | None = None
    plain_convolutions: int = 0
    plain_layers: tuple[str, ...] = ()

    @property
    def batch_sizes(self) -> tuple[int | None, ...]:
        """One for each net, the training net first."""
        return (self.batch_size, *self.test_batch_sizes)


class CudnnUser(NamedTuple):
    """The layers of one name, in all the nets, that `edits` take off cuDNN.

    `rank` is their place in the order in which that is done.
    """

    rank: int
    handles: int
    edits: tuple[Edit, ...]


class Editor:
    """Nets are known by their index in `model.nets`.

    Nets that share a layer holding the batch form a group, which goes by its first net's index and
    batch. Group 0 is the training net's.
    """

    def __init__(
        self,
        start: Model | AskedEdits,
        gpu: Sequence[int] = (),
        trained_on: int | None = None,
        effective_batch: int | None = None,
        weights: Path | None = None,
    ) -> None:
        self.asked = start if isinstance(start, AskedEdits) else AskedEdits(start, start)
        self.model = model = self.asked.model
        self.trains = model.mode == "train"
        self.solver = model.solver if self.trains else None
        self.sharing = Sharing.of(model, gpu, trained_on)
        with blaming_the_given_size(model):
            self.graphs = build_nets(model)
        self.batches = find_batches(model, self.graphs)
        self.groups = {group[0]: group for group in linked_groups(self.batches)}
        learns = self.trains and not lacks_loss(model)
        self.sensitivity = [
            Sensitivity(batch, learns and index == 0) for index, batch in enumerate(self.batches)
        ]
        like, written = self.asked.proportions, self.asked.as_written
        self.crop = Cropping(model, self.graphs, weights, like, written)
        self._uncounted: dict[Settings, Layer | None] = {}
        self._engine_previews: dict[frozenset[str], Model] = {}
        self.current = Settings(
            batch_size=self.batches[0].size,
            iter_size=self.solver.iter_size if self.solver else 1,
            test_batch_sizes=tuple(batch.size for batch in self.batches[1:]),
            test_iters=tuple(
                self.solver.count(net.test_iter) if self.solver else 1 for net in model.nets[1:]
            ),
            crop_size=self.crop.size or None,
        )
        self.current_effective = (
            (self.current.batch_size or 1) * self.current.iter_size * self.sharing.batches_before
        )
        self.effective = effective_batch or self.current_effective
        if effective_batch and not self.trains:
            raise OptionError(misuse.only_in_training("--effective-batch"))
        if effective_batch and self.current.batch_size is None:
            raise self.no_batch(0)
        if self.effective % self.sharing.batches_after:
            raise EditError(refusals.not_shared_equally(self.effective, self.sharing.after))

    @cached_property
    def prefetch_slots(self) -> list[Slot]:
        rules = {rule.layer: rule for graph in self.graphs for rule in graph.data_rules}
        return list(filter(None, (rule.prefetch_slot() for rule in rules.values())))

    @cached_property
    def cudnn_users(self) -> dict[str, CudnnUser]:
        users: dict[str, CudnnUser] = {}
        for rule in (rule for graph in build_nets(self.model, cudnn=True) for rule in graph.rules):
            if slot := rule.engine_slot():
                rank, handles, edits = users.get(rule.layer.name, (0, 0, ()))
                users[rule.layer.name] = CudnnUser(
                    max(rank, slot.rank), handles + rule.handles, (*edits, *slot.write())
                )
        return users

    @cached_property
    def may_mix_sizes(self) -> bool:
        """Whether a larger batch could hold images of several sizes, at which Caffe stops."""
        return any(mixes_sizes(rule) is not False for rule in self.graphs[0].data_rules)

    @cached_property
    def may_refuse_a_batch(self) -> bool:
        """Whether the first net may refuse a batch that can be written."""
        return self.batches[0].tracking.may_refuse_a_batch

    @cached_property
    def known_at_one_batch(self) -> dict[int, Layer]:
        """The groups with a layer whose learned shapes hold for no other batch."""
        found = {}
        for group in self.groups if self.model.learned else ():
            size = self.batches[group].size or 0
            others = (self.settings({group: each}) for each in (size // 2, 2 * size) if each)
            if layer := next(filter(None, map(self.uncounted, others)), None):
                found[group] = layer
        return found

    def uncounted(self, settings: Settings) -> Layer | None:
        """The first layer whose tops Caffe has shown, but not for these settings.

        It and all that follows would count as nothing there, and so seem to fit.
        """
        if self.model.learned and settings not in self._uncounted:
            with suppress(NetError):
                lost = (
                    now.layer
                    for old, new in zip(self.graphs, build_nets(self.on_one_card(settings)))
                    for was, now in zip(old.rules, new.rules)
                    if any(one.known > other.known for one, other in zip(was.top, now.top))
                )
                self._uncounted[settings] = next(lost, None)
        return self._uncounted.get(settings)

    def with_plain(self, settings: Settings, names: Sequence[str]) -> Settings:
        """These settings, with `engine: CAFFE` in just these layers."""
        convolutions = sum(self.cudnn_users[name].rank > 0 for name in names)
        return replace(settings, plain_convolutions=convolutions, plain_layers=tuple(names))

    def no_batch(self, net: int) -> EditError:
        graph = self.graphs[net]
        why = [
            notice.message
            for rule in graph.data_rules
            for notice in rule.warnings
            if notice.code == "batch_elsewhere"
        ]
        place = graph.data_rules[0].layer if graph.data_rules else graph.net.definition
        return EditError(why[0] if why else refusals.NO_BATCH, place.location)

    def samples(self, net: int) -> int:
        """What the net's batch must divide: one card's part of an update, or the samples scored."""
        if net == 0:
            return self.effective // self.sharing.batches_after
        cards = Fraction(self.sharing.before, self.sharing.after) if self.sharing.listed else 1
        return (self.batches[net].size or 1) * ceil(self.current.test_iters[net - 1] * cards)

    def allowed_batches(self, group: int) -> Sequence[int]:
        """The batches, rising, that keep the group's effective batch and samples scored."""
        current = self.batches[group].size
        if current is None:
            return []
        if not self.trains:
            return range(1, current + 1)
        is_divided = self.sharing.divides and (group == 0 or self.sharing.divides_tests)
        step = self.sharing.after if is_divided else 1  # NVCaffe rounds any other batch up.
        return [
            size
            for size in divisors(self.samples(group))
            if (size % step == 0 or size == current)
            and all(
                self.samples(net) % self._in_proportion(net, group, size) == 0
                for net in self.groups[group]
            )
        ]

    def settings(self, batches: Mapping[int, int]) -> Settings:
        """The current settings with these groups' batches, and the counts that go with them."""
        sizes = list(self.current.batch_sizes)
        for group, size in batches.items():
            for net in self.groups[group]:
                sizes[net] = size if net == group else int(self._in_proportion(net, group, size))
        counts = [
            -(-self.samples(net) // (size or 1)) if self.trains else 1
            for net, size in enumerate(sizes)
        ]
        return replace(
            self.current,
            batch_size=sizes[0],
            iter_size=counts[0],
            test_batch_sizes=tuple(sizes[1:]),
            test_iters=tuple(counts[1:]),
        )

    def per_card(self, settings: Settings) -> Settings:
        """The batches that one card runs."""
        if not self.sharing.divides:
            return settings
        first, *tests = (size and -(-size // self.sharing.after) for size in settings.batch_sizes)
        test_sizes = tuple(tests) if self.sharing.divides_tests else settings.test_batch_sizes
        return replace(settings, batch_size=first, test_batch_sizes=test_sizes)

    def only_for(self, nets: Iterable[int], settings: Settings) -> Settings:
        """Without the batches that change no layer of these nets."""
        groups = {self.batches[net].group for net in nets}
        first, *tests = (
            size if batch.group in groups else None
            for batch, size in zip(self.batches, settings.batch_sizes)
        )
        return replace(settings, batch_size=first, test_batch_sizes=tuple(tests))

    def unwritable_groups(self, settings: Settings) -> set[int]:
        """Those whose batch is refused before any net is built."""
        refusing = set()
        for batch, size in zip(self.batches, self.per_card(settings).batch_sizes):
            try:
                batch.edits(size)
            except NetError:
                refusing.add(batch.group)
        return refusing

    def on_one_card(self, settings: Settings) -> Model:
        """A preview of what one card runs. It, or building it, raises NetError if a net breaks."""
        edits = distinct(self._size_edits(self.per_card(settings)))
        return self._with_engines(settings).previewed(edits)

    def edits(self, settings: Settings) -> list[Edit]:
        edits = [*self._size_edits(settings), *self._engine_edits(settings)]
        if self.trains and settings.batch_size:
            edits += self.sensitivity[0].loss_edits(settings.batch_size)
        if self.solver:
            edits += self._solver_edits(self.solver, settings)
        return distinct(edits)

    def _with_engines(self, settings: Settings) -> Model:
        """Engine edits are many, and the same at many batches, so their layers are read once."""
        names = frozenset(settings.plain_layers)
        if names not in self._engine_previews:
            preview = self.model.previewed(distinct(self._engine_edits(settings)))
            _ = preview.nets  # A model hands on only the layers that it has read.
            self._engine_previews[names] = preview
        return self._engine_previews[names]

    def _in_proportion(self, net: int, group: int, size: int) -> Fraction:
        return Fraction(size * (self.batches[net].size or 1), self.batches[group].size or 1)

    def _size_edits(self, settings: Settings) -> Iterator[Edit]:
        for batch, size in zip(self.batches, settings.batch_sizes):
            yield from batch.edits(size)
        if settings.crop_size and settings.crop_size != self.current.crop_size:
            yield from self.crop.edits(settings.crop_size)
        for slot in self.prefetch_slots:
            if settings.prefetch and slot.value > settings.prefetch:
                yield from slot.write(settings.prefetch)

    def _engine_edits(self, settings: Settings) -> Iterator[Edit]:
        for name in settings.plain_layers:
            yield from self.cudnn_users[name].edits

    def _solver_edits(self, solver: Solver, settings: Settings) -> Iterator[Edit]:
        if max((settings.iter_size, *settings.test_iters)) > INT_MAX:
            raise NetError(refusals.COUNTS_TOO_LARGE, solver.location)
        passes = Fraction(settings.iter_size, self.current.iter_size)
        if passes != 1:
            yield from solver.assign("iter_size", settings.iter_size, after="max_iter")
            clip = solver.find("clip_gradients")
            # Caffe clips the passes' sum, before it divides by their number.
            if clip and (clip in solver.placeholders or solver.param.clip_gradients >= 0):
                yield from scaled(solver, clip, passes)
        for net, count in zip(self.model.nets[1:], settings.test_iters):
            yield from solver.replace(net.test_iter, count) if net.test_iter else ()
        yield from self.sharing.edits(solver)


def divisors(number: int) -> list[int]:
    """In rising order. Those above 2³¹ are of no use as a batch, and may be missing."""
    small = [each for each in range(1, min(isqrt(number), 1 << 20) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
