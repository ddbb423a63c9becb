"""What protofit raises."""

from __future__ import annotations

from dataclasses import dataclass

_EXCERPT_WIDTH = 72
_LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class Location:
    """A place in a file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The line, with a caret under the column."""
        first = max(0, self.column - _EXCERPT_WIDTH // 2) if len(self.text) > _EXCERPT_WIDTH else 0
        shown = self.text[first : first + _EXCERPT_WIDTH].replace("\t", " ")
        return f"    {shown}\n    {' ' * (self.column - 1 - first)}^"


class ProtofitError(Exception):
    """The root of every error that protofit raises."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        if len(message) > _LONGEST_MESSAGE:  # It quotes something absurd.
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(message, location)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        return f"{self.location}:{self.location.column}: {self.message}\n{self.location.excerpt()}"


class OptionError(ProtofitError):
    """An option or argument has no meaning, or contradicts another."""


class FileError(ProtofitError):
    """A file cannot be found, read or written."""


class ParseError(ProtofitError):
    """A file is not valid prototxt, or a field has the wrong kind of value."""


class PlaceholderError(ParseError):
    """A number is needed where a template's placeholder stands."""


class NetError(ProtofitError):
    """Caffe would reject this solver or net."""


class EditError(ProtofitError):
    """An edit was refused, and nothing was changed."""


class GpuError(ProtofitError):
    """There is no NVIDIA driver, or no such card."""


class CaffeError(ProtofitError):
    """Caffe failed for a reason other than memory."""
