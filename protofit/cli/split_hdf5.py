"""`protofit split-hdf5`."""

from __future__ import annotations

import signal
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

import click

from protofit.cli import options, output
from protofit.notices import counted
from protofit.sizes import format_size
from protofit.tools.hdf5 import Split, split_hdf5
from protofit.tools.hdf5.splitting import Progress


@click.command("split-hdf5", short_help="Cut HDF5 data into parts that fit host memory.")
@click.argument("list_file", metavar="LIST", type=options.PATH)
@click.option(
    "--max-size",
    metavar="SIZE",
    required=True,
    help="The most that a part may take, on the disk and as the floats that Caffe loads.",
)
@click.option(
    "-o",
    "--output",
    "folder",
    type=options.PATH,
    metavar="DIR",
    required=True,
    help="Where the parts and the new list go.",
)
@click.option(
    "--root", type=options.PATH, metavar="DIR", help="The folder that Caffe is started in."
)
@options.as_json
def command(list_file: Path, max_size: str, folder: Path, root: Path | None, as_json: bool) -> None:
    """Cut the HDF5 files in LIST into parts, and write a new list of the same name.

    Caffe reads each listed file whole into host memory, whatever the batch size. The parts hold
    the same rows in the same order, and the originals stay as they are. `shuffle` then mixes
    within a part and among parts.

    \b
    Example:
      protofit split-hdf5 train.txt --max-size 1GiB -o parts/
    """
    with output.progress() as show, _stopping_between_steps(show) as progress:
        split = split_hdf5(list_file, folder, max_size=max_size, root=root, progress=progress)
    if as_json:
        output.print_json(_as_json(split))
        return
    count, rows = counted(len(split.parts), "part"), sum(len(part.rows) for part in split.parts)
    largest = format_size(max(part.size for part in split.parts))
    output.line(f"Wrote {rows} rows in {count} of at most {largest}.")
    output.line(f"Set the HDF5Data layer's source to {split.list_file}")
    output.warnings(split.warnings)


def _as_json(split: Split) -> dict[str, object]:
    parts = [
        {
            "file": part.path,
            "source": part.source,
            "first_row": part.rows.start,
            "rows": len(part.rows),
            "bytes": part.size,
        }
        for part in split.parts
    ]
    return {
        "list": split.list_file,
        "parts": parts,
        "warnings": output.notices_json(split.warnings),
    }


@contextmanager
def _stopping_between_steps(show: Callable[[str], None]) -> Iterator[Progress]:
    """Puts signals off to the next step: h5py garbles or drops an exception raised inside it."""
    caught: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)
    handlers = {int(number): it for number in stops if callable(it := signal.getsignal(number))}

    def step(done: int, total: int) -> None:
        if caught:
            handlers[caught[0]](caught[0], None)
        show(f"copied {format_size(done)} of {format_size(total)}")

    for number in handlers:
        signal.signal(number, lambda received, _frame: caught.append(received))
    try:
        yield step
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
