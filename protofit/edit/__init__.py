"""The linked edits for given settings, and what they do to training. Nothing here searches."""

from protofit.edit.asked import AskedEdits, make_asked_edits, write_given_size
from protofit.edit.editor import Editor, Settings
from protofit.edit.effects import effects_of

__all__ = [
    "AskedEdits",
    "Editor",
    "Settings",
    "effects_of",
    "make_asked_edits",
    "write_given_size",
]
