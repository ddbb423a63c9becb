"""Training beside other programs, on a pretended card."""

import pytest

from protofit.errors import OptionError
from protofit.files import load
from protofit.sizes import MIB
from protofit.tools.train import train
from tests.run.models import codes, simple
from tests.support import write

LONG = {"max_iter": 20_000, "snapshot": 10_000}  # Each test stops it well before that.


def train_until_warned(machine, caffe, intrusions):
    """Once Caffe trains, other programs arrive, one for each look. Then it gets Ctrl-C."""
    seen, intrusions = [], list(intrusions)

    def progress(state):
        seen.append(state)
        if state.loss is not None and state.used_bytes == 1000 * MIB:
            if not intrusions:
                raise KeyboardInterrupt
            machine.hold(*intrusions.pop(0))

    run = train(load(simple(**LONG)), caffe=caffe, progress=progress)
    assert run.outcome == "stopped"
    return [notice.message for notice in run.warnings if notice.code == "headroom_taken"], seen


def test_a_program_that_eats_the_headroom_is_named_once(machine, pretend_caffe):
    machine.add_card(4000).hold(11, 500, "Xorg")
    arrivals = [(12, 20, "clock"), (13, 1000, "firefox"), (13, 2300), (13, 2400)]
    warnings, seen = train_until_warned(machine, pretend_caffe(500, 1000, 1000), arrivals)
    assert len(warnings) == 1
    assert warnings[0].startswith("firefox (pid 13) has taken 2300 MiB of the card; only 180 MiB")
    assert seen[-1].seconds_left > 0


@pytest.mark.parametrize(
    ("blindness", "expected"),
    [("no_process_memory", "game (pid 13) has started"), ("pid_offset", "the card is nearly full")],
)
def test_with_less_to_go_by(machine, pretend_caffe, blindness, expected):
    machine.add_card(4000, **{blindness: 1}).hold(11, 500, "Xorg")
    caffe, warned = pretend_caffe(500, 1000, 1000), []

    def progress(state):
        if warned:
            raise KeyboardInterrupt
        if state.loss is not None:
            machine.hold(13, 2300, "game")

    model = load(simple(**LONG))
    train(model, caffe=caffe, progress=progress, notify=warned.append)
    assert warned[0].message.startswith(expected)


def test_it_is_refitted_to_what_is_free_now(machine, pretend_caffe):
    machine.add_card(4000)
    caffe = pretend_caffe(500, 3000, 3000)

    def progress(state):
        if state.loss is not None and not warned:
            machine.hold(13, 2500, "firefox")
        elif state.loss is not None and "refitted" in codes(warned):
            raise KeyboardInterrupt

    def notify(notice):
        warned.append(notice)
        if notice.code == "crashed":
            pretend_caffe(500, 1000, 1000)

    warned = []
    model = load(simple(train=2000, **LONG))
    run = train(model, caffe=caffe, progress=progress, notify=notify)
    assert (run.outcome, run.restarts) == ("stopped", 1)
    assert any(notice.message.startswith("refitted to 1500 MiB") for notice in warned)
    assert load(run.solver).solver.iter_size > 1


def test_several_cards_are_handed_over_by_uuid(machine):
    machine.add_card().add_card().add_card()
    script = '#!/bin/sh\n# Solver scaffolding done\necho "$CUDA_VISIBLE_DEVICES $*"\n'
    write("caffe", script).chmod(0o755)
    words = train(load(simple()), gpu=[2, 0], caffe="./caffe").log.read_text().split()
    assert words[0] == "GPU-0abc,GPU-1abc,GPU-2abc" and "-gpu=2,0" in words


def test_several_cards_need_the_binary(machine, pretend_caffe):
    machine.add_card().add_card()
    with pytest.raises(OptionError, match="needs the caffe binary"):
        train(load(simple()), gpu=[0, 1], caffe=pretend_caffe(1, 1, 1))
