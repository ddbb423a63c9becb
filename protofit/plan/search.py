"""Chooses the mildest settings that fit. Memory grows with each size, so every step bisects."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import isfinite, isqrt
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

from protofit.edit import Editor, Settings, Step
from protofit.edit.sensitivity import STEADY_STATISTICS
from protofit.options import Options
from protofit.plan.choices import Caps, Choices
from protofit.plan.predictor import Predictor

_T = TypeVar("_T")

_MOST_CUTS = 6  # If a line has not found it by then, halving will.
_NEAR_CROPS = 33  # As far as the usual largest stride.
_LOOK_AHEAD = 8
_WORTH_SAVINGS, _WORTH_THEM_UNDER_BATCH_NORM = 4, 2  # Times the batch.


class Pick(NamedTuple):
    """A training batch and a crop. Each is 0 where the files hold none."""

    batch: int
    crop: int


@dataclass(frozen=True, eq=False, repr=False)
class Search:
    """The settings that it tries have the `steps`. None stands for all that save memory there.

    `kept_tests` has the least batch for each group of test nets whose scores depend on it.
    """

    predictor: Predictor
    choices: Choices
    steps: tuple[Step, ...] | None = ()
    kept_tests: Mapping[int, int] = field(default_factory=dict)
    peers: tuple[Predictor, ...] = ()  # Those of the other solvers of the net.

    @classmethod
    def together(cls, predictors: Sequence[Predictor], caps: Caps) -> list[Search]:
        """One for each solver."""
        searches = []
        for own in predictors:
            peers = tuple(each for each in predictors if each is not own)
            choices = Choices(own.editor, own.target, caps, [each.editor for each in peers])
            searches.append(cls(own, choices, peers=peers))
        return searches

    @property
    def editor(self) -> Editor:
        return self.predictor.editor

    @property
    def options(self) -> Options:
        return self.predictor.target.options

    def with_options(self, options: Options) -> list[Search]:
        """The searches that `fit` would make with these options. Its own is the first."""
        predictors = [each.with_options(options) for each in (self.predictor, *self.peers)]
        return self.together(predictors, self.choices.caps)

    def choose(self) -> Settings | None:
        if self.may_stay():
            return self.editor.settings({})
        search, pick = self.best()
        if pick is None:
            return None
        steps = () if search.steps == () else search.thinned(search._at(pick)).savings
        if self.options.squeeze:  # The test batches gain only by what cannot slow the net down.
            steps = tuple(it for it in self.free_steps if it in steps or it.rank < 0)
        search = replace(search, steps=steps)
        settings = search._at(pick, search._largest_tests(pick, self.choices.test_batches))
        return search.thinned(settings) if self.options.squeeze else settings

    def may_stay(self) -> bool:
        settings = self.editor.settings({})
        return (
            not (self.options.grow or self.options.max_batch or self.options.max_crop)
            and (settings.batch_size or 0) in self.choices.batches
            and all((it or 0) <= self.choices.caps.test_batch for it in settings.test_batch_sizes)
            and self.predictor.fits(settings)
        )

    def best(self) -> tuple[Search, Pick | None]:
        """The best batch and crop, and the search whose savings they need."""
        if not self.choices.exist:
            return self, None
        search, pick = self, self._best_pick()
        if self.options.squeeze is not False and (better := self._gain_by_savings(pick)):
            search, pick = replace(self, steps=None), better
        return search._keeping_scores(pick) if pick else (search, None)

    def smallest(self, lean: bool = True) -> Settings | None:
        """The allowed settings that need least, whether they fit or not."""
        return min(self._least(0, lean), key=self.predictor.need, default=None)

    def has_room_for(self, batch: int = 0) -> bool:
        """Whether any allowed settings fit that have this batch or more."""
        return any(map(self.predictor.fits, self._least(batch, lean=True)))

    def shrunk(self, settings: Settings, factor: int) -> Settings | None:
        """The allowed settings nearest to 1/`factor` of this batch, with the least test batches."""
        batches = self.choices.batches
        count = max(bisect_right(batches, (settings.batch_size or 0) // factor), 1)
        search = replace(self, steps=settings.savings)
        return search._first_accepted(batches[:count][::-1], settings.crop_size or 0)

    def nearest_allowed(self) -> Settings | None:
        """In inference, where the options rule out the file's batch or size: the nearest."""
        if not ((self.options.max_batch or self.options.max_crop) and self.choices.exist):
            return None
        return self._first_accepted([self._home.batch], self._home.crop)

    def has_all_it_may(self, settings: Settings) -> bool:
        """Whether more memory would give no larger batch or crop, and spare no saving."""
        most = self.choices.batches[-1], self.choices.crops[-1]
        return (settings.batch_size or 0, settings.crop_size or 0) == most and not settings.savings

    def largest(
        self, sizes: Sequence[int], settings_for: Callable[[int], Settings | None]
    ) -> int | None:
        """The last of the rising `sizes` whose settings fit. A size may have no settings."""

        def spare(size: int) -> float | None:
            settings = settings_for(size)
            return self.predictor.spare(settings) if settings else None

        best = _last_with_room(spare, sizes)
        above = sizes[0 if best is None else bisect_right(sizes, best) :]
        for place, size in enumerate(above[:_LOOK_AHEAD]):
            settings = settings_for(size)
            if not (settings and self._may_shed_workspace(settings)):
                break
            if self.predictor.fits(settings):
                return self.largest(above[place + 1 :], settings_for) or size
        return best

    @cached_property
    def free_steps(self) -> tuple[Step, ...]:
        """Those that `fit` may take unasked."""
        target = self.predictor.target
        savings = () if self.options.squeeze is False else self.editor.savings.values()
        return tuple(step for each in savings for step in each.free_steps(target))

    @property
    def _home(self) -> Pick:
        """What is given up only for lack of memory. Going above it is a bonus."""
        current, batches, crops = self.editor.current, self.choices.batches, self.choices.crops
        batch = batches[max(bisect_right(batches, current.batch_size or 0) - 1, 0)]
        return Pick(batch, min(max(current.crop_size or 0, crops[0]), crops[-1]))

    def _may_shed_workspace(self, settings: Settings) -> bool:
        """A workspace that outgrows cuDNN's cap is not taken, so a larger size can need less."""
        predictor, profile = self.predictor, self.predictor.target.profile
        is_capped = (profile.workspace, profile.algorithm) == ("capped", "copies")
        if settings.savings or not (is_capped and predictor.accepts(settings)):
            return False
        parts = predictor.estimate(settings).overhead_parts
        may_go = parts.get("workspace", 0) + parts.get("rounding", 0)
        return predictor.need(settings) - may_go <= predictor.target.budget_bytes

    # The batch and the crop.

    def _best_pick(self) -> Pick | None:
        batches, crops, home = self.choices.batches, self.choices.crops, self._home
        if self.options.prefer == "crop":
            return self._largest_crop(batches[-1]) or self._largest_batch(crops[0])
        uncropped = self._largest_batch(home.crop)
        if uncropped and home.crop < crops[-1] and uncropped.batch >= home.batch:
            enlarged = self._largest_crop(home.batch)
            return self._largest_batch(enlarged.crop) if enlarged else uncropped
        if uncropped or len(crops) == 1:
            return uncropped
        smallest = self._first_accepted(batches, crops[0])
        return self._largest_crop(smallest.batch_size or 0) if smallest else None

    def _largest_batch(self, crop: int, least: int = 0) -> Pick | None:
        """The largest training batch that fits together with some allowed test batch."""
        sizes = self.choices.batches[bisect_left(self.choices.batches, least) :]
        batch = self.largest(sizes, lambda size: self._at(Pick(size, crop)))
        return None if batch is None else Pick(batch, crop)

    def _largest_crop(self, batch: int) -> Pick | None:
        crops, allows = self.choices.crops, self.choices.crop_range.allows

        def settings_for(area: int) -> Settings | None:
            return self._at(Pick(batch, isqrt(area))) if allows(isqrt(area)) else None

        area = self.largest([size**2 for size in crops], settings_for)
        if area is None:
            return None
        crop = isqrt(area)
        better = (
            size
            for size in crops[: crops.index(crop) + 1][::-1][:_NEAR_CROPS]
            if allows(size)
            and self.editor.crop.keeps_proportions(size)
            and self.predictor.fits(self._at(Pick(batch, size)))
        )
        return Pick(batch, next(better, crop))

    def _least(self, batch: int, lean: bool) -> Iterator[Settings]:
        """The smallest with this batch or more, and if `lean`, the same with its savings."""
        batches = self.choices.batches[bisect_left(self.choices.batches, batch) :]
        if settings := self._first_accepted(batches, self.choices.crops[0]):
            yield settings
            if lean:
                yield replace(settings, savings=tuple(self._gains(settings)))

    def _first_accepted(self, batches: Sequence[int], crop: int) -> Settings | None:
        if not self.choices.exist:
            return None
        candidates = (self._at(Pick(batch, crop)) for batch in batches)
        return next(filter(self.predictor.accepts, candidates), None)

    def _at(self, pick: Pick, tests: Mapping[int, int] | None = None) -> Settings:
        """With these batches for the groups of test nets, or else with their least."""
        batches = dict(self._least_tests(pick) if tests is None else tests)
        if pick.batch:
            batches[0] = pick.batch
        settings = replace(self.editor.settings(batches), crop_size=pick.crop or None)
        steps = tuple(self._gains(settings)) if self.steps is None else self.steps
        return replace(settings, savings=steps)

    # The test batches.

    def _keeping_scores(self, pick: Pick) -> tuple[Search, Pick]:
        """A test batch on which scores depend goes first, where training stays identical."""
        editor, first = self.editor, self.editor.sensitivity[0]
        groups = [
            group
            for group in self.choices.test_batches
            if any(editor.sensitivity[net].scores_depend_on_batch for net in editor.groups[group])
        ]
        smallest = self._first_accepted(self.choices.batches, pick.crop) if groups else None
        if smallest is None:
            return self, pick
        floor = pick if first.is_changed_by_a_split else Pick(smallest.batch_size or 0, pick.crop)
        tests = self._largest_tests(floor, groups)
        search = replace(self, kept_tests={group: tests[group] for group in groups})
        found = search._largest_batch(pick.crop, least=floor.batch)
        return (search, found) if found else (self, pick)

    def _tests_beside(self, group: int, pick: Pick) -> list[int]:
        return self.choices.tests_beside(group, pick.batch, self.kept_tests.get(group, 0))

    def _least_tests(self, pick: Pick) -> dict[int, int]:
        least = {}
        for group in self.choices.test_batches:
            *smaller, largest = self._tests_beside(group, pick)
            least[group] = next((it for it in smaller if self.choices.accepts(group, it)), largest)
        return least

    def _largest_tests(self, pick: Pick, groups: Iterable[int]) -> dict[int, int]:
        """Each of the groups in turn takes the largest batch that still fits."""
        tests = self._least_tests(pick)

        def largest_of(group: int) -> int | None:
            sizes = self._tests_beside(group, pick)
            return self.largest(sizes, lambda size: self._at(pick, {**tests, group: size}))

        for group in groups:
            tests[group] = largest_of(group) or tests[group]
        return tests

    # The savings, each only as far as needed.

    def _gain_by_savings(self, pick: Pick | None) -> Pick | None:
        """What they allow, if that is worth them."""
        lean, options = replace(self, steps=None), self.options
        if pick is None:
            return lean._best_pick() if self.free_steps else None
        factor = _WORTH_SAVINGS
        is_noisy = self.editor.trains and self.editor.sensitivity[0].has_live_statistics
        if is_noisy and pick.batch < STEADY_STATISTICS:
            factor = _WORTH_THEM_UNDER_BATCH_NORM
        batch = max(pick.batch + 1, 0 if options.squeeze else factor * pick.batch)
        most_crop = self.choices.crops[-1] if options.squeeze else self._home.crop
        if pick.crop < most_crop and (options.prefer == "batch" or options.squeeze):
            # A smaller crop changes results, and these savings do not.
            better = lean._best_pick()
            return better if better and (better.batch >= batch or better.crop > pick.crop) else None
        if batch > self.choices.batches[-1] or (options.grow and pick.batch >= self._home.batch):
            return None
        return lean._largest_batch(pick.crop, least=batch) if self.free_steps else None

    def _gains(self, settings: Settings) -> dict[Step, int]:
        """The free steps that save memory, each with how much, in the order in which to take them.

        A step that names no layer counts as saving 1, and so does one that helps only with all.
        """
        predictor, bare = self.predictor, replace(settings, savings=())
        if not (self.free_steps and predictor.accepts(bare)):
            return {}
        with_all = replace(settings, savings=self.free_steps)
        old, new = predictor.costs_by_layer(bare), predictor.costs_by_layer(with_all)
        gains = {it: old[it.layer] - new[it.layer] if it.layer else 1 for it in self.free_steps}
        order = tuple(sorted(gains, key=lambda step: (step.rank, -gains[step])))
        gainful = tuple(step for step in order if gains[step] > 0)
        with_gainful = replace(settings, savings=gainful)
        # What layers share, such as cuDNN's own code, goes only with the last of them.
        is_short = gainful != order and not predictor.fits(with_gainful)
        needs_all = is_short and predictor.need(with_all) < predictor.need(with_gainful)
        return {step: max(gains[step], 1) for step in (order if needs_all else gainful)}

    def thinned(self, settings: Settings) -> Settings:
        """These settings, which fit, without the last of their steps, as far as they still do."""
        gains = self._gains(settings) if settings.savings else {}
        steps = [step for step in gains if step in settings.savings]
        given_up = [0, *accumulate(gains[step] for step in reversed(steps))]

        def without(size: int) -> Settings:
            return replace(settings, savings=tuple(steps[: len(steps) - given_up.index(size)]))

        most = self.largest(given_up, without)
        return settings if most is None else without(most)


def last_that(
    holds: Callable[[_T], bool | None],
    rising: Sequence[_T],
    where_next: Callable[[], int | None] = lambda: None,
) -> _T | None:
    """The last value for which `holds`, which is true up to some point and false from there on.

    `holds` may give None for a value that is out of the question, which says nothing of the others.
    `where_next` may name an index that is better to try than the middle one.
    """
    best = None
    low, high = 0, len(rising) - 1
    middle = high  # Most often, nothing needs to change.
    while low <= high:
        wished = where_next()
        start = middle if wished is None else min(max(wished, low), high)
        tried, verdict = start, holds(rising[start])
        while verdict is None and tried > low:
            tried -= 1
            verdict = holds(rising[tried])
        if verdict:
            best = rising[tried]
        if verdict is False:
            high = tried - 1
        else:
            low = start + 1
        middle = (low + high) // 2
    return best


def _last_with_room(spare: Callable[[int], float | None], rising: Sequence[int]) -> int | None:
    """The last size that leaves memory to `spare`.

    Memory is close to a straight line, so after the two ends it cuts where that line reaches zero.
    """
    points: list[tuple[int, float]] = []

    def has_room(size: int) -> bool | None:
        left = spare(size)
        if left is None:
            return None
        points.append((size, left))
        return left >= 0

    def crossing() -> int | None:
        if len(points) < 2:
            return len(rising) if points else 0
        if len(points) > _MOST_CUTS:
            return None
        (far, far_left), (near, near_left) = points[-2:]
        if far_left == near_left or not isfinite(far_left + near_left):
            return None
        return bisect_right(rising, near + near_left * (far - near) / (near_left - far_left)) - 1

    return last_that(has_room, rising, crossing)
