"""The earlier names of `memory.notices`."""

from protofit.memory.notices import NetNotices as Doubts
from protofit.memory.notices import estimate_notices as caveats
from protofit.memory.notices import many_handles

__all__ = ["Doubts", "caveats", "many_handles"]
