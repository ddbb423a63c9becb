"""Chooses the batches of the test nets, once the training batch and the crop are given."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from protofit.edit import Settings
from protofit.plan.bisecting import last_that
from protofit.plan.predictor import Predictor

ByGroup = Mapping[int, int]
"""A batch for each group of test nets."""

_MOST_SEARCHES = 4


class ScoringSearch(NamedTuple):
    """`choices` has each group's batches in rising order. `settings_for` adds the rest to them."""

    predictor: Predictor
    choices: Mapping[int, Sequence[int]]
    settings_for: Callable[[ByGroup], Settings]

    def least(self) -> dict[int, int]:
        """A net may refuse some batches, as a Slice into halves does an odd one."""
        current = {group: sizes[-1] for group, sizes in self.choices.items()}
        return {**current, **self._first_accepted(self.choices)}

    def largest(self, groups: Sequence[int]) -> dict[int, int]:
        """Each of `groups` in turn takes the largest batch that still fits.

        An estimate adds up all the nets, so those that get all they can hope for go in bulk.
        Each of the others leaves less room than one more step would take. After a few of them,
        what is left is not worth a search.
        """
        tests = self.least()
        hopes = [(group, self.choices[group][-1]) for group in groups]

        def all_fit(count: int) -> bool:
            return bool(self.fits({**tests, **dict(hopes[:count])}))

        for _ in range(_MOST_SEARCHES):
            count = last_that(all_fit, range(1, len(hopes) + 1)) or 0
            tests.update(hopes[:count])
            if count == len(hopes):
                break
            first, *rest = (group for group, _ in hopes[count:])
            tests[first] = self._largest_of(first, tests) or tests[first]
            hopes = sorted(self._hopes(tests, rest).items())
        return tests

    def fits(self, tests: ByGroup) -> bool | None:
        """None if a net refuses them."""
        settings = self.settings_for(tests)
        return self.predictor.fits(settings) if self.predictor.accepts(settings) else None

    def _first_accepted(self, sizes: Mapping[int, Sequence[int]]) -> dict[int, int]:
        """The first of each group's sizes that it accepts, if any. The groups try side by side."""
        found: dict[int, int] = {}
        while tried := {group: each[0] for group, each in sizes.items() if each}:
            accepted = self.predictor.test_tallies(self.predictor.editor.settings(tried))
            found.update((group, size) for group, size in tried.items() if group in accepted)
            sizes = {group: sizes[group][1:] for group in tried if group not in accepted}
        return found

    def _largest_of(self, group: int, tests: ByGroup) -> int | None:
        def settings_for(size: int) -> Settings:
            return self.settings_for({**tests, group: size})

        known = [(tests[group], self.predictor.need(settings_for(tests[group])))]
        return self.predictor.largest(self.choices[group], settings_for, known)

    def _hopes(self, tests: ByGroup, groups: Sequence[int]) -> dict[int, int]:
        """The batch that each group could rise to if no other did, for those that could rise."""
        hopes: dict[int, int] = {}
        rising = {group: tests[group] for group in groups}
        while rising:
            larger = {
                group: [size for size in self.choices[group] if size > reached]
                for group, reached in rising.items()
            }
            rising = self._affordable(tests, self._first_accepted(larger))
            hopes.update(rising)
        return hopes

    def _affordable(self, tests: ByGroup, wishes: ByGroup) -> dict[int, int]:
        """The batches that fit, each by itself. If one doesn't, nor do those that add more."""
        if not wishes:
            return {}
        now, then = self._costs(tests), self._costs({**tests, **wishes})
        added = {
            group: then[group] - now[group] for group in wishes if group in then and group in now
        }
        examples = {cost: {group: wishes[group]} for group, cost in added.items()}
        most = last_that(lambda cost: self.fits({**tests, **examples[cost]}), sorted(examples))
        if most is None:
            return {}
        return {group: wishes[group] for group, cost in added.items() if cost <= most}

    def _costs(self, tests: ByGroup) -> dict[int, int]:
        tallies = self.predictor.test_tallies(self.settings_for(tests))
        return {group: sum(net.bytes_alone for net in nets) for group, nets in tallies.items()}
