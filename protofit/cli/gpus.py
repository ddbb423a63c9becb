"""`protofit gpus`: the cards, their free memory and who holds the rest."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import Iterator

import click

from protofit.cli import options, output
from protofit.machine import Gpu, gpus
from protofit.machine.cards import numbering_warnings
from protofit.sizes import format_size

_BAR_WIDTH = 30
_REFRESH_SECONDS = 1


@click.command(short_help="Show the cards, their free memory and who holds the rest.")
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@options.as_json
def command(watch: bool, as_json: bool) -> None:
    """Show each card's memory and the processes that hold it. Cards have Caffe's numbers.

    \b
    Example:
      protofit gpus --watch
    """
    if watch and as_json:
        raise click.UsageError("--json prints one object, so it cannot go with --watch")
    cards = gpus()
    warnings = numbering_warnings(cards)
    if as_json:
        output.print_json(
            {"gpus": list(map(asdict, cards)), "warnings": output.notices_json(warnings)}
        )
        return
    output.warnings(warnings)
    if watch:
        _watch()
    else:
        output.echo(_picture(cards))


def _watch() -> None:
    """A terminal is redrawn in place. A pipe gets each state after the last."""
    from rich.live import Live

    console = output.console()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            if console.is_terminal:
                live.update(output.for_console(_picture(gpus())), refresh=True)
            else:
                output.echo(_picture(gpus()), "\n")
            time.sleep(_REFRESH_SECONDS)


def _picture(cards: tuple[Gpu, ...]) -> str:
    return "\n\n".join("\n".join(_lines(card)) for card in cards)


def _lines(card: Gpu) -> Iterator[str]:
    if card.number is None:
        yield output.styled(f"{card.name}, hidden by CUDA_VISIBLE_DEVICES", "dim")
    else:
        yield output.styled(f"GPU {card.number}: {card.name}", "bold")
    total, used, free = card.total_bytes, card.used_bytes, card.free_bytes
    if total and used is not None and free is not None:
        figures = f"  {format_size(used)} used, {format_size(free)} free of {format_size(total)}"
        bar = output.bar(used / total, _BAR_WIDTH, "red" if free < total / 10 else "green")
        yield f"  {bar}{figures}"
    else:
        yield output.styled("  the driver does not report its memory")
    for process in card.processes:
        amount = "?" if process.used_bytes is None else format_size(process.used_bytes)
        yield output.styled(f"  {amount:>10}  {process}")
