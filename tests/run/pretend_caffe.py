"""Plays a GPU build of pycaffe on the stand-in NVML's card, under Python 2.7 or 3.

PRETEND_MIB gives what it holds after set-up, a step and a test, and PRETEND_FAILURE the line that
it dies with when the card has less.
"""
# ruff: noqa: PTH118, PTH123, PTH207, UP031

import glob
import os
import re
import sys
import time

OUT_OF_MEMORY = "syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)  out of memory"
state = {"card": None, "held": 0}


def read(*path):
    with open(os.path.join(*path)) as file:
        return file.read()


def set_device(number):
    uuid = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[number]
    cards = glob.glob(os.path.join(os.environ["STAND_IN_NVML"], "[0-9]"))
    (state["card"],) = [card for card in cards if read(card, "uuid") == uuid]


def set_mode_gpu():
    pass


set_mode_cpu = set_mode_gpu


def say(line):
    sys.stderr.write(line + "\n")


def hold(phase):
    wanted = int(os.environ["PRETEND_MIB"].split()[phase]) << 20
    holders = [line.split() for line in read(state["card"], "holders").splitlines()]
    others = sum({pid: int(amount) for kind, pid, amount in holders if kind != "L"}.values())
    if others + wanted > int(read(state["card"], "total")):
        say("F0102 03:04:05.678901  1234 " + os.environ.get("PRETEND_FAILURE", OUT_OF_MEMORY))
        os.abort()
    with open(os.path.join(state["card"], "holders"), "a") as file:
        if wanted > state["held"]:
            file.write("L %d %d\n" % (os.getpid(), wanted))
            state["held"] = wanted


def varint(number):
    rest = varint(number >> 7) if number > 127 else b""
    return bytes(bytearray([number % 128 + 128 * bool(rest)])) + rest


class SGDSolver:
    def __init__(self, path):
        assert type(path) is str, "pycaffe takes no unicode under Python 2"
        assert "solver_mode: GPU" in read(path)
        self.passes = [int(count) for count in re.findall(r"test_iter: (\d+)", read(path))]
        self.text, self.iter = read(path), 0
        hold(0)
        say("Solver scaffolding done.")

    def step(self, count):
        hold(1)
        say("Iteration %d, loss = 0.5" % self.iter)
        self.iter += count
        time.sleep(0.002)

    def snapshot(self):
        name = "%s_iter_%d" % (re.findall(r'snapshot_prefix: "(.*?)"', self.text)[-1], self.iter)
        weights = (name + ".caffemodel").encode()
        with open(weights, "wb") as file:
            file.write(b"\x0a\x03net")
        with open(name + ".solverstate", "wb") as file:
            file.write(b"\x08" + varint(self.iter) + b"\x12" + varint(len(weights)) + weights)

    def restore(self, path):
        self.iter = int(re.findall(r"_iter_(\d+)", path)[-1])

    def solve(self):
        last = int(re.findall(r"max_iter: (\d+)", self.text)[-1])
        self.step(max(0, last - self.iter))
        if "snapshot_after_train: false" not in self.text:
            self.snapshot()
        for index, passes in enumerate(self.passes):
            say("Iteration 1, Testing net (#%d)" % index)
            while passes:
                hold(2)
                passes -= 1
        say("Optimization Done.")
