"""The diagnosis: what the log shows, and what to try."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator

from protofit.machine.profile_choice import named_profiles
from protofit.memory import Estimate, Profile
from protofit.notices import Notice
from protofit.options import Cards, Engine, Mode, Options, PathLike
from protofit.plan import Plan
from protofit.run.log import RunPhase
from protofit.run.signatures import Cause, Framework
from protofit.sizes import Size
from protofit.tools.diagnose import caffe, frameworks
from protofit.tools.diagnose.advising import Findings, Hint
from protofit.tools.diagnose.clues import (
    Origin,
    detail,
    diverged_loss,
    framework_of,
    origin_of,
    phase_of,
    requested_bytes,
)
from protofit.tools.diagnose.reading import Log, blocks, legible
from protofit.tools.diagnose.scanning import Scan, Scene

# The Caffe that printed the nets has their fields, whatever the one here has.
_ONLY_FOR_FILES = ("another_caffe", "misspelt_field")
_NOT_MEMORY = "This is not a lack of memory, so a smaller batch is not the answer."
_MAYBE_MEMORY = "If the line does not explain it, try once at batch size 1 to rule out memory."


@dataclass(frozen=True)
class Diagnosis:
    """`line` is the log's own. `mode` says whether Caffe trained, or only ran a net forward.

    `advice` is in the order to try it. `hints` is the same, with each command apart from its text.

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
    mode: Mode | None = None
    hints: tuple[Hint, ...] = field(default=(), repr=False)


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
        named_profiles(given.profile)  # It is refused whatever the log turns out to hold.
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
    signature = scene.failure.signature
    origin = origin_of(scene, head) if framework == "caffe" else Origin()
    if signature.cause in ("setup", "model"):
        found = Findings((Hint(_NOT_MEMORY if signature.is_certain else _MAYBE_MEMORY),))
    elif framework == "caffe":
        signature, found = caffe.explain(scene, phase, given, origin)
    else:
        found = Findings(tuple(map(Hint, frameworks.advice_for(scene, framework, phase))))
    hints = (*map(Hint, signature.advice), *found.hints)
    of_the_model = (notice for notice in found.warnings if notice.code not in _ONLY_FOR_FILES)
    return Diagnosis(
        cause=signature.cause,
        summary=" ".join(filter(None, [signature.meaning, detail(scene)])),
        framework=framework,
        phase=phase,
        requested_bytes=requested_bytes(scene),
        line=legible(scene.failure.line),
        advice=tuple(map(str, hints)),
        warnings=(*_afterwards(scene), *_divergence(scene.before), *of_the_model),
        estimate=found.estimate,
        plan=found.plan,
        mode=origin.mode,
        hints=hints,
    )


def _afterwards(scene: Scene) -> Iterator[Notice]:
    if scene.restarted:
        yield Notice("later_run", "A later run starts in this log, and shows no failure.")
    elif scene.went_on:
        yield Notice("went_on", "Training seems to go on after that line; it may have recovered.")
