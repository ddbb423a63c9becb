"""Test-runs a choice, and when the run disagrees, learns from it and chooses again."""

from __future__ import annotations

from dataclasses import replace

from protofit.edit import Settings
from protofit.errors import CaffeError
from protofit.plan.corrections import is_near_miss
from protofit.plan.predictor import Predictor
from protofit.plan.search import Search
from protofit.run import Trial, run_trial
from protofit.sizes import MIB

MOST_TRIALS = 4

_ENOUGH_TRIALS = 3  # If a choice has passed by then.
_MUCH_LIGHTER = 0.85  # Of the prediction: a run that passes with less has room to spare.
_WORTH_A_RUN = 1.25  # Times the batch.
_CONTEXT_AT_WORST, _HANDLE_AT_WORST = 1024 * MIB, 16 * MIB  # Beyond the profile.


def confirm(search: Search, first: Settings) -> tuple[Search, Settings | None, str | None]:
    """The search with all that the runs showed, and the best settings that passed, if any did.

    If a run could not be measured before any passed, there is the prediction, and the reason.
    """
    settings: Settings | None = first
    best: Settings | None = None
    chosen = False  # Whether `best` was meant as the answer, and not only to be measured.
    while settings and all(settings != run.settings for run in search.predictor.runs):
        meant = search.predictor.fits(settings) and settings != _to_measure(search)
        trial = _run(search.predictor, settings)
        search = replace(search, predictor=search.predictor.after(settings, trial))
        if trial.outcome == "unmeasured":  # More runs would show no more.
            predicted = settings if meant else None
            return (search, best, None) if best else (search, predicted, trial.message)
        count, was_for_more = len(search.predictor.runs), chosen
        if trial.outcome == "fits":
            best, chosen = settings, meant and search.predictor.before.complete
            if count == 1 and meant and not _profile_is_far_too_high(search.predictor):
                break
        if was_for_more or count >= (_ENOUGH_TRIALS if chosen else MOST_TRIALS):
            break
        much = chosen or count >= _ENOUGH_TRIALS
        settings = _better_than(search, best, much) if best else _after_failure(search)
    return search, best, None


def _run(predictor: Predictor, settings: Settings) -> Trial:
    editor, options = predictor.editor, predictor.target.options

    def progress(text: str) -> None:
        options.progress(f"batch {settings.named_batches()}, {text}")

    model = editor.model.edited(editor.edits(editor.per_card(settings)))
    trial = run_trial(model, predictor.target.with_options(replace(options, progress=progress)))
    if trial.outcome in ("error", "timeout"):
        raise CaffeError(
            "the test-run failed for a reason other than memory, so nothing was written: "
            + trial.message
        )
    return trial


def _profile_is_far_too_high(predictor: Predictor) -> bool:
    run = predictor.runs[0]
    predicted = predictor.estimate(run.settings).total_bytes
    return predictor.target.uses_profile and (run.peak or predicted) < _MUCH_LIGHTER * predicted


def _after_failure(search: Search) -> Settings | None:
    if len(search.predictor.runs) == MOST_TRIALS - 1:
        return search.smallest()
    return _to_measure(search) or search.choose() or search.smallest()


def _to_measure(search: Search) -> Settings | None:
    """A run that dies gives no figure, so the next is made small enough to finish and be measured.

    None if the last run did not die, or so narrowly that a slightly smaller choice should pass.
    """
    predictor = search.predictor
    if not predictor.runs or predictor.runs[-1].trial.survived:
        return None
    *earlier, dead = predictor.runs
    if earlier or (dead.trial.phase == "setup" and search.free_steps):
        return search.smallest()
    if not predictor.before.complete:
        smaller = search.shrunk(dead.settings, 8)
        return search.smallest() if smaller in (None, dead.settings) else smaller
    if is_near_miss(dead, predictor.estimate(dead.settings), predictor.target):
        return None
    # With its handles, it measures them too. That needs room for the costliest of stacks.
    whole, room = search.smallest(lean=False), predictor.target.room_bytes
    if whole and whole != dead.settings and not dead.settings.savings:
        least = predictor.estimate(whole)
        worse = _CONTEXT_AT_WORST + _HANDLE_AT_WORST * least.cudnn_handles
        if least.total_bytes + least.overhead_parts.get("workspace", 0) + worse <= room:
            return whole
    return search.smallest()


def _better_than(search: Search, best: Settings, much: bool) -> Settings | None:
    """Settings that are worth another run. With `much`, only a much larger batch or crop is."""
    predictor = search.predictor
    measured = [run for run in predictor.runs if run.peak]
    failed = [run for run in predictor.runs if run.has_failed]
    candidates = [search.choose()] if measured else []
    if failed and len(measured) < 2 and not predictor.before.complete:
        # One measurement cannot tell a fixed cost from one that grows, so a second is worth a try.
        candidates.append(search.shrunk(failed[-1].settings, 2))
    bar = _rank(best)
    if much:
        bar = (bar[0], bar[1] * _WORTH_A_RUN, float("inf"))
    return next((each for each in candidates if each and _rank(each) > bar), None)


def _rank(settings: Settings) -> tuple[float, ...]:
    crop, batch, *tests = (size or 0 for size in (settings.crop_size, *settings.batch_sizes))
    return crop, batch, -len(settings.savings), *tests
