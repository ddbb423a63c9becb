"""The batches that `fit` may choose from, in rising order."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import NamedTuple, Sequence

from protofit.edit import Editor
from protofit.edit.editor import divisors
from protofit.errors import NetError, OptionError
from protofit.layers import INT_MAX
from protofit.machine import Target
from protofit.plan.crop_range import CropRange

_TEST_BATCH_SHARE = 8
_LONG_RUN = 64  # Of refused batches.


class Caps(NamedTuple):
    """The largest batches to choose, where a real run has shown more than a prediction can."""

    batch: int = INT_MAX
    test_batch: int = INT_MAX


NO_CAPS = Caps()


class Choices:
    """A batch or a crop is 0 where the files hold none.

    The batches suit the `peers` too, which are other solvers of the net. With `any_batch`, the
    training batch need not keep the effective batch.
    """

    def __init__(
        self,
        editor: Editor,
        target: Target,
        caps: Caps = NO_CAPS,
        peers: Sequence[Editor] = (),
        any_batch: bool = False,
    ) -> None:
        self._peers = peers
        self.caps = caps
        self.crop_range = CropRange(editor, target.options.min_crop, target.options.max_crop)
        self._editor, self._target, self._options = editor, target, target.options
        self._any_batch = any_batch

    def require_sense(self) -> None:
        """Raise an error where the options contradict the model."""
        options, editor = self._options, self._editor
        if editor.trains and (options.max_batch or options.max_crop):
            raise OptionError(
                "--max-batch and --max-crop are for inference; in training, use --grow"
            )
        batch, crop, most = editor.current.batch_size, editor.current.crop_size, editor.samples(0)
        if batch and not options.max_batch and (options.min_batch or 1) > most:
            raise OptionError(
                f"--min-batch {options.min_batch} is more than the whole batch of {most}"
            )
        if crop and not options.max_crop and (options.min_crop or 1) > crop:
            raise OptionError(
                f"--min-crop {options.min_crop} is more than the current crop of {crop}"
            )
        self.crop_range.require_any()

    @property
    def exist(self) -> bool:
        return bool(self.batches and self.crops and all(self.test_batches.values()))

    @property
    def crops(self) -> range:
        return self.crop_range.sizes

    @property
    def _may_add_passes(self) -> bool:
        """Whether a higher `iter_size` can make up for a lower batch.

        A script fills its net once for each step, so more passes would see the same samples again.
        """
        return self._target.has_iter_size and not self._editor.trains_on_what_a_script_gives

    @property
    def needs_one_pass(self) -> bool:
        """Whether only a smaller effective batch lowers the batch without harm to the model."""
        floor = self._editor.sensitivity[0].floor
        loses_passes = floor is not None and floor.code in (
            "parameter_layer",
            "overwritten_gradient",
        )
        return loses_passes or not self._may_add_passes

    @cached_property
    def batches(self) -> Sequence[int]:
        editor, options, current = self._editor, self._options, self._editor.current.batch_size
        if current is None:
            return [0] if self.caps.batch == INT_MAX else []
        allowed, least = self._allowed(0), options.min_batch or 1
        if self.is_fixed(0):
            return [current] if current in allowed and current <= self.caps.batch else []
        if editor.trains:
            least = options.min_batch or min(self.floor, editor.samples(0))
            if not self._may_add_passes:
                allowed = [
                    it for it in allowed if it * editor.current.iter_size >= editor.samples(0)
                ]
        if options.max_batch or self._any_batch:
            allowed = range(1, (options.max_batch or current) + 1)
        may_rise = (options.grow or options.max_batch) and not editor.may_mix_sizes
        most = min(self.caps.batch, INT_MAX if may_rise else current)
        least = least if options.max_batch else min(least, current)
        return self.worth_trying(allowed[bisect_left(allowed, least) : bisect_right(allowed, most)])

    @cached_property
    def test_batches(self) -> dict[int, list[int]]:
        """By the group of test nets, for those that have a batch."""
        found = {}
        for group in list(self._editor.groups)[1:]:
            if current := self._editor.batches[group].size:
                allowed = [] if self.is_fixed(group) else self._allowed(group)
                sizes = [*(size for size in allowed if size < current), current]
                found[group] = [size for size in sizes if size <= self.caps.test_batch]
        return found

    def tests_beside(self, group: int, batch: int, least: int = 0) -> list[int]:
        """None so small that the tests would crawl."""
        if self._editor.model.is_digits and batch:  # Its one field sets both batches.
            return [batch]
        *smaller, largest = self.test_batches[group]
        return [*(it for it in smaller if it >= max(batch / _TEST_BATCH_SHARE, least)), largest]

    def worth_trying(self, batches: Sequence[int]) -> Sequence[int]:
        """These rising batches, without the long runs of them that the net refuses."""
        if not isinstance(batches, range) or len(batches) <= _LONG_RUN:
            return batches
        if step := self._batch_step:
            return batches[-batches[0] % step :: step]
        return [size for size in [self._editor.current.batch_size or 0] if size in batches]

    def accepts(self, group: int, batch: int) -> bool:
        """A net may refuse some batches, as a Slice into halves does an odd one."""
        editor = self._editor
        try:
            settings = editor.per_card(editor.settings({group: batch}))
            for net in editor.groups[group]:
                editor.batches[net].edits(settings.batch_sizes[net])
                if editor.batches[net].tracking.may_refuse_a_batch:
                    editor.graph(net, settings)
        except NetError:
            return False
        return True

    @cached_property
    def _batch_step(self) -> int | None:
        """A net that takes no batch near the current one takes whole parts of it, or no other."""
        current = self._editor.current.batch_size or 0

        def may_move_by(step: int) -> bool:
            return any(self.accepts(0, it) for it in (current - step, current + step) if it > 0)

        if any(map(may_move_by, range(1, _LONG_RUN + 1))):
            return 1
        return next(filter(may_move_by, divisors(current)), None)

    @property
    def floor(self) -> int:
        """The least training batch that does no harm, over all the cards that divide it."""
        floor, sharing = self._editor.sensitivity[0].floor, self._editor.sharing
        if floor is None or (self._any_batch and self.needs_one_pass):
            return 1
        return floor.batch * (sharing.after if sharing.divides else 1)

    def _allowed(self, group: int) -> Sequence[int]:
        allowed = self._editor.allowed_batches(group)
        for peer in self._peers:
            for theirs, place in peer.places.items():
                if place == self._editor.places.get(group):
                    allowed = [size for size in peer.allowed_batches(theirs) if size in allowed]
        return allowed

    def is_fixed(self, group: int) -> bool:
        editor = self._editor
        is_bound = any(editor.sensitivity[net].fixed_by for net in editor.groups[group])
        return is_bound or group in editor.known_at_one_batch
