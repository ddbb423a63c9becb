"""What is said of options that contradict each other or the model, and of `Prototxt`'s edits."""

from __future__ import annotations

from typing import Iterable

from protofit.errors import ProtofitError
from protofit.model import Layer
from protofit.notices import Notice
from protofit.sizes import Size, format_size

# Options.

ONLY_IN_INFERENCE = "--max-batch and --max-crop are for inference; in training, use --grow"
NO_CROP_TO_PREFER = "--prefer crop needs --min-crop N, which says how far the crop may go"
ONE_BATCH = "this net has one batch, so --batch-size and --test-batch-size contradict each other"
NO_COMMAND = "a command is a list of words, as in ['python', 'solve.py']"


def only_in_training(option: str) -> str:
    return f"{option} is about training, but the mode is inference"


def only_on_a_gpu(option: str) -> str:
    return f"{option} contradicts --device cpu"


def all_headroom(headroom: Size, memory: int) -> str:
    return f"a headroom of {headroom} leaves nothing of {format_size(memory)}"


def tiny_size(option: str, size: object) -> Notice:
    examples = f"{size}MiB" + f" or {size}%" * (option == "headroom")
    return Notice(
        "tiny_size", f"--{option} {size} means only {size} bytes. For more, add a unit: {examples}"
    )


def least_above_most(what: str, least: int, most: int) -> str:
    return f"--min-{what} {least} is more than --max-{what} {most}"


def least_above_the_batch(least: int | None, whole: int) -> str:
    return f"--min-batch {least} is more than the whole batch of {whole}"


def least_above_the_crop(least: int, crop: int) -> str:
    return f"--min-crop {least} is more than the current crop of {crop}"


def against_growing(squeezes: bool) -> str:
    other = "--squeeze" if squeezes else "--prefer crop"
    return f"--grow uses spare room, and contradicts {other}, which makes room"


def no_layer_to_freeze(name: str, alike: Iterable[str]) -> str:
    meant = "".join(f"; did you mean '{each}'?" for each in alike)
    return f"--freeze-to names '{name}', but no layer has that name{meant}"


def other_channels(layer: Layer) -> str:
    return f"--data-shape can change the height and width of {layer}, no more"


# Edits of any field.

SEVERAL_PLACES = "give only one of after, before and first"
INSIDE_A_LIST = "a layer cannot be added inside a list in [ ]"


def nothing_to_remove(field: str) -> str:
    return f"there is no {field} to remove"


def cannot_be_added(field: str) -> str:
    return f"there is no {field}, and it cannot be added"


def not_in_v1(field: str) -> str:
    return f"a V1 layer has no {field}; set blobs_lr[n] or weight_decay[n] in its place"


def no_value_of_a_field(value: object) -> str:
    return f"a field takes a number, a bool, a string or a path, not {value!r}"


def edits_break_the_net(fault: ProtofitError) -> str:
    return f"the edits would break the net: {fault.message}"
