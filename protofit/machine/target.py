"""The target: a call's options, with all that was found out about where the model is to run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Container, Iterator, Literal, Sequence

import psutil

from protofit.errors import GpuError, OptionError
from protofit.files.fold_mark import weights_for
from protofit.machine.cards import Gpu, gpus, numbered, numbering_warnings
from protofit.machine.fields import caffe_for, with_fields_checked
from protofit.machine.installation import Caffe, find_caffe
from protofit.machine.profile_choice import find_profiles, named_profiles
from protofit.memory import Profile, build_nets
from protofit.memory.counting import CountedNet, ReadOnlyDict
from protofit.memory.estimate import Estimate, add_up, possible_builds
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Device, Engine, Options
from protofit.sizes import format_size, parse_memory, parse_share, parse_size

Purpose = Literal["estimate", "fit", "run"]
"""An estimate needs nothing, fitting needs a budget, and a run needs its cards to be here."""

_HOLDERS_SHOWN = 3


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """`cards` has the chosen cards, if they are here, and `profiles` those that may hold for them.

    `memory_bytes` was given, or else was free when the target was made; it is 0 if not known.
    """

    options: Options
    cards: tuple[Gpu, ...]
    caffe: Caffe | None
    profiles: tuple[Profile, ...]
    memory_bytes: int
    card_warnings: tuple[Notice, ...]
    profile_warnings: tuple[Notice, ...]

    @property
    def device(self) -> Device:
        return self.options.device

    @property
    def gpu(self) -> tuple[int, ...]:
        """The numbers that the user gave."""
        return self.options.gpu

    @property
    def engine(self) -> Engine | None:
        return self.options.engine or (self.caffe.engine if self.caffe else None)

    @property
    def profile(self) -> Profile:
        """For where any of them will do."""
        return self.profiles[-1]

    @property
    def overhead(self) -> int | None:
        return None if self.options.overhead is None else parse_size(self.options.overhead)

    @property
    def memory_given(self) -> bool:
        return self.options.memory is not None

    @property
    def budget_bytes(self) -> int:
        return self.memory_bytes - parse_share(self.options.headroom, self.memory_bytes)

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
    def engines(self) -> tuple[Engine, ...]:
        return possible_builds(self.engine, self.device)

    @property
    def uses_profile(self) -> bool:
        return self.device == "gpu" and self.overhead is None

    @property
    def has_iter_size(self) -> bool:
        """False only for a Caffe that is known to lack it."""
        return not self.caffe or self.caffe.has_iter_size is not False

    @property
    def budget_warnings(self) -> tuple[Notice, ...]:
        return (*self.card_warnings, *self.options.tiny_sizes(), *self._against_what_is_free())

    def with_options(self, options: Options) -> Target:
        """The same cards and Caffe."""
        is_same = options.profile == self.options.profile
        profiles = self.profiles if is_same else named_profiles(options.profile)
        return replace(self, options=options, profiles=profiles)

    def estimate(
        self, model: Model, nets: Sequence[CountedNet], engine: Engine, plain: Container[str] = ()
    ) -> Estimate:
        """For one build. A Jetson's GPU has no memory but the host's."""
        found = add_up(model, nets, engine, self.device, self.overhead, self.profile, plain)
        if not any(card.shares_host_memory for card in self.cards):
            return found
        parts = ReadOnlyDict(found.overhead_parts, host=found.host_bytes)
        return replace(found, overhead_parts=parts)

    def reading(self, model: Model) -> Model:
        """The model as this Caffe reads it, which for a fork is not as stock Caffe does."""
        build = self.caffe.build if self.caffe else None
        fork = build.fork if build and build.fork else model.fork
        weights = self.options.weights or (model.weights if model.reweighing else None)
        model = replace(model, fork=fork, weights=weights_for(model, weights))
        return with_fields_checked(model, self.caffe).as_it_can_run(build_nets)

    def running(self, model: Model) -> Model:
        """As `reading`, but a Caffe whose library is not found is started and asked what it is."""
        fork = self.require_caffe().identity.fork
        return self.reading(replace(model, fork=fork or model.fork))

    def why_not_runnable(self) -> str | None:
        """Raises OptionError for a `caffe` that turns out not to be Caffe."""
        if self.caffe is None:
            return "no Caffe was found"
        if self.caffe.identity.cpu_only and self.device == "gpu":
            return f"{self.caffe.path} is a CPU-only build of Caffe"
        return "no GPU was found" if self.device == "gpu" and not self.cards else None

    def require_caffe(self) -> Caffe:
        """For the commands that have no answer without a run."""
        if self.caffe is None:
            raise OptionError(
                "no Caffe was found; name a Python that has pycaffe, or a caffe binary, with "
                "--caffe or PROTOFIT_CAFFE"
            )
        if why := self.why_not_runnable():
            raise GpuError(f"{why}; give --caffe a GPU build, or run on the CPU with --device cpu")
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
            holders = ", ".join(map(str, self.card.processes[:_HOLDERS_SHOWN]))
            in_use = f", which is in use by {holders}" if holders else ""
            yield Notice(
                "less_free",
                f"--memory is {format_size(self.memory_bytes)}, but only "
                f"{format_size(self.room_bytes)} is free on {self.card}{in_use}; leave --memory "
                "out to fit what is free",
            )
        else:
            yield Notice(
                "desktop_not_counted",
                "--memory does not count what a desktop or another program already holds on the "
                "card; --headroom keeps room for that",
            )


def find_target(options: Options, model: Model | None = None, purpose: Purpose = "fit") -> Target:
    named = None if options.profile is None else named_profiles(options.profile)
    caffe = find_caffe(options.caffe, model.root if model else Path.cwd())
    set_aside: tuple[Notice, ...] = ()
    if model and purpose != "run":
        caffe, set_aside = caffe_for(model, caffe, options)
    cards, card_warnings = _cards(options, model, purpose)
    profiles, dropped = (named, ()) if named else find_profiles(_tightest(cards), caffe)
    return Target(
        options=options,
        cards=cards,
        caffe=caffe,
        profiles=profiles,
        memory_bytes=_memory(options, _tightest(cards), purpose),
        card_warnings=card_warnings,
        profile_warnings=(*set_aside, *dropped),
    )


def _cards(
    options: Options, model: Model | None, purpose: Purpose
) -> tuple[tuple[Gpu, ...], tuple[Notice, ...]]:
    """With --memory, the model may be meant for another machine, so its card need not be here."""
    if options.device == "cpu":
        return (), ()
    try:
        cards = gpus()
    except GpuError as error:
        if purpose == "run":
            raise GpuError(f"{error}; to run on the CPU, give --device cpu") from None
        if purpose == "fit" and not options.memory:
            raise GpuError(f"{error}; give the card's size with --memory, as in 2GiB") from None
        return (), ()
    try:
        return _chosen(cards, options, model), numbering_warnings(cards)
    except GpuError as error:
        if purpose == "run" or (options.gpu if options.memory else purpose == "fit"):
            raise
        return (), (Notice("unknown_gpu", str(error)),)


def _chosen(cards: Sequence[Gpu], options: Options, model: Model | None) -> tuple[Gpu, ...]:
    if options.gpu:
        return numbered(cards, options.gpu, "--gpu")
    if model and model.solver and model.solver.find("device_id"):
        return numbered(cards, model.solver.device_ids[:1], "the solver's device_id")
    return numbered(cards, [0], "the default")


def _memory(options: Options, card: Gpu | None, purpose: Purpose) -> int:
    if options.memory is not None:
        size = parse_memory(options.memory)
    else:
        free = _available_on_host() if options.device == "cpu" else card.free_bytes if card else 0
        if purpose == "estimate":
            return free or 0
        if free is None:
            raise GpuError(f"the driver does not say what is free on {card}; give --memory SIZE")
        size = free
    if parse_share(options.headroom, size) >= max(size, 1):
        raise OptionError(f"a headroom of {options.headroom} leaves nothing of {format_size(size)}")
    return size


def _tightest(cards: Sequence[Gpu]) -> Gpu | None:
    return min(cards, key=lambda card: card.free_bytes or 0, default=None)


def _available_on_host() -> int:
    return psutil.virtual_memory().available
