"""What to tell of a choice: what would help, why it is so, and what more is possible."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from math import ceil, sqrt
from typing import Iterator, NamedTuple

from protofit.edit import Settings
from protofit.layers import CUDNN_3D, show
from protofit.machine import Target
from protofit.machine.real_size import why_no_run_would_prove_it
from protofit.memory import Graph, build_nets
from protofit.memory.estimate import count_nets
from protofit.notices import Notice
from protofit.plan.estimating import cheaper_cases
from protofit.plan.hints import TILES, WORTH_A_WORD, at_batch, hints, tried
from protofit.plan.search import Search, last_that
from protofit.sizes import MIB, format_size, parse_share

_MOST_GROWTH = 4096
_NO_CHOICE = (
    "What can be counted is too much already. To have settings chosen, give what the warnings ask "
    "for, or run `fit` where Caffe can test-run the model."
)


class Advice(NamedTuple):
    """The `hints` name options of `fit`."""

    hints: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    notices: tuple[Notice, ...] = ()


def advise(search: Search, chosen: Settings | None) -> Advice:
    predictor, runs = search.predictor, search.predictor.runs
    if not (chosen or runs or predictor.before.is_whole):
        return Advice(remarks=(_NO_CHOICE,), notices=tuple(search.choices.crop_range.notices(None)))
    remarks = list(_limits(search, chosen))
    notices = list(search.choices.crop_range.notices(chosen))
    for run in (run for run in runs if run.has_failed):
        message = f"a test-run with a batch of {run.settings.named_batches()} did not fit"
        notices.append(Notice("trial_failed", f"{message}: {run.trial.message}"))
    if chosen:
        remarks += (*_about_the_size(search, chosen), *_room_to_grow(search, chosen))
        notices += (*_gain_if_known(search, chosen), *_try_squeeze(search, chosen))
    else:
        notices += _where_it_fits(search)
        remarks += (*_with_3d_cudnn(search), *_why_nothing_fits(search))
    return Advice(tuple(hints(search, chosen)), tuple(remarks), tuple(notices))


def worth_a_run_anyway(search: Search) -> Settings | None:
    """The smallest settings, if only the profile says that they don't fit."""
    smallest, target = search.smallest(), search.predictor.target
    if smallest is None or target.overhead is not None:
        return None
    least = search.predictor.estimate(smallest)
    return None if least.buffer_bytes >= target.budget_bytes or least.blob_too_large else smallest


def _memory_for(need: int, target: Target) -> int:
    """The least whole number of MiB that leaves `need` after the headroom."""
    sizes, headroom = range(2**40 * MIB, 0, -MIB), target.options.headroom
    return last_that(lambda size: size - parse_share(headroom, size) >= need, sizes) or sizes[0]


def _gain_if_known(search: Search, chosen: Settings) -> Iterator[Notice]:
    """What the cheapest profile would allow, or else the cheaper build."""
    predictor, target = search.predictor, search.predictor.target
    if predictor.runs or search.has_all_it_may(chosen):
        return
    batch, crop = chosen.batch_size or 0, chosen.crop_size or 0
    for words, options, _ in islice(cheaper_cases(predictor.estimate(chosen), target), 1):
        pick = tried(search, options, 0 if crop < search.choices.crops[-1] else batch + 1)
        if pick and pick.crop > crop:
            yield Notice("assumed_profile", f"{words} allows a size of {pick.crop}")
        elif pick and pick.batch > batch:
            yield Notice("assumed_profile", f"{words} allows a batch of {pick.batch}")
        elif all(it.may_stay() for it in search.with_options(options)):
            yield Notice("assumed_profile", f"{words} lets it stay as it is")


def _where_it_fits(search: Search) -> Iterator[Notice]:
    """The profiles under which it would fit, where it does not under all."""
    target = search.predictor.target
    if search.predictor.runs or not target.uses_profile or len(target.profiles) == 1:
        return
    ways = []
    for profile in target.profiles:
        for engine in dict.fromkeys([search.options.engine, *target.engines]):
            options = replace(search.options, profile=profile.name, engine=engine)
            if all(each.has_room_for() for each in search.with_options(options)):
                ways.append(f"  {' '.join(options.words(search.options))} for {profile.machines}")
                break
    if ways:
        lead = "It would fit only with one of these (nvcc -V shows your CUDA):\n"
        yield Notice("assumed_profile", lead + ";\n".join(ways))


def _limits(search: Search, chosen: Settings | None) -> Iterator[str]:
    yield from search.choices.crop_range.remarks(chosen)
    if chosen is None or search.options.max_batch or search.options.grow:
        for layer in dict.fromkeys(search.editor.known_at_one_batch.values()):
            yield f"The batch is left alone, because {layer} has known shapes only at this batch."


def _why_nothing_fits(search: Search) -> Iterator[str]:
    predictor, smallest = search.predictor, search.smallest()
    least = predictor.estimate(smallest) if smallest else predictor.before
    if least.blob_too_large:
        yield "As it is, one blob passes Caffe's limit (INT_MAX) even at the smallest batch."
    elif smallest and any(run.settings == smallest and not run.peak for run in predictor.runs):
        yield (
            f"A test-run ran out of memory even at a batch of {smallest.batch_size or 1}, so the "
            "real need is not known."
        )
    elif smallest:
        need = predictor.need(smallest)
        is_exact = least.complete or any(run.peak for run in predictor.runs)
        yield (
            f"The least that would do is {'' if is_exact else 'about '}{format_size(need)}"
            f"{at_batch(smallest.batch_size)}. With the headroom, that is "
            f"--memory {_memory_for(need, predictor.target) // MIB}MiB."
        )
    for rule, dependence in search.editor.sensitivity[0].fixed_by[:1]:
        yield f"The batch is left alone, because {rule.layer} {dependence.reason}."
    may_be_run = not (predictor.runs or why_no_run_would_prove_it(search.editor.graphs))
    if may_be_run and worth_a_run_anyway(search):
        yield "Only the overhead stands in the way, so a test-run may still pass."


def _with_3d_cudnn(search: Search) -> Iterator[str]:
    """Stock Caffe's cuDNN convolution works only in 2D."""
    target, smallest = search.predictor.target, search.smallest(lean=False)
    has_volumes = any(len(blob.shape) > 4 for blob in search.editor.graphs[0].blobs.values())
    if not (target.device == "gpu" and smallest and has_volumes):
        return
    model = search.editor.previewed(search.editor.per_card(smallest))
    graphs = [Graph(replace(each.context, fork=CUDNN_3D)) for each in build_nets(model)]
    found = target.estimate(model, count_nets(model, graphs), "cudnn")
    gains = any(rule.convolved and rule.derived_from() == CUDNN_3D for rule in graphs[0].rules)
    if gains and not found.blob_too_large:
        need = found.at_worst(target.profiles).total_bytes
        yield (
            f"It would {'fit' if need <= target.budget_bytes else 'need less'} with a Caffe whose "
            f"cuDNN convolution works in 3D, such as {CUDNN_3D}: about {format_size(need)}"
            f"{at_batch(smallest.batch_size)}."
        )


def _about_the_size(search: Search, chosen: Settings) -> Iterator[str]:
    editor, options = search.editor, search.options
    if editor.trains or not editor.crop.is_an_example:
        return
    if (chosen.crop_size or 0) < (editor.current.crop_size or 0):
        yield TILES
    elif not (editor.model.data_shapes or options.min_crop or options.max_crop):
        size = show(editor.graphs[0].data_rules[0].top[0].shape[1:])
        yield (
            f"This is for the input in the file, {size}. If your images have another size, give "
            "--data-shape C,H,W."
        )


def _try_squeeze(search: Search, chosen: Settings) -> Iterator[Notice]:
    options, choices, predictor = search.options, search.choices, search.predictor
    batch, crop = chosen.batch_size or 0, chosen.crop_size or 0
    more, larger = ceil(batch * WORTH_A_WORD), ceil(crop * sqrt(WORTH_A_WORD))
    may_enlarge = options.max_crop and larger <= choices.crops[-1]
    if options.squeeze is not None or options.grow or not (more or may_enlarge):
        return
    # A new fit starts from the profile, whatever the runs of this one have shown.
    afresh = [replace(search, predictor=replace(predictor, runs=()))] if predictor.runs else []
    least, squeezed = batch if may_enlarge else batch + 1, replace(options, squeeze=True)
    picks = [tried(each, squeezed, least) for each in (search, *afresh)]
    pick = None if None in picks else min(filter(None, picks))
    if pick and pick.crop >= crop:
        same = "without changing the mathematics"
        if 0 < more <= pick.batch:
            yield Notice("try_squeeze", f"--squeeze would keep a batch of {pick.batch} {same}")
        elif 0 < larger <= pick.crop:
            yield Notice("try_squeeze", f"--squeeze would allow a size of {pick.crop} {same}")


def _room_to_grow(search: Search, chosen: Settings) -> Iterator[str]:
    """Only reported, because going further changes training."""
    predictor, editor, crops = search.predictor, search.editor, search.choices.crop_range
    if not (search.options.grow and predictor.before.complete and predictor.fits(editor.current)):
        return
    batch, crop = chosen.batch_size, chosen.crop_size
    changing = ", which changes training." if editor.trains else "."
    tests = {group: chosen.batch_sizes[group] or 0 for group in search.choices.test_batches}
    if editor.may_mix_sizes:
        yield (
            "The batch cannot grow: the images may have several sizes, and Caffe stops at a batch "
            "that mixes them. Crop or resize them first."
        )
    elif batch and len(editor.groups[0]) == 1 and not search.choices.is_fixed(0):
        sizes = search.choices.worth_trying(range(batch + 1, batch * _MOST_GROWTH))
        if most := search.largest(sizes, lambda size: editor.settings({**tests, 0: size})):
            words = f"--batch-size {most}"
            if editor.trains:
                words += f" --effective-batch {most * editor.sharing.batches_after}"
            yield f"There is room for a batch of {most}: protofit set {words}{changing}"
    if crop and not editor.crop.obstacle:
        most = search.largest(
            range(crop + 1, crops.farthest(crop, max(editor.crop.largest, crop)) + 1),
            lambda size: replace(chosen, crop_size=size) if crops.allows(size) else None,
        )
        if most:
            command = f"protofit set --crop-size {most}"
            yield f"There is room for a crop of {most} at this batch: {command}{changing}"
