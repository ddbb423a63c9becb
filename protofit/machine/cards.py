"""What NVIDIA's driver says of the cards, and their numbers in Caffe, which are not NVML's."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import psutil

from protofit.errors import GpuError
from protofit.files import exists
from protofit.notices import Notice

JETSON = "Jetson"

# A driver has only the versions of a call that existed in its day.
_PROCESS_CALL_VERSIONS = ("", "_v2")
_MOST_PROCESSES = 1024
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


@dataclass(frozen=True)
class GpuProcess:
    """`used_bytes` is None where the driver does not count by process, as on Windows."""

    pid: int
    name: str | None
    used_bytes: int | None

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.name else f"pid {self.pid}"


@dataclass(frozen=True)
class Gpu:
    """A card. `number` is Caffe's, or None if CUDA_VISIBLE_DEVICES hides it; `index` is NVML's.

    `capability` is its compute capability, such as (6, 1). What the driver does not report is None.
    """

    number: int | None
    index: int
    name: str
    uuid: str | None = None
    bus_id: str | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    processes: tuple[GpuProcess, ...] = ()
    capability: tuple[int, int] | None = None
    driver: str | None = None

    @property
    def shares_host_memory(self) -> bool:
        return self.name == JETSON

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name})"


def gpus() -> tuple[Gpu, ...]:
    """Every card: those that Caffe can use by their number, then the hidden ones.

    Raises GpuError when there is no driver or no card.
    """
    if exists(_JETSON_MARK):
        return (_jetson(),)
    with open_driver() as driver:
        ordered = _in_cuda_order(driver.cards())
        if not ordered:
            raise GpuError("the NVIDIA driver reports no card that this user may open")
        visible = _visible(ordered, driver)
    return (
        *(replace(card, number=number) for number, card in enumerate(visible)),
        *(card for card in ordered if card not in visible),
    )


def numbered(cards: Sequence[Gpu], numbers: Sequence[int], origin: str) -> tuple[Gpu, ...]:
    usable = {card.number: card for card in cards if card.number is not None}
    for number in numbers:
        if number not in usable:
            choices = ", ".join(map(str, usable.values())) or "none"
            if len(usable) < len(cards):
                choices += " (CUDA_VISIBLE_DEVICES hides the rest)"
            problem = f"{origin} names GPU {number}, which is not here"
            raise GpuError(f"{problem}; choose with --gpu among: {choices}")
    return tuple(usable[number] for number in numbers)


def as_cuda_numbers_them(chosen: Sequence[Gpu]) -> tuple[list[int], str]:
    """Their numbers for a child, and the CUDA_VISIBLE_DEVICES that makes sure of them.

    They are the numbers that hold without the variable too, since a container does not get it.
    """
    if chosen and all(card.uuid and not _is_instance(card.uuid) for card in chosen):
        with open_driver() as driver:
            uuids = [card.uuid for card in _in_cuda_order(driver.cards()) if card.uuid]
        return [uuids.index(str(card.uuid)) for card in chosen], ",".join(uuids)
    return [card.number or 0 for card in chosen], ""


def numbering_warnings(cards: Sequence[Gpu]) -> tuple[Notice, ...]:
    if not _fastest_goes_first(cards) or _bus_ids_from_cuda():
        return ()
    message = (
        "the cards differ and CUDA could not be asked for its order, so they are numbered by their "
        "slots; set CUDA_DEVICE_ORDER=PCI_BUS_ID to make Caffe number them the same way"
    )
    return (Notice("gpu_order", message),)


@contextmanager
def rereading(card: Gpu) -> Iterator[Callable[[], Gpu | None]]:
    """A function that gives the card's present state."""
    if exists(_JETSON_MARK):
        yield partial(_jetson, with_swap=True)
        return
    with open_driver() as driver:
        if card.uuid and _is_instance(card.uuid):
            yield partial(driver.instance, card, card.uuid)
        else:
            yield partial(driver.card, card.index)


def _jetson(with_swap: bool = False) -> Gpu:
    """Its GPU has no memory but the host's, and often no NVML."""
    host = psutil.virtual_memory()
    used = host.total - host.available + (psutil.swap_memory().used if with_swap else 0)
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
    variables = {name: it for name, it in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=30)
        return answer.stdout.split()
    return []


def _visible(cards: list[Gpu], driver: Driver) -> list[Gpu]:
    """An entry is a number or the start of a UUID. The first bad entry ends the list."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return cards
    visible: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        if _is_instance(entry):
            return visible or _instance_named(entry, cards, driver)
        named = [
            card
            for number, card in enumerate(cards)
            if entry == str(number) or (entry and (card.uuid or "").startswith(entry))
        ]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _is_instance(uuid: str) -> bool:
    """A part of a card that MIG has divided. CUDA uses only one."""
    return uuid.startswith("MIG-")


def _instance_named(uuid: str, cards: list[Gpu], driver: Driver) -> list[Gpu]:
    """If the driver does not list it, its memory is not known, but its kind of card may be."""
    if found := next(filter(None, (driver.instance(card, uuid) for card in cards)), None):
        return [found]
    possible = [card for card in cards if card.uuid and card.uuid in uuid] or cards
    if len({card.name for card in possible}) > 1:
        return []
    unknown: dict[str, Any] = dict.fromkeys(("total_bytes", "used_bytes", "free_bytes"))
    return [replace(possible[0], uuid=uuid, processes=(), **unknown)]


class Driver:
    """What NVML says of the cards. Any one question may go unanswered."""

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        mismatch = getattr(nvml, "NVMLLibraryMismatchError", nvml.NVMLError)
        self._refusals = (nvml.NVMLError, mismatch, AttributeError, UnicodeError)

    def cards(self) -> list[Gpu]:
        """The count includes cards that this user may not open, which CUDA leaves out too."""
        return list(filter(None, map(self.card, range(self._ask("nvmlDeviceGetCount") or 0))))

    def card(self, index: int) -> Gpu | None:
        handle = self._ask("nvmlDeviceGetHandleByIndex", index)
        if handle is None:
            return None
        pci = self._ask("nvmlDeviceGetPciInfo", handle)
        card = Gpu(
            number=None,
            index=index,
            name=_text(self._ask("nvmlDeviceGetName", handle)) or "unknown card",
            uuid=self._uuid(handle),
            bus_id=pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}",
            capability=self._ask("nvmlDeviceGetCudaComputeCapability", handle),
            driver=_text(self._ask("nvmlSystemGetDriverVersion")),
        )
        return self._with_memory(card, handle)

    def instance(self, card: Gpu, uuid: str) -> Gpu | None:
        """The MIG instance of `card` whose UUID starts so."""
        whole = self._ask("nvmlDeviceGetHandleByIndex", card.index)
        for place in range(self._ask("nvmlDeviceGetMaxMigDeviceCount", whole) or 0):
            handle = self._ask("nvmlDeviceGetMigDeviceHandleByIndex", whole, place)
            if handle and (self._uuid(handle) or "").startswith(uuid):
                return self._with_memory(replace(card, uuid=self._uuid(handle)), handle)
        return None

    def computing(self, index: int) -> set[int]:
        """The processes that only compute. A desktop's programs draw, and may compute too."""
        handle = self._ask("nvmlDeviceGetHandleByIndex", index)
        if handle is None:
            return set()
        return self._running("Compute", handle).keys() - self._running("Graphics", handle).keys()

    def _uuid(self, handle: Any) -> str | None:
        return _text(self._ask("nvmlDeviceGetUUID", handle))

    def _with_memory(self, card: Gpu, handle: Any) -> Gpu:
        memory = self._ask("nvmlDeviceGetMemoryInfo", handle)
        return replace(
            card,
            total_bytes=memory and memory.total,
            used_bytes=memory and memory.used,
            free_bytes=memory and memory.free,
            processes=self._processes(handle),
        )

    def _processes(self, handle: Any) -> tuple[GpuProcess, ...]:
        """Largest first. One that computes and draws is in both lists, with all that it has."""
        used: dict[int, int | None] = {}
        for kind in ("Compute", "Graphics"):
            for pid, amount in self._running(kind, handle).items():
                used[pid] = used.get(pid) or amount
        processes = (GpuProcess(pid, self._name_of(pid), amount) for pid, amount in used.items())
        return tuple(sorted(processes, key=lambda process: -(process.used_bytes or 0)))

    def _running(self, kind: str, handle: Any) -> dict[int, int | None]:
        call = f"nvmlDeviceGet{kind}RunningProcesses"
        for version in _PROCESS_CALL_VERSIONS:
            if (answer := self._ask(call + version, handle)) is not None:
                return {process.pid: process.usedGpuMemory for process in answer}
        return _first_version(self._ask("_nvmlGetFunctionPointer", call), handle)

    def _name_of(self, pid: int) -> str | None:
        command = _text(self._ask("nvmlSystemGetProcessName", pid))
        if command:
            return re.split(r"[/\\]", command.split(" -")[0])[-1]
        with suppress(psutil.Error):
            return psutil.Process(pid).name()
        return None

    def _ask(self, call: str, *arguments: object) -> Any:
        with suppress(*self._refusals):
            return getattr(self._nvml, call)(*arguments)
        return None


@contextmanager
def open_driver() -> Iterator[Driver]:
    nvml = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise GpuError(f"no working NVIDIA driver was found ({error})") from None
    try:
        yield Driver(nvml)
    finally:
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


def _first_version(function: Any, handle: Any) -> dict[int, int | None]:
    """Driver 430 has only this version of the list of processes, which pynvml no longer calls."""

    class Entry(ctypes.Structure):
        _fields_ = (("pid", ctypes.c_uint), ("used", ctypes.c_longlong))  # -1 if it is not known.

    count, entries = ctypes.c_uint(_MOST_PROCESSES), (Entry * _MOST_PROCESSES)()
    if function is None or function(handle, ctypes.byref(count), entries) != 0:
        return {}
    return {each.pid: None if each.used < 0 else each.used for each in entries[: count.value]}


def _text(value: str | bytes | None) -> str | None:
    """Before version 11.515, pynvml returns bytes."""
    return os.fsdecode(value) if value else None
