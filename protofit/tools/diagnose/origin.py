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
_GPUS = re.compile(r"Using GPUs (\d{1,3}(?:, ?\d{1,3}){0,63})")
_ITERATIONS = re.compile(r"Running for (\d{1,10}) iterations")
_NEW_STATUS = re.compile(r"CUDNN_STATUS_SUCCESS\s*\([1-5]\d{3}\s*vs")  # Before cuDNN 9: up to 14.
# NVCaffe prints these. nvidia-smi's "CUDA Version" is the driver's, and says nothing of the build.
_CUDA_VERSION = re.compile(r"\] CUDA version: (\d{1,2})0(\d)0")
_CUDNN_VERSION = re.compile(r"\] CuDNN version: (\d)(?:\d{3}|\.\d)")
# The first compute capability of each generation, newest first.
_CAPABILITIES = {
    (9, 0): r"\b(?:G?[HB][1-8]00|H20)\b|RTX 50[5-9]0|Blackwell",
    (8, 0): r"\b(?:A[1-4]0G?|A[18]00|A16|A2|L40?S?|L20)\b|RTX (?:[34]0[5-9]0|A\d)|\bAda\b|Orin",
    (7, 0): r"V100|TITAN (?:V|RTX)|\bT(?:4|[12]000)\b|RTX 20[6-8]0|Quadro RTX|GTX 16\d\d|Xavier",
    (3, 0): r"GTX? (?:\d{3}|10\d\d)(?!\d)|TITAN|(?:Tesla|Quadro|GRID) G?[KMP]\d|Tegra [XK]\d",
}


class Origin(NamedTuple):
    """What the log does not show is None. `clues` are those that the profile rests on.

    `iterations` is the number of batches that `caffe test` was to score.
    """

    mode: Mode | None = None
    iterations: int | None = None
    engine: Engine | None = None
    profile: str | None = None
    clues: tuple[str, ...] = ()
    fork: Fork | None = None
    gpus: tuple[int, ...] = ()


def origin_of(scene: Scene, head: str) -> Origin:
    text = f"{head}\n{scene.startup.preamble}\n{scene.around}"
    name, cuda, cudnn = (
        next(reversed(mark.findall(text)), None) for mark in (_CARD, _CUDA_VERSION, _CUDNN_VERSION)
    )
    card = _card(name.strip()) if name else None
    build = Build(
        is_python=False,
        cpu_only=False,
        cuda=(int(cuda[0]), int(cuda[1])) if cuda else None,
        cudnn=9 if _NEW_STATUS.search(scene.around) else int(cudnn) if cudnn else None,
    )
    clues = (
        card and card.name,
        build.cuda and "CUDA {}.{}".format(*build.cuda),
        build.cudnn and f"cuDNN {build.cudnn}",
    )
    engine: Engine | None = None
    if build.cudnn or _USES_CUDNN.search(scene.around):
        engine = "cudnn"
    elif _LACKS_CUDNN.search(head + scene.after):
        engine = "caffe"
    used = _GPUS.findall(scene.startup.preamble)
    iterations = _ITERATIONS.search(scene.own_run)
    return Origin(
        caffe_mode(scene),
        int(iterations[1]) if iterations else None,
        engine,
        ",".join(each.name for each in possible_profiles(card, build)) if any(clues) else None,
        tuple(clue for clue in clues if clue),
        fork_in_log(text),
        tuple(map(int, used[-1].split(","))) if used else (),
    )


def _card(name: str) -> Gpu | None:
    known = (each for each, mark in _CAPABILITIES.items() if re.search(mark, name, re.IGNORECASE))
    return next((Gpu(None, 0, name, capability=each) for each in known), None)
