"""The settings that would fit, worked out on the model that a Caffe log describes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Iterator

from protofit.edit import Settings
from protofit.errors import GpuError, ProtofitError
from protofit.machine import Target, find_target, shell
from protofit.memory import PROFILES, Estimate, Profile
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Options
from protofit.plan import Plan
from protofit.plan.estimating import estimate_on
from protofit.plan.fitting import fit_on
from protofit.sizes import format_size
from protofit.tools.diagnose.agreement import require_agreement
from protofit.tools.diagnose.origin import Origin
from protofit.tools.diagnose.rebuilding import Rebuilt, rebuild
from protofit.tools.diagnose.shares import Shares, is_divided, share_warnings, shares_of

_SCALED_FIELDS = ("clip_gradients", "loss_weight")
_BY_HAND = (
    "By hand: divide the training batch_size by 2 or more, and multiply the solver's iter_size by "
    "the same number. Do the same with the test batch_size and test_iter."
)
_TRY_CUDNN = " If even batch 1 does not fit, a cuDNN build usually needs less."
_ENGINE_BY_HAND = (
    "Give layers `engine: CAFFE`, so that they make no handle. It goes in the layer's own "
    "parameters, as in `relu_param { engine: CAFFE }`. Start with the layers that are not "
    "convolutions, then the 1×1 convolutions. Results change only by rounding. Or use a Caffe "
    "built without cuDNN."
)


@dataclass(frozen=True)
class Remedies:
    advice: tuple[str, ...]
    warnings: tuple[Notice, ...] = ()
    estimate: Estimate | None = None
    plan: Plan | None = None


def settings_for(
    printout: str, given: Options, origin: Origin, handles: int | None = None
) -> Remedies:
    """`handles` is set when they filled the card, and is their number if that is known."""
    options = replace(
        given, engine=given.engine or origin.engine, profile=given.profile or origin.profile
    )
    try:
        rebuilt = rebuild(printout, assume_tests=options.engine == "cudnn")
    except ProtofitError as error:
        return _without_model(error, options, handles)
    model = replace(rebuilt.model, fork=origin.fork.name) if origin.fork else rebuilt.model
    shares = shares_of(model, origin)
    target = _target(model, options)
    if is_divided(model):
        target = replace(
            target, options=replace(options, gpu=target.gpu[:1])
        )  # Or the share would be divided again.
    try:
        require_agreement(model, rebuilt.steps)
        needs = estimate_on(model, target)
        plan = None
        if needs.complete and _has_budget(target):
            plan = fit_on(model, replace(target, options=replace(target.options, verify=False)))
    except ProtofitError as error:
        return _without_model(error, options, handles)

    cards = options.gpu or (origin.gpus if shares.train > 1 else None) or ()
    command = _command(rebuilt.file, replace(options, gpu=cards))
    warnings = (*rebuilt.warnings, *share_warnings(model, origin))
    if origin.profile and not given.profile and target.uses_profile:
        message = (
            f"The log shows {' and '.join(origin.clues)}, so the profile is {origin.profile.name}. "
            "--profile chooses another."
        )
        warnings += (Notice("profile_from_log", message),)
    if plan and handles is not None and _would_die_again(plan, handles):
        advice = (_ENGINE_BY_HAND, _disproved(plan, command))
    elif plan and handles is not None and plan.fits and not plan.changes:
        advice = (_ENGINE_BY_HAND, _enough_without_cudnn(plan))
    elif plan:
        planned = tuple(_planned(plan, rebuilt, shares, command))
        if handles is not None and not plan.settings.plain_layers:
            planned = (_ENGINE_BY_HAND, *planned)
        known = replace(plan, settings=_as_known(shares.in_file(plan.settings), rebuilt))
        return Remedies(planned, (*warnings, *plan.warnings), needs, known)
    elif handles is not None:
        advice = (_ENGINE_BY_HAND, _unplanned(needs, command))
    else:
        advice = (_unplanned(needs, command), _by_hand(options))
    return Remedies(advice, (*warnings, *needs.warnings), needs)


def _target(model: Model, options: Options) -> Target:
    try:
        return find_target(options, model)
    except GpuError:
        if options.gpu:
            raise
        return find_target(options, model, "estimate")


def _has_budget(target: Target) -> bool:
    # The RAM that is free here says nothing of the machine that wrote the log.
    return target.memory_given or (target.device == "gpu" and target.memory_bytes > 0)


def _command(file: str, options: Options) -> str:
    if isinstance(options.profile, Profile):
        # Without --memory the command is for the card that is there, which has its own.
        is_named = options.profile in PROFILES.values() and options.memory
        options = replace(options, profile=options.profile.name if is_named else None)
    words = ["protofit", "fit", file, *options.words()]
    return f"`{shell.quoted(*words, '-o', 'fitted')}`"


def _without_model(error: ProtofitError, options: Options, handles: int | None) -> Remedies:
    reason = Notice("no_model", f"The log is not enough to choose settings: {error.message}.")
    advice = f"Get the settings that fit from your files: {_command('solver.prototxt', options)}"
    if handles is None:
        return Remedies((advice, _by_hand(options)), (reason,))
    return Remedies((_ENGINE_BY_HAND, advice), (reason,))


def _by_hand(options: Options) -> str:
    could_gain = options.engine != "cudnn" and options.device != "cpu"
    return _BY_HAND + _TRY_CUDNN * could_gain


def _would_die_again(plan: Plan, handles: int) -> bool:
    return bool(plan.after and plan.after.cudnn_handles > handles)


def _disproved(plan: Plan, command: str) -> str:
    return (
        f"The prediction for a budget of {format_size(plan.budget_bytes or 0)} has room for more "
        "handles than this run could make, so its settings cannot be trusted. Either the budget is "
        "too high, or a handle costs more than the profile says. `protofit calibrate` measures "
        f"that cost. To be sure, test-run your files on that machine: {command}"
    )


def _enough_without_cudnn(plan: Plan) -> str:
    return (
        f"Without cuDNN's handles it is predicted to need {format_size(plan.before.total_bytes)} "
        f"as it is, within a budget of {format_size(plan.budget_bytes or 0)}."
    )


def _as_known(settings: Settings, rebuilt: Rebuilt) -> Settings:
    """Without settings for the test nets whose batch is only assumed."""
    known = rebuilt.known_tests
    sizes, counts = settings.test_batch_sizes[:known], settings.test_iters[:known]
    return replace(settings, test_batch_sizes=sizes, test_iters=counts)


def _unplanned(needs: Estimate, command: str) -> str:
    if not needs.complete:
        return (
            f"The model in the log is predicted to need more than {format_size(needs.total_bytes)}"
            f", but some layers cannot be counted. To be sure, test-run your files: {command}"
        )
    return (
        f"The model in the log is predicted to need {format_size(needs.total_bytes)}. Give "
        "--memory SIZE for the settings that fit, or run this on the "
        f"machine that failed: {command}"
    )


def _planned(plan: Plan, rebuilt: Rebuilt, shares: Shares, command: str) -> Iterator[str]:
    before, budget = format_size(plan.before.total_bytes), format_size(plan.budget_bytes or 0)
    if not (plan.fits and plan.after):
        yield f"No batch size is predicted to fit a budget of {budget}; now it needs {before}."
        yield from plan.advice
        yield f"Try those options on your files with: {command}"
    elif plan.changes:
        yield (
            f"{'. '.join(_edits(plan, rebuilt, shares))}. That is predicted to take it from "
            f"{before} to {format_size(plan.after.total_bytes)}, within a budget of {budget}."
        )
        yield f"Or let protofit edit your files and test-run them: {command}"
    else:
        yield (
            f"The model in the log is predicted to need {before}, which is within a budget of "
            f"{budget}. So less memory was probably free. Check what else used it; "
            "`protofit gpus` shows that for a card."
        )
        yield f"Fit your files to what is really free, with a test-run: {command}"


def _edits(plan: Plan, rebuilt: Rebuilt, shares: Shares) -> Iterator[str]:
    batches = tuple(net.batch_size for net in plan.before.nets)
    settings = shares.in_file(plan.settings)
    if plan.settings.plain_layers:
        yield _engines(plan)
    if not plan.settings.plain_layers or plan.settings.batch_sizes != batches:
        yield _values(plan, settings, rebuilt)
    elif assumed := settings.test_batch_sizes[rebuilt.known_tests :]:
        yield f"The training batch can stay; keep the test net's batch_size at {assumed[0]} or less"
    else:
        yield "No batch_size needs to change"


def _engines(plan: Plan) -> str:
    types = {layer.name: layer.type for net in plan.before.nets for layer in net.layers}
    names = plan.settings.plain_layers
    there = Counter(types.values())
    kinds = ", ".join(
        f"{count} {kind}" if count == there[kind] else f"{count} of the {there[kind]} {kind}"
        for kind, count in Counter(types[name] for name in names).most_common()
    )
    give = "If your Caffe has cuDNN, give" if plan.before.other_engine else "Give"
    return f"{give} {len(names)} layer{'s' * (len(names) != 1)} `engine: CAFFE` ({kinds})"


def _values(plan: Plan, settings: Settings, rebuilt: Rebuilt) -> str:
    has_solver = plan.model.solver is not None

    def in_solver(name: str, value: int, known: bool) -> str:
        return f"{name}: {value} in the solver" if known else f"its {name} × {value}"

    if plan.model.mode == "inference":
        return f"Set the input's batch_size to {settings.batch_size}"
    parts = [
        f"batch_size: {settings.batch_size} in the training net, with "
        + in_solver("iter_size", settings.iter_size, rebuilt.whole_solver)
    ]
    for number, (size, count) in enumerate(zip(settings.test_batch_sizes, settings.test_iters)):
        net = f"test net #{number}" if len(settings.test_iters) > 1 else "the test net"
        parts.append(
            f"batch_size: {size} in {net}, with {in_solver('test_iter', count, has_solver)}"
            if number < rebuilt.known_tests
            else f"batch_size: {size} or less in {net}, with test_iter raised to match"
        )
    parts += (
        f"{name}: {change.new}"
        for change in plan.changes
        for name in _SCALED_FIELDS
        if change.field.endswith(name)
    )
    return f"Set {'; '.join(parts)}"
