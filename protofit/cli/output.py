"""Everything that reaches the terminal goes through here, as text and never as markup."""

from __future__ import annotations

import json
import os
import shutil
import sys
import textwrap
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from enum import IntEnum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, TextIO, cast
from unicodedata import east_asian_width

import click

from protofit.notices import Notice, gravest_first, printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text


class Exit(IntEnum):
    DONE = 0
    DOES_NOT_FIT = 1
    BAD_INPUT = 2
    CAFFE_FAILED = 3


class _Expendable:
    """A stream that leads to the null device from its first failure on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as failure:
            self._give_up(failure)
        return len(text)

    def flush(self) -> None:
        self.write("")

    def _give_up(self, failure: OSError) -> None:
        # Python writes what is left in the buffer as it ends, and a failure there sets the status.
        with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(failure, BrokenPipeError):
                error(f"cannot print ({failure.strerror}); the rest of the output is left out")


@contextmanager
def expendable() -> Iterator[None]:
    """For work that must go on, and keep its exit status, when its pipe or terminal is gone."""
    with ExitStack() as stack:
        if sys.stdout:
            stack.enter_context(redirect_stdout(cast(TextIO, _Expendable(sys.stdout))))
        if sys.stderr:
            stack.enter_context(redirect_stderr(cast(TextIO, _Expendable(sys.stderr))))
        yield


def styled(text: str, style: str = "") -> str:
    """`text` made printable, in a style such as `bold red` or `dim`."""
    words = set(style.split())
    if not words or os.environ.get("NO_COLOR"):
        return printable(text)
    colour = next(iter(words - {"bold", "dim"}), None)
    bold, dim = (word in words or None for word in ("bold", "dim"))
    return click.style(printable(text), colour, bold=bold, dim=dim)


def echo(*pieces: str, stderr: bool = False) -> None:
    """Print what `styled` and `bar` made, as one line. A pipe gets it without the styles."""
    stream = sys.stderr if stderr else sys.stdout
    click.echo("".join(pieces), stream, color=bool(os.environ.get("FORCE_COLOR")) or None)


def line(text: str = "", style: str = "") -> None:
    """Print `text` unfolded, so that a command or a diff can be copied."""
    echo(styled(text, style))


def paragraph(text: str, style: str = "", label: str = "") -> None:
    """Print `text` after `label`, folded on a terminal. Paths and options stay whole."""
    label = printable(label)
    folded = textwrap.fill(
        label + printable(text),
        shutil.get_terminal_size((0, 0)).columns or sys.maxsize,  # Some terminals say 0, too.
        subsequent_indent=" " * min(len(label), 2 + len(label) - len(label.lstrip())),
        break_long_words=False,
        break_on_hyphens=False,
    )
    end = len(label) or len(folded)
    echo(styled(folded[:end], style), folded[end:])


def items(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        paragraph(sentence, label="- ")


def warnings(notices: Iterable[Notice], verbose: bool = True) -> None:
    """The gravest first. Those that ask nothing of the user are only for `verbose`."""
    for notice in gravest_first(notices):
        if notice.gravity != "note":
            _show(notice, "yellow", "warning: ")
        elif verbose:
            _show(notice, "dim", "note: ")


def _show(notice: Notice, style: str, label: str) -> None:
    """Its command gets a line of its own, so that it can be copied."""
    paragraph(notice.message.replace(f" `{notice.command}`", ""), style, label)
    if notice.command:
        line(f"  {notice.command}", "cyan")


def error(message: str) -> None:
    echo(styled("error: ", "bold red"), styled(message), stderr=True)


def bar(share: float, width: int, style: str = "") -> str:
    """`width` cells, of which `share` (0 to 1) are filled."""
    full, empty = "█░" if "utf" in (sys.stdout.encoding or "").lower() else "#."
    filled = min(width, max(round(share * width), share > 0))
    return styled(full * filled, style) + styled(empty * (width - filled), "dim")


def cells(text: str) -> int:
    """How many columns `text` takes on a terminal."""
    return sum(1 + (east_asian_width(character) in "WF") for character in printable(text))


def console(*, stderr: bool = False) -> Console:
    """For what is redrawn in place. Starting rich takes longer than many a command does."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def for_console(*pieces: str) -> Text:
    from rich.text import Text

    return Text.from_ansi("".join(pieces))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A function that shows what is going on: a spinner on a terminal, and nothing in a pipe."""
    with ExitStack() as stack:
        start = lru_cache(
            lambda: stack.enter_context(console(stderr=True).status("", spinner="line"))
        )

        def update(text: str) -> None:
            if sys.stderr.isatty():
                start().update(for_console(styled(text)))

        yield update


def print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value, indent=2, default=str), sys.stdout)


def notices_json(notices: Iterable[Notice]) -> list[dict[str, str]]:
    return [{"code": notice.code, "message": notice.message} for notice in notices]
