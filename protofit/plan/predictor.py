"""What a recipe needs on a target under other settings, corrected by the test-runs so far."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Callable, FrozenSet, Optional, Sequence, Tuple, TypeVar

from protofit.edit import Editor, Settings
from protofit.errors import NetError
from protofit.machine import Target
from protofit.memory import (
    Builder,
    Estimate,
    NetTally,
    Trained,
    add_up,
    is_priced,
    larger_of,
    tally,
)
from protofit.options import Engine
from protofit.plan.bisecting import last_that
from protofit.plan.corrections import Correction, Run, corrections
from protofit.sizes import MIB, parse_share

if TYPE_CHECKING:
    from protofit.run import Trial

Point = Tuple[int, int]
"""A size, and the memory that it needs."""

# A net's tally depends on the settings that all nets share, and on its own and its group's batch.
_Shared = Tuple[Engine, Optional[int], Optional[int], FrozenSet[str], Optional[Trained]]
_Own = Tuple[int, Optional[int], Optional[int]]

_T = TypeVar("_T")
_MOST_POINTS = 7  # If a line has not found it by then, halving will.
_LOOK_AHEAD = 8
_REPACKING = 8 * MIB  # Other small buffers may pack into a few blocks less.


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Its copies for other runs, budgets and builds share the estimates, so each is made once."""

    editor: Editor
    target: Target
    runs: tuple[Run, ...] = ()
    lessons: tuple[Correction, ...] = ()  # From runs that were made for another predictor.
    _made: dict[tuple[Settings, Engine], Estimate | NetError] = field(default_factory=dict)
    _bounds: dict[tuple[Settings, Engine], int] = field(default_factory=dict)
    _tallies: dict[_Shared, dict[_Own, NetTally | NetError]] = field(default_factory=dict)

    @cached_property
    def before(self) -> Estimate:
        return self.estimate(self.editor.current)

    def after(self, settings: Settings, trial: Trial) -> Predictor:
        return replace(self, runs=(*self.runs, Run(settings, trial, self._load(settings))))

    def in_hindsight(self) -> Predictor:
        """With what the runs taught in their place, so that it holds for other options too."""
        deaths = [run.settings for run in self.runs if not run.trial.survived]

        def explaining_deaths(each: Correction) -> Correction:
            needs = (each.need(self.under(each.engine, it), self._load(it)) for it in deaths)
            lack = max((self.target.room_bytes + 1 - need for need in needs), default=0)
            return each._replace(fixed=each.fixed + max(lack, 0))

        lessons = tuple(map(explaining_deaths, self._corrections)) if self.runs else self.lessons
        return replace(self, runs=(), lessons=lessons)

    def estimate(self, settings: Settings) -> Estimate:
        """Without corrections. Raises NetError for settings that a net does not accept."""
        return larger_of(*(self.under(engine, settings) for engine in self.target.engines))

    def under(self, engine: Engine, settings: Settings) -> Estimate:
        return _unless_refused(self._outcome(engine, settings))

    def accepts(self, settings: Settings) -> bool:
        return isinstance(self._outcome(self._engines[0], settings), Estimate)

    def may_accept(self, settings: Settings) -> bool:
        """As `accepts`, but no net is built unless the first is delicate."""
        if self.editor.may_refuse_a_batch:
            return self.accepts(settings)
        return not self.editor.unwritable_groups(settings)

    def test_tallies(self, settings: Settings) -> dict[int, list[NetTally]]:
        """By the group of test nets. One that refuses its batch is left out."""
        editor, engine = self.editor, self._engines[0]
        groups = editor.groups.keys() - {0} - editor.unwritable_groups(settings)
        nets = [net for group in groups for net in editor.groups[group]]
        found: dict[int, list[NetTally]] = {group: [] for group in groups}
        for net, outcome in zip(nets, self._tally_tests(nets, engine, settings)):
            if not isinstance(outcome, NetError):
                found[editor.batches[net].group].append(outcome)
        return {
            group: each for group, each in found.items() if len(each) == len(editor.groups[group])
        }

    def need(self, settings: Settings) -> int:
        return max(self._need(engine, settings) for engine in self._engines)

    def fits(self, settings: Settings) -> bool:
        return all(self._fits(engine, settings) for engine in self._engines)

    def memory_for(self, need: int) -> int:
        """The least whole number of MiB that leaves `need` after the headroom."""
        sizes, headroom = range(2**40 * MIB, 0, -MIB), self.target.options.headroom
        return last_that(lambda size: size - parse_share(headroom, size) >= need, sizes) or sizes[0]

    def may_grow_without_cudnn(self, settings: Settings, batch: int) -> bool:
        """Whether the buffers alone leave room to go on from these settings to a larger batch.

        It builds no net: the blobs lie on the line from here to the current batch.
        """
        start, end = settings.batch_size or 0, self.editor.current.batch_size or 0
        if self._is_corrected or not start < batch <= end:
            return True

        def buffers(engine: Engine) -> int:
            near, far = (self.under(engine, each) for each in (settings, self.editor.current))
            growth = sum(far.parts[kind] - near.parts[kind] for kind in ("activations", "scratch"))
            return near.buffer_bytes + growth * (batch - start) // (end - start)

        room = self.target.budget_bytes - self.before.overhead_parts.get("context", 0)
        return all(buffers(engine) <= room for engine in self._engines)

    def within_reach(
        self, sizes: Sequence[int], settings_for: Callable[[int], Settings], known: Sequence[Point]
    ) -> Sequence[int]:
        """The rising `sizes`, without those that no engine edits could make fit."""
        if self._is_corrected or self._cudnn_adds_buffers:
            return sizes
        points = list(known)

        def may_fit(size: int) -> bool | None:
            settings = settings_for(size)
            if not self.accepts(settings):
                return None
            points.append((size, self._least_need(settings)))
            return points[-1][1] <= self.target.budget_bytes

        last = last_that(may_fit, sizes, lambda: self._guess(sizes, points))
        return () if last is None else sizes[: bisect_right(sizes, last)]

    def engine_savings(self, settings: Settings) -> dict[str, int]:
        """What `engine: CAFFE` saves in each layer where it saves anything, in the order of use."""
        users, settings = self.editor.cudnn_users, self.editor.with_plain(settings, ())
        saved = _cost_by_layer(self.under("cudnn", settings))
        saved.subtract(_cost_by_layer(self.under("caffe", settings)))
        dearer = max(0, *(round(each.per_handle) for each in self._corrections))
        savings = {name: saved[name] + dearer * user.handles for name, user in users.items()}
        order = sorted(users, key=lambda name: (users[name].rank, -savings[name]))
        return {name: savings[name] for name in order if savings[name] > 0}

    def largest(
        self,
        sizes: Sequence[int],
        settings_for: Callable[[int], Settings | None],
        known: Sequence[Point] = (),
    ) -> int | None:
        """The last of the rising `sizes` whose settings fit. A size may have no settings.

        `known` points need not be exact: they only say where to look first.
        """
        engine, *others = self._engines
        while True:
            size = self._largest(engine, sizes, settings_for, list(known))
            settings = None if size is None else settings_for(size)
            refusing = [each for each in others if settings and not self._fits(each, settings)]
            if size is None or not refusing:
                return size
            engine, others = refusing[0], [engine]
            sizes, known = sizes[: bisect_left(sizes, size)], ()

    def largest_known(self) -> int:
        """The largest batch that has been seen to fit with no change but the batches. Or 0."""
        known = self._known_fit(self._engines[0], self.editor.current)
        return (known and known.batch_size) or 0

    @cached_property
    def _corrections(self) -> list[Correction]:
        if not self.lessons:
            return corrections(self.runs, self.target, self.under)
        engines = self.target.engines
        own = [each for each in self.lessons if each.engine in engines]
        return own or [each._replace(engine=engines[0]) for each in self.lessons]

    @property
    def _is_corrected(self) -> bool:
        return bool(self.runs or self.lessons)

    @cached_property
    def _engines(self) -> list[Engine]:
        """The builds that it may be. The one that needs more goes first, and so does most work."""
        engines = {correction.engine for correction in self._corrections}
        return sorted(engines, key=lambda engine: engine != self.before.engine)

    def _outcome(self, engine: Engine, settings: Settings) -> Estimate | NetError:
        # The counts in the solver take no memory, and only cuDNN can be turned off.
        plain = settings.plain_layers if engine == "cudnn" else ()
        key = replace(
            settings, iter_size=1, test_iters=(), plain_convolutions=0, plain_layers=plain
        )
        if (key, engine) not in self._made:
            try:
                self._made[key, engine] = self._add_up(engine, key)
            except NetError as error:
                self._made[key, engine] = error.with_traceback(None)  # That would hold the nets.
        return self._made[key, engine]

    def _add_up(self, engine: Engine, settings: Settings) -> Estimate:
        tests = self._tally_tests(range(1, len(settings.batch_sizes)), engine, settings)
        return self._sum([self._tally_first(engine, settings), *map(_unless_refused, tests)])

    def _sum(self, nets: Sequence[NetTally]) -> Estimate:
        target = self.target
        found = add_up(self.editor.model, nets, target.device, target.overhead, target.profile)
        return found.in_one_memory() if target.shares_host_memory else found

    def _tally_first(self, engine: Engine, settings: Settings) -> NetTally:
        return _unless_refused(*self._tally([0], engine, settings, None))

    def _tally_tests(
        self, nets: Sequence[int], engine: Engine, settings: Settings
    ) -> list[NetTally | NetError]:
        return self._tally(nets, engine, settings, self._tally_first(engine, settings).trained)

    def _tally(
        self, nets: Sequence[int], engine: Engine, settings: Settings, beside: Trained | None
    ) -> list[NetTally | NetError]:
        """Only the nets that are new at these settings are built, all from one preview."""
        editor, target, sizes = self.editor, self.target, settings.batch_sizes
        plain = frozenset(settings.plain_layers)
        kept = self._tallies.setdefault(
            (engine, settings.crop_size, settings.prefetch, plain, beside), {}
        )
        keys = {net: (net, sizes[net], sizes[editor.batches[net].group]) for net in nets}
        if new := [net for net in nets if keys[net] not in kept]:
            model = editor.on_one_card(editor.only_for(new, settings))
            builder, hints = Builder(model, engine == "cudnn"), beside.clues if beside else ()
            unchanged = replace(editor.current, iter_size=1, test_iters=())
            is_built = model is editor.model and (engine, settings) == ("caffe", unchanged)
            prices = target.profile if is_priced(target.device, target.overhead) else None
            for net in new:
                try:
                    graph = editor.graphs[net] if is_built else builder.build(net, hints)
                    kept[keys[net]] = tally(model, graph, prices, beside)
                except NetError as error:
                    kept[keys[net]] = error.with_traceback(None)
        return [kept[keys[net]] for net in nets]

    def _largest(
        self,
        engine: Engine,
        sizes: Sequence[int],
        settings_for: Callable[[int], Settings | None],
        points: list[Point],
    ) -> int | None:
        def fits(size: int) -> bool | None:
            settings = settings_for(size)
            least = self._lower_bound(engine, settings) if settings else 0
            if least - _REPACKING > self.target.budget_bytes:
                points.append((size, least))
                return False
            if settings is None or not self.accepts(settings):
                return None
            points.append((size, self._need(engine, settings)))
            return self._fits(engine, settings)

        best = last_that(fits, sizes, lambda: self._guess(sizes, points))
        above = sizes[0 if best is None else bisect_right(sizes, best) :]
        for size in above[:_LOOK_AHEAD]:
            if not self._may_shed_workspace(engine, settings_for, size):
                break
            best = size if fits(size) else best
        if len(above) > _LOOK_AHEAD and best == above[_LOOK_AHEAD - 1]:  # More may fit after it.
            return self._largest(engine, above[_LOOK_AHEAD:], settings_for, []) or best
        return best

    def _guess(self, sizes: Sequence[int], points: Sequence[Point]) -> int | None:
        """Memory is close to a straight line, so the last two points show where to look."""
        if not 2 <= len(points) <= _MOST_POINTS or points[-1][1] == points[-2][1]:
            return None
        (far, far_need), (near, near_need) = points[-2:]
        spare = self.target.budget_bytes - near_need
        return bisect_right(sizes, near + spare * (far - near) // (far_need - near_need)) - 1

    def _lower_bound(self, engine: Engine, settings: Settings) -> int:
        """What a batch between two known ones needs at least, without building the first net."""
        editor, known = self.editor, self._known_fit(engine, settings)
        if known is None or self._sheds_workspace(engine):
            return 0
        low, batch, high = (
            editor.per_card(each).batch_size or 0 for each in (known, settings, editor.current)
        )
        if not low < batch < high or editor.may_refuse_a_batch:
            return 0
        if (settings, engine) in self._bounds:
            return self._bounds[settings, engine]
        near, far = (self._tally_first(engine, each) for each in (known, editor.current))
        own_group = set(editor.groups[0])
        others = [net for net in range(len(editor.graphs)) if net not in own_group]
        try:
            tests = list(map(_unless_refused, self._tally(others, engine, settings, near.trained)))
        except NetError:
            return 0
        bound = self._sum([near.grown(far, low, batch, high), *tests]).total_bytes
        return self._bounds.setdefault((settings, engine), bound)

    def _known_fit(self, engine: Engine, like: Settings) -> Settings | None:
        """Of the settings estimated so far that change only batches, the largest that fit.

        None if `like` changes more than batches, or once a test-run has corrected the estimates.
        """

        def changes_only_batches(it: Settings) -> bool:
            return it.crop_size == self.editor.current.crop_size and not (
                it.prefetch or it.plain_layers
            )

        if self._is_corrected or not changes_only_batches(like):
            return None
        fitting = (
            settings
            for (settings, its_engine), made in self._made.items()
            if its_engine == engine and changes_only_batches(settings) and settings.batch_size
            if isinstance(made, Estimate) and made.total_bytes <= self.target.budget_bytes
        )
        return max(fitting, key=lambda settings: settings.batch_size or 0, default=None)

    def _sheds_workspace(self, engine: Engine) -> bool:
        """A workspace that outgrows the cap is not taken, so a larger size can need less."""
        profile = self.target.profile
        return (engine, profile.workspace, profile.algorithm) == ("cudnn", "capped", "copies")

    def _least_need(self, settings: Settings) -> int:
        """No engine edits go under this: the context, and the blocks that hold the buffers."""
        profile = self.target.profile
        bare = self.under("cudnn", settings).under(replace(profile, workspace="shared"))
        return profile.context + bare.buffer_bytes + bare.overhead_parts["rounding"] - _REPACKING

    @cached_property
    def _cudnn_adds_buffers(self) -> bool:
        """In some layers it does, and there an engine edit saves more than what cuDNN holds."""
        own, plain = (
            self.under(engine, self.editor.current).layer_sizes() for engine in ("cudnn", "caffe")
        )
        return bool(own - plain)

    def _may_shed_workspace(
        self, engine: Engine, settings_for: Callable[[int], Settings | None], size: int
    ) -> bool:
        if not self._sheds_workspace(engine):
            return False
        settings = settings_for(size)
        if settings is None or settings.plain_layers or not self.accepts(settings):
            return False
        workspace = self.under(engine, settings).overhead_parts.get("workspace", 0)
        return self._need(engine, settings) - workspace <= self.target.budget_bytes

    def _fits(self, engine: Engine, settings: Settings) -> bool:
        failed = (run.settings for run in self.runs if run.trial.outcome != "fits")
        if any(_no_smaller(settings, other) for other in failed):
            return False
        too_large = self.under(engine, settings).blob_too_large
        return not too_large and self._need(engine, settings) <= self.target.budget_bytes

    def _need(self, engine: Engine, settings: Settings) -> int:
        for run in self.runs:
            if run.peak and run.settings == settings:
                return run.peak
        estimate, load = self.under(engine, settings), self._load(settings)
        return max(each.need(estimate, load) for each in self._corrections if each.engine == engine)

    def _load(self, settings: Settings) -> int:
        nets = zip(settings.batch_sizes, self.editor.graphs)
        samples = sum(
            size or 1 for size, graph in nets if self.before.complete or not graph.complete
        )
        return samples * (settings.crop_size or 1) ** 2


def _unless_refused(outcome: _T | NetError) -> _T:
    if isinstance(outcome, NetError):
        raise outcome
    return outcome


def _cost_by_layer(estimate: Estimate) -> Counter[str]:
    costs: Counter[str] = Counter()
    for layer in (layer for net in estimate.nets for layer in net.layers):
        costs[layer.name] += layer.buffer_bytes + layer.overhead_bytes
    return costs


def _no_smaller(one: Settings, other: Settings) -> bool:
    def amounts(settings: Settings) -> list[float]:
        sizes = (size or 0 for size in (*settings.batch_sizes, settings.crop_size))
        return [*sizes, settings.prefetch or float("inf")]

    keeps_the_handles = set(one.plain_layers) <= set(other.plain_layers)
    return keeps_the_handles and all(
        mine >= theirs for mine, theirs in zip(amounts(one), amounts(other))
    )
