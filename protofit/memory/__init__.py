"""What Caffe allocates for a net and a solver."""

from protofit.memory.counting import LayerEstimate, NetEstimate
from protofit.memory.estimate import BUILDS, Estimate, predict
from protofit.memory.graph import Graph
from protofit.memory.passes import is_idle, lacks_loss
from protofit.memory.profile import PROFILES, Algorithm, Basis, Profile, Workspace
from protofit.memory.samples import build_deploy, build_net, build_nets
