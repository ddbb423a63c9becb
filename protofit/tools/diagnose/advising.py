"""The settings that would fit, worked out on the model that a Caffe log describes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Iterator, NamedTuple

from protofit.edit import Settings
from protofit.errors import GpuError, ProtofitError
from protofit.machine import Target, find_target, shell
from protofit.memory import PROFILES, Estimate, Profile
from protofit.model import Model
from protofit.model.forks import fork_of
from protofit.notices import Notice
from protofit.options import Mode, Options
from protofit.plan import Plan, estimate_on, fit_on
from protofit.sizes import format_size
from protofit.tools.diagnose.clues import Origin
from protofit.tools.diagnose.rebuilding import Rebuilt, rebuild

_SCALED_FIELDS = ("clip_gradients", "loss_weight")
_TEST_NET_MISSING = Notice(
    "test_net_missing",
    "The log does not have all of the test net, so it is counted with the training net's layers "
    "and batch. `protofit fit` reads the real one from the files, and may choose other settings.",
)


class Hint(NamedTuple):
    """Something to try, and the command that does it."""

    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text}: `{self.command}`" if self.command else self.text


@dataclass(frozen=True)
class Findings:
    hints: tuple[Hint, ...] = ()
    warnings: tuple[Notice, ...] = ()
    estimate: Estimate | None = None
    plan: Plan | None = None

    def after(self, *hints: Hint) -> Findings:
        return replace(self, hints=(*hints, *self.hints))

    def before(self, *hints: Hint) -> Findings:
        return replace(self, hints=(*self.hints, *hints))


def settings_for(
    printout: str, given: Options, origin: Origin, most_handles: int | None = None
) -> Findings:
    """`most_handles` is the number of cuDNN handles that filled the card, if they did."""
    options = _as_in_the_log(given, origin)
    # Without a budget the command is for the machine that failed, and `fit` looks at that itself.
    unplanned = options if given.memory else replace(options, profile=given.profile)
    try:
        rebuilt = rebuild(printout, origin.mode, origin.fork and origin.fork.name)
        model, target = rebuilt.model, _target(rebuilt.model, options)
        needs = estimate_on(model, target)
        plan = fit_on(model, target) if needs.is_whole and _has_budget(target) else None
    except ProtofitError as error:
        reason = Notice("no_model", f"The log is not enough to choose settings: {error.message}.")
        hint = Hint("Get the settings that fit from your files", _command(unplanned, origin.mode))
        return Findings((hint,), (reason,))

    warnings = tuple(_assumptions(rebuilt, origin))
    if plan is None:
        command = _command(replace(unplanned, data_shape=rebuilt.shapes), model.mode)
        return Findings((_unplanned(needs, command),), (*warnings, *needs.warnings), needs)
    cards = len(origin.gpus) if origin.gpus and _is_divided(model) else 1
    gpu = options.gpu or (origin.gpus if cards > 1 else ())
    command = _command(replace(options, gpu=gpu, data_shape=rebuilt.shapes), model.mode)
    if most_handles and plan.after and plan.after.cudnn_handles > most_handles:
        return Findings((_disproved(plan, command),), (*warnings, *needs.warnings), needs)
    settings = _for_all_cards(plan.settings, model, cards)
    edits = _edits(plan, settings, rebuilt, origin)
    hints = tuple(_planned(plan, edits, command, most_handles))
    known = replace(
        settings,
        test_batch_sizes=settings.test_batch_sizes[: rebuilt.known_tests],
        test_iters=settings.test_iters[: rebuilt.known_tests],
    )
    return Findings(hints, (*warnings, *plan.warnings), needs, replace(plan, settings=known))


def _as_in_the_log(given: Options, origin: Origin) -> Options:
    """The log may be from another machine. Its clues yield only to a calibration of its card."""
    options = replace(given, engine=given.engine or origin.engine)
    if given.profile or given.overhead is not None or not origin.profile:
        return options
    here = find_target(given, purpose="estimate")
    if here.card and here.card.name == origin.card and here.profile.basis == "calibrated":
        return options
    return replace(options, profile=origin.profile)


def _target(model: Model, options: Options) -> Target:
    try:
        target = find_target(options, model)
    except GpuError:
        if options.gpu:
            raise
        target = find_target(options, model, "estimate")
    gpu = options.gpu[:1] if _is_divided(model) else options.gpu  # Or it would be divided again.
    # The Caffe that is here may stand in for an unknown build, but the log has the fields and fork.
    engine = target.engine if options.device == "gpu" else None
    options = replace(options, gpu=gpu, engine=engine, verify=False)
    return replace(target, options=options, caffe=None)


def _has_budget(target: Target) -> bool:
    # The RAM that is free here says nothing of the machine that wrote the log.
    return target.memory_given or (target.device == "gpu" and target.memory_bytes > 0)


def _command(options: Options, mode: Mode | None) -> str:
    if isinstance(profile := options.profile, Profile):
        options = replace(options, profile=profile.name if profile in PROFILES.values() else None)
    model = ["deploy.prototxt", "--mode", mode] if mode == "inference" else ["solver.prototxt"]
    return shell.quoted("protofit", "fit", *model, *options.words(), "-o", "fitted")


def _is_divided(model: Model) -> bool:
    """NVCaffe divides each `batch_size` among its cards before it prints a net.

    So the model is what one card held, and the batch to write in the file is that of all of them.
    """
    return (
        model.mode == "train"
        and fork_of(model).cards == "batch_divided"
        and any(b"batch_size:" in file.data for file in model.files)
    )


def _for_all_cards(settings: Settings, model: Model, cards: int) -> Settings:
    testing = cards if fork_of(model).divides_tests else 1
    return replace(
        settings,
        batch_size=settings.batch_size and settings.batch_size * cards,
        test_batch_sizes=tuple(size and size * testing for size in settings.test_batch_sizes),
    )


def _assumptions(rebuilt: Rebuilt, origin: Origin) -> Iterator[Notice]:
    if rebuilt.assumes_tests:
        yield _TEST_NET_MISSING
    if _is_divided(rebuilt.model) and not origin.gpus:
        yield Notice(
            "one_share",
            "NVCaffe prints one card's share of the batch, and the log does not say how many cards "
            "ran. If several did, multiply the advised batch_size by their number.",
        )
    elif _is_divided(rebuilt.model) and len(origin.gpus) > 1:
        yield Notice(
            "several_cards",
            f"NVCaffe divided the batch among {len(origin.gpus)} cards, and the log shows one "
            "card's share. The settings to write are for your files. All other figures are for "
            "one card.",
        )


def _need(found: Estimate) -> str:
    how = "predicted" if found.complete else "guessed"
    return f"The model in the log is {how} to need {format_size(found.total_bytes)}"


def _unplanned(needs: Estimate, command: str) -> Hint:
    if not needs.is_whole:
        return Hint("Some layers in the log cannot be counted, so test-run your files", command)
    return Hint(
        f"{_need(needs)}. Give --memory SIZE for the settings that fit, or run this on the "
        "machine that failed",
        command,
    )


def _disproved(plan: Plan, command: str) -> Hint:
    return Hint(
        f"The prediction for a budget of {format_size(plan.budget_bytes or 0)} has room for more "
        "handles than this run could make, so its settings cannot be trusted. Either the budget is "
        "too high, or a handle costs more than the profile says. `protofit calibrate` measures "
        "that cost. To be sure, test-run your files on that machine",
        command,
    )


def _planned(plan: Plan, edits: Iterator[str], command: str, handles: int | None) -> Iterator[Hint]:
    budget = f"a budget of {format_size(plan.budget_bytes or 0)}"
    if plan.after is None:
        verdict = f"{_need(plan.before)}, and no harmless edit brings it within {budget}."
        remarks = (each for each in plan.advice if each not in plan.hints)
        yield Hint(" ".join([verdict, *remarks]))
        yield from map(Hint, plan.hints)
        lead = "Add one of those options to this command" if plan.hints else "Try your own files"
        yield Hint(lead, command)
    elif plan.changes:
        how = "is predicted to" if plan.after.complete else "is guessed to"
        before, after = (format_size(each.total_bytes) for each in (plan.before, plan.after))
        yield Hint(
            f"{'. '.join(edits)}. That {how} take it from {before} to {after}, within {budget}."
        )
        yield Hint("Or let protofit edit your files and test-run them", command)
    elif handles:
        need = f"is predicted to need {format_size(plan.before.total_bytes)}"
        yield Hint(f"Without cuDNN's handles it {need} as it is, within {budget}.")
    else:
        yield Hint(
            f"{_need(plan.before)}, which is within {budget}. So less memory was probably free. "
            "Check what else used it; `protofit gpus` shows that for a card."
        )
        yield Hint("Fit your files to what is really free, with a test-run", command)


def _edits(plan: Plan, settings: Settings, rebuilt: Rebuilt, origin: Origin) -> Iterator[str]:
    batches = tuple(net.batch_size for net in plan.before.nets)
    if plan.savings:
        yield f"Make these savings: {'; '.join(plan.savings)}"
    if plan.settings.plain_layers:
        yield _engines(plan)
    if plan.settings.batch_sizes == batches and not rebuilt.assumes_tests:
        yield "No batch_size needs to change"
    elif plan.model.mode == "train":
        yield f"Set {'; '.join(_training_values(plan, settings, rebuilt.known_tests))}"
    else:
        yield f"Set the input's batch_size to {settings.batch_size}"
        if origin.iterations and batches[0] and settings.batch_size:
            iterations = -(-origin.iterations * batches[0] // settings.batch_size)
            yield f"Give `caffe test` -iterations {iterations}, to score as many samples"


def _engines(plan: Plan) -> str:
    types = {layer.name: layer.type for net in plan.before.nets for layer in net.layers}
    names = plan.settings.plain_layers
    there = Counter(types.values())
    kinds = ", ".join(
        f"{count} {kind}" if count == there[kind] else f"{count} of the {there[kind]} {kind}"
        for kind, count in Counter(types[name] for name in names).most_common()
    )
    return f"`engine: CAFFE` goes in {kinds}"


def _training_values(plan: Plan, settings: Settings, known_tests: int) -> Iterator[str]:
    def in_solver(name: str, value: int) -> str:
        return f"{name}: {value} in the solver" if plan.model.solver else f"its {name} × {value}"

    passes = in_solver("iter_size", settings.iter_size)
    yield f"batch_size: {settings.batch_size} in the training net, with {passes}"
    for number, (size, count) in enumerate(zip(settings.test_batch_sizes, settings.test_iters)):
        net = f"test net #{number}" if len(settings.test_iters) > 1 else "the test net"
        if number < known_tests:
            yield f"batch_size: {size} in {net}, with {in_solver('test_iter', count)}"
        else:
            yield f"batch_size: {size} or less in {net}, with test_iter raised to match"
    for change in plan.changes:
        yield from (
            f"{name}: {change.new}" for name in _SCALED_FIELDS if change.field.endswith(name)
        )
