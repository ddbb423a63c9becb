"""A known type with more bottoms or tops than it takes: some fork has given it a meaning."""

from __future__ import annotations

from typing import Sequence

from protofit.layers.convolution import Convolution
from protofit.layers.data import Images
from protofit.layers.dependence import NO_RULE, Dependence
from protofit.layers.forks.base import ForkRule
from protofit.layers.inputs import Literal
from protofit.layers.rule import MANY, Context, Rule
from protofit.layers.unknown import Unknown, UnknownData
from protofit.model import Layer, Shape


def fork_reading(rule: Rule) -> Rule | None:
    """The rule to use in place of one that has too many blobs. None where no fork could mean it."""
    bottoms, tops = rule.layer.bottoms, rule.layer.tops
    is_paired = isinstance(rule, Convolution) and bottoms and tops  # A top for each bottom.
    most, most_tops = (
        (len(tops), len(bottoms)) if is_paired else (rule.bottom_range[1], rule.top_range[1])
    )
    more_bottoms = len(bottoms) > most
    if not more_bottoms and len(tops) <= most_tops:
        return None
    repeats_its_input = most == 1 and len(set(bottoms)) == 1 and not rule.filler_block
    if more_bottoms and (repeats_its_input or isinstance(rule, Literal)):
        return None
    kind: type[Rule]
    if isinstance(rule, ForkRule) and not isinstance(rule, Images):
        kind = Unknown if bottoms else UnknownData  # Another fork's layer of the same name.
    elif is_paired or (more_bottoms and not rule.collapses_batch()):
        kind = Rewired
    elif len(bottoms) < rule.bottom_range[0] or max(len(tops), rule.is_loss) < rule.top_range[0]:
        return None  # Its own rule could not run without them.
    else:
        kind = _extended(type(rule))
    reading = kind(rule.layer, rule.context)
    reading.bottom = rule.bottom
    return reading


class Rewired(Unknown):
    """A further blob may change what the others are: it can be weights, or a size to copy."""

    def say_what_is_hidden(self) -> None:
        more_tops = len(self.layer.tops) > len(self.layer.bottoms)
        _say_stock_rejects(self, "tops" if more_tops else "bottoms")
        super().say_what_is_hidden()


class Extended(Rule):
    """Goes before a type's own rule, which still holds for the blobs that the type always has."""

    bottom_range = top_range = (0, MANY)
    usual_tops: int

    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        further = layer.tops[self.usual_tops :]
        _say_stock_rejects(self, "tops" if further else "bottoms")
        for name in further:
            if name not in context.given:
                self.ask_for_shape(name, "only a fork has this top")

    def set_up(self) -> Sequence[Shape | None]:
        usual, given = super().set_up()[: self.usual_tops], self.context.given
        batch = (self.shape if self.bottom else usual[0] or ())[:1]
        further = self.layer.tops[self.usual_tops :]
        return [*usual, *((*batch, *given[n]) if batch and n in given else None for n in further)]

    def dependence(self) -> Dependence | None:
        return NO_RULE


def _extended(usual: type[Rule]) -> type[Rule]:
    return type(f"Extended{usual.__name__}", (Extended, usual), {"usual_tops": usual.top_range[1]})


def _say_stock_rejects(rule: Rule, what: str) -> None:
    rule.warn(
        "needs_fork",
        f"has too many {what} for stock Caffe, which rejects it. It is taken to be a fork's layer",
    )
