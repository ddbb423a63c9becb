"""Remedies for Chainer and CuPy."""

from __future__ import annotations

import re
from typing import Iterator

from protofit.run.log import RunPhase
from protofit.sizes import GIB, MIB, format_size
from protofit.tools.diagnose.clues import SIZE, as_bytes, message, requested_bytes
from protofit.tools.diagnose.scanning import Scene

_POOL = re.compile(rf"\((total|allocatedsofar:){SIZE}")
_LARGE = 256 * MIB  # More than most batches, if nothing else is on the card yet.
_VERY_LARGE: int = GIB
_BY_BATCH = (
    "Keep it in NumPy arrays and send one batch at a time, with to_gpu() inside the loop or with "
    "the updater's `device`."
)


def chainer_remedies(scene: Scene, phase: RunPhase | None) -> Iterator[str]:
    requested = requested_bytes(scene)
    if requested and requested >= min(_VERY_LARGE, max(_LARGE, _held(scene, requested))):
        yield (
            f"A single request of {format_size(requested)} suggests that the whole data set was "
            f"moved to the GPU. {_BY_BATCH}"
        )
    if phase == "test":
        yield (
            "Evaluate inside `with chainer.no_backprop_mode():`, and with a smaller batch, which "
            "changes no result."
        )
    else:
        yield (
            "Halve the batch size and accumulate gradients: divide the loss by 2, and call "
            "cleargrads() and update() once for every two calls of backward()."
        )
    if not requested:
        yield f"Check that the whole data set is not moved to the GPU. {_BY_BATCH}"
    yield "See with `protofit gpus` or nvidia-smi whether other programs use the card."


def _held(scene: Scene, requested: int) -> int:
    """What CuPy had before the request, which its older wording counts into the total."""
    match = _POOL.search(message(scene))
    if match is None:
        return _VERY_LARGE
    held = as_bytes(match[2])
    return held - requested if match[1] == "total" else held
