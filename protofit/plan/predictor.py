"""What a model needs under other settings: a cache of estimates, corrected by the test-runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Callable, Hashable, TypeVar, cast

from protofit.edit import Editor, Settings
from protofit.errors import NetError
from protofit.machine import Target
from protofit.memory import Estimate
from protofit.memory.counting import CountedNet, count_net
from protofit.memory.estimate import larger_of, layer_costs
from protofit.memory.samples import guessed
from protofit.options import Engine, Options
from protofit.plan.corrections import Correction, Run, corrections

if TYPE_CHECKING:
    from protofit.run import Trial

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Its copies for other runs, budgets and builds share the cache: a net is counted once."""

    editor: Editor
    target: Target
    runs: tuple[Run, ...] = ()
    lessons: tuple[Correction, ...] = ()  # From runs that were made for another predictor.
    _cache: dict[Hashable, object] = field(default_factory=dict)

    @cached_property
    def before(self) -> Estimate:
        return self.estimate(self.editor.current)

    def estimate(self, settings: Settings) -> Estimate:
        """At its worst, without corrections. Raises NetError for settings that a net refuses."""
        target = self.target
        builds = (self.under(engine, settings) for engine in target.engines)
        return larger_of(*(each.at_worst(target.profiles) for each in builds))

    def under(self, engine: Engine, settings: Settings) -> Estimate:
        """For one build, under any profile: `at_worst` and `total_under` price it."""

        def add_up() -> Estimate:
            model, plain = self.editor.model, set(settings.plain_layers)
            return self.target.estimate(model, self._nets(settings), engine, plain)

        return self._kept(self._key(engine, settings), add_up)

    def accepts(self, settings: Settings) -> bool:
        try:
            nets = self._nets(settings)
        except NetError:
            return False
        # Where the guesses stop agreeing, much would go uncounted, and so seem to fit.
        return all(net.is_whole for net in nets) or not self.before.guessed

    def need(self, settings: Settings) -> int:
        return max(self._need(engine, settings) for engine in self._engines)

    def spare(self, settings: Settings) -> float | None:
        """What is left of the budget, which is below 0 if they do not fit. None if refused."""
        if not self.accepts(settings):
            return None
        failed = (run.settings for run in self.runs if run.has_failed)
        if any(_no_smaller(settings, other) for other in failed):
            return -inf
        least = inf
        for engine in self._engines:
            least = min(least, self.target.budget_bytes - self._need(engine, settings))
            if least < 0:
                break
            if self.under(engine, settings).blob_too_large:
                return -inf
        return least

    def fits(self, settings: Settings) -> bool:
        spare = self.spare(settings)
        return spare is not None and spare >= 0

    def costs_by_layer(self, settings: Settings) -> dict[str, int]:
        """With cuDNN, if it may be there."""
        dearer = max(0, *(round(each.per_handle) for each in self._corrections))
        given = {each.profile for each in self._corrections if self.target.uses_profile}
        profiles = frozenset(replace(each, handle=each.handle + dearer) for each in given)
        engine, plain = self.target.engines[-1], set(settings.plain_layers)
        layers = (layer for net in self._nets(settings) for layer in net.on(engine, plain))
        key = self._key(engine, settings), profiles
        return self._kept(key, lambda: layer_costs(self.editor.model, list(layers), profiles))

    def with_options(self, options: Options) -> Predictor:
        """It keeps what the runs have taught."""
        target = self.target.with_options(options)
        if self.editor.serves(options):
            return replace(self, target=target)
        return Predictor(Editor(self.editor.asked.original, options), target, lessons=self.lessons)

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

    @cached_property
    def _corrections(self) -> list[Correction]:
        if not self.lessons:
            return corrections(self.runs, self.target, self.under)
        engines = self.target.engines
        own = [each for each in self.lessons if each.engine in engines]
        return own or [each._replace(engine=engines[0]) for each in self.lessons]

    @cached_property
    def _engines(self) -> list[Engine]:
        """The builds that it may be. cuDNN is the likelier to rule settings out, and goes first."""
        return sorted({correction.engine for correction in self._corrections}, reverse=True)

    def _need(self, engine: Engine, settings: Settings) -> int:
        for run in self.runs:
            if run.peak and run.settings == settings:
                return run.peak
        estimate, load = self.under(engine, settings), self._load(settings)
        return max(each.need(estimate, load) for each in self._corrections if each.engine == engine)

    def _load(self, settings: Settings) -> int:
        """How much passes through the nets that cannot be counted, or else through all."""
        complete = [graph.complete for graph in self.editor.graphs]
        nets = zip(settings.batch_sizes, complete)
        samples = sum(size or 1 for size, is_known in nets if all(complete) or not is_known)
        return samples * (settings.crop_size or 1) ** 2

    def _nets(self, settings: Settings) -> list[CountedNet]:
        editor, model = self.editor, self.editor.model
        built = editor.per_card(settings.as_built)

        def counted(net: int, beside: CountedNet | None = None) -> CountedNet:
            graph = editor.graph(net, built)
            return self._kept(graph, lambda: count_net(model, guessed(model, graph), beside))

        first = counted(0)
        return [first, *(counted(net, first) for net in range(1, len(model.nets)))]

    def _key(self, engine: Engine, settings: Settings) -> Hashable:
        steps = frozenset(settings.savings if engine == "cudnn" else settings.as_built.savings)
        return engine, settings.batch_sizes, settings.crop_size, steps, self.target.overhead

    def _kept(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._cache:
            self._cache[key] = make()
        return cast(_T, self._cache[key])


def _no_smaller(one: Settings, other: Settings) -> bool:
    sizes = zip((*one.batch_sizes, one.crop_size), (*other.batch_sizes, other.crop_size))
    saves_no_more = set(one.savings) <= set(other.savings)
    return saves_no_more and all((mine or 0) >= (theirs or 0) for mine, theirs in sizes)
