"""Chooses a layer's rule: by its type, by the fork, and by its number of bottoms and tops."""

from __future__ import annotations

from typing import Iterable, Sequence

from protofit.layers.blob import Blob
from protofit.layers.convolution import Convolution
from protofit.layers.data_rule import DataRule
from protofit.layers.dependence import NO_RULE, Dependence
from protofit.layers.inputs import Literal
from protofit.layers.rule import MANY, RULES, VARIANTS, Context, Rule
from protofit.layers.unknown import Unknown, UnknownData
from protofit.model import Layer, Model, Net, Shape


def rule_for(layer: Layer, context: Context, bottoms: Sequence[Blob] = ()) -> Rule:
    def made(kind: type[Rule]) -> Rule:
        rule = kind(layer, context)
        rule.bottom = list(bottoms)
        return rule

    unknown = Unknown if layer.bottoms else UnknownData
    rule = made(_registered(layer) or unknown)
    for applies, reading in VARIANTS.get(type(rule), ()):
        if applies(rule):
            rule = made(reading)
            break
    if layer in context.ruleless or not rule.matches():
        return made(unknown)
    extended = _for_more_blobs(rule)
    return made(extended) if extended else rule


def rules_of(model: Model, net: Net, layers: Iterable[Layer] | None = None) -> list[Rule]:
    """A rule for each layer, or each of these, cheaply: they are not set up, and have no blobs."""
    context = Context.of(model, net)
    return [rule_for(layer, context) for layer in (net.layers if layers is None else layers)]


def data_rules_of(model: Model, net: Net) -> list[DataRule]:
    """As `rules_of`, for the data layers."""
    return [rule for rule in rules_of(model, net, net.data_layers) if isinstance(rule, DataRule)]


def python_rules(model: Model) -> list[Rule]:
    """Those of the Python layers, in every net."""
    found = ((net, [each for each in net.layers if each.type == "Python"]) for net in model.nets)
    return [rule for net, layers in found if layers for rule in rules_of(model, net, layers)]


def _registered(layer: Layer) -> type[Rule] | None:
    if layer.type != "Python":
        return RULES.get(layer.type)
    python = layer.param.python_param
    kind = RULES.get(f"{python.module}.{python.layer}") or RULES.get(python.layer)
    return kind if kind and kind.may_be_python else None


def _for_more_blobs(rule: Rule) -> type[Rule] | None:
    """The rule for a layer with more blobs than its type takes, if some fork could mean that."""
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
    if is_paired or (more_bottoms and not rule.total()):
        return Rewired
    if len(bottoms) < rule.bottom_range[0] or max(len(tops), rule.is_loss) < rule.top_range[0]:
        return None  # Its own rule could not run without them.
    usual = type(rule)
    return type(f"Extended{usual.__name__}", (Extended, usual), {"usual_tops": usual.top_range[1]})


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


def _say_stock_rejects(rule: Rule, what: str) -> None:
    rule.warn(
        "needs_fork",
        f"has too many {what} for stock Caffe, which rejects it. It is taken to be a fork's layer",
    )
