"""`BN`: the batch normalisations that forks wrote before stock Caffe had one."""

from __future__ import annotations

from protofit.layers.dependence import LAST_PASS, LIVE_STATISTICS, Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.rule import Rule, rule, variant
from protofit.model import Shape
from protofit.model.forks import TSN


class Bn(ForkRule):
    block = "bn_param"
    has_weights = sound_in_place = True

    def set_up_weights(self, count: int) -> None:
        self.batch, self.channels, height, width = self.nchw(self.bottom[0])
        self.area = height * width
        self.add_weights(*[(1, self.channels, 1, 1)] * count)

    @property
    def spread(self) -> tuple[int, ...]:
        """What it takes to spread a figure for each channel over the whole blob."""
        return self.count, self.batch * self.channels, self.batch, self.area


@rule("BN")
class RunningBn(Bn):
    """PSPNet's and TSN's. Its weights are a slope, a bias, and the running mean and variance."""

    engine_block = "bn_param"

    def set_up(self) -> list[Shape]:
        self.set_up_weights(4)
        default = "CUDNN" if self.context.fork == TSN else "CAFFE"  # PSPNet's never uses cuDNN.
        engine = self.layer.text("bn_param.engine", "DEFAULT")
        self.handles = int((default if engine == "DEFAULT" else engine) == "CUDNN")
        if self.handles and self.context.fork != TSN:  # There, the fork's notice says so.
            point = f"was measured only without cuDNN. With it, the figures come from {TSN}'s code"
            self.warn("derived_rule", point, build="cudnn")
        return [self.shape]

    def forward(self) -> None:
        super().forward()
        self.scratch_on("caffe", *self.spread, self.channels)
        if not self.flag("frozen"):  # Kept for a backward pass, even in a test net.
            self.scratch_on("caffe", self.count, self.channels)

    def backward(self) -> None:
        if self.propagates[0] or not self.flag("frozen"):
            super().backward()
        if self.propagates[0] and self.flag("frozen"):  # cuDNN cannot, so Caffe's own code does.
            self.scratch_on("cudnn", *self.spread)

    def dependence(self) -> Dependence | None:
        return LIVE_STATISTICS if self.training and not self.flag("frozen") else None


def _has_segnet_fields(rule: Rule) -> bool:
    names = ("bn_mode", "scale_filler", "shift_filler")
    return any(rule.layer.find(f"bn_param.{name}") for name in names)


@variant(RunningBn, when=_has_segnet_fields)
class SegNetBn(Bn):
    """Only a scale and a shift. Its further tops are the batch's mean and variance."""

    top_range = (1, 3)
    backward_ignores_propagate = True

    @property
    def live(self) -> bool:
        """In either phase."""
        return self.choice("bn_mode", ("LEARN", "INFERENCE")) == "LEARN"

    def set_up(self) -> list[Shape]:
        self.set_up_weights(2)
        return [self.nchw(self.bottom[0]), *[self.weights[0].shape] * 2]

    def forward(self) -> None:
        super().forward()
        self.scratch(*self.spread, self.batch * self.channels)
        if self.live:
            self.scratch(self.count, self.channels, self.channels)

    def dependence(self) -> Dependence | None:
        learns = self.training and any(self.multipliers(index)[0] for index in range(2))
        if self.live and learns:
            reason = f"{LIVE_STATISTICS.reason}, and {LAST_PASS.reason}"
            return LAST_PASS._replace(code=LIVE_STATISTICS.code, reason=reason)
        if learns:
            return LAST_PASS
        return LIVE_STATISTICS if self.live else None
