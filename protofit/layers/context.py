"""What a rule may know beyond its own layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, NamedTuple

from protofit.files import DataFiles
from protofit.model import Net, Shape


class ShapeClue(NamedTuple):
    """A sample's shape in another net. Unless it `pins_size`, only the channels carry over."""

    shape: Shape
    origin: str
    pins_size: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Context:
    """`given` and `clues` hold a sample's shape by its blob's name. `given` overrides the data.

    `fork` is one of those that `model.fork` tells apart. `config` is the model's, and
    `learned` has what Caffe showed of this net's Python layers.
    """

    net: Net
    data: DataFiles
    cudnn: bool = False
    given: Mapping[str, Shape] = field(default_factory=dict)
    clues: Mapping[str, ShapeClue] = field(default_factory=dict)
    fork: str | None = None
    config: Mapping[str, object] = field(default_factory=dict)
    learned: Mapping[str, tuple[Shape, ...]] = field(default_factory=dict)
