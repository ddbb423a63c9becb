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
from protofit.sizes import format_size
from protofit.tools.train.attempt import Attempt
from protofit.tools.train.preflight import require_solver
from protofit.tools.train.progress import NOTABLE
from protofit.tools.train.snapshots import snapshot_prefix

_OLD_NEWS = (
    "assumed_profile",
    "desktop_not_counted",
    "snapshots_overwritten",
    "several_gpus",
    "trial_failed",
    "try_squeeze",
)


def refit(model: Model, target: Target, died: Attempt) -> tuple[Model, Path] | None:
    """The refitted model and its solver on the disk, or None if the memory has come back.

    Raises ProtofitError when nothing fits.
    """
    target = target.as_it_is_now()
    memory = format_size(target.memory_bytes)

    def fitted(caps: Caps, verify: bool, failure: str) -> Plan:
        cards = len(target.cards) or None
        options = replace(
            target.options,
            trained_on=cards,
            weights=None,
            verify=verify,
            progress=Options().progress,
        )
        plan = fit_on(model, replace(target, options=options), caps)
        if plan.fits is False:
            advice = " ".join(plan.advice)
            raise EditError(f"{failure} Any option below is one of `protofit fit`. {advice}")
        return plan

    plan = fitted(Caps(), True, f"no batch fits into {memory}.")
    if not plan.changes:
        if target.card and died.room_bytes and target.room_bytes > died.room_bytes + NOTABLE:
            return None
        # One step does not show this need, so another test-run would not either.
        halved = _at_most_half(plan.settings, in_test=died.log.phase == "test")
        model = plan.model
        plan = fitted(halved, False, "there is no smaller batch that keeps the training the same.")
    solver = plan.write(_new_folder(model)).paths[0]
    message = (
        f"refitted to {memory} on a copy, {short(solver)}: {_in_one_line(plan.changes)}. The "
        f"effective batch is the same (training: {plan.training})"
    )
    for notice in (Notice("refitted", message), *plan.warnings):
        if notice.code not in _OLD_NEWS and notice not in plan.before.warnings:
            target.options.notify(notice)
    return plan.model, solver


def _at_most_half(settings: Settings, in_test: bool) -> Caps:
    if in_test and any(settings.test_batch_sizes):
        return Caps(test_batch=max(filter(None, settings.test_batch_sizes)) // 2)
    return Caps(batch=(settings.batch_size or 0) // 2)


def _in_one_line(changes: Iterable[Change]) -> str:
    counts = Counter(
        f"{each.field} {each.new}" if each.old is None else f"{each.field} {each.old} to {each.new}"
        for each in changes
    )
    return ", ".join(text if n == 1 else f"{text} ({n} times)" for text, n in counts.items())


def _new_folder(model: Model) -> Path:
    prefix = snapshot_prefix(model, require_solver(model))
    folders = (Path(f"{prefix}_refit{number}") for number in count(1))
    return next(folder for folder in folders if not exists(folder))
