"""SSD's layers between the data and the detections."""

from __future__ import annotations

from fractions import Fraction
from math import isclose, log2, prod
from typing import Sequence

from protofit.layers.blob import touch
from protofit.layers.dependence import Dependence, Samples
from protofit.layers.forks.base import ForkRule
from protofit.layers.losses import NormalizedLoss
from protofit.layers.rule import Flow, OnHost, Sizes, rule
from protofit.model import Shape
from protofit.text import Edit, Node

SSD = "weiliu89/caffe"

_CORNERS = 4
_DECIMALS = 4


@rule("Normalize")
class Normalize(ForkRule):
    block = "norm_param"
    backward_ignores_propagate = has_weights = True

    def set_up(self) -> list[Shape]:
        self.require(len(self.shape) >= 2, "needs at least two axes")
        self.batch, self.channels, *sides = self.nchw(self.bottom[0])
        self.area = prod(sides)
        self.add_weights(() if self.flag("channel_shared", True) else (self.channels,))
        return [self.shape]

    def forward(self) -> None:
        touch(self.bottom[0].data, self.top[0].data)
        self.scratch(self.channels * self.area, self.channels)  # One sample's squares, and ones.
        if not self.flag("channel_shared", True):
            touch(self.weights[0].data)
        if not self.flag("across_spatial", True):
            self.scratch(self.batch * self.area)  # The norms.


@rule("Permute")
class Permute(ForkRule):
    block = "permute_param"

    def set_up(self) -> list[Shape]:
        axes, first = range(len(self.shape)), self.layer.integers(self.path("order"))
        order = [*first, *(axis for axis in axes if axis not in first)]
        self.require(sorted(order) == list(axes), f"cannot put its axes in the order {first}")
        self.moves = order != list(axes)
        return [tuple(self.shape[axis] for axis in order)]

    def forward(self) -> None:
        if self.moves:
            super().forward()
            self.scratch(*[len(self.shape)] * 3)  # The order and two sets of strides.
        else:
            self.top[0].data = self.bottom[0].data

    def backward(self) -> None:
        if self.moves:
            touch(self.top[0].diff, self.bottom[0].diff)
        else:
            self.bottom[0].diff = self.top[0].diff

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        (samples,) = filter(None, bottoms)
        first = self.layer.integers(self.path("order"))
        order = [*first, *(axis for axis in range(samples.axis + 1) if axis not in first)]
        return Flow([samples._replace(axis=order.index(samples.axis))])


@rule("PriorBox")
class PriorBox(ForkRule, OnHost):
    """The same boxes for every image, in pixels of the second bottom."""

    block = "prior_box_param"
    bottom_range = (1, 2)

    def set_up(self) -> list[Shape]:
        smallest, largest = self.numbers("min_size"), self.numbers("max_size")
        self.require(min(smallest, default=0) > 0, f"needs {self.path('min_size')} above zero")
        boxes = len(smallest) * len(self._aspect_ratios()) + len(largest)
        return [(1, 2, prod(self.nchw(self.bottom[0])[2:]) * boxes * _CORNERS)]

    def _aspect_ratios(self) -> list[float]:
        ratios = [1.0]
        for ratio in self.numbers("aspect_ratio"):
            self.require(ratio > 0, "needs each aspect_ratio above zero")
            if not any(isclose(ratio, known, abs_tol=1e-6) for known in ratios):
                ratios += [ratio, 1 / ratio] if self.flag("flip", True) else [ratio]
        return ratios

    def follow_size(self, bottom: Shape, sizes: Sizes) -> list[Edit]:
        """The image is resized, and its objects with it, so each box keeps its share of it."""
        old = self.bottom[1].shape[2:] if len(self.bottom) > 1 else self._written_image()
        new = sizes.get(old, old)
        if new == old or len(bottom) != 4:
            return []
        lengths = [
            (node, _box_side(self.number(node), min(old), min(new)))
            for node in self._nodes("min_size", "max_size")
        ]
        for axis, side in enumerate("hw"):
            both = ("img_size", "step") if side == "w" else ("", "")
            scale, cells = new[axis] / old[axis], bottom[2 + axis]
            lengths += (
                (node, round(self.number(node) * scale))
                for node in self._nodes(f"img_{side}", both[0])
            )
            steps = self._nodes(f"step_{side}", both[1])
            lengths += ((node, _step(new[axis], cells)) for node in steps)
        return [edit for node, length in lengths for edit in self.layer.replace(node, length)]

    def _written_image(self) -> Shape:
        return tuple(self.integer(f"img_{side}", self.integer("img_size")) for side in "hw")

    def _nodes(self, *names: str) -> list[Node]:
        return [node for name in names for node in self.layer.find_all(self.path(name))]


def _box_side(length: float, old: int, new: int) -> float:
    """By the share that `length` was rounded from, so that roundings don't add up."""
    share = Fraction(length) / old
    simpler = (share.limit_denominator(2**power) for power in range(6, 14))
    share = next((it for it in simpler if float(round(it * old, _DECIMALS)) == length), share)
    return float(round(share * new, _DECIMALS))


def _step(side: int, cells: int) -> float:
    """The net's own stride, a power of two, where that gives so many cells."""
    stride = float(2 ** round(log2(side / cells)))
    is_own = abs(side - cells * stride) <= stride / 2 and cells > 1
    return stride if is_own else round(side / cells, 2)


class BoxReader(ForkRule):
    """Its first three bottoms are each prior's offsets, its scores, and the priors themselves."""

    def set_up_priors(self) -> None:
        self.classes = self.positive("num_classes")
        self.shares_location = self.flag("share_location", True)
        offsets, scores, priors = map(self.nchw, self.bottom[:3])
        self.priors = priors[2] // _CORNERS
        boxes = self.priors * (1 if self.shares_location else self.classes)
        self.require(offsets[0] == scores[0], "needs bottoms of one batch")
        self.require(
            (offsets[1], scores[1]) == (boxes * _CORNERS, self.priors * self.classes),
            f"has {self.priors} priors and {self.classes} classes, so it needs "
            f"{boxes * _CORNERS} offsets and {self.priors * self.classes} scores for each image",
        )


@rule("MultiBoxLoss")
class MultiBoxLoss(BoxReader, NormalizedLoss):
    """Picks priors on the host, and hands them to two inner losses that run on the GPU."""

    read_from = SSD
    block = "multibox_loss_param"
    bottom_range = (4, 4)
    fork_fields = (block,)
    label_bottom = 3

    def set_up(self) -> list[Shape]:
        self.set_up_priors()
        self.softmax = self.choice("conf_loss_type", ("SOFTMAX", "LOGISTIC")) == "SOFTMAX"
        self.handles = int(self.softmax)
        self.warn(
            "assumed_bound",
            "is counted at its largest",
            f", as if all {self.priors:,} priors of each image were used",
        )
        return [()]

    def forward(self) -> None:
        self.scratch(*[self.count] * 5)  # Predicted, true, their difference, errors, a gradient.
        # The scores, what the inner loss makes of them, their gradients, and logistic targets.
        self.scratch(*[self.bottom[1].count] * (4 if self.softmax else 5))

    def backward(self) -> None:
        pass

    def dependence(self) -> Dependence | None:
        # Negatives are mined image by image, so only the divisor can depend on the batch.
        reason = "divides by the number of matched priors, which differs from batch to batch"
        by_matches = Dependence("approximate", "matched_priors", reason)
        return super().dependence() or (by_matches if self.normalization() == "VALID" else None)


@rule("DetectionOutput")
class DetectionOutput(BoxReader):
    """Its top stays on the host, and has a row for each detection: one, until it has run."""

    block = "detection_output_param"
    bottom_range = (3, 4)

    def set_up(self) -> list[Shape]:
        self.set_up_priors()
        return [(1, 1, 1, 7)]

    def forward(self) -> None:
        touch(*(blob.data for blob in self.bottom[:3]))
        self.scratch(*[self.count] * (1 if self.shares_location else 2))  # The decoded boxes.
        self.scratch(self.bottom[1].count)  # The scores, class by class.

    def backward(self) -> None:
        pass


@rule("DetectionEvaluate")
class DetectionEvaluate(ForkRule, OnHost):
    """A row for each class but the background, and one for each detection."""

    read_from = SSD
    block = "detection_evaluate_param"
    bottom_range = (2, 2)

    def set_up(self) -> list[Shape]:
        detections = self.nchw(self.bottom[0])[2]
        return [(1, 1, self.positive("num_classes") - 1 + detections, 5)]
