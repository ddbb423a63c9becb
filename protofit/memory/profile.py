"""What a card and its libraries cost beyond Caffe's buffers. docs/memory.md has the method."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Mapping

from protofit.sizes import MIB

Basis = Literal["calibrated", "measured", "fitted", "reported"]
Workspace = Literal["capped", "uncapped", "pooled", "shared"]
Algorithm = Literal["copies", "winograd"]

_MACHINES = {
    "pascal": "a GTX 10 or older card, CUDA up to 10.1 and cuDNN up to 7",
    "volta": "a Volta or RTX 20 card, CUDA up to 10.1 and cuDNN 7",
    "ampere": "CUDA 10.2 to 11 and cuDNN 7 or 8",
    "hopper": "CUDA 12 or newer and cuDNN 8 or 9",
}
_BASES = {
    "calibrated": "measured on this machine",
    "measured": "measured on another machine",
    "fitted": "fitted to published figures",
    "reported": "reported by users, not measured",
}


@dataclass(frozen=True)
class Profile:
    """Sizes are in bytes.

    `context` includes the first cuBLAS handle, and `cudnn` is added once if any handle is made.
    `thread` is for each prefetching data layer in each net, `handle` for each cuDNN handle, and
    `stream` more for each handle of a convolution.

    `workspace` says how the build keeps the convolutions' workspace: as stock Caffe, the copied
    cuDNN 8 port, TSN or NVCaffe does. `algorithm` is the law for the size of one copy of it.
    """

    name: str
    basis: Basis
    context: int
    cudnn: int
    thread: int
    handle: int
    stream: int
    workspace: Workspace
    algorithm: Algorithm

    def __str__(self) -> str:
        return f"{self.name} ({_BASES[self.basis]})"

    @property
    def machines(self) -> str:
        """Of a built-in profile: how users can tell that it is theirs."""
        name, _, port = self.name.partition("-")
        return f"{_MACHINES[name]} (Qengineering's port)" if port else _MACHINES[name]


def _stock(name: str, basis: Basis, algorithm: Algorithm, **mib: float) -> Profile:
    """A term that is left out is 0, or the figures cannot tell it from the context or a handle."""
    sizes = {"cudnn": 0, "stream": 0, **{term: round(size * MIB) for term, size in mib.items()}}
    return Profile(name, basis, workspace="capped", algorithm=algorithm, **sizes)


# Fitted to 64 peaks that nicklhy/DLInfBench published, under CUDA 8 and cuDNN 5.1. A thread makes a
# cuBLAS handle, and those were tiny then.
_PASCAL = _stock("pascal", "fitted", "winograd", context=245, thread=0, handle=0.35)
# Fitted to 47 more of its peaks, under CUDA 9 and cuDNN 7.1. A thread is assumed to cost a handle.
_VOLTA = _stock("volta", "fitted", "winograd", context=680, thread=1.4, handle=1.4)
# Users' loose reports of CUDA 11 and cuDNN 8. They give 8 to 11 MiB for a handle.
_AMPERE = _stock("ampere", "reported", "copies", context=900, cudnn=400, thread=10, handle=10)
# Measured on one H200, under CUDA 13.0 and cuDNN 9.19.
_HOPPER = _stock("hopper", "measured", "copies", context=586, thread=66, handle=8.78, stream=0.55)


def _with_port(stock: Profile) -> tuple[Profile, Profile]:
    return stock, replace(stock, name=f"{stock.name}-uncapped", workspace="uncapped")


PROFILES: Mapping[str, Profile] = {
    it.name: it for it in (_PASCAL, _VOLTA, *_with_port(_AMPERE), *_with_port(_HOPPER))
}
