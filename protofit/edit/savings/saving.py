"""What all savings have in common."""

from __future__ import annotations

from typing import ClassVar, Iterable, Iterator, NamedTuple, Sequence

from protofit.machine import Target
from protofit.memory import Graph
from protofit.model import Model
from protofit.notices import Notice
from protofit.options import Options
from protofit.text import Edit


class Step(NamedTuple):
    """The least part of a saving: its edit of the layers of one name, or else of the whole model.

    `fit` takes the steps of a lower `rank` first. Those below 0 cannot slow a net down.
    """

    saving: str
    layer: str = ""
    rank: int = 0


class Offer(NamedTuple):
    """Options that may help, from the mildest to the strongest, and a sentence on their cost."""

    choices: Sequence[Options]
    cost: str
    needs: str = ""  # What else the user must add, and protofit cannot fill in.


class Saving:
    """One kind of saving in one model, whose nets are the `graphs`.

    One that `is_free` changes no result and needs no new weights, so `fit` takes as many of its
    steps as it needs. Any other is made whole, before the search, if it `is_asked` for.
    """

    name: ClassVar[str]
    needs_cudnn: ClassVar[bool] = False  # It changes nothing in a build without.

    def __init__(self, model: Model, graphs: Sequence[Graph], options: Options) -> None:
        self.model = model
        self.graphs = graphs
        self.options = options

    @classmethod
    def is_free(cls, target: Target) -> bool:
        return False

    @classmethod
    def is_asked(cls, options: Options) -> bool:
        return False

    def steps(self) -> list[Step]:
        """Where it applies."""
        raise NotImplementedError

    def edits(self, steps: Sequence[Step]) -> Iterable[Edit]:
        raise NotImplementedError

    def summary(self, steps: Sequence[Step]) -> str:
        """A few words for the verdict."""
        raise NotImplementedError

    def notices(self, steps: Sequence[Step]) -> Iterator[Notice]:
        """What to know of it, with what it does to training."""
        raise NotImplementedError

    def offer(self) -> Offer | None:
        """The options that would ask for it, if it applies."""
        return None
