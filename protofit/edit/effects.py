"""What follows from a recipe's new settings, for training and for the user."""

from __future__ import annotations

from fractions import Fraction
from typing import Iterator

from protofit.edit.editor import Editor, Settings
from protofit.edit.sensitivity import Sensitivity, effect
from protofit.edit.tracking import ShapeChange
from protofit.errors import EditError
from protofit.layers import needs_trained_weights
from protofit.machine import Caffe
from protofit.memory import NetEstimate, build_net
from protofit.memory.samples import training_clues
from protofit.model import Model
from protofit.model.forks import fork_of
from protofit.notices import Notice
from protofit.text import distinct
from protofit.wording import refusals


def effects_of(
    editor: Editor, settings: Settings, before: NetEstimate, after: NetEstimate, caffe: Caffe | None
) -> list[Notice]:
    """`before` and `after` are the first net at its old and new batch, both at the old crop."""
    _require_same_weights(editor, before, after)
    return [
        *editor.sharing.notices(),
        *_of_the_batches(editor, settings, before, after),
        *_of_the_crop(editor, settings),
        *_of_iter_size(editor, settings, caffe),
        *_of_the_weights(editor),
    ]


def _require_same_weights(editor: Editor, before: NetEstimate, after: NetEstimate) -> None:
    for layer, old, new in zip(editor.model.nets[0].layers, before.layers, after.layers):
        if old.parts.get("weights") != new.parts.get("weights"):
            raise EditError(refusals.weights_follow_the_batch(layer), layer.location)


def _of_the_batches(
    editor: Editor, settings: Settings, before: NetEstimate, after: NetEstimate
) -> Iterator[Notice]:
    current = editor.current
    first = ShapeChange(before.batch_size, after.batch_size, before.blobs, after.blobs)
    if editor.trains:
        yield from editor.sensitivity[0].notices(first, settings.iter_size != current.iter_size)
    elif settings.batch_size != current.batch_size:
        yield from editor.sensitivity[0].effects_on_results(first)
    yield from _of_the_other_nets(editor, settings)
    if editor.trains and not editor.solver:
        test_iters = [count for count in settings.test_iters if count != 1]
        if test_iters or settings.iter_size != 1:
            yield effect(
                "identical" if settings.iter_size == 1 else "unknown",
                "solver_factors",
                iter_size=settings.iter_size,
                test_iters=test_iters,
            )
    if not editor.trains and before.batch_size != after.batch_size and _reads_data(editor):
        factor = Fraction(before.batch_size or 1, after.batch_size or 1)
        yield effect("identical", "solver_factors", iter_size=None, test_iters=[factor])
    if editor.effective != editor.current_effective:
        param = editor.solver.param if editor.solver else None
        yield effect(
            "changed",
            "effective_batch",
            old=editor.current_effective,
            new=editor.effective,
            base_lr=param and param.base_lr,
            max_iter=param and param.max_iter,
        )


def _of_the_other_nets(editor: Editor, settings: Settings) -> Iterator[Notice]:
    """Builds the test nets, and those that the solver doesn't run, as they will be written."""
    changed = [
        (index, batch, size)
        for index, (batch, size) in enumerate(zip(editor.batches, settings.batch_sizes))
        if size and size != batch.size
    ]
    edits = [edit for _, batch, size in changed for edit in batch.edits(size)]
    model, clues = editor.model.previewed(distinct(edits)), training_clues(editor.graphs[0])
    running = {layer for graph in editor.graphs for layer in graph.net.data_layers}
    for index, batch, size in changed:
        if index:
            change = batch.tracking.change_to(build_net(model, index, False, clues))
            yield from editor.sensitivity[index].effects_on_results(change)
            yield from editor.sensitivity[index].effects_on(editor.sensitivity[0])
        tests = (each.graph.net for _, each in batch.idle if each.graph.net.phase == "test")
        scored = running.union(*(net.data_layers for net in tests))
        for net, tracking in batch.idle:
            with net.blamed():
                change = tracking.change_to(net.build(model))
            factor = Fraction(batch.size or 1, size)
            own = (rule for rule in tracking.graph.data_rules if rule.layer not in running)
            reads_own_data = not all(rule.fed_by_script for rule in own)
            if tracking.graph.net.phase == "test":
                yield from Sensitivity(tracking, trains=False).effects_on_results(change)
                if reads_own_data:
                    yield effect("identical", "solver_factors", iter_size=None, test_iters=[factor])
            elif editor.trains and scored.issuperset(tracking.graph.net.data_layers):
                continue  # A stage that names no phase is for testing, beside one that trains.
            elif reads_own_data or index or not editor.trains:
                yield effect("unknown", "solver_factors", iter_size=factor, test_iters=[])
    if editor.trains and settings.batch_size != editor.current.batch_size:
        tested = {layer for graph in editor.graphs[1:] for layer in graph.net.layers}
        yield from editor.sensitivity[0].effects_of_loss_edits(tested)


def _of_the_crop(editor: Editor, settings: Settings) -> Iterator[Notice]:
    if settings.crop_size and settings.crop_size != editor.current.crop_size:
        yield from editor.crop.notices(settings.crop_size)
        if forgotten := _deploys_beside(editor.model):
            yield effect("changed", "deploy_not_given", files=forgotten)
    elif settings.crop_size and editor.asked.as_written:
        yield from editor.crop.effects_on_outputs(settings.crop_size)


def _deploys_beside(model: Model) -> list[str]:
    first = model.files[0]
    if model.mode != "train" or model.deploys or first.original is None:
        return []
    own = {file.path.resolve() for file in model.files}
    beside = sorted(first.path.parent.glob("*deploy*.p*t"))
    return [str(path) for path in beside if path.resolve() not in own]


def _of_iter_size(editor: Editor, settings: Settings, caffe: Caffe | None) -> Iterator[Notice]:
    if settings.iter_size == 1 or editor.current.iter_size > 1:
        return
    dialect = editor.model.nets[0].definition.dialect
    without = (settings.batch_size or 1) * editor.sharing.batches_after
    known, fork = caffe.has_iter_size if caffe else None, fork_of(editor.model)
    if caffe and known is False:
        yield effect("identical", "no_iter_size", caffe=caffe.path, effective=without)
    elif dialect != "current":
        yield effect("identical", "old_dialect", dialect=dialect, effective=without)
    if known is None and not fork.has_iter_size:  # The user may have a port that has it.
        yield effect(
            "identical", "no_iter_size", caffe=fork.name, effective=without, is_inferred=True
        )
    if not _reads_data(editor):
        yield effect("identical", "fed_by_script", passes=settings.iter_size)


def _of_the_weights(editor: Editor) -> Iterator[Notice]:
    """Caffe says nothing of a layer that the file lacks, and leaves it as it was filled."""
    file, stored = editor.crop.weights, editor.crop.trained
    if not (file and stored):
        return
    rules = [rule for rule in editor.graphs[0].rules if rule.weights or rule.filler_block]
    missing = [rule for rule in rules if rule.layer.name not in stored]
    if missing and len(missing) == len(rules):
        yield effect("identical", "weights_missing", file=file.name, layers=[])
    elif stuck := [rule.layer for rule in missing if needs_trained_weights(rule)]:
        yield effect("identical", "weights_missing", file=file.name, layers=stuck)


def _reads_data(editor: Editor) -> bool:
    return not all(rule.fed_by_script for rule in editor.graphs[0].data_rules)
