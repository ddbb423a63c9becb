"""The base of every layer's rule, and the registry that finds a rule by type."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from math import prod
from typing import Callable, ClassVar, Mapping, NamedTuple, NoReturn, Sequence, TypeVar

from protofit.errors import NetError
from protofit.files import DataFiles
from protofit.layers.blob import FLOAT, Blob, Buffer, Kind, layer_widths, show, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Dependence, Layout, Samples, Total
from protofit.model import Layer, Model, Net, Seen, Shape
from protofit.model.forks import NVCAFFE, fork_of
from protofit.notices import Code
from protofit.options import Engine
from protofit.text import Edit, Node


class ShapeClue(NamedTuple):
    """A sample's shape in another net. Unless it `pins_size`, only the channels carry over."""

    shape: Shape
    origin: str
    pins_size: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Context:
    """`given` and `clues` hold a sample's shape by its blob's name. `given` overrides the data.

    `fork` is the family of the Caffe that is named `caffe`. `config` is the model's, and `learned`
    has what Caffe showed of this net's Python layers. The `ruleless` layers' rules are not used.
    """

    net: Net
    data: DataFiles
    given: Mapping[str, Shape] = field(default_factory=dict)
    clues: Mapping[str, ShapeClue] = field(default_factory=dict)
    fork: str | None = None
    config: Mapping[str, object] = field(default_factory=dict)
    learned: Mapping[str, Sequence[Seen]] = field(default_factory=dict)
    caffe: str | None = None
    is_digits: bool = False
    ruleless: frozenset[Layer] = frozenset()

    @classmethod
    def of(cls, model: Model, net: Net) -> Context:
        fork = fork_of(model)
        return cls(
            net,
            DataFiles(model),
            fork=fork.family,
            config=model.config,
            caffe=fork.name,
            is_digits=model.is_digits,
        )


Sizes = Mapping[Shape, Shape]
"""The new height and width of the maps that had each old height and width."""

MANY = 1 << 30
RULES: dict[str, type[Rule]] = {}
BUILT_IN: set[str] = set()
VARIANTS: dict[type[Rule], list[tuple[Callable[[Rule], object], type[Rule]]]] = {}

_R = TypeVar("_R", bound="type[Rule]")
_ENGINE_CAFFE = 1


class Slot(NamedTuple):
    """A number that a plan may change. If it is not `written` in the text, `write` adds it."""

    value: int
    write: Callable[[int], list[Edit]]
    written: bool = True


class Flow(NamedTuple):
    """Where a layer puts the samples that it is given.

    With a `dependence` they are lost on the way, and `tops` is only the best guess. `slots` are
    the layer's own numbers that must follow the batch.
    """

    tops: Sequence[Layout]
    dependence: Dependence | None = None
    slots: Sequence[Slot] = ()


class Convolved(NamedTuple):
    """What the workspace of a convolution on cuDNN depends on. Sizes are for one group."""

    streams: int
    operand_bytes: int  # Its input, output and filter.
    winograd_pairs: int  # Inputs × outputs, if it is 3×3 at stride 1.


class LayerNotice(NamedTuple):
    """Notices with the same `code` and `point` are shown as one, which names each `subject`."""

    code: Code
    message: str
    subject: str
    point: str
    asks_for_shape: bool = False
    build: Engine | None = None  # If it holds for only one.


class Guess(NamedTuple):
    """`what` was guessed, as a noun. `hint` is what would correct it: an option, or a package."""

    layer: str
    code: Code
    what: str
    hint: str


def rule(*types: str) -> Callable[[_R], _R]:
    """Register the built-in rule of these types. A second reading of a type is a `variant`."""

    def register(rule_class: _R) -> _R:
        taken = BUILT_IN.intersection(types)
        if taken:
            raise ValueError(f"there is a rule for {', '.join(sorted(taken))} already")
        BUILT_IN.update(types)
        RULES.update(dict.fromkeys(types, rule_class))
        return rule_class

    return register


def variant(of: type[Rule], when: Callable[[Rule], object]) -> Callable[[_R], _R]:
    """Register another fork's reading of a type. `when` is asked of the rule it would replace."""

    def register(rule_class: _R) -> _R:
        VARIANTS.setdefault(of, []).append((when, rule_class))
        return rule_class

    return register


class Rule:
    """One layer in one net. The defaults describe a layer that maps each sample to its like.

    `set_up`, `forward` and `backward` run once each, and only if every bottom's shape is known.
    They describe both engines at once. The other methods must do without shapes where they can.
    """

    bottom_range: ClassVar[tuple[int, int]] = (1, 1)
    top_range: ClassVar[tuple[int, int]] = (1, 1)
    in_place_allowed: ClassVar[bool] = True
    # Whether it keeps the samples apart in place too, but for what `spoils_gradient` says.
    sound_in_place: ClassVar[bool] = False
    is_loss: ClassVar[bool] = False
    may_be_python: ClassVar[bool] = False  # Whether a Python class of its name is this layer.
    label_bottom: ClassVar[int | None] = None  # The one that force_backward leaves out.
    backward_ignores_propagate: ClassVar[bool] = False
    axis_field: ClassVar[str] = ""  # Names the first axis that it works across, if that is not 1.
    elementwise: ClassVar[bool] = False  # It works across no axis.
    is_view = False  # Its tops are its bottom's own buffers under other names.
    is_implicit = False  # A split that Caffe adds. Its `layer` wrote its bottom.
    prefetches = False  # It reads data in a thread of its own.
    engine_block = ""  # Where `engine` is written, if the layer has a choice.
    filler_block: ClassVar[str] = ""  # Where its `weight_filler` is, which gives zeros by default.
    has_weights: ClassVar[bool] = False  # Even without a `filler_block`.
    usual_filler: ClassVar[str] = "xavier"
    output_field: ClassVar[str] = ""  # Names a file that it writes.
    read_from: ClassVar[str] = ""  # The source of the rule, if no measured figure checks it.

    # Found in set-up. A layer runs on cuDNN if it has `handles`, and the build has cuDNN.
    largest_count = handles = host_bytes = 0
    convolved: Convolved | None = None
    complete = True
    guess: Guess | None = None
    is_certain = True  # No guess led to its shapes.

    # Found before the backward pass: which bottoms and weights get a gradient.
    propagates: Sequence[bool] = ()
    learns: Sequence[bool] = ()

    def __init__(self, layer: Layer, context: Context) -> None:
        self.layer = layer
        self.param = layer.param
        self.context = context
        self.widths = (
            layer_widths(layer, context.net) if context.fork == NVCAFFE else (FLOAT, FLOAT)
        )
        self.bottom: list[Blob] = []
        self.top: list[Blob] = []
        self.weights: list[Blob] = []
        self.loss_weights: list[float] = []
        self.buffers: list[Buffer] = []
        self.on_one_engine: dict[Buffer, Engine] = {}
        self.warnings: list[LayerNotice] = []

    def matches(self) -> bool:
        """False for another fork's layer that only shares the type's name."""
        return True

    # What the layer does on the GPU.

    def set_up(self) -> Sequence[Shape | None]:
        """Check the bottoms, add weights and handles, and return the shapes of the tops."""
        return [self.shape]

    def forward(self) -> None:
        for blob in self.bottom + self.top + self.weights:
            blob.data.touched = True

    def backward(self) -> None:
        if self.backward_ignores_propagate:
            touch(self.top[0].diff, self.bottom[0].diff)
        if any(self.propagates) or any(self.learns):
            for top in self.top:
                top.diff.touched = True
        for bottom in compress(self.bottom, self.propagates):
            bottom.diff.touched = True

    def multipliers(self, index: int) -> tuple[float, float]:
        """`lr_mult` and `decay_mult` of one of the weights."""
        specs = self.layer.specs
        return (specs[index].lr_mult, specs[index].decay_mult) if index < len(specs) else (1, 1)

    def label_shape(self) -> Shape | None:
        """What the label bottom must be, going by the first."""
        return None

    def derived_from(self) -> str | None:
        """Only floats were measured."""
        return self.read_from or (None if self.widths == (FLOAT, FLOAT) else NVCAFFE)

    def unknown_fields(self) -> Sequence[Node]:
        """Those that stock Caffe lacks, and that the rule takes to change nothing."""
        return self.layer.foreign if self.complete and not self.derived_from() else ()

    @property
    def python_module(self) -> str:
        """Empty unless it is a Python layer."""
        return self.layer.text("python_param.module") if self.layer.type == "Python" else ""

    # How it depends on the batch.

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        """Asked if a bottom holds samples. The others are constants."""
        held = [(blob, samples) for blob, samples in zip(self.bottom, bottoms) if samples]
        lead = held[0][1]
        orders = ((prod(blob.shape[: samples.axis]), samples.pattern) for blob, samples in held)
        is_mixed = len(set(orders)) > 1
        dependence = MIXES_SAMPLES if is_mixed else self.crosses(lead.axis)
        tops: list[Layout] = [self._rows_of(top, lead, bool(dependence)) for top in self.top]
        if tops and (total := self.total()):
            tops[0] = total
        return Flow(tops, dependence, () if self.layer.placeholders else self.batch_slots())

    def crosses(self, axis: int) -> Dependence | None:
        """What follows if the samples are on this axis of its first bottom."""
        if self.elementwise:
            return None
        first = self.known_axis(self.layer.integer(self.axis_field, 1) if self.axis_field else 1)
        return NO_RULE if first is None else MIXES_SAMPLES if axis >= first else None

    def meets_at(self, place: int) -> int:
        """The axis of the first bottom that another bottom's first axis is laid against."""
        return 0

    def _rows_of(self, top: Blob, lead: Samples, mixed: bool) -> Samples | None:
        """A top that has not as many rows for each of the bottom's is a constant, as priors are."""
        rows = top.shape[lead.axis] if len(top.shape) > lead.axis else 0
        if not top.known or rows == lead.length:
            return lead
        if rows and rows % lead.length == 0:
            return Samples(lead.axis, tuple(run * rows // lead.length for run in lead.runs))
        return Samples(lead.axis, (rows,)) if rows and (mixed or self.dependence()) else None

    def dependence(self) -> Dependence | None:
        """None promises that a split batch gives the same gradients, where `follow` agrees."""
        return None

    def spoils_gradient(self) -> bool:
        """Whether its first bottom's gradient gets values that don't come from a loss."""
        return False

    def rereads_top(self) -> bool:
        """Whether its backward pass may read its top's values, on any engine."""
        return True

    def follow_passes(self, factor: float) -> list[Edit]:
        """The edits that it needs when an update has this many times the passes."""
        return []

    def total(self) -> Total | None:
        """What its first top is, if that is one figure for the whole batch."""
        return None

    def may_cut_samples(self) -> bool:
        """Whether only its bottom's shape, which is not known, would tell if it cuts the batch."""
        return False

    def stacks_samples(self) -> bool:
        """Whether it joins its bottoms along the batch."""
        return False

    def may_be_a_loss(self) -> bool:
        """Whether it may have a loss weight that is not known."""
        return any(node.name == "loss_weight" for node in self.layer.placeholders)

    # Where its numbers are written.

    def batch_slots(self) -> list[Slot]:
        """The numbers that are in proportion to the batch."""
        return []

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        """The edits that it needs under a new crop, which gives its first bottom this shape."""
        return []

    # Tools for rules.

    @property
    def shape(self) -> Shape:
        return self.bottom[0].shape

    @property
    def count(self) -> int:
        return self.bottom[0].count

    @property
    def training(self) -> bool:
        return self.context.net.phase_of(self.layer) == "train"

    @property
    def in_place(self) -> bool:
        """By name, since a top of another shape is another Blob."""
        tops = self.layer.tops[:1]
        return bool(tops) and tops == self.layer.bottoms[:1] and not self.is_implicit

    def uses_cudnn(self) -> bool:
        """In a build that has it, by the `engine` of a stock block."""
        return bool(getattr(self.param, self.engine_block).engine != _ENGINE_CAFFE)

    def new_top(self) -> Blob:
        """Its shape is not known yet."""
        blob = Blob(Buffer("activations"), Buffer("activations"))
        self.buffers += blob.data, blob.diff
        return blob

    def reshape(self, blob: Blob, shape: Shape) -> None:
        """As in Caffe, the buffers only ever grow."""
        blob.known, blob.shape = True, shape
        blob.count = count = prod(shape)
        if count * self.widths[0] > blob.data.size:
            blob.data.size, blob.diff.size = count * self.widths[0], count * self.widths[1]
        if count > self.largest_count:
            self.largest_count = count

    def own_blob(self, shape: Shape, data: Kind, diff: Kind) -> Blob:
        if shape and min(shape) < 0:
            self.reject(f"needs a blob of {show(shape)}, but no size can be below zero")
        blob = Blob(Buffer(data), Buffer(diff))
        self.buffers += blob.data, blob.diff
        self.reshape(blob, shape)
        return blob

    def add_weights(self, *shapes: Shape) -> None:
        for shape in shapes:
            self.weights.append(self.own_blob(shape, "weights", "gradients"))

    def internal(self, count: int) -> Blob:
        """A blob of the layer's own, which it may or may not come to touch."""
        return self.own_blob((count,), "scratch", "scratch")

    def scratch(self, *counts: int) -> None:
        """Buffers of the layer's own that it touches now."""
        for count in counts:
            self.buffers.append(Buffer("scratch", count * self.widths[0], touched=True))

    def touch_on(self, engine: Engine, *buffers: Buffer) -> None:
        """Buffers, its own or not, that only this engine's code touches."""
        self.on_one_engine.update(dict.fromkeys(buffers, engine))

    def scratch_on(self, engine: Engine, *counts: int) -> None:
        self.touch_on(engine, *(Buffer("scratch", count * self.widths[0]) for count in counts))

    def slot(self, node: Node) -> Slot:
        return Slot(self.layer.read_integer(node), partial(self.layer.replace, node))

    def axis(self, index: int) -> int:
        rank = len(self.shape)
        if not -rank <= index < rank:
            self.reject(f"has no axis {index} to work on")
        return index % rank

    def known_axis(self, index: int) -> int | None:
        """None for one that counts from the end of a shape that is not known."""
        if index >= 0:
            return index
        return index + len(self.shape) if self.bottom[0].known else None

    def nchw(self, blob: Blob) -> Shape:
        """A shape as Caffe's older layers see it: four axes, the missing ones 1."""
        self.require(len(blob.shape) <= 4, "takes at most four axes")
        return blob.shape + (1,) * (4 - len(blob.shape))

    def require(self, condition: object, complaint: str) -> None:
        if not condition:
            self.reject(complaint)

    def reject(self, complaint: str) -> NoReturn:
        shapes = [
            f"'{name}' is {show(blob.shape)}"
            for name, blob in zip(self.layer.bottoms, self.bottom)
            if blob.known
        ]
        involved = f" ({', '.join(shapes)})" if shapes else ""
        slips = (
            f". Stock Caffe has no {it.what}; did you mean {it.meant}?" for it in self.layer.slips
        )
        raise NetError(f"{self.layer} {complaint}{involved}{next(slips, '')}", self.layer.location)

    def warn(self, code: Code, point: str, details: str = "", build: Engine | None = None) -> None:
        """Several layers with the same `point` share one notice, with the `details` of one."""
        message = f"{self.layer} {point}{details}"
        self.warnings.append(LayerNotice(code, message, self.layer.name, point, build=build))

    def give_up(
        self, code: Code, point: str, details: str = "", asks_for_shape: bool = False
    ) -> None:
        """Say what is not known, which makes the estimate a lower bound."""
        self.complete = False
        message = f"{self.layer} ({self.layer.location}) {point}{details}"
        self.warnings.append(LayerNotice(code, message, self.layer.name, point, asks_for_shape))

    def say_guess(self, code: Code, what: str, hint: str = "") -> None:
        """All its tops get a shape, but one that is only plausible. All guesses share a notice."""
        self.complete, self.guess = False, Guess(self.layer.name, code, what, hint)

    def ask_for_shape(self, top: str, why: str) -> None:
        """All the blobs of unknown size share one notice. With no place in it, all nets do."""
        self.complete = False
        message = (
            f"{self.layer} gives '{top}' a size that is not known: {why}. Give the largest sample "
            f"with --data-shape {top}=C,H,W"
        )
        self.warnings.append(LayerNotice("unknown_shape", message, top, "", asks_for_shape=True))


class OnHost(Rule):
    """Has no GPU code. The layers around it bring its tops and gradients to the card."""

    def forward(self) -> None:
        pass

    def backward(self) -> None:
        pass
