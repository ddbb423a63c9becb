"""The earlier place of a part of `small_nets`."""

from protofit.layers.small_nets import IDLE_NET, WARM_UP_NET, silencer, stand_in_edits

__all__ = ["IDLE_NET", "WARM_UP_NET", "silencer", "stand_in_edits"]
