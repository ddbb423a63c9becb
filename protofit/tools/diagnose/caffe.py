"""Advice for Caffe. A smaller batch is a part of it only where that helps."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from protofit.errors import ProtofitError
from protofit.machine import shell
from protofit.model.forks import NVCAFFE
from protofit.options import Options
from protofit.run.log import RunPhase
from protofit.run.signatures import Signature
from protofit.tools.diagnose.advising import Findings, Hint, settings_for
from protofit.tools.diagnose.clues import Origin
from protofit.tools.diagnose.reading import legible
from protofit.tools.diagnose.rebuilding import handles_made, read_printout
from protofit.tools.diagnose.scanning import Scene

_HDF5_LIST = re.compile(r"Loading list of HDF5 filenames from: *(\S+)")
_LOADING_HDF5 = re.compile(
    r"of HDF5 file|Datatype class|hdf5_load|LoadHDF5FileData|HDF5DataLayer<\w*>::Next"
)
_ON_CPU = re.compile(r"Use CPU\.|solver_mode: CPU")

_MANY_HANDLES = 30  # A broken cuDNN fails at the first.
_IN_A_CUDNN_LAYER = re.compile(r"\bcudnn_\w+_layer\.cpp")
_NO_ROOM = re.compile(r"INTERNAL_ERROR|NOT_INITIALIZED|ALLOC|\((?:[124]|1001|400[0-24-9])\s*vs")
_CHOOSING_AN_ALGORITHM = re.compile(r"@ +0x\w+ +caffe::CuDNN[^@\n]{1,80}::Reshape")
_IN_A_TEST_NET = re.compile(r"@ +0x\w+ +caffe::[^@\n]{1,80}::InitTestNets")
_LAYER = re.compile(r"Creat(?:ing|ed) [Ll]ayer '?([^\s']{1,200})")

_SPLIT_THE_BATCH = (
    "divide the training batch_size by 2 or more, and multiply the solver's iter_size by the same "
    "number. Do the same with the test batch_size and test_iter. If BatchNorm learns, keep the "
    "training batch at 8 or more."
)
_LOWER_THE_BATCH = (
    "lower the batch, which is the data layer's batch_size or the input's first dim. With `caffe "
    "test`, raise -iterations by the same factor. At batch 1, use a smaller input."
)
_BY_HAND = {
    "train": f"By hand: {_SPLIT_THE_BATCH}",
    "inference": f"By hand: {_LOWER_THE_BATCH}",
    None: f"By hand, for training: {_SPLIT_THE_BATCH} For inference: {_LOWER_THE_BATCH}",
}
_BLOB = Hint(
    "A larger card does not help. The batch or the input must shrink until the largest blob is "
    "under INT_MAX."
)
_TEST = Hint(
    "It failed in a test pass. The test net shares the card with the training net. Lower its "
    "batch_size first, and raise test_iter by the same factor."
)
_RAM = Hint("This is host RAM, not the GPU: close other programs, or raise the job's limit.")
_PREFETCH = Hint(
    "Each data layer keeps four batches in host memory, so a smaller batch or `prefetch` saves "
    "some. `protofit estimate` shows the need on the host."
)
_HANDLES_COST = (
    "Each layer on cuDNN makes handles, which take the same memory at any batch size, so a smaller "
    "batch alone does not help."
)
_CARD_OR_INSTALLATION = (
    "To tell which, watch `protofit gpus --watch` or nvidia-smi during a run. If the card fills "
    "up, it is memory. If it fails on a card with room, it is the installation: check that the "
    "versions of the driver, CUDA and cuDNN match each other, the build and the card."
)


def explain(
    scene: Scene, phase: RunPhase | None, given: Options, origin: Origin
) -> tuple[Signature, Findings]:
    """For a failure that is or may be one of memory. The rest of the log may make it clearer."""
    if _failed_to_set_up_cudnn(scene, phase):
        return _in_cudnn(scene, given, origin)
    return scene.failure.signature, _findings(scene, phase, given, origin)


def _findings(scene: Scene, phase: RunPhase | None, given: Options, origin: Origin) -> Findings:
    cause = scene.failure.cause
    if cause in ("host_memory", "blob_too_large") and _was_loading_hdf5(scene):
        return Findings((_split_hdf5(scene, "It failed while loading an HDF5 file."),))
    if cause == "host_memory":
        return _on_host(scene, given, origin)
    if cause == "ambiguous" and not scene.startup.printout:
        return Findings()
    found = _smaller_batch(scene, given, origin)
    if cause == "blob_too_large":
        return found.after(_BLOB)
    if phase == "test" and not found.plan and "Testing net" in scene.own_run:
        return found.after(_TEST)
    return found


def _smaller_batch(scene: Scene, given: Options, origin: Origin) -> Findings:
    found = settings_for(scene.startup.printout, given, origin)
    if found.plan:
        return found
    by_hand = _BY_HAND[origin.mode]
    if (given.engine or origin.engine) != "cudnn" and given.device != "cpu":
        by_hand += " If even batch 1 does not fit, a cuDNN build usually needs less."
    return found.before(Hint(by_hand))


def _was_loading_hdf5(scene: Scene) -> bool:
    last_line = scene.before.rsplit("\n", 2)[-2:]
    return any(map(_LOADING_HDF5.search, [*last_line, scene.after]))


def _split_hdf5(scene: Scene, lead: str) -> Hint:
    lists = _HDF5_LIST.findall(scene.startup.printout or scene.before)
    name = legible(lists[-1]) if lists else "LIST"
    return Hint(
        f"{lead} Caffe reads each listed file whole into host RAM, so no batch size helps. "
        "Cut the files into parts",
        shell.quoted("protofit", "split-hdf5", name, "--max-size", "1GiB", "-o", "parts"),
    )


def _on_host(scene: Scene, given: Options, origin: Origin) -> Findings:
    seen = scene.startup.printout + scene.before
    hdf5 = [_split_hdf5(scene, "The net reads HDF5 files.")] if _HDF5_LIST.search(seen) else []
    if not _ON_CPU.search(seen):
        return Findings((*hdf5, _RAM, _PREFETCH))
    on_cpu = replace(given, device="cpu", gpu=(), engine=None, profile=None)
    found = _smaller_batch(scene, on_cpu, Origin(origin.mode, origin.iterations))
    return found.after(*hdf5).before(_RAM)


def _failed_to_set_up_cudnn(scene: Scene, phase: RunPhase | None) -> bool:
    """A cuDNN layer's .cpp file has only its set-up. DIGITS leaves the file's name out."""
    line = scene.failure.line
    if scene.failure.cause == "host_memory" or not _NO_ROOM.search(line):
        return False
    if _IN_A_CUDNN_LAYER.search(line):
        return phase in ("setup", None)
    return phase == "setup" and "CUDNN_STATUS" in line


def _in_cudnn(scene: Scene, given: Options, origin: Origin) -> tuple[Signature, Findings]:
    signature, made = scene.failure.signature, None
    shares_handles = origin.fork is not None and origin.fork.family == NVCAFFE
    if not (shares_handles or _CHOOSING_AN_ALGORITHM.search(scene.after)):
        signature, made = _at_a_handle(scene)
    found = settings_for(scene.startup.printout, given, origin, made)
    if found.plan and found.plan.settings.plain_layers and signature.cause == "gpu_memory":
        return signature, found
    layers = _LAYER.findall(scene.own_run)
    place = f"It failed at the layer '{legible(layers[-1])}'. " if layers else ""
    engine_edit = Hint(
        f"{place}Give layers `engine: CAFFE`, so that they do not use cuDNN. It goes in the "
        "layer's own parameters, as in `relu_param { engine: CAFFE }`. To save memory, start with "
        "the layers that are not convolutions, then the 1×1 convolutions. Results change only by "
        "rounding. Or use a Caffe built without cuDNN."
    )
    return signature, found.after(engine_edit)


def _at_a_handle(scene: Scene) -> tuple[Signature, int | None]:
    """Tells a full card from a cuDNN that never worked, and counts the handles that filled it."""
    signature, (_, nets) = scene.failure.signature, read_printout(scene.startup.printout)
    made, is_counted = 0, False
    with suppress(ProtofitError):
        made = handles_made(nets)
        is_counted = bool(nets) and not any(net.lacks_layers for net in nets)
    many_layers = not is_counted and scene.own_run.count("] Setting up ") >= _MANY_HANDLES
    # A broken cuDNN would have failed in the training net, which has nearly the same layers.
    has_worked = _IN_A_TEST_NET.search(scene.after) and (made or not is_counted)
    if made >= _MANY_HANDLES or many_layers:
        meaning = (
            "cuDNN's handles filled the card: there was no room for one more after "
            f"{f'about {made}' if is_counted else 'many'} were made. {_HANDLES_COST}"
        )
        full = replace(signature, cause="gpu_memory", meaning=meaning, advice=())
        return full, made if is_counted else None
    if has_worked or signature.cause == "gpu_memory":
        meaning = f"The card had no room for a layer's cuDNN handles. {_HANDLES_COST}"
        return replace(signature, cause="gpu_memory", meaning=meaning, advice=()), None
    meaning = (
        "cuDNN could not set up a layer. Either the card is full, or the installation is broken. "
        f"{_HANDLES_COST}"
    )
    return replace(signature, meaning=meaning, advice=(_CARD_OR_INSTALLATION,)), None
