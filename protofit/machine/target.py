"""The target: all that is known of where a model is to run, checked once and passed whole."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, Literal, Sequence, Union, get_args

from protofit.arguments import as_card_numbers, as_choice
from protofit.errors import GpuError, Notice, OptionError
from protofit.machine.cards import gpus, numbered, numbering_warnings
from protofit.machine.installation import Caffe, find_caffe
from protofit.machine.nvml import Gpu
from protofit.machine.profile_choice import FoundProfile, find_profile, named_profile
from protofit.memory import PROFILES, Device, Engine, Profile
from protofit.model import Model
from protofit.sizes import Size, may_lack_its_unit, parse_memory, parse_share, parse_size
from protofit.wording import machines, misuse

PathLike = Union[str, "os.PathLike[str]"]
Cards = Union[int, str, Sequence[int]]
Purpose = Literal["estimate", "fit", "run"]
"""An estimate needs nothing, fitting needs a budget, and a run needs its cards to be here."""


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """`gpu` has the numbers that the user gave, and `cards` the chosen cards, if they are here.

    `memory_bytes` was given, or else was free when the target was made; it is 0 if not known.
    `profile` is `assumed` when nothing is known of the card and its libraries.
    """

    device: Device
    gpu: tuple[int, ...]
    cards: tuple[Gpu, ...]
    caffe: Caffe | None
    engine: Engine | None
    profile: Profile
    assumed: bool
    overhead: int | None
    memory_bytes: int
    memory_given: bool
    headroom: Size
    card_warnings: tuple[Notice, ...] = ()
    profile_warnings: tuple[Notice, ...] = ()

    @property
    def budget_bytes(self) -> int:
        return self.memory_bytes - parse_share(self.headroom, self.memory_bytes)

    @property
    def card(self) -> Gpu | None:
        """The card with the least free memory."""
        return _tightest(self.cards)

    @property
    def room_bytes(self) -> int:
        """What Caffe can take before it dies."""
        free = self.card.free_bytes if self.card else None
        return self.memory_bytes if free is None else free

    @property
    def shares_host_memory(self) -> bool:
        """On a Jetson, what Caffe takes on the host comes out of the same budget."""
        return any(card.shares_host_memory for card in self.cards)

    @property
    def engines(self) -> tuple[Engine, ...]:
        """The builds to plan for."""
        if self.device == "cpu":
            return ("caffe",)
        return (self.engine,) if self.engine else get_args(Engine)

    @property
    def uses_profile(self) -> bool:
        return self.device == "gpu" and self.overhead is None

    @property
    def has_iter_size(self) -> bool:
        """False only for a Caffe that is known to lack it."""
        return not self.caffe or self.caffe.has_iter_size is not False

    @property
    def budget_warnings(self) -> tuple[Notice, ...]:
        return (*self.card_warnings, *self._against_what_is_free())

    def reading(self, model: Model) -> Model:
        """The model as this Caffe reads it, which for a fork is not as stock Caffe does."""
        build = self.caffe.build if self.caffe else None
        return replace(model, fork=build.fork) if build and build.fork else model

    def running(self, model: Model) -> Model:
        """As `reading`, but a Caffe whose library is not found is started and asked what it is."""
        fork = self.require_caffe().identity.fork
        return replace(model, fork=fork) if fork else model

    def why_not_runnable(self) -> str | None:
        """Raises OptionError for a `caffe` that turns out not to be Caffe."""
        if self.caffe is None:
            return machines.NO_CAFFE
        if self.caffe.identity.cpu_only and self.device == "gpu":
            return machines.cpu_only(self.caffe.path)
        return machines.NO_GPU if self.device == "gpu" and not self.cards else None

    def require_caffe(self) -> Caffe:
        """For the commands that have no answer without a run."""
        if self.caffe is None:
            raise OptionError(machines.NEEDS_A_CAFFE)
        if obstacle := self.why_not_runnable():
            raise GpuError(machines.needs_a_gpu_build(obstacle))
        return self.caffe

    def as_it_is_now(self) -> Target:
        """The same cards, with no more memory than is free at this moment."""
        if self.device == "cpu":
            return self if self.memory_given else replace(self, memory_bytes=_available_on_host())
        cards = numbered(gpus(), [card.number or 0 for card in self.cards], "--gpu")
        free = replace(self, cards=cards).room_bytes
        memory = min(free, self.memory_bytes) if self.memory_given else free
        return replace(self, cards=cards, memory_bytes=memory)

    def _against_what_is_free(self) -> Iterator[Notice]:
        if self.device == "cpu" or not self.memory_given:
            return
        if self.card and self.room_bytes < self.memory_bytes:
            yield machines.less_free(
                self.memory_bytes, self.room_bytes, self.card, self.card.processes
            )
        else:
            yield machines.DESKTOP_NOT_COUNTED


def find_target(
    model: Model | None,
    purpose: Purpose = "fit",
    *,
    memory: Size | None = None,
    headroom: Size | None = None,
    gpu: Cards | None = None,
    device: Device | None = None,
    caffe: PathLike | None = None,
    engine: Engine | None = None,
    profile: Profile | PathLike | None = None,
    overhead: Size | None = None,
) -> Target:
    """The arguments mean what the command line's options of the same names do."""
    device = "cpu" if as_choice("--device", device, get_args(Device)) == "cpu" else "gpu"
    engine = as_choice("--engine", engine, get_args(Engine))
    numbers = as_card_numbers(gpu)
    for_a_gpu = {
        "--gpu": numbers,
        "--engine cudnn": engine == "cudnn",
        "--profile": profile is not None,
    }
    for option in (option for option, given in for_a_gpu.items() if given and device == "cpu"):
        raise OptionError(misuse.only_on_a_gpu(option))
    headroom = "10%" if headroom is None else headroom
    parse_share(headroom, 0, "--headroom")  # A bad option comes before a missing driver.
    given = 0 if memory is None else parse_memory(memory, "--memory")
    allowance = None if overhead is None else parse_size(overhead, "--overhead")
    named = None if profile is None else named_profile(profile)
    found = find_caffe(caffe, model.root if model else Path.cwd())

    cards, card_warnings = _cards(model, numbers, purpose, given) if device == "gpu" else ((), ())
    card = _tightest(cards)
    if purpose != "estimate" and not given and card and card.free_bytes is None:
        raise GpuError(machines.free_not_known(card))
    size = given or (_available_on_host() if device == "cpu" else card and card.free_bytes) or 0
    if (given or purpose != "estimate") and parse_share(headroom, size) >= max(size, 1):
        raise OptionError(misuse.all_headroom(headroom, size))
    known = FoundProfile(named) if named else find_profile(card, found)
    return Target(
        device=device,
        gpu=numbers,
        cards=cards,
        caffe=found,
        engine=engine or (found.engine if found else None),
        profile=known.profile or PROFILES["pascal"],
        assumed=known.profile is None,
        overhead=allowance,
        memory_bytes=size,
        memory_given=bool(given),
        headroom=headroom,
        card_warnings=(*card_warnings, *_without_units(memory=memory, headroom=headroom)),
        profile_warnings=(*known.warnings, *_without_units(overhead=overhead)),
    )


def _without_units(**sizes: Size | None) -> list[Notice]:
    return [misuse.tiny_size(name, size) for name, size in sizes.items() if may_lack_its_unit(size)]


def _cards(
    model: Model | None, numbers: Sequence[int], purpose: Purpose, memory: int
) -> tuple[tuple[Gpu, ...], tuple[Notice, ...]]:
    """With --memory, the model may be meant for another machine, so its card need not be here."""
    required = purpose == "run" or (purpose == "fit" and not memory)
    try:
        cards = gpus()
    except GpuError as error:
        if required:
            raise GpuError(machines.needs_a_card(error, to_run=purpose == "run")) from None
        return (), ()
    solver = model.solver if model else None
    try:
        if numbers:
            chosen = numbered(cards, numbers, "--gpu")
        elif solver and solver.find("device_id"):
            chosen = numbered(cards, solver.device_ids[:1], machines.BY_THE_SOLVER)
        else:
            chosen = numbered(cards, [0], machines.BY_DEFAULT)
    except GpuError as error:
        if required or (numbers and memory):
            raise
        return (), (machines.unknown_gpu(error),)
    return chosen, numbering_warnings(cards)


def _tightest(cards: Sequence[Gpu]) -> Gpu | None:
    return min(cards, key=lambda card: card.free_bytes or 0, default=None)


def _available_on_host() -> int:
    import psutil

    return psutil.virtual_memory().available
