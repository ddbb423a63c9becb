"""The result of `fit` and `set`: an edited model, and what to know about it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from protofit.arguments import as_path
from protofit.edit import Effect, Recipe, Settings, effects_of, worst
from protofit.edit.learning import effect
from protofit.edit.siblings import Siblings
from protofit.errors import EditError, Notice
from protofit.layers import Training
from protofit.machine import PathLike
from protofit.memory import Device, Estimate
from protofit.model import Change, Model, Written, changes, writing
from protofit.plan import wording
from protofit.plan.estimating import about_the_machine
from protofit.plan.predictor import Predictor
from protofit.plan.wording import Advice

_ENGINE_EDITS_SHOWN = 3


@dataclass(frozen=True)
class Plan:
    """Nothing reaches the disk until `write` or `write_in_place` is called.

    `fits` is None when that is not known, as it always is for `set`. `verified` is the device on
    which a test-run of exactly `model` passed; if there was none, `unverified` says why. `advice`
    has what would make it fit, or what more is possible. When many layers get `engine: CAFFE`,
    `brief` is the model with only the first of them changed: for showing, never for running.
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

    def diff(self) -> str:
        return changes.diff(self.model.files)

    def write(self, folder: PathLike) -> Written:
        """Write the whole set of files into `folder`, the solver leading to the new nets."""
        self._require_fit()
        return writing.write_to(self.model, Path(as_path("the folder", folder)))

    def write_in_place(self) -> Written:
        """Overwrite the files that changed, all or none, and keep a backup beside each."""
        self._require_fit()
        siblings = Siblings(self.model)
        written = writing.write_in_place(self.model)
        return replace(written, warnings=(*written.warnings, *siblings.warnings()))

    def _require_fit(self) -> None:
        if self.fits is False:
            raise EditError("the model does not fit, so there is nothing to write")


class Verdict(NamedTuple):
    """What `fit` knows, and `set` does not."""

    unverified: str | None
    advice: Sequence[Advice]
    effects: Sequence[Effect]


def make_plan(
    predictor: Predictor, settings: Settings | None, verdict: Verdict | None = None
) -> Plan:
    """`settings` is None when nothing fits."""
    recipe, target, before = predictor.recipe, predictor.target, predictor.before
    after = predictor.estimate(settings) if settings else None
    effects = list(_effects(predictor, settings) if settings else recipe.sharing.effects())
    edits = recipe.edits(settings) if settings else []
    passed = next((run.trial for run in predictor.runs if run.settings == settings), None)
    told = [*effects, *about_the_machine(after or before, target)]
    warnings = [*(after or before).warnings, *map(wording.notice, told), *target.profile_warnings]
    if verdict:
        warnings += (*map(wording.notice, verdict.effects), *target.budget_warnings)
        warnings += passed.warnings if passed else _of_the_last_run(predictor)
    return Plan(
        model=recipe.model.edited(edits),
        settings=settings or recipe.current,
        changes=changes.describe(edits),
        before=before,
        after=after,
        training=worst(each.training for each in effects if settings),
        warnings=tuple(dict.fromkeys(warnings)),
        fits=verdict and (settings is not None and (bool(passed) or before.complete or None)),
        budget_bytes=target.budget_bytes if verdict else None,
        verified=target.device if passed else None,
        unverified=verdict.unverified if verdict else None,
        trials=len(predictor.runs),
        peak_bytes=passed.peak_bytes if passed else None,
        advice=tuple(map(wording.advice, verdict.advice)) if verdict else (),
        brief=_brief(recipe, settings) if settings else None,
    )


def _brief(recipe: Recipe, settings: Settings) -> Model | None:
    if len(settings.plain_layers) <= _ENGINE_EDITS_SHOWN:
        return None
    return recipe.model.edited(recipe.edits(recipe.with_plain(settings, settings.plain_layers[:1])))


def _of_the_last_run(predictor: Predictor) -> tuple[Notice, ...]:
    return predictor.runs[-1].trial.warnings if predictor.runs else ()


def _effects(predictor: Predictor, settings: Settings) -> Iterator[Effect]:
    recipe, before = predictor.recipe, predictor.before

    def saving(without: Settings) -> int:
        engine = predictor.target.engines[-1]  # cuDNN, if it may be there.
        return (
            predictor.under(engine, without).total_bytes
            - predictor.under(engine, settings).total_bytes
        )

    uncropped = replace(settings, crop_size=recipe.current.crop_size)
    first_nets = before.nets[0], predictor.under(before.engine, uncropped).nets[0]
    yield from effects_of(recipe, settings, *first_nets, predictor.target.caffe)
    if settings.prefetch:
        saved = saving(replace(settings, prefetch=None))
        yield effect("identical", "squeezed_prefetch", prefetch=settings.prefetch, saved=saved)
    if settings.plain_layers:
        saved = saving(recipe.with_plain(settings, ()))
        yield effect("identical", "squeezed_engine", settings=settings, saved=saved)
