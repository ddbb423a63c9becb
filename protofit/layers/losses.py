"""Losses, and Accuracy."""

from __future__ import annotations

from math import prod
from typing import ClassVar, Sequence

from protofit.layers.blob import TYPE_FIELDS, touch
from protofit.layers.dependence import MIXES_SAMPLES, NO_RULE, Dependence, Samples, Total
from protofit.layers.neurons import forward_inner_sigmoid
from protofit.layers.normalization import set_up_softmax
from protofit.layers.rule import Flow, OnHost, Rule, rule
from protofit.model import Shape

_IGNORES_LABELS = Dependence(
    "approximate",
    "ignore_label",
    "divides by the number of labels that are not ignored, which differs from batch to batch",
)
_IGNORES_SAMPLES = _IGNORES_LABELS._replace(
    reason=f"{_IGNORES_LABELS.reason}. At a batch of 1 that can be 0, which weakens the whole "
    "step, and in an old Caffe gives NaN",
    least_batch=2,
)
_PER_CLASS = Dependence(
    "approximate",
    "mixes_samples",
    "divides by the number of labels of each class, which differs from batch to batch",
)


class Loss(Rule):
    """A mean over the batch. Its top is computed on the host."""

    bottom_range = (2, 2)
    is_loss = True
    label_bottom: ClassVar[int | None] = 1
    fork_fields: ClassVar[tuple[str, ...]] = ()  # Those whose effect on training the rule knows.

    def set_up(self) -> list[Shape]:
        self.require(self.shape[:1] == self.bottom[1].shape[:1], "needs bottoms of one batch")
        wanted = self.label_shape()
        self.require(
            wanted is None or prod(wanted) == self.bottom[1].count,
            f"needs {prod(wanted or ())} values in its second bottom",
        )
        return [()]

    def forward(self) -> None:
        touch(*(bottom.data for bottom in self.bottom))

    def backward(self) -> None:
        touch(*(bottom.diff for bottom, wanted in zip(self.bottom, self.propagates) if wanted))

    def total(self) -> Total:
        return Total.MEAN

    def dependence(self) -> Dependence | None:
        if any(node.name not in self.fork_fields + TYPE_FIELDS for node in self.layer.foreign):
            return NO_RULE  # A fork may normalise its own way.
        return super().dependence()


class NormalizedLoss(Loss):
    """A loss that `loss_param` tells what to divide by."""

    default_normalization = "VALID"

    def normalization(self) -> str:
        settings = self.param.loss_param
        if settings.HasField("normalization"):
            return ("FULL", "VALID", "BATCH_SIZE", "NONE")[int(settings.normalization)]
        if settings.HasField("normalize"):
            return "VALID" if settings.normalize else "BATCH_SIZE"
        return self.default_normalization

    def total(self) -> Total:
        return Total.SUM if self.normalization() == "NONE" else Total.MEAN

    def dependence(self) -> Dependence | None:
        ignores = self.normalization() == "VALID" and self.param.loss_param.HasField("ignore_label")
        has_map = prod(self.shape[2:]) > 1  # Some label of a whole map will count.
        ignoring = _IGNORES_LABELS if has_map else _IGNORES_SAMPLES
        return super().dependence() or (ignoring if ignores else None)


def class_labels(scorer: Rule) -> Shape:
    """One label for each prediction: the scores' shape without the axis of classes."""
    axis = scorer.axis(scorer.layer.integer(scorer.axis_field, 1))
    return scorer.shape[:axis] + scorer.shape[axis + 1 :]


@rule("SoftmaxWithLoss")
class SoftmaxWithLoss(NormalizedLoss):
    top_range = (1, 2)
    axis_field = "softmax_param.axis"
    engine_block = "softmax_param"  # The inner softmax gets the loss's own settings.

    def set_up(self) -> list[Shape]:
        set_up_softmax(self, self.layer.integer(self.axis_field, 1))
        self.probabilities = self.internal(self.count)
        return [*super().set_up(), self.shape][: len(self.top)]

    def label_shape(self) -> Shape:
        return class_labels(self)

    def forward(self) -> None:
        self.forward_softmax()
        touch(self.bottom[1].data, self.bottom[0].diff)  # The gradient holds each sample's loss.

    def forward_softmax(self) -> None:
        touch(self.bottom[0].data, self.probabilities.data, self.probabilities.diff)
        for top in self.top[1:2]:
            top.data = self.probabilities.data


@rule("InfogainLoss")
class InfogainLoss(SoftmaxWithLoss):
    """Only its softmax runs on the GPU."""

    bottom_range = (2, 3)
    axis_field = "infogain_loss_param.axis"

    def set_up(self) -> list[Shape]:
        classes = self.shape[self.axis(self.param.infogain_loss_param.axis)]
        self.require(
            all(blob.count == classes**2 for blob in self.bottom[2:]),
            f"needs a {classes}×{classes} matrix",
        )
        return super().set_up()

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        flow = super().follow(bottoms)
        return flow._replace(dependence=MIXES_SAMPLES) if any(bottoms[2:]) else flow

    def meets_at(self, place: int) -> int:
        return int(place == 2)  # The matrix is over the classes.

    def forward(self) -> None:
        self.forward_softmax()

    def backward(self) -> None:
        pass


@rule("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(NormalizedLoss):
    default_normalization = "BATCH_SIZE"

    def label_shape(self) -> Shape:
        return self.shape

    def forward(self) -> None:
        super().forward()
        touch(self.bottom[0].diff, self.bottom[1].diff)  # Borrowed for the losses and their count.
        forward_inner_sigmoid(self)


@rule("EuclideanLoss")
class EuclideanLoss(Loss):
    label_bottom = None

    def label_shape(self) -> Shape:
        return self.shape

    def forward(self) -> None:
        super().forward()
        self.scratch(self.count)  # The differences.


@rule("ContrastiveLoss")
class ContrastiveLoss(Loss):
    """Its pairs are the same row of two bottoms, so they survive a split."""

    bottom_range = (3, 3)
    label_bottom = 2

    def set_up(self) -> list[Shape]:
        first, second = self.nchw(self.bottom[0]), self.nchw(self.bottom[1])
        self.require(
            first == second and first[2:] == (1, 1), "needs two bottoms of vectors, alike in shape"
        )
        return [()]

    def label_shape(self) -> Shape:
        return self.shape[:1]

    def forward(self) -> None:
        touch(self.bottom[0].data, self.bottom[1].data)
        self.scratch(self.count, self.count, *self.nchw(self.bottom[0])[:2])

    def backward(self) -> None:
        super().backward()
        touch(self.bottom[2].data)


@rule("MultinomialLogisticLoss")
class LossOnHost(OnHost, Loss):
    def crosses(self, axis: int) -> Dependence | None:
        # It reads one label for each row from the start of the blob, however many there are.
        scores, labels = self.bottom[:2]
        spare = scores.known and labels.known and labels.count != prod(self.shape[:1])
        return MIXES_SAMPLES if spare else super().crosses(axis)


@rule("HingeLoss")
class HingeLoss(LossOnHost):
    def spoils_gradient(self) -> bool:
        # It works in the gradient going forward, and only a backward pass puts that right.
        return self.layer.loss_weights == (0,) or self.layer.propagate_down[:1] == (False,)


@rule("Accuracy")
class Accuracy(Rule):
    bottom_range = (2, 2)
    top_range = (1, 2)
    label_bottom = 1
    axis_field = "accuracy_param.axis"

    def set_up(self) -> list[Shape]:
        labels = prod(self.label_shape())
        classes = self.shape[self.axis(self.param.accuracy_param.axis)]
        self.require(labels == self.bottom[1].count, f"needs {labels} values in its second bottom")
        self.require(
            self.param.accuracy_param.top_k <= classes, "has a top_k above its number of classes"
        )
        return [(), (classes,)][: len(self.top)]

    def label_shape(self) -> Shape:
        return class_labels(self)

    def forward(self) -> None:
        touch(self.bottom[0].data, self.bottom[1].data)
        touch(self.bottom[0].diff)  # It counts in gradients.
        if len(self.top) == 1:
            touch(self.bottom[1].diff)
        else:
            self.scratch(self.count)

    def backward(self) -> None:
        pass

    def total(self) -> Total:
        return Total.MEAN

    def follow(self, bottoms: Sequence[Samples | None]) -> Flow:
        return super().follow(bottoms)._replace(tops=[Total.MEAN] * len(self.top))

    def dependence(self) -> Dependence | None:
        if self.param.accuracy_param.HasField("ignore_label"):
            return _IGNORES_LABELS
        return _PER_CLASS if len(self.layer.tops) > 1 else None
