"""What all savings have in common."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar, Iterable, Iterator, NamedTuple, Sequence

from protofit.edit.other_phases import states_for
from protofit.layers import Rule, rules_of, savings
from protofit.machine import Target
from protofit.memory import Graph, build_nets
from protofit.model import Layer, Model, Net
from protofit.model.model import Reweighing
from protofit.model.net import PHASES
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
    last_resort: bool = False  # It does more harm than the others, so it is shown last.
    saves_memory: bool = True  # Or else it only allows a lower batch.


class Saving:
    """One kind of saving in one model, whose nets are the `graphs`, if they have been built.

    One that has `free_steps` changes no result and needs no new weights, so `fit` takes as many of
    them as it needs. Any other is made whole, before the search, if it `is_asked` for.
    """

    name: ClassVar[str]
    needs_weights: ClassVar[bool] = False  # It can be counted without `--weights`, but not made.

    def __init__(self, model: Model, options: Options, graphs: Sequence[Graph] = ()) -> None:
        self.model = model
        self.options = options
        self._graphs = graphs

    @cached_property
    def graphs(self) -> Sequence[Graph]:
        return self._graphs or build_nets(self.model)

    @classmethod
    def is_asked(cls, options: Options) -> bool:
        return False

    def free_steps(self, target: Target) -> list[Step]:
        """Those that `fit` may take unasked."""
        return []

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

    def weights(self) -> Reweighing | None:
        """How to make the weights that the edited nets need, if the old ones will not do."""
        return None

    @cached_property
    def rules(self) -> dict[Layer, Rule]:
        """For each layer of the `graphs`, one of its rules."""
        return {rule.layer: rule for graph in self.graphs for rule in graph.rules}

    @cached_property
    def every_net(self) -> dict[Net, list[Rule]]:
        """The deploy nets too, and those of other phases and stages. The rules are not set up."""
        nets = [*self.model.nets, *self.model.deploys]
        used = {layer for net in nets for layer in net.layers}
        for definition in self.model.definitions:
            if used.isdisjoint(definition.layers):
                nets.append(definition.select("test"))
            states = states_for(layer for layer in definition.layers if layer not in used)
            nets += (definition.select(PHASES[it.phase], it) for it in states)
        return {net: rules_of(self.model, net) for net in nets}

    def may_train(self, net: Net) -> bool:
        first = self.model.nets[0]
        is_like_first = net.definition is first.definition and net.phase == first.phase
        return self.model.mode == "train" and is_like_first

    def is_live(self, rule: Rule) -> bool:
        """Whether it takes statistics from each batch, in a net that is meant to be run."""
        net = rule.context.net
        return (net.phase == "test" or self.may_train(net)) and savings.has_live_statistics(rule)

    def offering(self, cost: str, *choices: Options) -> Offer:
        lacks_weights = self.needs_weights and not self.model.weights
        return Offer(choices, cost, "--weights FILE" if lacks_weights else "")
