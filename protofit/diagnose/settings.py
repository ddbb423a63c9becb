"""The settings that would fit, worked out on the model that a Caffe log describes."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from typing import Iterator, Sequence

from protofit.diagnose.rebuilding import rebuild
from protofit.diagnose.scanning import Scene
from protofit.errors import GpuError, Notice, ProtofitError
from protofit.machine import find_target
from protofit.memory import Device, Engine, Estimate
from protofit.plan import Plan, estimate, fit
from protofit.sizes import Size, format_size

_CUDNN = re.compile(r"caffe::CuDNN|\bcudnn_\w+\.(?:cpp|cu)|CUDNN_STATUS")
_NO_CUDNN = re.compile(r"caffe::ConvolutionLayer<\w*>::\w+_gpu")
_SCALED_FIELDS = ("clip_gradients", "loss_weight")
_BY_HAND = (
    "By hand: divide the training batch_size by 2 or more and multiply the solver's iter_size by "
    "the same; divide the test batch_size and multiply test_iter likewise. At batch 1, a cuDNN "
    "build is the usual cure."
)


@dataclass(frozen=True)
class Target:
    """What to fit into, under the names of `fit`'s arguments."""

    memory: Size | None = None
    headroom: Size = "10%"
    overhead: Size | None = None
    engine: Engine | None = None
    gpu: Sequence[int] | None = None
    device: Device = "gpu"

    def command(self, file: str) -> str:
        words = ["protofit", "fit", file]
        for name, value in vars(self).items():
            if value != getattr(Target, name):
                text = ",".join(map(str, value)) if name == "gpu" else str(value)
                words += [f"--{name}", text]
        return f"`{shlex.join([*words, '-o', 'fitted'])}`"


@dataclass(frozen=True)
class Remedies:
    advice: tuple[str, ...]
    warnings: tuple[Notice, ...] = ()
    estimate: Estimate | None = None
    plan: Plan | None = None


def engine_of(scene: Scene) -> Engine | None:
    """The kind of build, if the log gives it away."""
    if _CUDNN.search(scene.around):
        return "cudnn"
    return "caffe" if _NO_CUDNN.search(scene.after) else None


def settings_for(scene: Scene, target: Target) -> Remedies:
    has_budget = _has_budget(target)
    try:
        rebuilt = rebuild(scene.run.printout)
        needs = estimate(
            rebuilt.model, engine=target.engine, overhead=target.overhead, device=target.device
        )
        plan = None
        if has_budget and needs.complete:
            plan = fit(rebuilt.model, **vars(target), verify=False)
    except ProtofitError as error:
        reason = Notice("no_model", f"The log is not enough to work out settings: {error.message}.")
        advice = f"Get the settings that fit from your files: {target.command('solver.prototxt')}"
        return Remedies((advice, _BY_HAND), (reason,))
    command = target.command(rebuilt.file)
    if plan:
        advice_from_plan = tuple(_planned(plan, command))
        return Remedies(advice_from_plan, (*rebuilt.warnings, *plan.warnings), needs, plan)
    return Remedies(
        (_unplanned(needs, command), _BY_HAND), (*rebuilt.warnings, *needs.warnings), needs
    )


def _has_budget(target: Target) -> bool:
    if target.device == "cpu" and target.memory is None:
        return False  # The RAM that is free here says nothing of the machine that wrote the log.
    try:
        find_target(
            None,
            memory=target.memory,
            headroom=target.headroom,
            gpu=target.gpu,
            device=target.device,
        )
    except GpuError:
        if target.gpu:
            raise
        return False
    return True


def _unplanned(needs: Estimate, command: str) -> str:
    if not needs.complete:
        return (
            f"The model in the log is predicted to need more than {format_size(needs.total_bytes)}"
            f", but some layers cannot be counted. A test-run of your files settles it: {command}"
        )
    return (
        f"The model in the log is predicted to need {format_size(needs.total_bytes)}. Give "
        "--memory SIZE for the batch_size, iter_size and test_iter that fit, or run this on the "
        f"machine that failed: {command}"
    )


def _planned(plan: Plan, command: str) -> Iterator[str]:
    before, budget = format_size(plan.before.total_bytes), format_size(plan.budget_bytes or 0)
    if not (plan.fits and plan.after):
        yield f"No batch size is predicted to fit a budget of {budget}; today it needs {before}."
        yield from plan.advice
        yield f"Try those options on your files with: {command}"
    elif plan.changes:
        yield (
            f"{_values(plan)}. That is predicted to take it from {before} to "
            f"{format_size(plan.after.total_bytes)}, within a budget of {budget}."
        )
        yield f"Or have those edits made in your files, and test-run: {command}"
    else:
        yield (
            f"What the log shows is predicted to need {before}, which is within a budget of "
            f"{budget}. So less was free than that: see what else held the memory (`protofit gpus` "
            "does that for a card)."
        )
        yield f"Fit your files to what is really free, with a test-run: {command}"


def _values(plan: Plan) -> str:
    settings, has_solver = plan.settings, plan.model.solver is not None

    def in_solver(name: str, value: int) -> str:
        return f"{name}: {value} in the solver" if has_solver else f"its {name} × {value}"

    if plan.model.mode == "inference":
        return f"Set the input's batch_size to {settings.batch_size}"
    parts = [
        f"batch_size: {settings.batch_size} in the training net, with "
        + in_solver("iter_size", settings.iter_size)
    ]
    for number, (size, count) in enumerate(zip(settings.test_batch_sizes, settings.test_iters)):
        net = f"test net #{number}" if len(settings.test_iters) > 1 else "the test net"
        parts.append(f"batch_size: {size} in {net}, with {in_solver('test_iter', count)}")
    parts += (
        f"{name}: {change.new}"
        for change in plan.changes
        for name in _SCALED_FIELDS
        if change.field.endswith(name)
    )
    return f"Set {'; '.join(parts)}"
