"""The diagnosis: what the log shows, and what to try."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator

from protofit.machine.profile_choice import named_profile
from protofit.memory import Estimate, Profile
from protofit.notices import Notice
from protofit.options import Cards, Engine, Options, PathLike
from protofit.plan import Plan
from protofit.run.log import RunPhase
from protofit.run.signatures import Cause, Framework
from protofit.sizes import Size
from protofit.tools.diagnose import caffe, chainer, nnabla, pytorch
from protofit.tools.diagnose.advising import Remedies, settings_for
from protofit.tools.diagnose.clues import detail, diverged_loss, framework_of, requested_bytes
from protofit.tools.diagnose.handles import explain_handles
from protofit.tools.diagnose.origin import origin_of
from protofit.tools.diagnose.phases import phase_of
from protofit.tools.diagnose.reading import Log, blocks, legible
from protofit.tools.diagnose.scanning import Scan, Scene

_NOT_MEMORY = "This is not a lack of memory, and no batch size cures it."
_MAYBE_MEMORY = "If the line does not explain it, try once at batch size 1 to rule out memory."
_GPU_REMEDIES = {
    "pytorch": pytorch.pytorch_remedies,
    "nnabla": nnabla.nnabla_remedies,
    "chainer": chainer.chainer_remedies,
}


@dataclass(frozen=True)
class Diagnosis:
    """`line` is the log's own. `advice` is in the order to try it.

    `estimate` and `plan` are predictions for the model that was rebuilt from a Caffe log. For
    NVCaffe that is one card's share, but `plan.settings` has the batches to write in the files.
    """

    cause: Cause
    summary: str
    framework: Framework | None = None
    phase: RunPhase | None = None
    requested_bytes: int | None = None
    line: str | None = None
    advice: tuple[str, ...] = ()
    warnings: tuple[Notice, ...] = ()
    estimate: Estimate | None = field(default=None, repr=False)
    plan: Plan | None = field(default=None, repr=False)


def diagnose(
    log: Log,
    *,
    memory: Size | None = None,
    headroom: Size | None = "10%",
    overhead: Size | None = None,
    engine: Engine | None = None,
    gpu: Cards | None = None,
    profile: Profile | PathLike | None = None,
) -> Diagnosis:
    """Say why the last run in a log died, and what to do. The log is read once, as a stream.

    `log` is a path, an open file, bytes, or a string with a line break in it. The other arguments
    are those of `fit`, for the settings that a Caffe log gets.
    """
    given = Options.of(locals())
    if given.profile is not None:
        named_profile(given.profile)  # It is refused whatever the log turns out to hold.
    scan = Scan(blocks(log))
    if scan.scene and not scan.scene.survived:
        return _explain(scan.scene, scan.head, given)
    return _no_failure(scan)


def _no_failure(scan: Scan) -> Diagnosis:
    warnings = tuple(_divergence(scan.tail))
    summary = (
        "The log shows no crash and no lack of memory, but the loss diverged."
        if warnings
        else "The log shows no failure. If the run did die, keep its standard error too (2>&1), "
        "and check whether `dmesg` says that it was killed."
    )
    if scan.scene:
        line = legible(scan.scene.failure.line)
        warnings += (Notice("survived", f"Training went on after: {line}"),)
    return Diagnosis("none", summary, framework_of(scan.tail, scan.head), warnings=warnings)


def _divergence(text: str) -> Iterator[Notice]:
    if loss := diverged_loss(text):
        yield Notice(
            "diverged",
            f"The last loss is {loss}, so the model has stopped learning. Lower the learning rate "
            "(base_lr in Caffe), and check the labels and the data. Then start from a snapshot "
            "from before the loss diverged.",
        )


def _explain(scene: Scene, head: str, given: Options) -> Diagnosis:
    framework = scene.failure.signature.framework or framework_of(
        scene.before[-4000:] + scene.after[:4000], scene.around, head
    )
    phase = phase_of(scene, framework)
    signature, handles = explain_handles(scene, phase, head)
    if handles is not None:
        remedies = settings_for(scene.startup.printout, given, origin_of(scene, head), handles)
    elif signature.cause in ("setup", "model"):
        remedies = Remedies((_NOT_MEMORY if signature.rules_out_memory else _MAYBE_MEMORY,))
    elif framework == "caffe":
        remedies = caffe.remedies(scene, phase, given, origin_of(scene, head))
    else:
        remedies = Remedies(tuple(_remedies(scene, framework, phase)))
    return Diagnosis(
        cause=signature.cause,
        summary=" ".join(filter(None, [signature.meaning, detail(scene)])),
        framework=framework,
        phase=phase,
        requested_bytes=requested_bytes(scene),
        line=legible(scene.failure.line),
        advice=(*signature.advice, *remedies.advice),
        warnings=(*_afterwards(scene), *_divergence(scene.before), *remedies.warnings),
        estimate=remedies.estimate,
        plan=remedies.plan,
    )


def _remedies(scene: Scene, framework: Framework | None, phase: RunPhase | None) -> Iterator[str]:
    cause = scene.failure.cause
    if cause == "gpu_memory" and framework in _GPU_REMEDIES:
        yield from _GPU_REMEDIES[framework](scene, phase)
    elif cause == "gpu_memory":
        yield "See with `protofit gpus` or nvidia-smi whether other programs use the card."
        yield "Halve the batch size, and accumulate the gradients of two batches for each update."
    elif cause == "host_memory" and framework == "pytorch":
        yield from pytorch.host_remedies(phase)
    elif cause == "host_memory":
        yield (
            "This is host RAM, not the GPU. Keep the data set on disk, in HDF5 for example, and "
            "read it batch by batch."
        )
        yield "Close other programs, or raise the limit of the job or container."


def _afterwards(scene: Scene) -> Iterator[Notice]:
    if scene.restarted:
        yield Notice("later_run", "A later run starts in this log, and shows no failure.")
    elif scene.went_on:
        yield Notice("went_on", "Training seems to go on after that line; it may have recovered.")
