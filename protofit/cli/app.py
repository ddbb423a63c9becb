"""The `protofit` command: finds the subcommand, and turns errors into exit statuses."""

from __future__ import annotations

import codecs
import importlib
import io
import signal
import sys
from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn

import click

from protofit.cli import output
from protofit.cli.output import Exit
from protofit.errors import CaffeError, ProtofitError

_COMMANDS = (
    "fit",
    "set",
    "estimate",
    "check",
    "train",
    "gpus",
    "calibrate",
    "diagnose",
    "split-hdf5",
)


class _App(click.Group):
    """Each subcommand is the `command` of its own module, which is imported only when needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__package__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        wants_json = "--json" in takewhile("--".__ne__, ctx.args)

        def fail(message: str, status: int) -> NoReturn:
            with suppress(OSError):
                output.error(message)
                if wants_json:
                    output.print_json({"error": message})
            ctx.exit(status)

        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if wants_json:
                output.print_json({"error": error.format_message()})
            raise
        except ProtofitError as error:
            fail(str(error), Exit.CAFFE_FAILED if isinstance(error, CaffeError) else Exit.BAD_INPUT)
        except BrokenPipeError:
            raise  # click ends quietly.
        except OSError as error:
            fail(str(error), Exit.BAD_INPUT)
        except KeyboardInterrupt:
            fail("interrupted", 128 + signal.SIGINT)


@click.group(cls=_App, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="protofit", prog_name="protofit", message="%(prog)s %(version)s")
def app() -> None:
    """Make a Caffe model fit a GPU, and keep its training the same.

    \b
    Example:
      protofit fit solver.prototxt --memory 2GiB -o fitted/

    Exit status: 0 done, 1 does not fit, 2 bad input or a refused edit, 3 Caffe failed for a reason
    other than memory.
    """


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].replace("×", "x").replace("…", "...")
    return text.encode("ascii", "backslashreplace").decode(), error.end


def run() -> None:
    codecs.register_error("protofit", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="protofit")
    # Leaving by an exception lets children be stopped and temporary files be removed.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, it is to be ignored.
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    app(prog_name="protofit")
