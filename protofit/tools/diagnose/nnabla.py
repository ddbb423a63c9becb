"""Remedies for NNabla and Neural Network Console."""

from __future__ import annotations

import re
from typing import Iterator

from protofit.run.log import RunPhase
from protofit.tools.diagnose.scanning import Scene

# Neural Network Console's wording, and the library's.
_IN_NETWORK = re.compile(r"executing\s+(forward|backward)\s+of\s+function\s+(\S+)\s*(\(nn\.\w+\))?")
_IN_GRAPH = re.compile(r"during\s+(forward|backward)\s+propagation")
_MARKED = re.compile(r"\b(\w{1,80})\s*<--\s*ERROR")


def nnabla_remedies(scene: Scene, phase: RunPhase | None) -> Iterator[str]:
    place = _place(scene.before[-2000:] + scene.after)
    smaller = (
        "Lower the batch size, which is 'Batch Size' in Neural Network Console's CONFIG tab."
        if phase == "test"
        else "Halve the batch size and double the update interval ('Batch Size' and the "
        "optimizer's 'Update Interval' in Neural Network Console's CONFIG tab), so that each "
        "update sees the same number of samples."
    )
    yield f"It failed in {place}. {smaller}" if place else smaller
    yield (
        "Use fewer channels ('OutMaps') or smaller images, first in the layers with the largest "
        "outputs. That changes the model."
    )
    yield "Run it once on the CPU to confirm: if it trains there, the only problem is GPU memory."


def _place(text: str) -> str:
    named, direction, marked = (each.search(text) for each in (_IN_NETWORK, _IN_GRAPH, _MARKED))
    if named:
        return f"the {named[1]} pass of {named[2]} {named[3] or ''}".rstrip()
    where = [direction and f"the {direction[1]} pass", marked and marked[1]]
    return " of ".join(filter(None, where))
