"""What can end a real run although one step passes."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Iterator, Sequence

from protofit.files import exists, short
from protofit.machine import Gpu
from protofit.model import Model, Solver
from protofit.notices import Notice

_SNAPSHOT_NAME = re.compile(r"_iter_(\d+)\.(?:caffemodel|solverstate)(?:\.h5)?$")


def hazards(model: Model, cards: Sequence[Gpu]) -> Iterator[Notice]:
    if model.mode != "train":
        return
    solver = model.solver
    if solver and (solver.param.snapshot or solver.param.snapshot_after_train):
        yield from filter(None, [folder_hazard(model, solver), overwriting_hazard(model, solver)])
    count = max(len(cards), len(solver.device_ids) if solver else 1)
    if count > 1:
        yield Notice(
            "several_cards",
            f"the test-run used one card; on {count} cards each needs more, for the buffers that "
            "exchange gradients",
        )


def folder_hazard(model: Model, solver: Solver) -> Notice | None:
    folder = Path(snapshot_prefix(model, solver) + "_").parent
    named, aborts = f"the snapshot folder {short(folder)}", "and Caffe aborts when it cannot save"
    if not (exists(folder) and folder.is_dir()):
        return Notice("snapshot_folder_missing", f"{named} does not exist, {aborts}; create it")
    # The mode too, because the model may be trained by another user than root.
    if not (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222):
        message = f"{named} is read-only, {aborts}; change snapshot_prefix"
        return Notice("snapshot_folder_read_only", message)
    return None


def overwriting_hazard(model: Model, solver: Solver) -> Notice | None:
    prefixes = possible_prefixes(model, solver)
    if not solver.find("snapshot_prefix"):
        prefixes.append(_whole_prefix(model, ""))  # Caffe 1.0 makes up no name.
    files = snapshot_files(*prefixes)
    doomed = [path for path, iteration in files.items() if is_saved(iteration, solver)]
    if not doomed:
        return None
    others = f" and {len(doomed) - 1} more" if len(doomed) > 1 else ""
    return Notice(
        "snapshots_overwritten",
        f"training overwrites {short(doomed[0])}{others}; to keep earlier snapshots, move them or "
        "change snapshot_prefix",
    )


def snapshot_prefix(model: Model, solver: Solver) -> str:
    """A prefix that is not a folder, from which to name other files."""
    return possible_prefixes(model, solver)[0]


def possible_prefixes(model: Model, solver: Solver) -> list[str]:
    """What may stand before `_iter_` in a snapshot's whole path.

    Given a folder, Caffes after 1.0 add the solver's name. The others take it as it is written.
    """
    file = model.files[0].path
    if solver.find("snapshot_prefix"):
        prefix = _whole_prefix(model, solver.text("snapshot_prefix"))
    else:
        prefix = str(file.absolute().with_suffix(""))
    is_folder = exists(Path(prefix)) and Path(prefix).is_dir()
    return [str(Path(prefix, file.stem)), prefix] if is_folder else [prefix]


def _whole_prefix(model: Model, written: str) -> str:
    return str(model.path(written + "_"))[:-1]  # A Path would drop a last slash or dot.


def snapshot_files(*prefixes: str) -> dict[Path, int]:
    """The weights and solver states under these prefixes, each with its iteration."""
    return {
        Path(path): int(match[1])
        for prefix in prefixes
        for path in sorted(glob.glob(glob.escape(prefix) + "_iter_*"))  # noqa: PTH207
        if (match := _SNAPSHOT_NAME.match(path, len(prefix)))
    }


def is_saved(iteration: int, solver: Solver) -> bool:
    """Whether training from the start takes a snapshot at this iteration."""
    interval, last = solver.param.snapshot, solver.param.max_iter
    at_the_end = iteration == last and solver.param.snapshot_after_train
    return bool(at_the_end or (interval and iteration % interval == 0 and 0 < iteration <= last))
