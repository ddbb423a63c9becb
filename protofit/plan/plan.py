"""The result of `fit` and `set`: an edited model, and what to know about it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from protofit.edit import Editor, Settings, effects_of
from protofit.edit.siblings import Siblings
from protofit.errors import EditError
from protofit.files import Change, Written, changes, short, writing
from protofit.machine import Target
from protofit.memory import Estimate, build_nets
from protofit.model import Model
from protofit.notices import Notice, Training, training_after
from protofit.options import Device, PathLike, as_path
from protofit.plan.estimating import (
    about_the_data,
    about_the_given_size,
    about_the_machine,
    estimate_on,
)
from protofit.plan.predictor import Predictor
from protofit.wording import refusals
from protofit.wording.tips import Advice
from protofit.wording.warnings import notice

_ENGINE_EDITS_SHOWN = 3


class SkippedTest(NamedTuple):
    """How to run a test net by itself. `file` is None for a net that was inside the solver."""

    file: int | None
    program: Path
    options: tuple[str, ...]
    modules: tuple[Path, ...]  # The folders of its Python layers.


@dataclass(frozen=True)
class Plan:
    """Nothing reaches the disk until `write` or `write_in_place` is called.

    `fits` is None when that is not known, as it always is for `set`. `verified` is the device on
    which a test-run of exactly `model` passed; if there was none, `unverified` says why. `advice`
    has what would make it fit, or what more is possible, and `brief_advice` the part of it that
    asks something of the user. When many layers get `engine: CAFFE`, `brief` is the model with
    only the first of them changed: for showing, never for running.
    """

    model: Model
    settings: Settings
    changes: tuple[Change, ...]
    before: Estimate = field(repr=False)
    after: Estimate | None = field(repr=False)
    training: Training
    warnings: tuple[Notice, ...]
    fits: bool | None = None
    budget_bytes: int | None = None
    verified: Device | None = None
    unverified: str | None = None
    trials: int = 0
    peak_bytes: int | None = None
    advice: tuple[str, ...] = ()
    brief: Model | None = field(default=None, repr=False)
    brief_advice: tuple[str, ...] = field(default=(), repr=False)
    _skipped: tuple[SkippedTest, ...] = field(default=(), repr=False)

    def diff(self) -> str:
        return changes.diff(self.model.files)

    def write(self, folder: PathLike) -> Written:
        """Write the whole set of files into `folder`, the solver leading to the new nets."""
        self._require_fit()
        return self._with_warnings(
            writing.write_to(self.model, Path(as_path("the folder", folder)))
        )

    def write_in_place(self) -> Written:
        """Overwrite the files that changed, all or none, and keep a backup beside each."""
        self._require_fit()
        siblings = Siblings(self.model)
        written = writing.write_in_place(self.model)
        return self._with_warnings(written, *siblings.notices())

    def _with_warnings(self, written: Written, *more: Notice) -> Written:
        scoring = _how_to_score(self._skipped, written.paths, self.model.root)
        return replace(written, warnings=(*written.warnings, *more, *scoring))

    def _require_fit(self) -> None:
        if self.fits is False:
            raise EditError(refusals.NOTHING_TO_WRITE)


class Verdict(NamedTuple):
    """What `fit` knows, and `set` does not.

    `nearest` is what to report if nothing fits, where the options may rule out the files' settings.
    """

    unverified: str | None
    advice: Sequence[Advice]
    warnings: Sequence[Notice]
    nearest: Settings | None
    has_options: bool


def make_plan(
    predictor: Predictor, settings: Settings | None, verdict: Verdict | None = None
) -> Plan:
    """`settings` is None when nothing fits."""
    editor, target, start = predictor.editor, predictor.target, predictor.editor.asked
    before = (
        estimate_on(start.before, target) if start.before and start.changes else predictor.before
    )
    after = predictor.estimate(settings) if settings else None
    shown = after or predictor.estimate((verdict and verdict.nearest) or editor.current)
    effects = list(_effects(predictor, settings) if settings else editor.sharing.notices())
    edits = editor.edits(settings) if settings else []
    model = editor.model.edited(edits) if settings else start.original
    passed = next((run.trial for run in predictor.runs if run.settings == settings), None)
    warnings = [
        *shown.warnings,
        *effects,
        *(_savings(predictor, settings, verdict.has_options) if settings and verdict else ()),
        *about_the_data(model if after else editor.model, shown),
        *about_the_machine(shown, target),
        *(() if editor.crop.weights else about_the_given_size(editor.model)),
        *target.profile_warnings,
        *target.options.tiny_sizes(),
    ]
    skipped = tuple(_skipped_tests(editor, settings, target)) if settings else ()
    warnings += _how_to_score(
        skipped, [file.path for file in editor.model.files], editor.model.root
    )
    if verdict:
        warnings += (*verdict.warnings, *target.budget_warnings)
        warnings += passed.warnings if passed else _of_the_last_run(predictor)
    tips = verdict.advice if verdict else ()
    return Plan(
        model=model,
        settings=settings or editor.current,
        changes=start.followed_by(changes.describe(edits)) if settings else (),
        before=before if settings else shown,
        after=after,
        training=training_after(effects if settings else ()),
        warnings=tuple(dict.fromkeys(warnings)),
        fits=verdict and (after is not None and (bool(passed) or after.complete or None)),
        budget_bytes=target.budget_bytes if verdict else None,
        verified=target.device if passed else None,
        unverified=verdict.unverified if verdict else None,
        trials=len(predictor.runs),
        peak_bytes=passed.peak_bytes if passed else None,
        advice=tuple(map(str, tips)),
        brief=_brief(editor, settings) if settings else None,
        brief_advice=tuple(str(tip) for tip in tips if not tip.is_an_aside),
        _skipped=skipped,
    )


def _skipped_tests(editor: Editor, settings: Settings, target: Target) -> Iterator[SkippedTest]:
    original = editor.asked.original
    if editor.model.tests != "skip" or not original.solver:
        return
    from protofit.run.process import module_folders

    caffe, modules = target.caffe, tuple(module_folders(original))
    binary = caffe.binary if caffe and caffe.may_run_on(target.device) else None
    sources = [file.document.source for file in original.files]
    for graph in build_nets(original)[1:]:
        net, passes = graph.net, original.solver.count(graph.net.test_iter)
        same_file = net.definition is original.nets[0].definition
        if same_file and any(layer in original.nets[0].layers for layer in net.data_layers):
            passes = -(-passes * (editor.current.batch_size or 1) // (settings.batch_size or 1))
        options = ["--iterations", str(passes)]
        options += ["--stage", ",".join(net.state.stage)] * bool(net.state.stage)
        options += ["--level", str(net.state.level)] * bool(net.state.level)
        options += ["--gpu", str((*target.gpu, 0)[0])] * (target.device == "gpu")
        file = sources.index(net.definition.node.source) or None
        yield SkippedTest(file, binary or Path("caffe"), tuple(options), modules)


def _how_to_score(
    skipped: Sequence[SkippedTest], paths: Sequence[Path], root: Path
) -> list[Notice]:
    files = (None if each.file is None else short(paths[each.file], root) for each in skipped)
    return [
        notice("tests_skipped", net=file, program=program, options=options, modules=modules)
        for (_, program, options, modules), file in zip(skipped, files)
    ]


def _brief(editor: Editor, settings: Settings) -> Model | None:
    if len(settings.plain_layers) <= _ENGINE_EDITS_SHOWN:
        return None
    return editor.model.edited(editor.edits(editor.with_plain(settings, settings.plain_layers[:1])))


def _of_the_last_run(predictor: Predictor) -> tuple[Notice, ...]:
    return predictor.runs[-1].trial.warnings if predictor.runs else ()


def _effects(predictor: Predictor, settings: Settings) -> Iterator[Notice]:
    editor, before = predictor.editor, predictor.before
    uncropped = replace(settings, crop_size=editor.current.crop_size)
    first_nets = before.nets[0], predictor.under(before.engine, uncropped).nets[0]
    yield from editor.asked.notices
    yield from effects_of(editor, settings, *first_nets, predictor.target.caffe)


def _savings(predictor: Predictor, settings: Settings, has_options: bool) -> Iterator[Notice]:
    def saving(without: Settings) -> int:
        engine = predictor.target.engines[-1]  # cuDNN, if it may be there.
        return (
            predictor.under(engine, without).total_bytes
            - predictor.under(engine, settings).total_bytes
        )

    if settings.prefetch:
        saved = saving(replace(settings, prefetch=None))
        yield notice("squeezed_prefetch", prefetch=settings.prefetch, saved=saved)
    if settings.plain_layers:
        saved = saving(predictor.editor.with_plain(settings, ()))
        yield notice("squeezed_engine", settings=settings, saved=saved)
