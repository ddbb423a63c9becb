"""What Caffe allocates for a net and a solver."""

from protofit.memory.estimate import (
    Estimate,
    add_up,
    is_priced,
    larger_of,
    predict,
)
from protofit.memory.graph import Graph
from protofit.memory.profile import PROFILES, Algorithm, Basis, Profile, Workspace
from protofit.memory.read_only import ReadOnlyDict
from protofit.memory.samples import Builder, build_deploy, build_net, build_nets
from protofit.memory.schedule import is_idle, lacks_loss
from protofit.memory.tally import LayerEstimate, NetEstimate, NetTally, Trained, tally

__all__ = [
    "PROFILES",
    "Algorithm",
    "Basis",
    "Builder",
    "Estimate",
    "Graph",
    "LayerEstimate",
    "NetEstimate",
    "NetTally",
    "Profile",
    "ReadOnlyDict",
    "Trained",
    "Workspace",
    "add_up",
    "build_deploy",
    "build_net",
    "build_nets",
    "is_idle",
    "is_priced",
    "lacks_loss",
    "larger_of",
    "predict",
    "tally",
]
