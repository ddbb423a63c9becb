"""Small models for real Caffe, written into the current folder."""

import hashlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import lmdb
import psutil
import pytest

from protofit.model.schema import message_class
from tests.support import write

HEAD = """
layer { name: "score" type: "InnerProduct" bottom: "data" top: "score"
        inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "loss" }
"""

# Each sample is 1 MiB.
SAMPLE = "dim: 1 dim: 512 dim: 512"

# A layer that runs its `param_str` on each pass, with `n` counting the passes.
HOOK_MODULE = """
import os, signal, subprocess, time
import caffe
import numpy as np

def first_time(name):
    if os.path.exists(name):
        return False
    open(name, "w").close()
    return True

class Hook(caffe.Layer):
    def setup(self, bottom, top):
        self.n = 0

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.n += 1
        exec(self.param_str, dict(globals(), self=self, n=self.n, batch=bottom[0].num))

    def backward(self, top, propagate_down, bottom):
        pass
"""


def dummy_data(batch, phase, sample=SAMPLE):
    return f"""
layer {{ name: "data" type: "DummyData" top: "data" top: "label" include {{ phase: {phase} }}
        dummy_data_param {{ shape {{ dim: {batch} {sample} }} shape {{ dim: {batch} }} }} }}
"""


def stored_data(source, batch=2, phase="TRAIN", backend="LMDB", extra=""):
    return f"""
layer {{ name: "data" type: "Data" top: "data" top: "label" include {{ phase: {phase} }} {extra}
        data_param {{ source: "{source}" batch_size: {batch} backend: {backend} }} }}
"""


def hook(code, phase="TRAIN", folder="."):
    write(f"{folder}/hook.py", HOOK_MODULE)
    return f"""
layer {{ name: "hook" type: "Python" bottom: "data" include {{ phase: {phase} }}
        python_param {{ module: "hook" layer: "Hook" param_str: {code!r} }} }}
"""


def solver(net, **fields):
    """A solver with one test net, and its net. A field that is None is left out."""
    write("net.prototxt", net)
    settings = {
        "net": '"net.prototxt"',
        "base_lr": 0.01,
        "lr_policy": '"fixed"',
        "max_iter": 20,
        "test_iter": 1,
        "test_interval": 20,
        "test_initialization": "false",
        "snapshot_prefix": '"snap"',
        **fields,
    }
    lines = (f"{name}: {value}\n" for name, value in settings.items() if value is not None)
    return write("solver.prototxt", "".join(lines))


def simple(train=2, test=2, layers="", sample=SAMPLE, **fields):
    data = dummy_data(train, "TRAIN", sample) + dummy_data(test, "TEST", sample)
    return solver(data + layers + HEAD, **fields)


def record(size=8):
    datum = message_class("Datum")(channels=1, height=size, width=size, data=bytes(size * size))
    return datum.SerializeToString()


def make_lmdb(name, size=8):
    old_format = {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}
    with lmdb.open(name, lock=False, **old_format) as database, database.begin(write=True) as txn:
        txn.put(b"0", record(size))


def fingerprint(folder="."):
    """Every path below `folder`, with what would show that it was touched."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha1(path.read_bytes()).digest())
        for path in Path(folder).rglob("*")
    }


def start(*arguments):
    """Start the command line as a process, which hears Ctrl-C even if the tests do not."""
    return subprocess.Popen(
        [sys.executable, "-m", "protofit", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def with_a_small_disk(command, file, caffe, before="", kib=256):
    """Runs the command with a small disk as the folder `small`. Its status and its JSON."""
    Path("small").mkdir(exist_ok=True)
    mount = ["unshare", "-rm", "sh", "-c", f"mount -t tmpfs -o size={kib}k small small"]
    if subprocess.run(["env", *mount], capture_output=True).returncode:
        pytest.skip("needs to mount a disk in a namespace of its own")
    mount[-1] += f' && {before} "$@"'
    words = ["-m", "protofit", command, file, "--device=cpu", "--caffe", caffe, "--json"]
    done = subprocess.run([*mount, "sh", sys.executable, *words], capture_output=True)
    return done.returncode, json.loads(done.stdout)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def codes(warnings):
    return [notice.code for notice in warnings]
