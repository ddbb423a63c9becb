"""LSTM and RNN. Caffe unrolls each into an inner net with a few layers for every time step."""

from __future__ import annotations

from math import prod
from typing import ClassVar, Sequence

from protofit.layers.blob import Buffer, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Dependence, Samples
from protofit.layers.rule import Flow, Rule, rule
from protofit.model import Shape

MAX_STEPS = 100_000

_GRAIN, _BLOCK = 512, 2 << 20  # CUDA rounds a small buffer up to one, and packs it into the other.

_SEQUENCES = Dependence(
    "changed",
    "recurrent",
    "reads its batch as time steps × streams, so another batch cuts or scrambles the sequences",
)
_MAY_CARRY_OVER = NO_RULE._replace(
    reason="carries its state into the next pass, so another batch is the same only if every "
    "sequence starts with a marker of 0"
)


class OverStreams(Rule):
    """Its bottoms are time steps × streams. The batch can change only if it is the streams."""

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        streams = bottoms[0]
        if not streams or streams.axis != 1:
            return super().follow(bottoms)._replace(dependence=_SEQUENCES)
        is_mixed = any(
            samples and (self.meets_at(place) + samples.axis, samples.runs) != streams
            for place, samples in enumerate(bottoms)
            if self.bottom[place].known
        )
        return Flow([streams] * len(self.top), MIXES_SAMPLES if is_mixed else None)


class Recurrent(OverStreams):
    """Sizes are in `unit`s: one time step's hidden state, for all streams."""

    bottom_range = (2, 5)
    top_range = (1, 3)
    has_weights = True
    label_bottom = 1

    states: ClassVar[int]
    gates: ClassVar[int]  # Units that the input is turned into at each step.
    step_buffers: ClassVar[tuple[int, ...]]  # A step's inner blobs, apart from those that all have.

    def set_up(self) -> list[Shape]:
        settings = self.param.recurrent_param
        self.require(
            len(self.shape) >= 2 and self.bottom[1].shape == self.label_shape(),
            "needs bottoms of T×N×… and T×N",
        )
        self.require(settings.num_output > 0, "needs a num_output")
        self.require(
            self.shape[0] <= MAX_STEPS,
            f"has more than {MAX_STEPS:,} time steps, which is protofit's limit",
        )
        self.steps, self.streams, hidden = *self.shape[:2], settings.num_output
        self.unit = self.streams * hidden
        self.exposed = self.states if settings.expose_hidden else 0
        self.require(len(self.top) == 1 + self.exposed, f"needs {1 + self.exposed} top(s)")
        self.static = self.bottom[2 : len(self.bottom) - self.exposed]
        states = {blob.shape for blob in self.bottom[2 + len(self.static) :]}
        self.require(states <= {(1, self.streams, hidden)}, "needs states of 1×N×num_output")
        width = self.gates * hidden
        self.add_weights((width, prod(self.shape[2:])), (width,))
        self.add_weights(*((width, prod(blob.shape[1:])) for blob in self.static), (width, hidden))
        return [(self.steps, self.streams, hidden), *[(1, self.streams, hidden)] * self.exposed]

    def forward(self) -> None:
        touch(*(blob.data for blob in (*self.bottom, self.top[0], *self.weights)))
        for top in self.top[1:]:
            top.data = self.internal(0).data  # Shared with the last step, which is counted below.
        self.units(*[1] * (self.states - self.exposed), *[self.gates] * len(self.static))
        self.every_step()
        self.units(1)  # The first step's masked state, which has no gradient.
        rows = self.steps * self.streams
        if rows > 1:
            self.scratch(rows)  # Ones, to spread the bias with.
        if self.steps > 1:
            self.copies(self.steps, self.streams)  # Slices of the markers.

    def backward(self) -> None:
        touch(self.top[0].diff, self.bottom[0].diff, *(blob.diff for blob in self.static))
        self.every_step()
        self.copies(2 * (self.steps - 1), self.unit)  # Each state but the last is split in two.
        if self.static:
            self.copies(self.steps + 1 if self.steps > 1 else self.steps, self.gates * self.unit)

    def every_step(self) -> None:
        """One side, data or gradient, of the blobs that the unrolled net has for its steps."""
        self.units(self.gates * self.steps)
        # With one step, the slices and the joined output are shared.
        joints = (self.gates, 1) if self.steps > 1 else ()
        for count in (*self.step_buffers, *joints):
            self.copies(self.steps, count * self.unit)
        self.copies(self.steps - 1, self.unit)  # The masked states.

    def copies(self, times: int, count: int) -> None:
        """As many as fill one of CUDA's blocks count as one buffer, so long sequences cost less."""
        size = count * self.widths[0]
        together = _BLOCK // max(size + -size % _GRAIN, _GRAIN)
        if 2 * together * size > _BLOCK:
            blocks, times = divmod(times, together)
            self.buffers += [Buffer("scratch", together * size, touched=True)] * blocks
        self.buffers += [Buffer("scratch", size, touched=True)] * times

    def units(self, *counts: int) -> None:
        self.scratch(*(count * self.unit for count in counts))

    def label_shape(self) -> Shape:
        return self.shape[:2]

    def meets_at(self, place: int) -> int:
        return int(1 < place < len(self.bottom) - len(self.top) + 1)  # An input for all steps.

    def dependence(self) -> Dependence | None:
        return None if self.param.recurrent_param.expose_hidden else _MAY_CARRY_OVER


@rule("LSTM")
class Lstm(Recurrent):
    states = 2
    gates = 4
    step_buffers = (4, 4, 4, 1)  # The state's transform, the gates' input, the gates, the cell.

    def backward(self) -> None:
        super().backward()
        self.units(1)  # The first cell's gradient.


@rule("RNN")
class Rnn(Recurrent):
    states = 1
    gates = 1
    step_buffers = (1, 1, 1, 1)  # The state's transform, the sum, the new state, its transform.

    def set_up(self) -> list[Shape]:
        tops = super().set_up()
        hidden = self.param.recurrent_param.num_output
        self.add_weights((hidden, hidden), (hidden,))
        self.handles = 2 * self.steps  # One for each TanH.
        return tops

    def forward(self) -> None:
        super().forward()
        if self.streams > 1:
            self.copies(self.steps, self.streams)


@rule("LSTMUnit")
class LstmUnit(OverStreams):
    bottom_range = (3, 3)
    top_range = (2, 2)
    label_bottom = 2

    def set_up(self) -> list[Shape]:
        self.require(
            len(self.shape) == 3
            and self.bottom[1].count == 4 * self.count
            and all(blob.shape[:2] == (1, self.shape[1]) for blob in self.bottom),
            "needs bottoms of 1×N×D, 1×N×4D and 1×N",
        )
        return [self.shape] * 2

    def forward(self) -> None:
        super().forward()
        self.scratch(self.bottom[1].count)

    def backward(self) -> None:
        if any(self.propagates):
            touch(*(blob.diff for blob in (*self.top, *self.bottom[:2])))
            self.scratch(self.bottom[1].count)
