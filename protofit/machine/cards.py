"""The cards as Caffe numbers them, which is CUDA's way and not NVML's."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Callable, Iterator, Sequence

from protofit.errors import GpuError
from protofit.files import exists
from protofit.machine.nvml import JETSON, Gpu, open_driver
from protofit.notices import Notice
from protofit.wording import machines

_JETSON_MARK = Path("/etc/nv_tegra_release")

# In a process of its own, because CUDA reads its environment once and cannot be shut down.
_ASK_CUDA = """
import ctypes, os
cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
cuda.cuInit(0)
number, device, bus_id = 0, ctypes.c_int(), ctypes.create_string_buffer(32)
while cuda.cuDeviceGet(ctypes.byref(device), number) == 0:
    cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device)
    print(bus_id.value.decode().lower().rpartition(".")[0][-10:])
    number += 1
"""


def gpus() -> tuple[Gpu, ...]:
    """Every card: those that Caffe can use by their number, then the hidden ones.

    Raises GpuError when there is no driver or no card.
    """
    if exists(_JETSON_MARK):
        return (_jetson(),)
    with open_driver() as driver:
        cards = driver.cards()
    if not cards:
        raise GpuError(machines.NO_OPEN_CARD)
    ordered = _in_cuda_order(cards)
    visible = _visible(ordered)
    return (
        *(replace(card, number=number) for number, card in enumerate(visible)),
        *(card for card in ordered if card not in visible),
    )


def numbered(cards: Sequence[Gpu], numbers: Sequence[int], origin: str) -> tuple[Gpu, ...]:
    usable = {card.number: card for card in cards if card.number is not None}
    for number in numbers:
        if number not in usable:
            hides_some = len(usable) < len(cards)
            raise GpuError(machines.no_such_card(origin, number, usable.values(), hides_some))
    return tuple(usable[number] for number in numbers)


def numbering_warnings(cards: Sequence[Gpu]) -> tuple[Notice, ...]:
    return (machines.GPU_ORDER,) if _fastest_goes_first(cards) and not _bus_ids_from_cuda() else ()


@contextmanager
def rereading(card: Gpu) -> Iterator[Callable[[], Gpu | None]]:
    """A function that gives the card's present state."""
    if exists(_JETSON_MARK):
        yield _jetson
        return
    with open_driver() as driver:
        yield lambda: driver.card(card.index)


def _jetson() -> Gpu:
    """Its GPU has no memory but the host's, and often no NVML."""
    import psutil

    host = psutil.virtual_memory()
    used = host.total - host.available
    return Gpu(0, 0, JETSON, total_bytes=host.total, used_bytes=used, free_bytes=host.available)


def _fastest_goes_first(cards: Sequence[Gpu]) -> bool:
    differ = len({card.name for card in cards}) > 1
    return differ and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def _in_cuda_order(cards: list[Gpu]) -> list[Gpu]:
    asked = _bus_ids_from_cuda() if _fastest_goes_first(cards) else []
    place = {bus_id: place for place, bus_id in enumerate(asked)}
    return sorted(
        cards, key=lambda card: (place.get(card.bus_id or "", len(place)), card.bus_id or "")
    )


@lru_cache(maxsize=None)
def _bus_ids_from_cuda() -> list[str]:
    import subprocess

    variables = {name: it for name, it in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=30)
        return answer.stdout.split()
    return []


def _visible(cards: list[Gpu]) -> list[Gpu]:
    """An entry is a number or the start of a UUID. The first bad entry ends the list."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return cards
    visible: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        named = [
            card
            for number, card in enumerate(cards)
            if entry == str(number) or (entry and (card.uuid or "").startswith(entry))
        ]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible
