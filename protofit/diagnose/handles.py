"""Tells a card that cuDNN's handles have filled from a cuDNN that never worked."""

from __future__ import annotations

import re
from contextlib import suppress

from protofit.diagnose.rebuilding import models_set_up
from protofit.diagnose.scanning import Scene
from protofit.errors import ProtofitError
from protofit.memory import build_nets
from protofit.model.flavour import NVCAFFE, flavour_in_log
from protofit.run.log import RunPhase

_MANY = 30
_IN_A_CUDNN_LAYER = re.compile(r"\bcudnn_\w+_layer\.cpp")
_NO_ROOM = re.compile(r"INTERNAL_ERROR|NOT_INITIALIZED|ALLOC|\((?:[124]|1001|400[04])\s*vs")
_CHOOSING_AN_ALGORITHM = re.compile(r"@ +0x\w+ +caffe::CuDNN[^@\n]{1,80}::Reshape")


def handles_that_filled(scene: Scene, phase: RunPhase | None, head: str) -> int | None:
    """How many were made before there was no room for one more; None for any other death.

    It is 0 when the log shows many layers being set up, but has lost the text that tells their
    types.
    """
    line = scene.failure.line
    if not (phase == "setup" and _IN_A_CUDNN_LAYER.search(line) and _NO_ROOM.search(line)):
        return None
    if scene.failure.cause == "host_memory":
        return None
    if _CHOOSING_AN_ALGORITHM.search(scene.after) or _shares_handles(head):
        return None
    with suppress(ProtofitError):
        graphs = [
            build_nets(model, cudnn=True)[0] for model in models_set_up(scene.startup.printout)
        ]
        if graphs:
            made = sum(rule.handles for graph in graphs for rule in graph.rules)
            return made if made >= _MANY else None
    return 0 if scene.before.count("] Setting up ") >= _MANY else None


def _shares_handles(head: str) -> bool:
    flavour = flavour_in_log(head)
    return flavour is not None and flavour.family == NVCAFFE
