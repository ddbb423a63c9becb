"""What a model would need in a build whose cuDNN convolves in 3D, which stock Caffe's does not."""

from __future__ import annotations

from protofit.layers import CUDNN_3D, with_3d_cudnn
from protofit.memory.estimate import Estimate, add_up, is_priced
from protofit.memory.graph import Graph
from protofit.memory.profile import Profile
from protofit.memory.samples import build_nets
from protofit.memory.tally import tally
from protofit.model import Model


def estimate_with_3d_cudnn(model: Model, overhead: int | None, profile: Profile) -> Estimate | None:
    """None if no layer would gain by such a build."""
    graph, *tests = (Graph(with_3d_cudnn(each.context)) for each in build_nets(model))
    if not any(rule.convolved and rule.derived_from() == CUDNN_3D for rule in graph.rules):
        return None
    prices = profile if is_priced("gpu", overhead) else None
    first = tally(model, graph, prices)
    nets = [first, *(tally(model, test, prices, first.trained) for test in tests)]
    return add_up(model, nets, "gpu", overhead, profile)
