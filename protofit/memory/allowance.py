"""The allowance for memory that Caffe's process holds outside its buffers on the CPU."""

from __future__ import annotations

from typing import Sequence

from protofit.memory.tally import NetTally
from protofit.model import Solver
from protofit.sizes import MIB

CPU_PROCESS = 16 * MIB
CPU_THREAD = 10 * MIB  # A prefetching thread's stack, and the records that it is decoding.

_CPU_TEMPORARIES = {"Nesterov": 1, "AdaGrad": 1, "RMSProp": 1, "AdaDelta": 2, "Adam": 1}


def on_cpu(nets: Sequence[NetTally], solver: Solver | None, test_bytes: int) -> dict[str, int]:
    """Caffe's CPU code touches nearly what its GPU code does. This is what it holds besides."""
    filled = sum(net.filled_weights for net in nets)
    in_use = sum(net.parts["weights"] for net in nets)
    return {
        "process": CPU_PROCESS + CPU_THREAD * sum(net.demand.threads for net in nets),
        # A test net lets go of weights of its own just before its buffers are first touched.
        "unshared weights": max(filled - in_use - test_bytes, 0),
        "solver temporaries": in_use * _CPU_TEMPORARIES.get(solver.type if solver else "", 0),
        "loaded data": sum(size for net in nets for _, size in net.whole_files),
    }
