"""The linked edits for given settings, and what they do to training. Nothing here searches."""

from protofit.edit.effects import effects_of
from protofit.edit.groundwork import Groundwork, lay_groundwork, write_given_size
from protofit.edit.learning import Effect, worst
from protofit.edit.recipe import Recipe, Settings

__all__ = [
    "Effect",
    "Groundwork",
    "Recipe",
    "Settings",
    "effects_of",
    "lay_groundwork",
    "worst",
    "write_given_size",
]
