"""What follows from new settings, for training and for the user."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Iterator, Sequence

from protofit.edit.editor import Editor, Settings
from protofit.edit.sensitivity import Sensitivity, named
from protofit.layers import needs_trained_weights
from protofit.machine import Caffe
from protofit.model.forks import fork_of
from protofit.notices import Notice


def consequences(editor: Editor, settings: Settings, caffe: Caffe | None) -> list[Notice]:
    """Raises NetError or EditError if the new batches would break a net."""
    return [
        *editor.asked.notices,
        *editor.sharing.notices(),
        *_of_the_batches(editor, settings),
        *_of_the_crop(editor, settings),
        *_of_iter_size(editor, settings, caffe),
        *_of_the_weights(editor),
    ]


def _of_the_batches(editor: Editor, settings: Settings) -> Iterator[Notice]:
    """Builds the nets as they will be written, and also those that the solver doesn't run."""
    changed = {
        net: size
        for net, (batch, size) in enumerate(zip(editor.batches, settings.batch_sizes))
        if size and size != batch.size
    }
    resized = replace(settings, crop_size=editor.current.crop_size, savings=())
    training = editor.sensitivity[0]
    first = editor.batches[0].tracking.change_to(editor.graph(0, resized))
    if editor.trains:
        yield from training.notices(first, settings.iter_size != editor.current.iter_size)
    elif 0 in changed:
        yield from training.notices_on_results(first)
    for net, size in changed.items():
        if net:
            change = editor.batches[net].tracking.change_to(editor.graph(net, resized))
            yield from editor.sensitivity[net].notices_on_results(change)
            yield from editor.sensitivity[net].notices_on(training)
        yield from _of_the_idle_nets(editor, net, resized, size)
    if editor.trains and 0 in changed:
        tested = {layer for graph in editor.graphs[1:] for layer in graph.net.layers}
        yield from training.notices_of_loss_edits(tested)
    if editor.trains and not editor.solver and editor.model.is_digits and changed:
        message = (
            f'in DIGITS, set "Batch size" to {settings.batch_size} and "Batch Accumulation" to '
            f"{settings.iter_size}. If that was set before, multiply it by {settings.iter_size}"
        )
        yield Notice("solver_factors", message)
    elif editor.trains and not editor.solver:
        yield from _solver_factors(settings.iter_size, settings.test_iters)
    if not editor.trains and 0 in changed and not editor.is_fed_by_script:
        yield _test_factor(Fraction(editor.current.batch_size or 1, changed[0]))
    fed = [rule.layer for rule in editor.graphs[0].data_rules if rule.fed_by_script]
    if fed and training.trains and settings.iter_size > editor.current.iter_size:
        again = (
            f"each step now runs {settings.iter_size} times on the same samples, unless the script "
            "fills it again for each pass"
        )
        if editor.trains_on_what_a_script_gives:
            yield Notice("fed_by_script", f"a script fills this net's input, so {again}", "changed")
        else:
            zeros = f"{named(fed)} is taken to hold zeros. If a script fills it, {again}"
            yield Notice("fed_by_script", zeros)
    if editor.effective != editor.current_effective:
        yield _effective_batch(editor)


def _of_the_idle_nets(editor: Editor, net: int, resized: Settings, size: int) -> Iterator[Notice]:
    batch = editor.batches[net]
    factor = Fraction(batch.size or 1, size)
    running = {layer for graph in editor.graphs for layer in graph.net.data_layers}
    tests = (each.graph.net for _, each in batch.idle if each.graph.net.phase == "test")
    scored = running.union(*(test.data_layers for test in tests))
    for idle, tracking in batch.idle:
        with idle.blamed():
            change = tracking.change_to(idle.build(editor.previewed(resized)))
        own = (rule for rule in tracking.graph.data_rules if rule.layer not in running)
        reads_own_data = not all(rule.fed_by_script for rule in own)
        if tracking.graph.net.phase == "test":
            yield from Sensitivity(tracking, trains=False).notices_on_results(change)
            if reads_own_data:
                yield _test_factor(factor)
        elif editor.trains and scored.issuperset(tracking.graph.net.data_layers):
            continue  # A stage that names no phase is for testing, beside one that trains.
        elif reads_own_data or net or not editor.trains:
            yield from _solver_factors(factor, ())


def _solver_factors(iter_size: int | Fraction, test_iters: Sequence[int]) -> Iterator[Notice]:
    factors = [f"test_iter by {count}" for count in test_iters if count != 1]
    if iter_size != 1:
        factors.insert(0, f"iter_size (and clip_gradients, if it is set) by {iter_size}")
    if factors:
        message = f"no solver was given: in yours, multiply {' and '.join(factors)}"
        yield Notice("solver_factors", message, "identical" if iter_size == 1 else "unknown")


def _test_factor(factor: Fraction) -> Notice:
    message = f"to score as many samples, multiply test_iter (or -iterations) by {factor}"
    return Notice("solver_factors", message)


def _effective_batch(editor: Editor) -> Notice:
    ratio = editor.effective / editor.current_effective
    param = editor.solver and editor.solver.param
    rate = f" to {param.base_lr * ratio:.3g}" if param and param.base_lr else ""
    steps = f" (max_iter to {round(param.max_iter / ratio)})" if param and param.max_iter else ""
    return Notice(
        "effective_batch",
        f"the effective batch goes from {editor.current_effective} to {editor.effective}, which "
        f"changes training. A common start is to multiply base_lr by {ratio:.3g}{rate}, and to "
        f"divide max_iter and the steps of the schedule by the same{steps}, so that as many "
        "samples are seen. They are left as they are",
        "changed",
    )


def _of_the_crop(editor: Editor, settings: Settings) -> Iterator[Notice]:
    if settings.crop_size and settings.crop_size != editor.current.crop_size:
        yield from editor.crop.notices(settings.crop_size)
    elif settings.crop_size and editor.asked.as_written:
        yield from editor.crop.notices_on_outputs(settings.crop_size)


def _of_iter_size(editor: Editor, settings: Settings, caffe: Caffe | None) -> Iterator[Notice]:
    if settings.iter_size == 1 or editor.current.iter_size > 1:
        return
    dialect, fork = editor.model.nets[0].definition.dialect, fork_of(editor.model)
    effective = (settings.batch_size or 1) * editor.sharing.batches_after
    without = f"--effective-batch {effective} does without it, but changes training"
    refuses = f"has no iter_size and will refuse this solver; {without}"
    known = caffe.has_iter_size if caffe else None
    if caffe and known is False:
        yield Notice("no_iter_size", f"{caffe.path} {refuses}")
    elif known is None and not fork.has_iter_size:  # The user may have a port that has it.
        yield Notice("no_iter_size", f"{fork.name}, for which this net is written, {refuses}")
    elif known is None and dialect != "current":
        message = f"this is a {dialect} net, so its Caffe may be too old for iter_size; {without}"
        yield Notice("old_dialect", message)


def _of_the_weights(editor: Editor) -> Iterator[Notice]:
    """Caffe says nothing of a layer that the file lacks, and leaves it as it was filled."""
    file, stored = editor.model.weights, editor.crop.trained
    if not (file and stored):
        return
    rules = [rule for rule in editor.graphs[0].rules if rule.weights or rule.filler_block]
    missing = [rule for rule in rules if rule.layer.name not in stored]
    if missing and len(missing) == len(rules):
        message = f"no layer of this net is in {file.name}, so Caffe loads nothing from it"
        yield Notice("weights_missing", message)
    elif stuck := [rule.layer for rule in missing if needs_trained_weights(rule)]:
        yield Notice(
            "weights_missing",
            f"{named(stuck)} is frozen and is not in {file.name}, so it never gets trained weights",
        )
