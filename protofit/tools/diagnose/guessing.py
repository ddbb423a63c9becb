"""Stands in for the layers whose text glog cut off, going by their names and shapes.

A layer that was printed, and whose name differs only in its number, shows the type and kernel.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from typing import Iterator, Sequence

from protofit.errors import NetError
from protofit.layers import from_shapes
from protofit.model import Shape
from protofit.tools.diagnose.printout import Entry, Step, values

_NUMBER = re.compile(r"\d+(?:[a-z]\d*)?(?:_\d+)*")


def completed(printed: Sequence[Entry], steps: Sequence[Step]) -> Iterator[Entry]:
    """A layer for each step that Caffe did not add itself."""
    by_name: dict[str, deque[Entry]] = defaultdict(deque)
    for layer in printed:
        by_name[_first(layer, "name")].append(layer)
    alike = {_family(_first(layer, "name")): layer for layer in printed}
    shapes: dict[str, Shape] = {}
    sources: dict[str, str] = {}
    for step in steps:
        bottoms = [sources.get(name, name) for name in step.bottoms]
        if is_split(step):
            sources.update(dict.fromkeys(step.tops, bottoms[0]))
            continue
        if by_name[step.name]:
            yield by_name[step.name].popleft()
        elif bottoms and all(name in shapes for name in bottoms):
            kin = alike.get(_family(step.name), [])
            yield [
                f'layer {{ name: "{step.name}"',
                *(f'bottom: "{name}"' for name in bottoms),
                *(f'top: "{sources.get(name, name)}"' for name in step.tops),
                _settings(step, [shapes[name] for name in bottoms], kin),
                "}",
            ]
        else:
            raise NetError(f"it does not say what the layer '{step.name}' is")
        shapes.update(zip(step.tops, step.shapes))


def is_split(step: Step) -> bool:
    return step.name.endswith("_split") and len(step.bottoms) == 1


def _settings(step: Step, inputs: list[Shape], kin: Entry) -> str:
    shape = step.shapes[0] if step.shapes else ()
    reported = from_shapes.Reported(
        step.name, inputs, shape, step.is_loss, in_place=step.tops == step.bottoms
    )
    pairs = (line.partition(": ") for line in reversed(kin))
    own = (line for line in kin[1:-1] if not re.match("name:|bottom:|top:", line))
    fields = {name: value.strip('"') for name, _, value in pairs}
    settings = from_shapes.likely_settings(reported, from_shapes.Kin(fields, " ".join(own)))
    if settings is None:
        raise NetError(f"it does not say what the layer '{step.name}' is")
    return settings


def _family(name: str) -> str:
    return _NUMBER.sub("#", name, count=1)


def _first(layer: Entry, name: str) -> str:
    return next(iter(values(layer, name)), "")
