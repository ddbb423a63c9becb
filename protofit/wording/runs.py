"""What is said of a run of Caffe: how it goes, how it ended, and what it does not show."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Iterable, Sequence

from protofit.files import short
from protofit.layers import show
from protofit.model import Layer, Shape
from protofit.notices import Notice
from protofit.sizes import format_size

_ACTIVITIES = {"setup": "setting up", "train": "training", "test": "running a test net"}


# Why it cannot start.


def no_data(lack: str, may_stand_in: bool) -> str:
    cure = ", or --data-shape C,H,W to run on stand-in data" * may_stand_in
    return f"{lack}; give --root DIR if Caffe is started in another folder{cure}"


def cannot_prepare(error: OSError) -> str:
    return f"cannot prepare the test-run: {error}"


def cannot_write_log(log: Path, error: OSError) -> str:
    return f"cannot write the log {log}: {error.strerror}"


# While it runs.


def test_running(device: str, phase: str, peak: int | None) -> str:
    so_far = "" if peak is None else f", {format_size(peak)} so far"
    return f"test-run on the {device.upper()}: {_ACTIVITIES[phase]}{so_far}"


def command_running(program: str, phase: str) -> str:
    return f"running {program}: {_ACTIVITIES[phase]}"


def asking_for_shapes(layer: Layer) -> str:
    return f"asking Caffe, on the CPU, for the shapes of {layer}"


# How it ended.

NO_TEST_SEEN = "Caffe ended, but its log shows no test after training, so nothing is proven"


def peaked(peak: int | None, budget: int, is_over: bool) -> str:
    if peak is None:
        return "it ran, but its memory could not be measured"
    if is_over:
        return (
            f"it ran, but peaked at {format_size(peak)}, over the budget of {format_size(budget)}"
        )
    return f"it peaked at {format_size(peak)}, within the budget of {format_size(budget)}"


def failed_otherwise(outcome: str) -> str:
    return f"the test-run failed for a reason other than memory, so nothing was written: {outcome}"


def not_at_its_real_size(outcome: str) -> str:
    return f"{outcome}, but not at its real size"


def only_after_repair(flaw: Notice, outcome: str) -> str:
    return f"{flaw.message}, as `protofit fit --in-place` does. After that, {outcome}"


def timed_out(phase: str, seconds: float) -> str:
    return f"it was still {_ACTIVITIES[phase]} after {seconds:g} s; raise --timeout"


def no_iteration(seconds: float) -> str:
    return f"its log showed no finished iteration after {seconds:g} s; --timeout allows more"


def card_not_used(card: object) -> str:
    return f"the command did not use {card}; name its card with --gpu, or give --device cpu"


def stopped_at_the_cap(cap: int) -> str:
    return f"it was stopped at the cap of {format_size(cap)}"


def host_ran_out(line: str) -> str:
    return f"the host's memory ran out, not the card's: {line}"


def ended(status: int, last_line: str | None = None, is_caffe: bool = True) -> str:
    who = "Caffe" if is_caffe else "the command"
    if status >= 0:
        said = f"; its last line was: {last_line}" if last_line else ""
        return f"{who} ended with status {status}{said}"
    names = {int(member): member.name for member in signal.Signals}
    return f"{who} was killed by {names.get(-status, f'signal {-status}')}"


# What its peak means.

WHOLE_CARD_MEASURED = Notice(
    "whole_card_measured",
    "the driver gave no figure for Caffe alone, so the peak is the growth of all that the card "
    "holds, other programs included",
)
WHOLE_JETSON_MEASURED = Notice(
    "whole_card_measured",
    "a Jetson has one memory, so the peak is the growth of all that the machine holds: Caffe's "
    "part on the GPU and on the host, swap, and other programs",
)
MAY_HAVE_SPILLED = Notice(
    "may_have_spilled",
    "the card was full. Windows then uses host memory instead of failing, so the model may need "
    "more than this peak",
)
IDLE_NOT_MEASURED = Notice(
    "idle_not_measured",
    "no Caffe was found to measure when idle, so the peak is all that the command holds",
)


def takes_free_memory(taken: int | None = None, peak: int | None = None) -> Notice:
    message = "this Caffe takes much of the free memory for cuDNN, and less when less is free. "
    if taken and taken != peak:
        message += (
            f"Here it went up to {format_size(taken)}; the peak is what it holds without that"
        )
    else:
        message += "The peak includes that, so the model may need less"
    return Notice("takes_free_memory", message)


def stand_in_data(lacks: Iterable[str], hidden: int) -> Notice:
    message = f"{', and '.join(lacks)}, so the test-run used stand-in data of the same shape"
    if hidden:
        message += (
            f". The peak includes {format_size(hidden)} for the batches and threads of the real "
            "data layers"
        )
    return Notice("stand_in_data", message)


# What it does not show.

TEST_NET_NOT_RUN = Notice(
    "test_net_not_run",
    "the solver never runs a test net, so the test-run only set it up; --tests run runs it",
)


def stopped(seconds: float, has_tested: bool) -> Notice:
    untested = ", before it ran a test net, which may need more" * (not has_tested)
    return Notice("stopped", f"the command was stopped after {seconds:g} s{untested}")


def not_real_size(why: str) -> Notice:
    return Notice(
        "not_real_size",
        f"{why}, so this run does not show that it fits in real use. Give the real size with "
        "--data-shape C,H,W, or check the command that you use: `protofit check -- COMMAND`",
    )


def batch_not_divided(cards: int) -> Notice:
    return Notice(
        "several_cards",
        f"NVCaffe divides the batch among {cards} cards, but the test-run had all of it on one. "
        "`protofit fit` test-runs one card's share",
    )


def several_gpus(cards: int) -> Notice:
    return Notice(
        "several_gpus",
        f"the test-run used one card; on {cards} cards each needs more, for the buffers that "
        "exchange gradients",
    )


def cannot_save(folder: Path, is_missing: bool) -> Notice:
    problem = "does not exist" if is_missing else "is read-only"
    cure = "create it" if is_missing else "change snapshot_prefix"
    return Notice(
        "snapshot_folder_missing" if is_missing else "snapshot_folder_read_only",
        f"the snapshot folder {short(folder)} {problem}, and Caffe aborts when it cannot save; "
        f"{cure}",
    )


def snapshots_overwritten(files: Sequence[Path]) -> Notice:
    others = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return Notice(
        "snapshots_overwritten",
        f"training overwrites {short(files[0])}{others}; to keep earlier snapshots, move them or "
        "change snapshot_prefix",
    )


# What it showed of a Python layer, or why it showed nothing.

OUT_OF_PROPORTION = "its tops are not in proportion to the batch"


def bottoms_too_large(size: int) -> str:
    return f"its bottoms would take {format_size(size)} on the host"


def held_too_much(limit: int) -> str:
    return f"it was stopped when it held {format_size(limit)} of the host's memory"


def gave_nothing(seconds: float) -> str:
    return f"it gave nothing within {seconds:g} s; --timeout allows more"


def shapes_not_learned(layer: Layer, why: object) -> Notice:
    message = f"the shapes of {layer} could not be learned from Caffe: {why}"
    return Notice("shapes_not_learned", message)


def learned_from_zeros(layer: Layer, tops: Sequence[Shape], at_a_smaller_batch: bool) -> Notice:
    said = _gave(layer, tops) + " at a smaller batch" * at_a_smaller_batch
    return Notice("learned_shapes", f"{said}. That holds for bottoms of zeros")


def learned_from_data(layer: Layer, tops: Sequence[Shape], batches: int, varies: bool) -> Notice:
    said, cure = _gave(layer, tops), f"give the largest with --data-shape {layer.tops[0]}=C,H,W"
    if varies:
        return Notice(
            "varying_size",
            f"{said}. Its sizes vary, and these are the largest sides in {batches} batches. If "
            f"there are larger samples, {cure}",
        )
    return Notice("learned_shapes", f"{said}. That holds for this sample; if sizes vary, {cure}")


def _gave(layer: Layer, tops: Sequence[Shape]) -> str:
    shapes = ", ".join(f"'{name}' {show(top)}" for name, top in zip(layer.tops, tops))
    return f"{layer} gave {shapes} when Caffe ran it on the CPU"
