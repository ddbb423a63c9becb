"""A pretend card and a pretend `caffe` binary, whose memory follows the model. It is a simulation.

The binary computes nothing. It writes Caffe's log, shows its memory through the stand-in NVML, and
dies as Caffe does when the card is full. Its buffers and its number of handles are protofit's,
which a card has confirmed. What it takes beyond them is worked out here, apart from the profiles.

Run as a script, this file is that binary.
"""

import json
import math
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

MIB = 2**20
H200 = {
    "name": "NVIDIA H200",
    "capability": (9, 0),
    "cuda": 13,
    "cudnn": 9,  # 0 for a build without it.
    "capped": True,
    "winograd": False,
    "mark": "",  # More text in the library, such as a fork has.
    "lmdb": True,
    # In MiB. `code` comes with the first handle, and `stream` with each one of a convolution.
    "context": 586,
    "code": 0,
    "thread": 66,
    "handle": 9.33,
    "stream": 0,
    "block": 0,  # If set, the driver shows what Caffe holds in steps of this size.
}
STACKS = {
    "h200-plain": {"cudnn": 0},
    "h200-cudnn9": {},
    "h200-cudnn9-uncapped": {"capped": False},
}

PREFETCHING = {"Data", "ImageData", "WindowData", "DATA", "IMAGE_DATA", "WINDOW_DATA"}
CONVOLUTIONS = {"Convolution", "Deconvolution", "CONVOLUTION", "DECONVOLUTION"}
NO_MEMORY = "syncedmem.cpp:71", "error == cudaSuccess (2 vs. 0)  out of memory"
NO_HANDLE = (
    "cudnn_conv_layer.cpp:53",
    "status == CUDNN_STATUS_SUCCESS (4000 vs. 0)  CUDNN_STATUS_INTERNAL_ERROR",
)
GLANCE = 0.06  # Long enough for a watcher to read the card.


class PretendCard:
    """`environment` shows the card to a process, and `caffe` is the binary."""

    def __init__(self, folder, nvml):
        self.folder = folder
        self.caffe = folder / "build/tools/caffe"
        self.library = folder / "build/lib/libcaffe.so.1.0.0"
        searched = filter(None, [str(nvml.parent), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = {
            "STAND_IN_NVML": str(folder),
            "LD_LIBRARY_PATH": os.pathsep.join(searched),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        }

    @property
    def runs(self):
        """How often Caffe was started to train, by `trains` and `peak` too."""
        return len((self.folder / "runs").read_text().splitlines())

    def peak(self, solver, root=None):
        """The bytes that `caffe train` takes when started in `root`, or None if the card fills."""
        command = [self.caffe, "train", "-solver", Path(solver).absolute()]
        run = subprocess.run(command, cwd=root, capture_output=True, text=True)
        if run.returncode == 0:
            return int((self.folder / "0/holders").read_text().split()[-1])
        assert NO_MEMORY[1] in run.stderr or NO_HANDLE[1] in run.stderr, run.stderr
        return None

    def trains(self, solver, root=None):
        return self.peak(solver, root) is not None


def lay_out(folder, stack, free_mib, nvml=None):
    """`stack` is a name in STACKS, or what differs from H200. `nvml` is compiled if not given."""
    stack = {**H200, **(STACKS[stack] if isinstance(stack, str) else stack)}
    folder = Path(folder).absolute()
    card = PretendCard(folder, nvml or folder / "libnvidia-ml.so.1")
    marks = ["Solver scaffolding done.", "error == cudaSuccess", "iter_size", stack["mark"]]
    marks += [f"libcudart.so.{stack['cuda']}"]
    if stack["cudnn"]:
        marks += ["status == CUDNN_STATUS_SUCCESS", f"libcudnn.so.{stack['cudnn']}"]
        marks += ["cudnnGetConvolutionForwardAlgorithm" + ("_v7" if stack["cudnn"] > 7 else "")]
        marks += [] if stack["capped"] else ["cuDNN did not return a suitable algorithm"]
    start = shlex.join([sys.executable, str(Path(__file__).absolute()), str(folder)])
    files = {
        "0/name": stack["name"],
        "0/uuid": "GPU-0abc",
        "0/bus": 1,
        "0/driver": "580.178.04",
        "0/capability": "{}{}".format(*stack["capability"]),
        "0/total": free_mib * MIB,
        "0/holders": "",
        "runs": "",
        "stack.json": json.dumps(stack),
        card.library: "\0".join(marks),
        card.caffe: f'#!/bin/sh\n# {card.library.name}\nexec {start} "$@"\n',
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))
    card.caffe.chmod(0o755)
    if nvml is None:
        source = Path(__file__).with_name("run") / "nvml.c"
        command = ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source]
        subprocess.run(command, check=True)
    return card


def parse(text):
    """Enough of the text format for well-formed files: each name maps to a list of values."""
    blocks, name, listing = [{}], None, False
    for token in re.findall(r'"[^"]*"|\'[^\']*\'|#.*|[{}\[\]]|[^\s{}\[\]:,#]+', text):
        if token[0] == "#":
            continue
        if token in "[]":
            listing, name = token == "[", name if token == "[" else None
        elif token == "{":
            blocks[-1].setdefault(name, []).append({})
            blocks, name = [*blocks, blocks[-1][name][-1]], None
        elif token == "}":
            blocks.pop()
        elif name is None:
            name = token
        else:
            blocks[-1].setdefault(name, []).append(token.strip("\"'"))
            name = name if listing else None
    return blocks[0]


def one(block, name, default=None):
    return block.get(name, [default])[0]


def layers_of(net, phase):
    def included(layer):
        return any(one(rule, "phase", phase) == phase for rule in layer.get("include", [{}]))

    return list(filter(included, net.get("layer", []) + net.get("layers", [])))


def convolution_bytes(layer, blobs, stack):
    """Its streams and its workspace."""
    param = one(layer, "convolution_param", {})
    if not stack["cudnn"] or one(param, "engine") == "CAFFE" or int(one(param, "dilation", 1)) > 1:
        return 0
    bottom, top = blobs[one(layer, "bottom")], blobs[one(layer, "top")]
    group = int(one(param, "group", 1))
    sides = [int(one(param, "kernel_size") or one(param, f"kernel_{side}")) for side in "hw"]
    pairs = bottom[1] * top[1] // group
    copy = 4 * (math.prod(bottom) + math.prod(top) + pairs * math.prod(sides)) // group
    if stack["winograd"]:
        copy = 64 * pairs // group * (sides == [3, 3] and int(one(param, "stride", 1)) == 1)
    copy = copy * (copy <= 8 * MIB) if stack["capped"] else 2 * copy
    return 3 * group * (copy + stack["stream"] * MIB)


def log(where, text, level="I"):
    stamp = f"{level}{time.strftime('%m%d %H:%M:%S')}.000000 {os.getpid():5}"
    print(f"{stamp} {where}] {text}", file=sys.stderr, flush=True)


def die(where, text):
    log(where, text, "F")
    print("*** Check failure stack trace: ***", file=sys.stderr, flush=True)
    os._exit(134)  # As after an abort, but with no core file.


class Memory:
    """What this process holds of the card."""

    def __init__(self, card, block):
        self.holders, self.held, self.block = card / "holders", 0, block * MIB or 1
        staying = (line.split() for line in self.holders.read_text().splitlines())
        others = sum({pid: int(size) for kind, pid, size in staying if kind != "L"}.values())
        self.free = int((card / "total").read_text()) - others
        # The stand-in NVML forgets no line, so those of earlier runs go.
        fresh = card / "next"  # A watcher must never see the file empty.
        fresh.write_text(re.sub(r"(?m)^L .*\n", "", self.holders.read_text()))
        fresh.replace(self.holders)

    def take(self, size, failure=NO_MEMORY):
        if not size:
            return
        full = self.held + size > self.free
        self.held = min(self.held + int(size), self.free)
        with self.holders.open("a") as holders:
            holders.write(
                f"L {os.getpid()} {min(self.held + -self.held % self.block, self.free)}\n"
            )
        if full:
            time.sleep(GLANCE)
            die(failure[0], f"Check failed: {failure[1]}")


def estimate_of(solver_path, stack):
    import protofit
    from protofit.memory import predict

    try:
        model = protofit.load(solver_path, mode="train")
        return predict(model, "cudnn" if stack["cudnn"] else "caffe")
    except protofit.ProtofitError as error:
        return die("net.cpp:1", "Check failed: " + " ".join(str(error).split()))


def set_up(solver, estimate, stack, memory):
    def nets(*names):
        found = (net for name in names for net in solver.get(name, []))
        return [
            net if isinstance(net, dict) else parse(Path(net).read_text(errors="replace"))
            for net in found
        ]

    whole = nets("net_param", "net")
    built = (nets("train_net_param", "train_net") or whole) + nets("test_net_param", "test_net")
    log("caffe.cpp:204", "Using GPUs 0")
    memory.take(stack["context"] * MIB)
    log("solver.cpp:45", "Initializing solver from parameters: ")
    if estimate.cudnn_handles:
        memory.take((stack["code"] + estimate.cudnn_handles * stack["handle"]) * MIB, NO_HANDLE)
    for net, shapes in zip(built + whole * len(estimate.nets), estimate.nets):
        for layer in layers_of(net, shapes.phase.upper()):
            if one(layer, "type") in ("Data", "DATA") and not stack["lmdb"]:
                die("db.cpp:20", "Unknown database backend")
            if one(layer, "type") in PREFETCHING:
                memory.take(stack["thread"] * MIB)
            if one(layer, "type") in CONVOLUTIONS:
                memory.take(convolution_bytes(layer, shapes.blobs, stack))
    memory.take(estimate.parts["prefetch"] + estimate.parts["weights"])
    log("solver.cpp:57", "Solver scaffolding done.")


def solve(solver, estimate, memory):
    log("caffe.cpp:239", "Starting Optimization")
    log("solver.cpp:289", "Solving ")
    parts = estimate.parts
    testing = parts["test_nets"]
    training = estimate.buffer_bytes + estimate.overhead_parts["rounding"]
    training -= parts["prefetch"] + parts["weights"] + testing
    last, interval, display = (
        int(one(solver, name, 0)) for name in ("max_iter", "test_interval", "display")
    )
    tests_first = one(solver, "test_initialization", "true") == "true" or not last
    for step in [*range(min(last, 3)), last]:
        if interval and (step == last or step % interval == 0) and (step or tests_first):
            for number, passes in enumerate(solver.get("test_iter", [])):
                log("solver.cpp:347", f"Iteration {step}, Testing net (#{number})")
                memory.take(testing)
                testing = 0
                time.sleep(60 if int(passes) > 10**9 else 0)  # A test-run's idle net.
                log("solver.cpp:414", "    Test net output #0: loss = 1 (* 1 = 1 loss)")
        if step < last:
            memory.take(training)
            time.sleep(GLANCE * bool(training))
            training = 0
        if display and step % display == 0:
            log("solver.cpp:239", f"Iteration {step} (1 iter/s, 1s/1 iters), loss = 1")
    log("solver.cpp:332", "Optimization Done.")
    log("caffe.cpp:250", "Optimization Done.")


def play_caffe(folder, words):
    if words[:1] != ["train"]:
        log("caffe.cpp:138", "Querying GPUs 0")
        sys.exit(words[:1] != ["device_query"] and "the pretend caffe only trains")
    solver_path = re.search(r"\0--?solver[=\0]([^\0]*)", "\0".join(words))[1]
    with (folder / "runs").open("a") as runs:
        print(solver_path, file=runs)
    stack = json.loads((folder / "stack.json").read_text())
    memory = Memory(folder / "0", stack["block"])
    solver = parse(Path(solver_path).read_text(errors="replace"))
    estimate = estimate_of(solver_path, stack)
    set_up(solver, estimate, stack, memory)
    solve(solver, estimate, memory)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)  # The folders of tests would hide packages.
    play_caffe(Path(sys.argv[1]), sys.argv[2:])
