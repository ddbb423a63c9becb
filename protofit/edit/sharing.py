"""How many cards a solver was written for, and how many will run it."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from protofit.errors import OptionError
from protofit.model import Model, Solver
from protofit.model.forks import fork_of
from protofit.notices import Notice
from protofit.text import Add, Edit, Remove, encode


class Sharing(NamedTuple):
    """BVLC Caffe gives each card a whole batch. NVCaffe `divides` the batch among them.

    TSN's fork has them `listed` in the solver's `device_id`, and runs the tests on each.
    """

    before: int
    ids: tuple[int, ...]
    divides: bool
    listed: bool
    divides_tests: bool

    @classmethod
    def of(cls, model: Model, gpu: Sequence[int], trained_on: int | None) -> Sharing:
        if trained_on is not None and model.mode != "train":
            raise OptionError("--trained-on is about training, but the mode is inference")
        written = model.solver.device_ids if model.solver else [0]
        ids = tuple(gpu or written)[: None if model.mode == "train" else 1]
        listed = len(written) > 1 and model.mode == "train"
        before = trained_on or (len(written) if listed else len(ids))
        fork = fork_of(model)
        return cls(before, ids, fork.cards == "batch_divided", listed, fork.divides_tests)

    @property
    def after(self) -> int:
        return len(self.ids)

    @property
    def batches_before(self) -> int:
        """The batches that one pass takes, over all the cards."""
        return 1 if self.divides else self.before

    @property
    def batches_after(self) -> int:
        return 1 if self.divides else self.after

    def edits(self, solver: Solver) -> Iterator[Edit]:
        nodes = solver.find_all("device_id") if self.listed else []
        for node, number in zip(nodes, self.ids):
            yield from solver.replace(node, number)
        yield from map(Remove, nodes[self.after :])
        for number in self.ids[len(nodes) :] if nodes else ():
            yield Add(solver.node, "device_id", encode(number), nodes[-1])

    def notices(self) -> Iterator[Notice]:
        if self.divides and self.after > 1:
            yield Notice(
                "several_cards",
                f"NVCaffe divides each batch among the {self.after} cards, and the figures are "
                "for one",
            )
        elif self.listed and self.before == self.after:
            yield Notice(
                "several_cards",
                f"the solver lists {self.after} cards, and the figures are for each of them; "
                "--gpu 0 moves the recipe to one",
            )
        if self.divides and self.before != self.after:
            message = "under NVCaffe each card now runs another share of the batch"
            yield Notice("several_cards", message, "unknown")
