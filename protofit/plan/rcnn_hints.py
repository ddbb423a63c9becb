"""Hints for a py-faster-rcnn model, whose sizes are in its configuration and not in its files."""

from __future__ import annotations

from dataclasses import replace
from typing import Dict, Iterator, Sequence

from protofit.edit import Editor
from protofit.errors import NetError
from protofit.layers import forks
from protofit.plan.bisecting import last_that
from protofit.plan.predictor import Predictor

Values = Dict[str, int]

# Each setting's least useful value and its step. MAX_SIZE limits both sides of an image. SCALES is
# left alone: `--set` wants a list for it under an old easydict, and a tuple under a new one.
_IMAGES = {"TRAIN.IMS_PER_BATCH": (1, 1)}
_SIZES = {"TRAIN.MAX_SIZE": (200, 20), "TEST.MAX_SIZE": (200, 20)}
_REGIONS = {"TRAIN.BATCH_SIZE": (32, 32), "TEST.RPN_POST_NMS_TOP_N": (50, 50)}


def hints(predictor: Predictor, would: str) -> Iterator[str]:
    for values in that_fit(predictor):
        words = " ".join(f"{key} {value}" for key, value in values.items())
        yield (
            f"It {would} fit if you add this to py-faster-rcnn's command, which changes the "
            f"results: `--set {words}`"
        )


def that_fit(predictor: Predictor) -> list[Values]:
    """Each is enough by itself: fewer images, smaller ones, fewer regions, or else all at once."""
    used = forks.faster_rcnn.settings_used(predictor.editor.graphs[0].rules)
    images, sizes, regions = (
        [
            {key: value}
            for key, (least, step) in kind.items()
            for value in range(least, used.get(key, 0), step)
        ]
        for kind in (_IMAGES, _SIZES, _REGIONS)
    )
    if found := list(filter(None, (_mildest(predictor, it) for it in (images, sizes, regions)))):
        return found
    fewest = {key: value for each in (*images[:1], *regions[:1]) for key, value in each.items()}
    lean = fewest and _mildest(predictor, [{**size, **fewest} for size in sizes or [{}]])
    if not lean:
        return []
    # At that size, there may be room for more regions again, or for all of them.
    rest = {key: value for key, value in lean.items() if key not in _REGIONS}
    return [_mildest(predictor, [{**rest, **more} for more in (*regions, {})]) or lean]


def _mildest(predictor: Predictor, rising: Sequence[Values]) -> Values | None:
    model, target = predictor.editor.asked.original, predictor.target

    def fits(values: Values) -> bool | None:
        try:
            editor = Editor(replace(model, config={**model.config, **values}), target.options)
        except NetError:
            return None
        return Predictor(editor, target).fits(editor.current)

    return last_that(fits, rising)
