"""Remedies for Caffe. A smaller batch is one of them only where it helps."""

from __future__ import annotations

import re
from dataclasses import replace

from protofit.machine import shell
from protofit.options import Options
from protofit.run.log import RunPhase
from protofit.tools.diagnose.advising import Remedies, settings_for
from protofit.tools.diagnose.origin import Origin
from protofit.tools.diagnose.reading import legible
from protofit.tools.diagnose.scanning import Scene

_HDF5_LIST = re.compile(r"Loading list of HDF5 filenames from: *(\S+)")
_LOADING_HDF5 = re.compile(
    r"of HDF5 file|Datatype class|hdf5_load|LoadHDF5FileData|HDF5DataLayer<\w*>::Next"
)
_ON_CPU = re.compile(r"Use CPU\.|solver_mode: CPU")

_BLOB = (
    "A larger card does not help. Lower batch_size, and raise iter_size or test_iter by the "
    "same factor, until the largest blob is under INT_MAX. At batch 1, use a smaller input."
)
_TEST = (
    "It failed in a test pass. The test net shares the card with the training net. Lower its "
    "batch_size first, and raise test_iter by the same factor."
)
_RAM = "This is host RAM, not the GPU: close other programs, or raise the job's limit."
_PREFETCH = (
    "Each data layer keeps four batches in host memory, so a smaller batch or `prefetch` saves "
    "some. `protofit estimate` shows the need on the host."
)


def remedies(scene: Scene, phase: RunPhase | None, given: Options, origin: Origin) -> Remedies:
    cause = scene.failure.cause
    if cause in ("host_memory", "blob_too_large") and _was_loading_hdf5(scene):
        return Remedies((_split_hdf5(scene, "It failed while loading an HDF5 file."),))
    if cause == "host_memory":
        return _on_host(scene, given)
    if cause == "ambiguous" and not scene.startup.printout:
        return Remedies(())
    found = settings_for(scene.startup.printout, given, origin)
    if cause == "blob_too_large":
        return replace(found, advice=(_BLOB, *found.advice))
    if phase == "test" and not found.plan and "Testing net" in scene.before:
        return replace(found, advice=(_TEST, *found.advice))
    return found


def _was_loading_hdf5(scene: Scene) -> bool:
    last_line = scene.before.rsplit("\n", 2)[-2:]
    return any(map(_LOADING_HDF5.search, [*last_line, scene.after]))


def _split_hdf5(scene: Scene, lead: str) -> str:
    lists = _HDF5_LIST.findall(scene.startup.printout or scene.before)
    name = shell.quoted(legible(lists[-1])) if lists else "LIST"
    return (
        f"{lead} Caffe reads each listed file whole into host RAM, so no batch size helps. "
        f"Cut the files into parts: `protofit split-hdf5 {name} --max-size 1GiB -o parts`"
    )


def _on_host(scene: Scene, given: Options) -> Remedies:
    seen = scene.startup.printout + scene.before
    hdf5 = [_split_hdf5(scene, "The net reads HDF5 files.")] if _HDF5_LIST.search(seen) else []
    if not _ON_CPU.search(seen):
        return Remedies((*hdf5, _RAM, _PREFETCH))
    on_cpu = replace(given, device="cpu", gpu=(), engine=None, profile=None)
    found = settings_for(scene.startup.printout, on_cpu, Origin())
    return replace(found, advice=(*hdf5, *found.advice, _RAM))
