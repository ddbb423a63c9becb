"""The result of `fit` and `set`: an edited model, and what to know about it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Sequence, get_args

from protofit.edit import Editor, Settings, Step, consequences
from protofit.edit.siblings import require_no_other_solver, with_files
from protofit.errors import EditError, OptionError
from protofit.files import Change, Written, changes, short, writing
from protofit.machine import Target, shell
from protofit.machine.fields import with_fields_checked
from protofit.machine.installation import module_folders
from protofit.memory import Estimate, Graph, build_nets
from protofit.memory.pretrained import require_loadable
from protofit.model import File, Model
from protofit.notices import Notice, Training, training_after
from protofit.options import Device, PathLike, as_path, flag
from protofit.plan.estimating import as_it_is, notices_about
from protofit.plan.predictor import Predictor
from protofit.sizes import format_size


class SkippedTest(NamedTuple):
    """How to run a test net by itself. `file` is None for a net that was inside the solver."""

    file: Path | None
    program: Path
    options: tuple[str, ...]
    modules: tuple[Path, ...]  # The folders of its Python layers.


@dataclass(frozen=True)
class Plan:
    """Nothing reaches the disk until `write` or `write_in_place` is called.

    `fits` is None when that is not known, as it always is for `set`. `verified` is the device on
    which a test-run of exactly `model` passed; if there was none, `unverified` says why. `advice`
    has the `hints`, which name options that would help, and then remarks on the choice. `savings`
    names those made, in a few words each. `others` are the plans of the further solvers, which are
    written with this one.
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
    hints: tuple[str, ...] = field(default=(), repr=False)
    savings: tuple[str, ...] = ()
    others: tuple[Plan, ...] = field(default=(), repr=False)
    _skipped: tuple[SkippedTest, ...] = field(default=(), repr=False)

    def diff(self) -> str:
        return changes.diff(self._files.values())

    def write(self, folder: PathLike) -> Written:
        """Write the whole set of files into `folder`, the solver leading to the new nets."""
        self._require_fit()
        return self._with_warnings(
            writing.write_to(self.model, Path(as_path("the folder", folder)), self._models[1:])
        )

    def write_in_place(self) -> Written:
        """Overwrite the files that changed, all or none, and keep a backup beside each."""
        self._require_fit()
        require_no_other_solver(self._models)
        return self._with_warnings(writing.write_in_place(self.model, self._models[1:]))

    @property
    def _models(self) -> list[Model]:
        return [plan.model for plan in (self, *self.others)]

    @property
    def _files(self) -> dict[Path, File]:
        return {file.path.resolve(): file for model in self._models for file in model.files}

    def _with_warnings(self, written: Written) -> Written:
        moved = dict(zip(self._files, written.paths))
        scoring = dict.fromkeys(_how_to_score(self._skipped, self.model.root, moved))
        return replace(written, warnings=(*written.warnings, *scoring))

    def _require_fit(self) -> None:
        if self.fits is False:
            raise EditError("the model does not fit, so there is nothing to write")


def require_what_it_needs(editor: Editor, graph: Graph, target: Target) -> None:
    """Before a plan is made: weights that load into its first net, and a Caffe with its fields."""
    model = editor.model
    for saving in editor.savings.values():
        if saving.needs_weights and saving.is_asked(target.options) and not model.weights:
            raise OptionError(f"{flag(saving.name)} needs the trained weights; give --weights FILE")
    if model.weights and not model.reweighing:  # Folding checks them against the net as it was.
        require_loadable(graph, model.weights)
    if editor.asked.changes:
        with_fields_checked(model, target.caffe)


def make_plan(predictor: Predictor, settings: Settings) -> Plan:
    editor, target = predictor.editor, predictor.target
    after = predictor.estimate(settings)
    notices = consequences(editor, settings, target.caffe)
    edited = editor.asked.then(editor.edits(settings))
    sized = editor.model.previewed(editor.edits(replace(settings, savings=())))
    skipped = tuple(_skipped_tests(editor, settings, target))
    warnings = (
        *after.warnings,
        *notices,
        *_about_the_savings(predictor, settings),
        *notices_about(after, sized, target),
        *_how_to_score(skipped, editor.model.root, {}),
    )
    is_as_given = edited.before is editor.model
    taken = (saving.summary(steps) for saving, steps in editor.by_saving(settings.savings))
    return Plan(
        model=edited.model,
        settings=settings,
        changes=edited.changes,
        before=predictor.before if is_as_given else as_it_is(edited.before, target),
        after=after,
        training=training_after(notices),
        warnings=tuple(dict.fromkeys(warnings)),
        savings=(*edited.summaries, *taken),
        _skipped=skipped,
    )


def unchanged_plan(predictor: Predictor, shown: Settings) -> Plan:
    """For when nothing fits. Its `before` is for the `shown` settings."""
    editor, before = predictor.editor, predictor.estimate(shown)
    notices = notices_about(before, editor.model, predictor.target)
    warnings = (*before.warnings, *editor.sharing.notices(), *notices)
    return Plan(editor.asked.original, editor.current, (), before, None, "identical", warnings)


def merged(plans: Sequence[Plan]) -> Plan:
    """The first solver's plan, with the `others`.

    The figures and the advice are those of the one that needs most. A solver that runs no test
    leaves the test net alone, so each net is the most changed version.
    """
    if len(plans) == 1:
        return plans[0]
    files: dict[Path, File] = {}
    changes = tuple(dict.fromkeys(change for plan in plans for change in plan.changes))
    for plan in plans:
        for file in plan.model.files:
            if all(it in plan.changes for it in changes if it.file == file.document.source.name):
                files[file.path.resolve()] = file
    first, *others = (replace(plan, model=with_files(plan.model, files)) for plan in plans)
    largest = max(plans, key=lambda plan: (plan.after or plan.before).total_bytes)
    least_sure = min(plans, key=lambda plan: (bool(plan.fits), bool(plan.verified)))
    return replace(
        first,
        others=tuple(others),
        changes=changes,
        before=largest.before,
        after=largest.after,
        advice=largest.advice,
        hints=largest.hints,
        training=max((plan.training for plan in plans), key=get_args(Training).index),
        warnings=tuple(dict.fromkeys(notice for plan in plans for notice in plan.warnings)),
        fits=least_sure.fits,
        verified=least_sure.verified,
        unverified=least_sure.unverified,
        trials=sum(plan.trials for plan in plans),
        peak_bytes=largest.peak_bytes if least_sure.verified else None,
        _skipped=tuple(test for plan in plans for test in plan._skipped),
    )


def _about_the_savings(predictor: Predictor, settings: Settings) -> Iterator[Notice]:
    def total(savings: tuple[Step, ...]) -> int:
        found = predictor.under(target.engines[-1], replace(settings, savings=savings))
        return found.at_worst(target.profiles).total_bytes

    target = predictor.target
    for saving, steps in predictor.editor.by_saving(settings.savings):
        others = tuple(step for step in settings.savings if step.saving != saving.name)
        saves = (
            f"{saving.summary(steps)} saves {format_size(total(others) - total(settings.savings))}"
        )
        for notice in saving.notices(steps):
            yield replace(notice, message=f"{saves}. {notice.message}")


def _skipped_tests(editor: Editor, settings: Settings, target: Target) -> Iterator[SkippedTest]:
    original = editor.asked.original
    if editor.model.tests != "skip" or not original.solver:
        return
    caffe, modules = target.caffe, tuple(module_folders(original))
    binary = caffe.binary if caffe and caffe.may_run_on(target.device) else None
    paths = {file.document.source.name: file.path for file in original.files[1:]}
    for graph in build_nets(original)[1:]:
        net, passes = graph.net, original.solver.count(graph.net.test_iter)
        same_file = net.definition is original.nets[0].definition
        if same_file and any(layer in original.nets[0].layers for layer in net.data_layers):
            passes = -(-passes * (editor.current.batch_size or 1) // (settings.batch_size or 1))
        options = ["--iterations", str(passes)]
        if net.state.stage:
            options += ["--stage", ",".join(net.state.stage)]
        if net.state.level:
            options += ["--level", str(net.state.level)]
        if target.device == "gpu":
            options += ["--gpu", str((*target.gpu, 0)[0])]
        file = paths.get(net.definition.node.source.name)
        yield SkippedTest(file, binary or Path("caffe"), tuple(options), modules)


def _how_to_score(
    skipped: Sequence[SkippedTest], root: Path, moved: Mapping[Path, Path]
) -> Iterator[Notice]:
    for file, program, options, modules in skipped:
        if file is None:
            message = "a test net was written inside the solver, so only the old solver can run it"
            yield Notice("tests_skipped", message)
        else:
            net = short(moved.get(file.resolve(), file), root)
            words = [program, "test", "--model", net, "--weights", "SNAPSHOT.caffemodel", *options]
            command = shell.importing_from(modules) + shell.quoted(*words)
            message = f"training no longer runs the tests. To score a snapshot: `{command}`"
            yield Notice("tests_skipped", message, command=command)
