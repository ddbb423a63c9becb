"""Tells a card that cuDNN's handles have filled from a cuDNN that never worked."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from protofit.errors import ProtofitError
from protofit.memory import build_nets
from protofit.model.forks import NVCAFFE, fork_in_log
from protofit.run.log import RunPhase
from protofit.run.signatures import Signature
from protofit.tools.diagnose.rebuilding import models_set_up
from protofit.tools.diagnose.scanning import Scene

_MANY = 30
_IN_A_CUDNN_LAYER = re.compile(r"\bcudnn_\w+_layer\.cpp")
_NO_ROOM = re.compile(r"INTERNAL_ERROR|NOT_INITIALIZED|ALLOC|\((?:[124]|1001|400[04])\s*vs")
_CHOOSING_AN_ALGORITHM = re.compile(r"@ +0x\w+ +caffe::CuDNN[^@\n]{1,80}::Reshape")
_MAKING_A_HANDLE = re.compile(r"@ +0x\w+ +caffe::CuDNN[^@\n]{1,80}::LayerSetUp")
_IN_A_TEST_NET = re.compile(r"@ +0x\w+ +caffe::[^@\n]{1,80}::InitTestNets")
_HANDLES_COST = "take the same memory at any batch size, so a smaller batch alone does not help."
_TO_TELL = (
    "To tell which, watch `protofit gpus --watch` or nvidia-smi during a run. If the card fills "
    "up, it is memory. If it fails on a card with room, check that the versions of the driver, "
    "CUDA and cuDNN match each other, the build and the card."
)


def explain_handles(
    scene: Scene, phase: RunPhase | None, head: str
) -> tuple[Signature, int | None]:
    """What the failure means. If handles are to be saved, their number too: 0 if it is unknown."""
    signature = scene.failure.signature
    if not _may_lack_room(scene, phase, head):
        return signature, None
    made = _many_made(scene)
    if made is not None:
        meaning = (
            "cuDNN's handles filled the card. Each layer on cuDNN makes its own, and there was no "
            f"room for one more after {f'about {made}' if made else 'many'} were made. They "
            f"{_HANDLES_COST}"
        )
        return replace(signature, cause="gpu_memory", meaning=meaning, advice=()), made
    if not _MAKING_A_HANDLE.search(scene.after):
        return signature, None
    uncounted = None if scene.startup.printout else 0
    # A broken cuDNN would have failed in the training net, which has nearly the same layers.
    worked = uncounted is not None and _IN_A_TEST_NET.search(scene.after)
    if worked or signature.cause == "gpu_memory":
        meaning = (
            "The card had no room for a layer's cuDNN handles. Each layer on cuDNN makes its own, "
            f"and they {_HANDLES_COST}"
        )
        return replace(signature, cause="gpu_memory", meaning=meaning, advice=()), uncounted
    meaning = (
        "cuDNN could not make a layer's handles. Either the card is full, or the installation is "
        f"broken. Handles {_HANDLES_COST}"
    )
    return replace(signature, meaning=meaning, advice=(_TO_TELL,)), uncounted


def _may_lack_room(scene: Scene, phase: RunPhase | None, head: str) -> bool:
    line = scene.failure.line
    if not (phase == "setup" and _IN_A_CUDNN_LAYER.search(line) and _NO_ROOM.search(line)):
        return False
    if scene.failure.cause == "host_memory":
        return False
    return not (_CHOOSING_AN_ALGORITHM.search(scene.after) or _shares_handles(head))


def _many_made(scene: Scene) -> int | None:
    """None if few are seen, and 0 if many layers were set up whose types the log has lost."""
    with suppress(ProtofitError):
        graphs = [
            build_nets(model, cudnn=True)[0] for model in models_set_up(scene.startup.printout)
        ]
        if graphs:
            made = sum(rule.handles for graph in graphs for rule in graph.rules)
            return made if made >= _MANY else None
    return 0 if scene.before.count("] Setting up ") >= _MANY else None


def _shares_handles(head: str) -> bool:
    fork = fork_in_log(head)
    return fork is not None and fork.family == NVCAFFE
