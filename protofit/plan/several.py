"""Several solvers of one net, as in staged training, which must change together."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Hashable, Sequence, get_args

from protofit.edit import Settings
from protofit.edit.siblings import with_files
from protofit.errors import OptionError
from protofit.files import Input, load
from protofit.model import File, Model
from protofit.notices import Training
from protofit.plan.plan import Plan
from protofit.plan.search import Search


def load_all(given: Model | Input | Sequence[Model | Input]) -> list[Model]:
    if not (isinstance(given, (list, tuple)) and given):
        return [load(given)]
    models = list(map(load, given))
    solvers = {model.files[0].path.resolve() for model in models if model.solver}
    if len(models) > 1 and len(solvers) < len(models):
        raise OptionError(
            "several files must be different solvers; a deploy net goes with --deploy"
        )
    if len({model.root for model in models}) > 1:
        raise OptionError("these solvers seem to start in different folders; give --root DIR")
    return models


def agreed(searches: Sequence[Search], chosen: Sequence[Settings | None]) -> list[Settings] | None:
    """Each solver's settings, with the least sizes that any chose, and the savings of all."""
    own = list(filter(None, chosen))
    if len(own) < len(searches) or len(own) == 1:
        return own if len(own) == len(searches) else None
    least: dict[Hashable, int] = {}
    for search, settings in zip(searches, own):
        for group, place in search.editor.places.items():
            size = settings.batch_sizes[group] or 0
            least[place] = min(least.get(place, size), size)
    crop = min((each.crop_size for each in own if each.crop_size), default=None)
    steps = {step for each in own for step in each.savings}
    found = [
        replace(
            search.editor.settings(
                {group: least[it] for group, it in search.editor.places.items()}
            ),
            crop_size=settings.crop_size and crop,
            savings=tuple(step for step in search.free_steps if step in steps),
        )
        for search, settings in zip(searches, own)
    ]
    return found if all(each.predictor.fits(it) for each, it in zip(searches, found)) else None


def merged(plans: Sequence[Plan]) -> Plan:
    """The first solver's plan, with the `others`. Its figures are those of the one that needs most.

    A solver that runs no test leaves the test net alone, so each net is the most changed version.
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
        training=max((plan.training for plan in plans), key=get_args(Training).index),
        warnings=tuple(dict.fromkeys(notice for plan in plans for notice in plan.warnings)),
        fits=least_sure.fits,
        verified=least_sure.verified,
        unverified=least_sure.unverified,
        trials=sum(plan.trials for plan in plans),
        peak_bytes=largest.peak_bytes if least_sure.verified else None,
    )
