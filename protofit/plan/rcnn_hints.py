"""The scales and numbers of regions at which a py-faster-rcnn model fits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Dict, Iterator, NamedTuple, Sequence

from protofit.edit import Editor
from protofit.errors import NetError
from protofit.layers import forks
from protofit.plan.bisecting import last_that
from protofit.plan.predictor import Predictor
from protofit.plan.search import Search
from protofit.sizes import format_size

Values = Dict[str, Any]

_SMALLEST_SCALE = 200  # Below it, hardly an anchor lies inside the image.
_SCALE_STEP = 20
_REGION_STEPS = {"TRAIN.BATCH_SIZE": 32, "TEST.RPN_POST_NMS_TOP_N": 50}
_IMAGES = "TRAIN.IMS_PER_BATCH"


class _Configuration(NamedTuple):
    """Settings of the configuration, and the bytes that the unchanged files need under them."""

    values: Values
    need: int

    @property
    def words(self) -> str:
        """What follows `--set` in a shell."""
        return " ".join(
            f'{key} "{list(value)}"' if isinstance(value, tuple) else f"{key} {value}"
            for key, value in self.values.items()
        )


def hints(search: Search, would: str) -> Iterator[str]:
    for each in that_fit(search.predictor):
        yield (
            f"It {would} fit, in {format_size(each.need)}, if you add this to py-faster-rcnn's "
            f"command. It changes the results: `--set {each.words}`"
        )


def that_fit(predictor: Predictor) -> list[_Configuration]:
    """Each is enough by itself: fewer images, smaller ones, fewer regions, or else all at once.

    There are none for any other model, or where the weights alone are too much.
    """
    used = forks.faster_rcnn.settings_used(predictor.editor.graphs[0].rules)
    images, scales, regions = _fewer_images(used), _smaller_scales(used), _fewer_regions(used)
    found = [each for rising in (images, scales, regions) if (each := _mildest(predictor, rising))]
    if found:
        return found
    fewest = {**(images[0] if images else {}), **(regions[0] if regions else {})}
    lean = (
        _mildest(predictor, [{**scale, **fewest} for scale in scales or [{}]]) if fewest else None
    )
    if lean is None:
        return []
    # At that scale, there may be room for more regions again, or for all of them.
    rest = {key: value for key, value in lean.values.items() if key not in _REGION_STEPS}
    return [_mildest(predictor, [{**rest, **more} for more in (*regions, {})]) or lean]


def _mildest(predictor: Predictor, rising: Sequence[Values]) -> _Configuration | None:
    def under(values: Values) -> Predictor:
        model, target = predictor.editor.asked.original, predictor.target
        configured = replace(model, config={**model.config, **values})
        return Predictor(Editor(configured, target.options), target)

    def fits(values: Values) -> bool | None:
        try:
            other = under(values)
        except NetError:
            return None
        return other.fits(other.editor.current)

    best = last_that(fits, rising)
    return _Configuration(best, under(best).before.total_bytes) if best else None


def _fewer_images(used: Values) -> list[Values]:
    return [{_IMAGES: count} for count in (1, 2) if count < used.get(_IMAGES, 0)]


def _smaller_scales(used: Values) -> list[Values]:
    """The longer side keeps its proportion, and the scales that are small enough stay."""
    section = next((each for each in ("TRAIN", "TEST") if f"{each}.SCALES" in used), None)
    if section is None:
        return []
    scales, longer = used[f"{section}.SCALES"], used[f"{section}.MAX_SIZE"]
    shorter = min(max(scales), longer)
    return [
        {
            f"{section}.SCALES": tuple(sorted({min(scale, size) for scale in scales})),
            f"{section}.MAX_SIZE": longer * size // shorter,
        }
        for size in range(_SMALLEST_SCALE, shorter, _SCALE_STEP)
    ]


def _fewer_regions(used: Values) -> list[Values]:
    steps = ((key, step) for key, step in _REGION_STEPS.items() if key in used)
    return [{key: count} for key, step in steps for count in range(step, used[key], step)]
