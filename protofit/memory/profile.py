"""What a card and its libraries cost beyond Caffe's buffers. docs/memory.md has the method."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Mapping, NamedTuple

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


class Figure(NamedTuple):
    mib: float
    origin: Literal["measured", "fitted", "reported", "assumed"]


_INCLUDED = 0  # The figures that were published cannot tell it from the context, or the handle.

FIGURES: Mapping[str, Mapping[str, Figure]] = {
    # Fitted to 64 peaks that nicklhy/DLInfBench published, under CUDA 8 and cuDNN 5.1.
    "pascal": {
        "context": Figure(245, "fitted"),
        "cudnn": Figure(_INCLUDED, "fitted"),
        "thread": Figure(0, "assumed"),  # It makes a cuBLAS handle, and those were tiny then.
        "handle": Figure(0.35, "fitted"),
        "stream": Figure(_INCLUDED, "fitted"),
    },
    # Fitted to 47 more of its peaks, under CUDA 9 and cuDNN 7.1.
    "volta": {
        "context": Figure(680, "fitted"),
        "cudnn": Figure(_INCLUDED, "fitted"),
        "thread": Figure(1.4, "assumed"),
        "handle": Figure(1.4, "fitted"),
        "stream": Figure(_INCLUDED, "fitted"),
    },
    # Users' loose reports of CUDA 11 and cuDNN 8. They give 8 to 11 MiB for a handle.
    "ampere": {
        "context": Figure(900, "reported"),
        "cudnn": Figure(400, "reported"),
        "thread": Figure(10, "assumed"),
        "handle": Figure(10, "reported"),
        "stream": Figure(_INCLUDED, "reported"),
    },
    # Measured on one H200, under CUDA 13.0 and cuDNN 9.19.
    "hopper": {
        "context": Figure(586, "measured"),
        "cudnn": Figure(0, "measured"),
        "thread": Figure(66, "measured"),
        "handle": Figure(8.78, "measured"),
        "stream": Figure(0.55, "measured"),
    },
}


def _stock(name: str, basis: Basis, algorithm: Algorithm) -> Profile:
    sizes = {term: round(figure.mib * MIB) for term, figure in FIGURES[name].items()}
    return Profile(name, basis, workspace="capped", algorithm=algorithm, **sizes)


def _with_port(stock: Profile) -> tuple[Profile, Profile]:
    return stock, replace(stock, name=f"{stock.name}-uncapped", workspace="uncapped")


PROFILES: Mapping[str, Profile] = {
    profile.name: profile
    for profile in (
        _stock("pascal", "fitted", "winograd"),
        _stock("volta", "fitted", "winograd"),
        *_with_port(_stock("ampere", "reported", "copies")),
        *_with_port(_stock("hopper", "measured", "copies")),
    )
}
