"""What Caffe allocates for a net and a solver."""

from protofit.memory.estimate import (
    Device,
    Engine,
    Estimate,
    LayerEstimate,
    NetEstimate,
    estimate,
    larger_of,
    tally,
)
from protofit.memory.graph import Graph
from protofit.memory.profile import PROFILES, Algorithm, Basis, Profile, Workspace
from protofit.memory.read_only import ReadOnlyDict
from protofit.memory.samples import build_deploy, build_nets

__all__ = [
    "PROFILES",
    "Algorithm",
    "Basis",
    "Device",
    "Engine",
    "Estimate",
    "Graph",
    "LayerEstimate",
    "NetEstimate",
    "Profile",
    "ReadOnlyDict",
    "Workspace",
    "build_deploy",
    "build_nets",
    "estimate",
    "larger_of",
    "tally",
]
