"""The allowance for memory that Caffe's process holds outside its buffers on the CPU."""

from __future__ import annotations

from typing import Sequence

from protofit.layers import Rule
from protofit.model import Solver
from protofit.sizes import MIB

CPU_PROCESS = 16 * MIB
CPU_THREAD = 10 * MIB  # A prefetching thread's stack, and the records that it is decoding.

_CPU_TEMPORARIES = {"Nesterov": 1, "AdaGrad": 1, "RMSProp": 1, "AdaDelta": 2, "Adam": 1}


def on_cpu(rules: Sequence[Rule], solver: Solver | None, test_bytes: int) -> dict[str, int]:
    """Caffe's CPU code touches nearly what its GPU code does. This is what it holds besides."""
    weights = [buffer for rule in rules for buffer in rule.buffers if buffer.kind == "weights"]
    in_use = sum(buffer.size for buffer in weights if buffer.touched)
    return {
        "process": CPU_PROCESS + CPU_THREAD * sum(rule.prefetches for rule in rules),
        # A test net lets go of weights of its own just before its buffers are first touched.
        "unshared weights": max(sum(buffer.size for buffer in weights) - in_use - test_bytes, 0),
        "solver temporaries": in_use * _CPU_TEMPORARIES.get(solver.type if solver else "", 0),
        "loaded data": sum(rule.host_bytes for rule in rules if rule.whole_file),
    }
