"""Caffe's lines, as forks and systems write them."""

import math
import os
import sys

import pytest

from protofit.run.log import RunLog
from protofit.run.process import Process


def read(*lines, thread="1234"):
    log = RunLog()
    for line in lines:
        log.read(f"I20240102 03:04:05.678901 {thread} solver.cpp:1] {line}")
    return log


@pytest.mark.parametrize(("thread", "pid"), [(" 1234", 1234), ("0x7f3a2c1ff000", None)])
def test_any_thread_id_is_read(thread, pid):
    log = read("Iteration 20, loss = 0.5", thread=thread)
    assert (log.iteration, log.loss, log.thread) == (20, 0.5, pid)


@pytest.mark.parametrize("start", ["", " ", "[0] ", "[0.0] "])
def test_an_early_stop_with_or_without_nvcaffes_card(start):
    assert read(f"{start}Optimization stopped early.").stopped_early


def test_a_display_has_the_losses_that_it_is_made_of():
    log = read(
        "Iteration 40 (9 iter/s, 2s/20 iters), loss = 3.5",
        "    Train net output #0: accuracy = 0.25",
        "    Train net output #1: loss1 = 87.3365 (* 0.3 = 26.201 loss)",
        "Iteration 40, lr = 0.01",
    )
    assert list(log.displays) == [(40, 3.5, [87.3365])]


@pytest.mark.parametrize("text", ["-nan", "-nan(ind)", "1.#QNAN", "-1.#IND", "inf", "1.#INF"])
def test_a_loss_that_is_no_number(text):
    loss = read(f"Iteration 1, loss = {text}").loss
    assert math.isinf(loss) if "inf" in text.lower() else math.isnan(loss)


def test_a_flood_of_output_is_read_in_pieces_and_none_is_lost(tmp_path):
    command = [sys.executable, "-c", "print('a line\\n' * 10**6, end='last')"]
    with Process(command, tmp_path, os.environ, tmp_path) as process:
        process.wait(60)
        lines = process.new_lines()
        assert not process.is_over
        lines += process.new_lines()
        assert process.is_over and lines == ["a line"] * 10**6 + ["last"]
