"""Chooses the mildest settings that fit."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Mapping, NamedTuple, Sequence

from protofit.edit import Editor, Settings
from protofit.edit.editor import divisors
from protofit.edit.sensitivity import STEADY_STATISTICS
from protofit.errors import OptionError
from protofit.layers import INT_MAX
from protofit.options import Prefer
from protofit.plan.bisecting import last_that
from protofit.plan.crop_range import CropRange
from protofit.plan.predictor import Predictor
from protofit.plan.scoring import ScoringSearch
from protofit.wording import misuse

_TEST_BATCH_SHARE = 8
_MOST_PREFETCH_TRIED = 16
_LONG_RUN = 64  # Of refused batches.
_NEAR_CROPS = 33  # As far as the usual largest stride.
_WORTH_ENGINE_EDITS, _WORTH_THEM_UNDER_BATCH_NORM = 4, 2  # Times the batch.


class Caps(NamedTuple):
    """The largest batches to choose, where a real run has shown more than a prediction can."""

    batch: int = INT_MAX
    test_batch: int = INT_MAX


NO_CAPS = Caps()


class Freedom(NamedTuple):
    """What `fit` may change. `squeeze` is None when the user said neither yes nor no."""

    min_batch: int | None = None
    min_crop: int | None = None
    max_batch: int | None = None
    max_crop: int | None = None
    prefer: Prefer = "batch"
    grow: bool = False
    squeeze: bool | None = None
    may_add_iter_size: bool = True
    has_options: bool = True  # Whether the command has `fit`'s, so that a warning may name them.
    any_batch: bool = False  # Even one that changes the effective batch.
    most_batch: int = INT_MAX
    most_test_batch: int = INT_MAX

    def check(self, editor: Editor) -> None:
        """Raise OptionError where these contradict each other, or the model."""
        if editor.trains and (self.max_batch or self.max_crop):
            raise OptionError(misuse.ONLY_IN_INFERENCE)
        batch, crop, most = editor.current.batch_size, editor.current.crop_size, editor.samples(0)
        if batch and not self.max_batch and (self.min_batch or 1) > most:
            raise OptionError(misuse.least_above_the_batch(self.min_batch, most))
        if self.min_crop and crop and not self.max_crop and self.min_crop > crop:
            raise OptionError(misuse.least_above_the_crop(self.min_crop, crop))


class Pick(NamedTuple):
    """A training batch and a crop. Each is 0 where the files hold none."""

    batch: int
    crop: int


@dataclass(frozen=True, eq=False, repr=False)
class Search:
    """Every step can bisect, since memory grows with each batch and with the crop.

    The settings that it tries have `prefetch`, and `engine: CAFFE` in the `plain` layers. None
    stands for every layer in which that saves memory. `kept_tests` has the least batch for each
    group of test nets whose scores depend on it.
    """

    predictor: Predictor
    freedom: Freedom
    prefetch: int | None = None
    plain: tuple[str, ...] | None = ()
    kept_tests: Mapping[int, int] = field(default_factory=dict)

    @property
    def editor(self) -> Editor:
        return self.predictor.editor

    def choose(self) -> Settings | None:
        unchanged = self.editor.settings({})
        if self._may_stay(unchanged) and self.predictor.fits(unchanged):
            return unchanged
        search, pick = self.best()
        if pick is None:
            return None
        if search.plain is None:
            search = search._with_fewest_plain(pick)
        return self._with_most_prefetch(search._with_largest_tests(pick))

    def best(self, least_batch: int = 0) -> tuple[Search, Pick | None]:
        """The best batch and crop, and the search whose savings they need.

        Engines are not edited for the sake of less than `least_batch`.
        """
        if not (self.batches and self._crops and all(self._test_batches.values())):
            return self, None
        search, pick = self._with_savings(least_batch)
        return search._keeping_scores(pick) if pick else (search, None)

    def smallest(self, lean: bool = True) -> Settings | None:
        """The allowed settings that need least, whether they fit or not."""
        searches = [self._squeezed]
        if lean and self.may_edit_engines:
            searches.append(replace(self._squeezed, plain=None))
        found = (each._least_accepted(self._crops[0]) for each in searches)
        return min(filter(None, found), key=self.predictor.need, default=None)

    def shrunk(self, settings: Settings, factor: int) -> Settings | None:
        """The allowed settings nearest to 1/`factor` of this batch, with the least test batches."""
        count = max(bisect_right(self.batches, (settings.batch_size or 0) // factor), 1)
        search = replace(self._squeezed, plain=settings.plain_layers)
        batches = self.worth_trying(self.batches[:count])[::-1]
        return search._first_accepted(batches, settings.crop_size or 0)

    def freer(self, **freedom: Any) -> Search:
        return replace(self, freedom=self.freedom._replace(**freedom))

    @cached_property
    def crop_range(self) -> CropRange:
        return CropRange(self.editor, self.freedom.min_crop, self.freedom.max_crop)

    def nearest_allowed(self) -> Settings | None:
        """In inference, where the options rule out the file's batch or size: the nearest."""
        is_bounded = self.freedom.max_batch or self.freedom.max_crop
        if not (is_bounded and self.batches):
            return None
        settings = self._with_least_tests(self._home)
        return settings if self.predictor.accepts(settings) else None

    @property
    def may_edit_engines(self) -> bool:
        target = self.predictor.target
        return (
            self.freedom.squeeze is not False
            and target.uses_profile
            and "cudnn" in target.engines
            and self.predictor.under("cudnn", self.editor.current).cudnn_handles > 0
        )

    # What there is to choose from, in rising order.

    @cached_property
    def batches(self) -> Sequence[int]:
        editor, freedom, current = self.editor, self.freedom, self.editor.current.batch_size
        if current is None:
            return [0] if freedom.most_batch == INT_MAX else []
        allowed, least = editor.allowed_batches(0), freedom.min_batch or 1
        if self._is_fixed(0):
            return [current] if current in allowed and current <= freedom.most_batch else []
        if editor.trains:
            least = freedom.min_batch or min(editor.sensitivity[0].least_batch, editor.samples(0))
            if not freedom.may_add_iter_size:
                allowed = [size for size in allowed if size == editor.samples(0)]
        if freedom.max_batch or freedom.any_batch:
            allowed = range(1, (freedom.max_batch or current) + 1)
        may_rise = (freedom.grow or freedom.max_batch) and not editor.may_mix_sizes
        most = min(freedom.most_batch, INT_MAX if may_rise else current)
        least = least if freedom.max_batch else min(least, current)
        return allowed[bisect_left(allowed, least) : bisect_right(allowed, most)]

    def worth_trying(self, batches: Sequence[int]) -> Sequence[int]:
        """These rising batches, without the long runs of them that the net refuses."""
        if not isinstance(batches, range) or len(batches) <= _LONG_RUN:
            return batches
        if step := self._batch_step:
            return batches[-batches[0] % step :: step]
        return [size for size in [self.editor.current.batch_size or 0] if size in batches]

    @cached_property
    def _batch_step(self) -> int | None:
        """A net that takes no batch near the current one takes whole parts of it, or no other."""
        current = self.editor.current.batch_size or 0

        def may_move_by(step: int) -> bool:
            sizes = (size for size in (current - step, current + step) if size > 0)
            return any(self.predictor.may_accept(self.editor.settings({0: it})) for it in sizes)

        if any(map(may_move_by, range(1, _LONG_RUN + 1))):
            return 1
        return next(filter(may_move_by, divisors(current)), None)

    @cached_property
    def _test_batches(self) -> dict[int, list[int]]:
        """By the group of test nets, for those that have a batch."""
        found = {}
        for group in list(self.editor.groups)[1:]:
            if current := self.editor.batches[group].size:
                allowed = [] if self._is_fixed(group) else self.editor.allowed_batches(group)
                sizes = [*(size for size in allowed if size < current), current]
                found[group] = [size for size in sizes if size <= self.freedom.most_test_batch]
        return found

    @property
    def _crops(self) -> range:
        return self.crop_range.sizes

    @property
    def _home(self) -> Pick:
        """What is given up only for lack of memory. Going above it is a bonus."""
        current, crops = self.editor.current, self._crops
        batch = self.batches[max(bisect_right(self.batches, current.batch_size or 0) - 1, 0)]
        return Pick(batch, min(max(current.crop_size or 0, crops[0]), crops[-1]))

    def _tests_beside(self, group: int, batch: int) -> list[int]:
        """None so small that the tests would crawl."""
        *smaller, largest = self._test_batches[group]
        least = max(batch / _TEST_BATCH_SHARE, self.kept_tests.get(group, 0))
        return [*(size for size in smaller if size >= least), largest]

    def _is_fixed(self, group: int) -> bool:
        editor = self.editor
        is_bound = any(editor.sensitivity[net].fixed_by for net in editor.groups[group])
        return is_bound or group in editor.known_at_one_batch

    def _may_stay(self, settings: Settings) -> bool:
        return (
            not (self.freedom.grow or self.freedom.max_batch or self.freedom.max_crop)
            and (settings.batch_size or 0) in self.batches
            and max(filter(None, settings.test_batch_sizes), default=0)
            <= self.freedom.most_test_batch
        )

    # The batch and the crop.

    def _best_pick(self) -> Pick | None:
        if self.freedom.prefer == "crop":
            cropped = self._largest_crop(self.batches[-1])
            return cropped or self._largest_batch(self._crops[0])
        home = self._home
        uncropped = self._largest_batch(home.crop)
        if uncropped and home.crop < self._crops[-1] and uncropped.batch >= home.batch:
            enlarged = self._largest_crop(home.batch)
            return self._largest_batch(enlarged.crop) if enlarged else uncropped
        if uncropped or len(self._crops) == 1:
            return uncropped
        smallest = self._least_accepted(self._crops[0])
        return self._largest_crop(smallest.batch_size or 0) if smallest else None

    def _largest_batch(self, crop: int, least: int = 0) -> Pick | None:
        """The largest training batch that fits together with some allowed test batch."""
        before = self.predictor.before
        fixed = sum(before.parts[kind] for kind in ("weights", "gradients", "history"))
        known = [
            (0, fixed + before.overhead_bytes),
            (self.editor.current.batch_size or 0, before.total_bytes),
        ]
        seen = Pick(self.predictor.largest_known(), crop)  # In an earlier search.
        is_uncropped = crop == (self.editor.current.crop_size or 0)
        is_alike = is_uncropped and self.plain == () and self.prefetch is None
        if is_alike and seen.batch > least and seen.batch in self.batches:
            scoring = self._scoring(seen)
            least = seen.batch if scoring.fits(scoring.least()) else least
        sizes = self.worth_trying(self.batches[bisect_left(self.batches, least) :])
        if self.plain is None:  # Each try takes three builds, so a bound goes first.
            whole = replace(self, plain=())
            reach = self.predictor.within_reach(
                sizes, lambda size: whole._with_least_tests(Pick(size, crop)), known
            )
            if len(reach) < len(sizes):
                sizes, known = reach, []  # The last of them is the best guess.
        batch = self.predictor.largest(
            sizes, lambda size: self._with_least_tests(Pick(size, crop)), known
        )
        return None if batch is None else Pick(batch, crop)

    def _largest_crop(self, batch: int) -> Pick | None:
        def settings_for(crop: int) -> Settings | None:
            return (
                self._with_least_tests(Pick(batch, crop)) if self.crop_range.allows(crop) else None
            )

        crop = self.predictor.largest(self._crops, settings_for)
        if crop is None:
            return None
        near = self._crops[: self._crops.index(crop) + 1][::-1][:_NEAR_CROPS]
        better = (
            size
            for size in near
            if self.crop_range.allows(size)
            and self.editor.crop.keeps_proportions(size)
            and self.predictor.fits(self._with_least_tests(Pick(batch, size)))
        )
        return Pick(batch, next(better, crop))

    def _least_accepted(self, crop: int) -> Settings | None:
        return self._first_accepted(self.worth_trying(self.batches), crop)

    def _first_accepted(self, batches: Sequence[int], crop: int) -> Settings | None:
        if not all(self._test_batches.values()):
            return None
        candidates = (self._with_least_tests(Pick(batch, crop)) for batch in batches)
        return next(filter(self.predictor.accepts, candidates), None)

    # The test batches.

    def _keeping_scores(self, pick: Pick) -> tuple[Search, Pick]:
        """A test batch on which scores depend goes first, unless training would pay for that."""
        editor, first = self.editor, self.editor.sensitivity[0]
        groups = [
            group
            for group in self._test_batches
            if any(editor.sensitivity[net].scores_depend_on_batch for net in editor.groups[group])
        ]
        is_whole = pick.batch == editor.current.batch_size
        keeps_batch = first.has_live_statistics or (is_whole and first.is_changed_by_a_split)
        smallest = self._least_accepted(pick.crop) if groups else None
        if smallest is None:
            return self, pick
        floor = pick if keeps_batch else Pick(smallest.batch_size or 0, pick.crop)
        tests = self._scoring(floor).largest(groups)
        search = replace(self, kept_tests={group: tests[group] for group in groups})
        found = search._largest_batch(pick.crop, least=floor.batch)
        return (search, found) if found else (self, pick)

    def _with_least_tests(self, pick: Pick) -> Settings:
        return self._settings(pick, self._scoring(pick).least())

    def _with_largest_tests(self, pick: Pick) -> Settings:
        return self._settings(pick, self._scoring(pick).largest(list(self._test_batches)))

    def _scoring(self, pick: Pick) -> ScoringSearch:
        choices = {group: self._tests_beside(group, pick.batch) for group in self._test_batches}
        return ScoringSearch(self.predictor, choices, partial(self._settings, pick))

    def _settings(self, pick: Pick, tests: Mapping[int, int]) -> Settings:
        batches = {0: pick.batch, **tests} if pick.batch else tests
        settings = replace(
            self.editor.settings(batches), crop_size=pick.crop or None, prefetch=self.prefetch
        )
        if self.plain is not None:
            return self.editor.with_plain(settings, self.plain)
        accepted = self.predictor.accepts(settings)
        saving = list(self.predictor.engine_savings(settings)) if accepted else []
        return self.editor.with_plain(settings, saving)

    # The savings, each only as far as needed.

    @cached_property
    def _squeezed(self) -> Search:
        lowers = self.freedom.squeeze and any(slot.value > 1 for slot in self.editor.prefetch_slots)
        return replace(self, prefetch=1) if lowers else self

    def _with_savings(self, least_batch: int) -> tuple[Search, Pick | None]:
        search, lean = self._squeezed, replace(self._squeezed, plain=None)
        pick = search._best_pick()
        wanted = search._worth_engine_edits(pick, least_batch) if self.may_edit_engines else None
        if wanted is None:
            return search, pick
        if pick and wanted.crop == INT_MAX:  # Only the batch can gain.
            better = lean._largest_batch(pick.crop, least=wanted.batch)
        else:
            better = lean._best_pick()
        if better and (better.batch >= wanted.batch or better.crop >= wanted.crop):
            return lean, better
        return search, pick

    def _worth_engine_edits(self, pick: Pick | None, least_batch: int) -> Pick | None:
        """The least batch, or else the least crop, for whose sake engines are edited."""
        if pick is None:
            return Pick(0, 0)
        noisy = self.editor.trains and self.editor.sensitivity[0].has_live_statistics
        factor = _WORTH_ENGINE_EDITS
        if noisy and pick.batch < STEADY_STATISTICS:
            factor = _WORTH_THEM_UNDER_BATCH_NORM
        batch = max(pick.batch + 1, least_batch if self.freedom.squeeze else factor * pick.batch)
        most_crop = self._crops[-1] if self.freedom.squeeze else self._home.crop
        if pick.crop < most_crop and (self.freedom.prefer == "batch" or self.freedom.squeeze):
            return Pick(batch, pick.crop + 1)  # A smaller crop changes results, and engines do not.
        if batch > self.batches[-1] or (self.freedom.grow and pick.batch >= self._home.batch):
            return None
        batch = self.batches[bisect_left(self.batches, batch)]
        hopeful = self.predictor.may_grow_without_cudnn(self._with_least_tests(pick), batch)
        return Pick(batch, INT_MAX) if hopeful else None

    def _with_fewest_plain(self, pick: Pick) -> Search:
        search = self
        # Two batches keep the card busy, so give up cuDNN before going down to one.
        if self.prefetch and self.predictor.fits(replace(self, prefetch=2)._with_least_tests(pick)):
            search = replace(self, prefetch=2)
        lean = search._with_least_tests(pick)
        savings = self.predictor.engine_savings(lean)
        names = list(savings)
        given_up = [0, *accumulate(reversed(list(savings.values())))]

        def settings_for(size: int) -> Settings:
            return self.editor.with_plain(lean, names[: len(names) - bisect_left(given_up, size)])

        need = self.predictor.need(lean)
        known = [(given_up[-1], need + given_up[-1]), (0, need)]
        most = self.predictor.largest(given_up, settings_for, known) or 0
        return replace(search, plain=settings_for(most).plain_layers)

    def _with_most_prefetch(self, settings: Settings) -> Settings:
        if settings.prefetch is None:
            return settings
        most = min(max(slot.value for slot in self.editor.prefetch_slots), _MOST_PREFETCH_TRIED)
        looser = [replace(settings, prefetch=cap) for cap in (*range(1, most), None)]
        return last_that(self.predictor.fits, looser) or settings
