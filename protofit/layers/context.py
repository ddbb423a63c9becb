"""What a rule may know beyond its own layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, NamedTuple

from protofit.model import DataFiles, Net, Shape


class Hint(NamedTuple):
    """A sample's shape in another net. Unless it `pins_size`, only the channels carry over."""

    shape: Shape
    origin: str
    pins_size: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Context:
    """`given` and `hints` hold a sample's shape by its blob's name. `given` overrides the data.

    `fork` is one of those that `model.flavour` tells apart. `config` is the model's, and
    `learned` has what Caffe showed of this net's Python layers.
    """

    net: Net
    data: DataFiles
    cudnn: bool = False
    given: Mapping[str, Shape] = field(default_factory=dict)
    hints: Mapping[str, Hint] = field(default_factory=dict)
    fork: str | None = None
    config: Mapping[str, object] = field(default_factory=dict)
    learned: Mapping[str, tuple[Shape, ...]] = field(default_factory=dict)
