"""The linked edits for given settings, and what they do to training. Nothing here searches."""

from protofit.edit.asked import make_asked_edits
from protofit.edit.consequences import consequences
from protofit.edit.editor import Editor, Settings
from protofit.edit.savings import Offer, Step
