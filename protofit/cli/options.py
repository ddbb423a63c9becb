"""The options that several commands share."""

from __future__ import annotations

from functools import wraps
from pathlib import Path
from typing import Any, Callable

import click

import protofit
from protofit.memory import PROFILES

Command = Callable[..., Any]

PATH = click.Path(path_type=Path)


def _definitions(
    _ctx: click.Context, _param: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    if not all(name and equals for name, equals, _ in pairs):
        raise click.BadParameter("write NAME=VALUE, as in NUM_LABELS=21")
    return {name: value for name, _, value in pairs}


as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object and nothing else."
)
memory = click.option(
    "--memory",
    metavar="SIZE",
    help="The memory to fit into, such as 2GiB. Default: what is free on the GPU.",
)
headroom = click.option(
    "--headroom",
    metavar="SIZE|PERCENT",
    default="10%",
    show_default=True,
    help="Kept free for the desktop and other programs.",
)
overhead = click.option(
    "--overhead", metavar="SIZE", help="All that is not Caffe's buffers, in place of the profile."
)
gpu = click.option(
    "--gpu",
    metavar="ID[,ID...]",
    help="The cards, numbered as Caffe does. Default: the solver's device_id.",
)
profile = click.option(
    "--profile",
    metavar="NAME[,NAME...]|FILE",
    help=f"What the card and its libraries cost: {', '.join(PROFILES)}, or a file from calibrate. "
    "Default: the worst that your card and Caffe leave possible.",
)
verbose = click.option("-v", "--verbose", is_flag=True, help="Show everything.")
engine = click.option(
    "--engine",
    type=click.Choice(["caffe", "cudnn"]),
    help="The kind of Caffe build. Default: that of the Caffe found, else the larger need.",
)
caffe = click.option(
    "--caffe",
    metavar="PATH",
    help="A Python that has pycaffe, or a caffe binary. Also PROTOFIT_CAFFE.",
)
device = click.option(
    "--device",
    type=click.Choice(["gpu", "cpu"]),
    default="gpu",
    show_default=True,
    help="Where Caffe runs.",
)
weights = click.option("--weights", type=PATH, metavar="FILE", help="The .caffemodel to fine-tune.")
timeout = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="The longest that a test-run may take.",
)

tests = click.option(
    "--tests",
    type=click.Choice(["run", "skip"]),
    help="Include the test nets even if the solver never runs them, or take them out of it.",
)
_SAVINGS = (
    click.option(
        "--freeze-to", metavar="LAYER", help="Stop the layers up to this one from learning."
    ),
    click.option(
        "--freeze-norm", is_flag=True, help="Keep the trained statistics of every BatchNorm layer."
    ),
    click.option(
        "--fold", is_flag=True, help="Merge frozen BatchNorm and Scale layers, with new weights."
    ),
)
effective_batch = click.option(
    "--effective-batch",
    type=int,
    metavar="N",
    help="Aim for another effective batch, which changes training.",
)
trained_on = click.option(
    "--trained-on",
    type=int,
    metavar="N",
    help="The number of cards that the solver was written for.",
)

_MODEL_OPTIONS = {
    "mode": click.option(
        "--mode",
        type=click.Choice(["train", "inference"]),
        help="Default: train for a solver or a net with a loss.",
    ),
    "deploy": click.option(
        "--deploy",
        type=PATH,
        metavar="FILE",
        multiple=True,
        help="A deploy net that follows the crop. Repeatable.",
    ),
    "net": click.option(
        "--net", type=PATH, metavar="FILE", help="The net, when the solver's path leads nowhere."
    ),
    "test_net": click.option(
        "--test-net",
        type=PATH,
        metavar="FILE",
        multiple=True,
        help="Likewise a test net. Repeatable.",
    ),
    "root": click.option(
        "--root", type=PATH, metavar="DIR", help="The folder that Caffe is started in."
    ),
    "define": click.option(
        "--define",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_definitions,
        help="A value for a template's ${NAME}. Repeatable.",
    ),
    "data_shape": click.option(
        "--data-shape",
        metavar="[BLOB=]C,H,W",
        multiple=True,
        help="A sample's shape before cropping. Repeatable.",
    ),
    "stage": click.option(
        "--stage",
        metavar="NAME",
        multiple=True,
        help="A stage to select in a net alone. Repeatable.",
    ),
    "level": click.option(
        "--level", type=int, metavar="N", help="The level to select in a net alone."
    ),
    "config": click.option(
        "--config",
        type=PATH,
        metavar="FILE",
        help="A py-faster-rcnn configuration, for its scales and numbers of regions.",
    ),
}


def savings(command: Command) -> Command:
    for option in reversed(_SAVINGS):
        command = option(command)
    return command


def model(command: Command) -> Command:
    """Adds FILE and the options that say how to read it. The command gets the loaded `model`."""
    return _loading(command, click.argument("file", type=PATH))


def solvers(command: Command) -> Command:
    """As `model`, but the command gets a list, since a net may have several solvers."""
    return _loading(command, click.argument("file", type=PATH, nargs=-1, required=True))


def _loading(command: Command, argument: Callable[[Command], Command]) -> Command:
    @wraps(command)
    def with_model(file: Path | tuple[Path, ...], **options: Any) -> Any:
        how = {name: options.pop(name) for name in _MODEL_OPTIONS}
        if isinstance(file, tuple):
            return command(model=[protofit.load(each, **how) for each in file], **options)
        return command(model=protofit.load(file, **how), **options)

    decorated: Command = with_model
    for option in reversed([argument, *_MODEL_OPTIONS.values()]):
        decorated = option(decorated)
    return decorated
