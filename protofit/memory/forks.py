"""The earlier place of `passes.adjust_for_fork`."""

from protofit.memory.passes import adjust_for_fork as adjust

__all__ = ["adjust"]
