"""A mock of the forks' solvers on the stand-in NVML's card. It computes nothing.

It has the order of events, the log's wording, the flags and the signals that each fork's
solver.cpp, tools/caffe.cpp and _caffe.cpp have. Run as a script it is the binary; imported as
`caffe` it is pycaffe. MOCK_FORK names the fork. MOCK_MIB gives what set-up, a training step and a
test each add. What it does is noted in the file `events`.
"""

import os
import re
import signal
import sys
import time
from pathlib import Path

FORK = os.environ["MOCK_FORK"]
MIB = 2**20
NEW_NVCAFFE = FORK in ("nvcaffe-0.16", "nvcaffe-0.17")
OF_EARLY_2015 = FORK in ("segnet", "tsn", "deeplab")
__version__ = FORK[-4:] + ".3" if "nvcaffe" in FORK else "1.0.0-rc3"
SET_UP, STEP, TEST = (int(size) * MIB for size in os.environ["MOCK_MIB"].split())
held = {}
requests = []


def log(text, where="solver.cpp", level="I"):
    prefix = f"{level}0102 03:04:05.678901 {os.getpid()} {where}:1]"
    print(prefix, text, file=sys.stderr, flush=True)


def die(text):
    log(f"Check failed: {text}", "syncedmem.cpp", "F")
    os._exit(134)


def note(event):
    with Path("events").open("a") as events:
        print(event, file=events)


def card():
    return Path(os.environ["STAND_IN_NVML"], "0")


def free():
    return int((card() / "total").read_text()) - sum(held.values())


def hold(what, size):
    if what not in held:
        if size > free():
            die("error == cudaSuccess (2 vs. 0)  out of memory")
        held[what] = size
        with (card() / "holders").open("a") as holders:
            print("L", os.getpid(), sum(held.values()), file=holders)


def set_device(_number=None):
    pass


set_mode_cpu = set_mode_gpu = set_device


class SGDSolver:
    def __init__(self, path):
        self.text = Path(path).read_text()
        if NEW_NVCAFFE:
            log("Solver data type: FLOAT")
        elif FORK == "nvcaffe-0.15":
            log("GPUMemory::Manager initialized", "gpu_memory.cpp")
        if FORK == "deeplab" and "iter_size" in self.text:
            die('Message type "caffe.SolverParameter" has no field named "iter_size".')
        self.passes = [int(count) for count in re.findall(r"test_iter: (\d+)", self.text)]
        self.iter, self.stopped = 0, False
        hold("set-up", SET_UP)
        log("Solver scaffolding done.")

    def number(self, name):
        return int([0, *re.findall(rf"\b{name}: (\d+)", self.text)][-1])

    def is_due(self, name):
        return self.number(name) and self.iter % self.number(name) == 0

    def has_outputs(self, net):
        paths = re.findall(r'test_net: "(.*?)"', self.text)
        text = Path(paths[net]).read_text() if paths else ""
        return "Silence" not in text or "protofit_output" in text

    def test_all(self, passes=None):
        shown = self.iter + (FORK == "nvcaffe-0.17" and self.iter + 1 == self.number("max_iter"))
        for net, count in enumerate(self.passes):
            log(f"Iteration {shown}, Testing net (#{net})")
            if count > 10**9 and 'eval_type: "detection"' in self.text:
                die("result[j]->width() == 5 (1 vs. 5)")
            if count > 10**9 and not passes:
                time.sleep(60)
            if count < 10**9 and (passes or count):
                hold("test", TEST)
                note(f"test at {self.iter}")
            if NEW_NVCAFFE and not ((passes or count) and self.has_outputs(net)):
                return
            tag = "    (0.0)" * (FORK == "nvcaffe-0.17")
            log(f"{tag}    Test net output #0: accuracy = {self.iter / 100}")

    def initial_test(self):
        if FORK == "nvcaffe-0.17":
            log("Initial Test started...")
        self.test_all(passes=1)
        time.sleep(0.1)  # For a watcher to be misled.
        log("Initial Test completed" + " in 0.1s" * (FORK == "nvcaffe-0.17"))

    def train_once(self):
        if FORK == "nvcaffe-0.16" and re.search(r"train_net_param {(?!.*INNER_P)", self.text, re.S):
            time.sleep(60)  # It waits for the update of weights that the net does not have.
        hold("step", STEP)
        if NEW_NVCAFFE and self.iter == 2:
            hold("workspace", min(free(), int((card() / "total").read_text()) // 2))
        elif FORK == "nvcaffe-0.15" and self.iter == 1:
            hold("workspace", int(free() * 0.95))
        if self.is_due("display") and FORK == "nvcaffe-0.17":
            log(f"    [0.0] Iteration {self.iter} (9 iter/s, 1s/9 iter), 0.1/2ep, loss = 0.5")
        elif self.is_due("display"):
            log(f"Iteration {self.iter}, loss = 0.5")
        self.iter += 1
        time.sleep(0.002)

    def step(self, count):
        if count <= 0:
            return
        note("smoothed loss forgotten")
        if FORK == "nvcaffe-0.17" or (NEW_NVCAFFE and not self.iter):
            self.initial_test()
        for done in range(count):
            at_start = not NEW_NVCAFFE and "test_initialization: false" not in self.text
            if self.is_due("test_interval") and (at_start or (done if NEW_NVCAFFE else self.iter)):
                self.test_all()
            self.train_once()
            request = min(requests, default=None)  # SIGHUP goes first.
            if request:
                requests.remove(request)
            if self.is_due("snapshot") or request == signal.SIGHUP:
                self.save()
            if request == signal.SIGINT:
                if FORK == "nvcaffe-0.17":  # On one card, it calls a null `callback_`.
                    os._exit(139)
                self.stopped = True
                return

    def solve(self):
        tag = {"nvcaffe-0.16": " ", "nvcaffe-0.17": "[0.0] "}.get(FORK, "")
        log("Solving net")
        self.step(self.number("max_iter") - self.iter)
        if "snapshot_after_train: false" not in self.text and not self.is_due("snapshot"):
            self.save()
        if self.stopped:
            log(f"{tag}Optimization stopped early.")
            return
        if self.is_due("test_interval") and (self.iter or not NEW_NVCAFFE):
            self.test_all()
        if not NEW_NVCAFFE:
            log("Optimization Done.")

    def save(self):
        prefix = re.findall(r'snapshot_prefix: "(.*?)"', self.text)[-1]
        weights = f"{prefix}_iter_{self.iter}.caffemodel".encode()
        state = f"{prefix}_iter_{self.iter}.solverstate"
        kind = "" if OF_EARLY_2015 else "binary proto file" + " " * (FORK != "fast-rcnn")
        Path(os.fsdecode(weights)).write_bytes(b"\x0a\x03net")
        log(f"Snapshotting solver state to {kind}{state}")
        Path(state).write_bytes(
            b"\x08%s\x12%s%s" % (varint(self.iter), varint(len(weights)), weights)
        )

    if not OF_EARLY_2015 and FORK != "fast-rcnn":
        snapshot = save


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def main(action, *words):
    flags = dict(word.lstrip("-").partition("=")[::2] for word in words)
    if action != "train":
        log("Querying GPUs 0", "caffe.cpp")
        return
    if not OF_EARLY_2015:
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda received, _frame: requests.append(received))
    solver = SGDSolver(flags["solver"])
    log("Starting Optimization", "caffe.cpp")
    solver.solve()
    log("Optimization Done in 3s" if NEW_NVCAFFE else "Optimization Done.", "caffe.cpp")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    main(*sys.argv[1:])
