"""After running out of memory: smaller batches that keep the effective batch, on a copy."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Iterable

from protofit.edit import Settings
from protofit.errors import EditError
from protofit.files import Change, exists, short
from protofit.machine import Target
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Options
from protofit.plan import Caps, Plan, fit_on
from protofit.run.log import RunPhase
from protofit.sizes import format_size
from protofit.tools.train.progress import NOTABLE

_OLD_NEWS = ("assumed_profile", "desktop_not_counted", "trial_failed", "try_squeeze")


def refit(
    model: Model, target: Target, prefix: str, phase: RunPhase, room_then: int | None
) -> tuple[Model, Path] | None:
    """The refitted model and its solver's file, or None if memory has come back since Caffe died.

    Raises ProtofitError when nothing fits.
    """
    target = target.as_it_is_now()
    memory = format_size(target.memory_bytes)

    def fitted(caps: Caps, failure: str, verify: bool) -> Plan:
        cards, silent = len(target.cards) or None, Options().progress
        options = replace(target.options, trained_on=cards, verify=verify, progress=silent)
        plan = fit_on(model, replace(target, options=options), caps)
        if plan.fits is False:
            lead = ["These options of `protofit fit` would help."] if plan.hints else []
            raise EditError("\n".join([failure, *lead, *plan.advice]))
        return plan

    plan = fitted(Caps(), f"no batch that keeps the training fits into {memory}.", verify=True)
    if not plan.changes:
        if target.card and room_then and target.room_bytes > room_then + NOTABLE:
            return None
        # One step does not show this need, so another test-run would not either.
        halved = _at_most_half(plan.settings, phase)
        model = plan.model
        plan = fitted(halved, "there is no smaller batch that keeps the training.", verify=False)
    folders = (Path(f"{prefix}_refit{number}") for number in count(1))
    solver = plan.write(next(folder for folder in folders if not exists(folder))).paths[0]
    message = (
        f"refitted to {memory} on a copy, {short(solver)}: {_in_one_line(plan.changes)}. The "
        f"effective batch is the same (training: {plan.training})"
    )
    for notice in (Notice("refitted", message), *plan.warnings):
        if notice.code not in _OLD_NEWS and notice not in plan.before.warnings:
            target.options.notify(notice)
    return plan.model, solver


def _at_most_half(settings: Settings, phase: RunPhase) -> Caps:
    if phase == "test" and any(settings.test_batch_sizes):
        return Caps(test_batch=max(filter(None, settings.test_batch_sizes)) // 2)
    return Caps(batch=(settings.batch_size or 0) // 2)


def _in_one_line(changes: Iterable[Change]) -> str:
    counts = Counter(
        f"{each.field} {each.new}" if each.old is None else f"{each.field} {each.old} to {each.new}"
        for each in changes
    )
    return ", ".join(text if n == 1 else f"{text} ({n} times)" for text, n in counts.items())
