"""Runs one Python layer by itself on the CPU, to see the shapes of its tops.

The rest of the net stays out, so no weights are made, no database is opened, and this Caffe need
not know a fork's layers.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from protofit.errors import CaffeError
from protofit.layers import small_nets
from protofit.machine import Caffe
from protofit.model import Layer, Model, Phase, Shape
from protofit.run.process import Process, environment, scratch_folder
from protofit.run.signatures import find_failure
from protofit.sizes import GIB
from protofit.text import encode
from protofit.wording import runs

_PROBE = Path(__file__).with_name("shape_probe.py")
_MODULE = "protofit_shape_probe"
_MARK = "protofit: shapes "
_DATA_PASSES = 20
_SAMPLING_SECONDS = 3.0  # After the first pass, a slow layer gets no more than this.
_MOST_MEMORY = 4 * GIB
_LINES_KEPT = 200


def probe(
    model: Model, caffe: Caffe, layer: Layer, phase: Phase, bottoms: Sequence[Shape], seconds: float
) -> list[tuple[Shape, ...]]:
    """The tops after each pass. Raises CaffeError if there was none."""
    passes = 1 if bottoms else _DATA_PASSES
    with scratch_folder() as folder:
        script, solver = folder / f"{_MODULE}.py", folder / "solver.prototxt"
        shutil.copyfile(_PROBE, script)
        net = small_nets.around_python_layer(layer, phase, bottoms, _MODULE)
        solver.write_bytes(_solver(net, passes, folder))
        words = (
            [script, solver, passes] if caffe.identity.is_python else ["train", "-solver", solver]
        )
        variables = environment(model, (), caffe.path)
        variables.update(
            PYTHONPATH=os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(folder)])),
            PROTOFIT_LAYER=small_nets.python_class(layer),
            CUDA_VISIBLE_DEVICES="",
            TMPDIR=str(folder),
            HDF5_USE_FILE_LOCKING="FALSE",
        )
        command = [str(word) for word in (caffe.path, *words)]
        with Process(command, model.root, variables, folder / "log") as process:
            return _follow(process, passes, seconds)


def _solver(net: bytes, passes: int, folder: Path) -> bytes:
    return (
        b'train_net_param {\n%s\n}\nmax_iter: %d base_lr: 0 lr_policy: "fixed" solver_mode: CPU\n'
        b"snapshot_after_train: false snapshot_prefix: %s\n"
    ) % (net, passes, encode((folder / "snapshot").as_posix()))


def _follow(process: Process, passes: int, seconds: float) -> list[tuple[Shape, ...]]:
    import psutil

    limit = min(_MOST_MEMORY, psutil.virtual_memory().available // 2)
    deadline = time.monotonic() + seconds
    seen: list[tuple[Shape, ...]] = []
    tail: deque[str] = deque(maxlen=_LINES_KEPT)
    problem = ""
    while len(seen) < passes and not problem:
        process.wait(0.02)
        status = process.status
        for line in process.new_lines():
            if line.startswith(_MARK):
                seen.append(tuple(map(tuple, json.loads(line[len(_MARK) :]))))
            elif line.strip():
                tail.append(line)
        if seen:
            deadline = min(deadline, time.monotonic() + _SAMPLING_SECONDS)
        if status is not None:
            failure = None if status == 1 else find_failure(tail)  # 1 follows a traceback.
            last = tail[-1] if tail and status >= 0 else runs.ended(status)
            problem = failure.line if failure else last
        elif _resident(process) > limit:
            problem = runs.held_too_much(limit)
        elif time.monotonic() > deadline:
            problem = runs.gave_nothing(seconds)
    if not seen:
        raise CaffeError(problem)
    return seen


def _resident(process: Process) -> int:
    """Of the largest process, without mapped files such as databases."""
    import psutil

    sizes = [0]
    for member in process.family():
        with suppress(psutil.Error):
            memory = member.memory_info()
            sizes.append(memory.rss - getattr(memory, "shared", 0))
    return max(sizes)
