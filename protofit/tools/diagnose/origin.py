"""What a Caffe log tells of its run, and of its machine, which may not be this one."""

from __future__ import annotations

import re
from typing import NamedTuple

from protofit.machine import Gpu
from protofit.machine.build import Build
from protofit.machine.profile_choice import possible_profiles
from protofit.model.forks import Fork, fork_in_log
from protofit.options import Engine, Mode
from protofit.tools.diagnose.clues import caffe_mode
from protofit.tools.diagnose.scanning import Scene

_USES_CUDNN = re.compile(r"caffe::CuDNN|\bcudnn_\w+\.(?:cpp|cu)|CUDNN_STATUS")
_LACKS_CUDNN = re.compile(r"caffe::ConvolutionLayer<\w*>::\w+_gpu|USE_CUDNN is not defined")
_CARD = re.compile(
    r"\] GPU (?:\d+|device name): ((?:(?![IWEF]\d{4}(?:\d{4})? \d)[A-Za-z\d ()-]){1,60})"
)
_DRIVER = re.compile(r"Driver Version: (\d{3}\.\d+)")  # Many job scripts run nvidia-smi.
_UNCAPPED = "cuDNN did not return a suitable algorithm"  # Only that port has these words.
_GPUS = re.compile(r"Using GPUs (\d{1,3}(?:, ?\d{1,3}){0,63})")
_ITERATIONS = re.compile(r"Running for (\d{1,10}) iterations")
_NEW_STATUS = re.compile(r"CUDNN_STATUS_SUCCESS\s*\([1-5]\d{3}\s*vs")  # Before cuDNN 9: up to 14.
# NVCaffe prints these. nvidia-smi's "CUDA Version" is the driver's, and says nothing of the build.
_CUDA_VERSION = re.compile(r"\] CUDA version: (\d{1,2})0(\d)0")
_CUDNN_VERSION = re.compile(r"\] CuDNN version: (\d)(?:\d{3}|\.\d)")
# The first that matches. Where a name spans generations, it has the one that rules out least.
_CAPABILITIES = {
    (9, 0): r"\b(?:G?[HB][1-8]00|H20)\b|RTX 50[5-9]0|Blackwell",
    (8, 0): r"\b(?:A[1-4]0G?|A[18]00|A16|A2|L40?S?|L20)\b|RTX (?:[34]0[5-9]0|A\d)|\bAda\b|Orin",
    (7, 0): r"V100|TITAN (?:V|RTX)|\bT(?:4|[12]000)\b|RTX 20[6-8]0|Quadro RTX|GTX 16\d\d|Xavier",
    (3, 0): r"Tesla K\d",
    (5, 0): r"GTX? (?:\d{3}|10\d\d)(?!\d)|TITAN|(?:Tesla|Quadro|GRID) G?[KMP]\d|Tegra [XK]\d",
}


class Origin(NamedTuple):
    """What the log does not show is None.

    `iterations` is the number of batches that `caffe test` was to score. `profile` names the
    built-in profiles that the log leaves possible, as --profile does.
    """

    mode: Mode | None = None
    iterations: int | None = None
    engine: Engine | None = None
    profile: str | None = None
    card: str | None = None
    fork: Fork | None = None
    gpus: tuple[int, ...] = ()


def origin_of(scene: Scene, head: str) -> Origin:
    text = f"{head}\n{scene.startup.preamble}\n{scene.around}"
    name, driver, cuda, cudnn = (
        next(reversed(mark.findall(text)), None)
        for mark in (_CARD, _DRIVER, _CUDA_VERSION, _CUDNN_VERSION)
    )
    name, fork = (name or "").strip(), fork_in_log(text)
    known = (each for each, mark in _CAPABILITIES.items() if re.search(mark, name, re.IGNORECASE))
    card = Gpu(None, 0, name, capability=next(known, None), driver=driver)
    build = Build(
        is_python=False,
        cpu_only=False,
        cuda=(int(cuda[0]), int(cuda[1])) if cuda else None,
        cudnn=9 if _NEW_STATUS.search(scene.around) else int(cudnn) if cudnn else None,
        workspace="uncapped" if _UNCAPPED in scene.around else fork.workspace if fork else None,
    )
    has_clues = any((name, driver, build.cuda, build.cudnn, build.workspace))
    engine: Engine | None = None
    if build.cudnn or _USES_CUDNN.search(scene.around):
        engine = "cudnn"
    elif _LACKS_CUDNN.search(head + scene.after):
        engine = "caffe"
    used, iterations = _GPUS.findall(scene.startup.preamble), _ITERATIONS.search(scene.own_run)
    return Origin(
        mode=caffe_mode(scene),
        iterations=int(iterations[1]) if iterations else None,
        engine=engine,
        profile=",".join(it.name for it in possible_profiles(card, build)) if has_clues else None,
        card=name or None,
        fork=fork,
        gpus=tuple(map(int, used[-1].split(","))) if used else (),
    )
