"""Advice for the frameworks other than Caffe, of whose models a log says nothing."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterator

from protofit.run.log import RunPhase
from protofit.run.signatures import Framework
from protofit.sizes import GIB, MIB, format_size
from protofit.tools.diagnose.clues import SIZE, as_bytes, message, requested_bytes
from protofit.tools.diagnose.scanning import Scene

_SEE_THE_CARD = "See with `protofit gpus` or nvidia-smi whether other programs use the card."

# What PyTorch's figures leave out, even on a card of its own: its context, and the desktop.
_USUAL_OUTSIDE = 1536 * MIB

# Neural Network Console's wording, and the library's.
_IN_NETWORK = re.compile(r"executing\s+(forward|backward)\s+of\s+function\s+(\S+)\s*(\(nn\.\w+\))?")
_IN_GRAPH = re.compile(r"during\s+(forward|backward)\s+propagation")
_MARKED = re.compile(r"\b(\w{1,80})\s*<--\s*ERROR")

_POOL = re.compile(rf"\((total|allocatedsofar:){SIZE}")
_LARGE = 256 * MIB  # More than most batches, if nothing else is on the card yet.
_VERY_LARGE = GIB
_BY_BATCH = (
    "Keep it in NumPy arrays and send one batch at a time, with to_gpu() inside the loop or with "
    "the updater's `device`."
)


def advice_for(scene: Scene, framework: Framework | None, phase: RunPhase | None) -> Iterator[str]:
    if scene.failure.cause == "host_memory":
        yield from _on_the_host(framework, phase)
    elif scene.failure.cause == "gpu_memory":
        on_the_card = {"pytorch": _pytorch, "nnabla": _nnabla, "chainer": _chainer}
        yield from on_the_card.get(framework or "", _any_framework)(scene, phase)


def _any_framework(_scene: Scene, _phase: RunPhase | None) -> Iterator[str]:
    yield _SEE_THE_CARD
    yield "Halve the batch size, and accumulate the gradients of two batches for each update."


def _on_the_host(framework: Framework | None, phase: RunPhase | None) -> Iterator[str]:
    on_disk = (
        "This is host RAM, not the GPU. Keep the data set on disk, in HDF5 for example, and read "
        "it batch by batch"
    )
    if framework != "pytorch":
        yield f"{on_disk}."
        yield "Close other programs, or raise the limit of the job or container."
        return
    yield f"{on_disk} in a Dataset, not into one tensor."
    if phase == "test":
        yield "Run validation inside `with torch.no_grad():`, and a batch at a time."
    yield (
        "Use fewer DataLoader workers, because each has a copy of the Dataset. If the model itself "
        "runs on the CPU, lower the batch size."
    )


@dataclass(frozen=True)
class Usage:
    """PyTorch's account of the card.

    `reserved` includes `allocated`. `own` adds the context; only new versions give it.
    """

    tried: int
    total: int
    free: int
    allocated: int
    reserved: int
    own: int | None
    allowed: int | None

    @property
    def unused(self) -> int:
        return self.reserved - self.allocated

    @property
    def outside(self) -> int:
        return self.total - self.free - (self.own or self.reserved)

    @property
    def is_shared(self) -> bool:
        if self.own:
            return self.outside > self.total / 10 and self.outside + self.free >= self.tried
        return self.outside > min(max(_USUAL_OUTSIDE, self.total / 4), self.total * 3 / 4)

    @property
    def is_fragmented(self) -> bool:
        return self.unused > self.total / 10 and self.unused + self.free >= self.tried


def _usage(scene: Scene) -> Usage | None:
    text = message(scene)

    def figure(*wordings: str) -> int | None:
        matches = (re.search(wording.replace(" ", "").format(SIZE), text) for wording in wordings)
        return next((as_bytes(match[1]) for match in matches if match), None)

    tried = requested_bytes(scene)
    total = figure("{} total capacity", "total capaci?ty of {}")
    free = figure("{} free", "{} is free")
    allocated = figure("{} already allocated", "{} is allocated by")
    if tried is None or total is None or free is None or allocated is None:
        return None
    # PyTorch 1.0 to 1.3 call the reserve's unused part "cached".
    unused = figure("{} cached", "{} is reserved by PyTorch but") or 0
    reserved = figure("{} reserved in total") or allocated + unused
    own, allowed = figure("this process has {}"), figure("{} allowed")
    return Usage(tried, total, free, allocated, reserved, own, allowed)


def _pytorch(scene: Scene, phase: RunPhase | None) -> Iterator[str]:
    usage = _usage(scene)
    findings = list(_findings(usage)) if usage else []
    yield from findings
    full = f"The card is full: {_figures(usage)}. " if usage and not findings else ""
    if phase == "test":
        yield (
            f"{full}It failed in validation. Run that inside `with torch.no_grad():`, or PyTorch "
            "keeps every activation for a backward pass. model.eval() does not stop that, and "
            "`volatile=True` no longer does anything."
        )
        yield "Use a smaller validation batch, which changes no result."
        yield "Before a long run, try one iteration and one validation, so that it fails at once."
    elif phase == "setup":
        yield (
            f"{full}It failed while the model was loaded, before any batch. Load checkpoints with "
            'map_location="cpu", keep one copy of the model on the card, or load it in half '
            "precision."
        )
    else:
        yield (
            f"{full}Halve the batch size and accumulate gradients: divide the loss by 2 and call "
            "optimizer.step() after every second backward(). The effective batch stays the same, "
            "though BatchNorm sees the smaller one."
        )
        yield (
            "If it fails only after many steps, the script keeps old tensors: keep loss.item(), "
            "not loss. If it fails at batch size 1, use mixed precision, checkpointing or smaller "
            "inputs."
        )
    if not usage:
        yield _SEE_THE_CARD


def _findings(usage: Usage) -> Iterator[str]:
    """Whatever is wrong besides a card that this process has filled."""
    tried, total = format_size(usage.tried), format_size(usage.total)
    if usage.tried > usage.total:
        yield (
            f"One tensor of {tried} is larger than the whole card ({total}). Check its shape: a "
            "broadcast, a very large input or a whole data set is the usual reason."
        )
    elif usage.allowed and usage.reserved + usage.tried > usage.allowed:
        yield (
            f"The process is limited to {format_size(usage.allowed)} of the card's {total}. Raise "
            "the share in torch.cuda.set_per_process_memory_fraction()."
        )
    elif usage.is_shared or usage.is_fragmented:
        if usage.is_shared:
            yield (
                f"Another process seems to hold about {format_size(usage.outside)} of the card: "
                f"{_figures(usage)}. Find it with `protofit gpus` or nvidia-smi and stop it, or "
                "choose another card with CUDA_VISIBLE_DEVICES."
            )
        if usage.is_fragmented:
            yield (
                f"This looks like fragmentation: {_figures(usage)}, so {format_size(usage.unused)} "
                "lies unused in pieces. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or "
                "max_split_size_mb:128 before PyTorch 2.1 and on Windows."
            )
    elif usage.free > usage.tried + usage.total / 10:
        yield (
            f"The card had room: {_figures(usage)}. On Windows and WSL that is usually a lack of "
            "host RAM or page file. Elsewhere, another program took the memory for a moment."
        )


def _figures(usage: Usage) -> str:
    return (
        f"of {format_size(usage.total)}, PyTorch had allocated {format_size(usage.allocated)} and "
        f"reserved {format_size(usage.reserved)}, and {format_size(usage.free)} was free when it "
        f"asked for {format_size(usage.tried)}"
    )


def _nnabla(scene: Scene, phase: RunPhase | None) -> Iterator[str]:
    place = _place(scene.before[-2000:] + scene.after)
    smaller = (
        "Lower the batch size, which is 'Batch Size' in Neural Network Console's CONFIG tab."
        if phase == "test"
        else "Halve the batch size and double the update interval ('Batch Size' and the "
        "optimizer's 'Update Interval' in Neural Network Console's CONFIG tab), so that each "
        "update sees the same number of samples."
    )
    yield f"It failed in {place}. {smaller}" if place else smaller
    yield (
        "Use fewer channels ('OutMaps') or smaller images, first in the layers with the largest "
        "outputs. That changes the model."
    )
    yield "Run it once on the CPU to confirm: if it trains there, the only problem is GPU memory."


def _place(text: str) -> str:
    named, direction, marked = (each.search(text) for each in (_IN_NETWORK, _IN_GRAPH, _MARKED))
    if named:
        return f"the {named[1]} pass of {named[2]} {named[3] or ''}".rstrip()
    where = [direction and f"the {direction[1]} pass", marked and marked[1]]
    return " of ".join(filter(None, where))


def _chainer(scene: Scene, phase: RunPhase | None) -> Iterator[str]:
    requested = requested_bytes(scene)
    if requested and requested >= min(_VERY_LARGE, max(_LARGE, _held(scene, requested))):
        yield (
            f"A single request of {format_size(requested)} suggests that the whole data set was "
            f"moved to the GPU. {_BY_BATCH}"
        )
    if phase == "test":
        yield (
            "Evaluate inside `with chainer.no_backprop_mode():`, and with a smaller batch, which "
            "changes no result."
        )
    else:
        yield (
            "Halve the batch size and accumulate gradients: divide the loss by 2, and call "
            "cleargrads() and update() once for every two calls of backward()."
        )
    if not requested:
        yield f"Check that the whole data set is not moved to the GPU. {_BY_BATCH}"
    yield _SEE_THE_CARD


def _held(scene: Scene, requested: int) -> int:
    """What CuPy had before the request, which its older wording counts into the total."""
    match = _POOL.search(message(scene))
    if match is None:
        return _VERY_LARGE
    held = as_bytes(match[2])
    return held - requested if match[1] == "total" else held
