"""These have moved to `unknown`."""

from protofit.layers.unknown import Seen, layer_key, net_key, packed, tops_for

__all__ = ["Seen", "layer_key", "net_key", "packed", "tops_for"]
