"""A model seen as settings: which are allowed, and the linked edits that each of them takes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import ceil, isqrt
from pathlib import Path
from typing import Hashable, Iterator, Mapping, Sequence

from protofit.edit.asked import make_asked_edits
from protofit.edit.batches import Sharing, find_batches, linked_groups
from protofit.edit.crop import Cropping
from protofit.edit.savings import SAVINGS, Saving, Step
from protofit.edit.savings.engine import OffCudnn
from protofit.edit.savings.prefetch import Prefetch
from protofit.edit.sensitivity import Sensitivity, scaled
from protofit.errors import EditError, NetError
from protofit.layers import INT_MAX
from protofit.memory import Graph, build_net, build_nets, lacks_loss
from protofit.model import Layer, Model, Solver
from protofit.options import Options
from protofit.text import Edit, distinct


@dataclass(frozen=True)
class Settings:
    """A batch or crop is None where the files do not hold it. There is one entry for each test net.

    Without a solver, `iter_size` and `test_iters` are the factors to multiply its values by.
    `savings` are those that `fit` took unasked.
    """

    batch_size: int | None
    iter_size: int
    test_batch_sizes: tuple[int | None, ...]
    test_iters: tuple[int, ...]
    crop_size: int | None
    savings: tuple[Step, ...] = ()

    @property
    def batch_sizes(self) -> tuple[int | None, ...]:
        """One for each net, the training net first."""
        return (self.batch_size, *self.test_batch_sizes)

    @property
    def prefetch(self) -> int | None:
        """The most batches that a data layer now keeps, if that was lowered."""
        return Prefetch.batches(self.savings)

    @property
    def plain_layers(self) -> tuple[str, ...]:
        """The layers that get `engine: CAFFE`."""
        return tuple(step.layer for step in self.savings if step.saving == OffCudnn.name)

    @property
    def as_built(self) -> Settings:
        """Without the `plain_layers`, since a net's count has each layer on both engines."""
        return replace(self, savings=tuple(it for it in self.savings if it.saving != OffCudnn.name))

    def named_batches(self) -> str:
        return " / ".join(str(size or "?") for size in self.batch_sizes)


class Editor:
    """Nets are known by their index in `model.nets`.

    Nets that share a layer holding the batch form a group, which goes by its first net's index and
    batch. Group 0 is the training net's.
    """

    def __init__(self, model: Model, options: Options | None = None) -> None:
        options = options or Options()
        self._options = options
        self.asked = make_asked_edits(model, options)
        self.model = model = self.asked.model
        self.trains = model.mode == "train"
        self.solver = model.solver if self.trains else None
        self.sharing = Sharing.of(model, options.gpu, options.trained_on)
        self.graphs = build_nets(model)
        self.batches = find_batches(model, self.graphs)
        self.groups = linked_groups(self.batches)
        learns = self.trains and not lacks_loss(model)
        self.sensitivity = [
            Sensitivity(batch, learns and index == 0) for index, batch in enumerate(self.batches)
        ]
        self.crop = Cropping(model, self.graphs, self.asked.proportions, self.asked.as_written)
        self.savings = {kind.name: kind(model, options, self.graphs) for kind in SAVINGS}
        self.current = Settings(
            batch_size=self.batches[0].size,
            iter_size=self.solver.iter_size if self.solver else 1,
            test_batch_sizes=tuple(batch.size for batch in self.batches[1:]),
            test_iters=tuple(
                self.solver.count(net.test_iter) if self.solver else 1 for net in model.nets[1:]
            ),
            crop_size=self.crop.size or None,
        )
        self._built = {self._key(net, self.current): it for net, it in enumerate(self.graphs)}
        self.current_effective = (
            (self.current.batch_size or 1) * self.current.iter_size * self.sharing.batches_before
        )
        self.effective = options.effective_batch or self.current_effective
        if options.effective_batch and self.current.batch_size is None:
            raise self.no_batch(0)
        if self.effective % self.sharing.batches_after:
            raise EditError(
                f"an effective batch of {self.effective} cannot be shared equally by "
                f"{self.sharing.after} cards; choose another with --effective-batch"
            )

    def serves(self, options: Options) -> bool:
        """Whether these options ask for the same edits as its own, and only steer the search."""
        own = self._options
        return own == replace(
            options,
            headroom=own.headroom,
            overhead=own.overhead,
            engine=own.engine,
            profile=own.profile,
            min_batch=own.min_batch,
            min_crop=options.min_crop if self.asked.original.data_shapes else own.min_crop,
            prefer=own.prefer,
            grow=own.grow,
            squeeze=own.squeeze,
        )

    @property
    def is_fed_by_script(self) -> bool:
        return all(rule.fed_by_script for rule in self.graphs[0].data_rules)

    @property
    def trains_on_what_a_script_gives(self) -> bool:
        """Beside other data, only images and labels count: an unfilled target holds zeros."""
        graph, slots = self.graphs[0], self.batches[0].slots
        fed = (rule.layer for rule in graph.data_rules if rule.fed_by_script)
        needed = {
            name
            for rule in graph.rules
            for place, name in enumerate(rule.layer.bottoms)
            if place == 0 or (rule.is_loss and place == rule.label_bottom)
        }
        gives_samples = any(layer in slots and needed.intersection(layer.tops) for layer in fed)
        return self.sensitivity[0].trains and (self.is_fed_by_script or gives_samples)

    @cached_property
    def places(self) -> dict[int, Hashable]:
        """Where each group's batch is written, by which another solver's editor knows it too."""
        holders = ((group, next(iter(self.batches[group].slots), None)) for group in self.groups)
        return {
            group: (Path(layer.location.file).resolve(), layer.location.line)
            for group, layer in holders
            if layer
        }

    @cached_property
    def may_mix_sizes(self) -> bool:
        """Whether a larger batch could hold images of several sizes, at which Caffe stops."""
        return any(rule.mixes_sizes() is not False for rule in self.graphs[0].data_rules)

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
        with suppress(NetError):
            for net, old in enumerate(self.graphs if self.model.learned else ()):
                for was, now in zip(old.rules, self.graph(net, self.per_card(settings)).rules):
                    if any(one.known > other.known for one, other in zip(was.top, now.top)):
                        return now.layer
        return None

    def by_saving(self, steps: Sequence[Step]) -> list[tuple[Saving, list[Step]]]:
        names = dict.fromkeys(step.saving for step in steps)
        return [(self.savings[it], [step for step in steps if step.saving == it]) for it in names]

    def no_batch(self, net: int) -> EditError:
        graph = self.graphs[net]
        why = [rule.batch_elsewhere for rule in graph.data_rules if rule.batch_elsewhere]
        place = graph.data_rules[0].layer if graph.data_rules else graph.net.definition
        return EditError(
            why[0] if why else "this net has no batch that could be changed", place.location
        )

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

    def previewed(self, settings: Settings) -> Model:
        """It, or building it, raises NetError if a net breaks."""
        return self.model.previewed(distinct(self._net_edits(settings)))

    def graph(self, net: int, settings: Settings) -> Graph:
        """Of the preview. It is built once, whatever the batches of the nets in other groups."""
        key = self._key(net, settings)
        if key not in self._built:
            first = self.graph(0, settings) if net else None
            self._built[key] = build_net(self.previewed(settings), net, first)
        return self._built[key]

    def edits(self, settings: Settings) -> list[Edit]:
        edits = list(self._net_edits(settings))
        if self.trains and settings.batch_size:
            edits += self.sensitivity[0].loss_edits(settings.batch_size)
        if self.trains:
            passes = Fraction(settings.iter_size, self.current.iter_size)
            edits += self.sensitivity[0].pass_edits(passes)
        if self.solver:
            edits += self._solver_edits(self.solver, settings)
        return distinct(edits)

    def _key(self, net: int, settings: Settings) -> Hashable:
        batches = settings.batch_sizes[net], settings.batch_sizes[self.batches[net].group]
        return net, batches, settings.crop_size, frozenset(settings.savings)

    def _in_proportion(self, net: int, group: int, size: int) -> Fraction:
        return Fraction(size * (self.batches[net].size or 1), self.batches[group].size or 1)

    def _net_edits(self, settings: Settings) -> Iterator[Edit]:
        for batch, size in zip(self.batches, settings.batch_sizes):
            yield from batch.edits(size)
        if settings.crop_size and settings.crop_size != self.current.crop_size:
            yield from self.crop.edits(settings.crop_size)
        for saving, steps in self.by_saving(settings.savings):
            yield from saving.edits(steps)

    def _solver_edits(self, solver: Solver, settings: Settings) -> Iterator[Edit]:
        if max((settings.iter_size, *settings.test_iters)) > INT_MAX:
            raise NetError(f"iter_size and test_iter cannot pass {INT_MAX:,}", solver.location)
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
