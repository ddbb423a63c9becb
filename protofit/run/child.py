"""Does with pycaffe what `caffe train` does, and writes the same lines to the log.

This script runs in Caffe's own Python, which may be 2.7, and needs nothing but pycaffe.
Beside it lie a `process.Job` as JSON, and a net to warm up on.
"""
# ruff: noqa: PTH122, PTH123, RUF005, SIM105, UP031

import ctypes
import importlib
import json
import os
import signal
import sys

MYPY = False
if MYPY:
    from typing import Any  # noqa: F401

STEM = os.path.splitext(sys.argv[0])[0]
HANG_UP = getattr(signal, "SIGHUP", None) or getattr(signal, "SIGBREAK", 0)


def say(text):
    # type: (str) -> None
    try:
        os.write(2, (text + "\n").encode())
    except OSError:
        pass  # The log's disk is full. Training goes on, as it does in Caffe.


def native(path):
    # type: (Any) -> Any
    """Python 2 reads JSON as unicode, and its pycaffe takes bytes."""
    return path if isinstance(path, str) else path.encode("utf-8")


def own_memory():
    # type: () -> tuple[int, int]
    """The bytes that are resident, without mapped files, and those that are allocated."""
    with open("/proc/self/statm") as pages:
        sizes = [int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages.read().split()]
    return sizes[1] - sizes[2], sizes[5]


def warm_up(caffe):
    # type: (Any) -> None
    """Let the BLAS of NumPy and of Caffe take their buffers. Refused one, OpenBLAS spins."""
    numpy = importlib.import_module("numpy")
    numpy.dot(numpy.ones((512, 512)), numpy.ones((512, 512)))
    caffe.Net(STEM + ".prototxt", caffe.TEST).forward()


def cap_memory(cap):
    # type: (int) -> None
    import resource

    limit = own_memory()[1] + cap
    _, highest = resource.getrlimit(resource.RLIMIT_DATA)
    if highest == resource.RLIM_INFINITY or limit < highest:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, highest))


def report_idle():
    # type: () -> None
    try:
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")  # The peak resident size starts again from the present one.
    except OSError:
        pass
    say("protofit: idle with %d bytes resident and %d allocated" % own_memory())


def choose_device(caffe, job):
    # type: (Any, Any) -> None
    if job["devices"]:
        caffe.set_device(job["devices"][0])
        caffe.set_mode_gpu()
        return
    caffe.set_mode_cpu()
    if sys.platform.startswith("linux"):
        warm_up(caffe)
        report_idle()
        if job["cap_bytes"]:
            cap_memory(job["cap_bytes"])


def make_solver(caffe, job):
    # type: (Any, Any) -> Any
    solver = (getattr(caffe, "get_solver", None) or caffe.SGDSolver)(native(job["solver"]))
    if job["snapshot"]:
        say("Resuming from " + job["snapshot"])
        solver.restore(native(job["snapshot"]))
    elif job["weights"]:
        say("Finetuning from " + job["weights"])
        for net in [solver.net] + list(solver.test_nets):
            net.copy_from(native(job["weights"]))
    return solver


def step_until(solver, max_iter):
    # type: (Any, int) -> bool
    """Python hears a signal only between calls. False if it was stopped, with a snapshot."""
    heard = []
    for number in (signal.SIGINT, HANG_UP):
        signal.signal(number, lambda received, _frame: heard.append(received))
        if hasattr(signal, "siginterrupt"):
            signal.siginterrupt(number, False)
    say("Starting Optimization")
    while solver.iter < max_iter:
        solver.step(1)
        if heard:
            solver.snapshot()
        while heard:
            if heard.pop() == signal.SIGINT:
                say("Optimization stopped early.")
                return False
    return True


def main(job):
    # type: (Any) -> None
    sys.dont_write_bytecode = True
    sys.path += map(native, job["modules"])  # A container gets no PYTHONPATH.
    signal.signal(HANG_UP, signal.SIG_IGN)
    if os.getpid() == 1:  # A container's first process hears only the signals that it handles.
        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGTERM), libc._exit)
    caffe = importlib.import_module("caffe")
    choose_device(caffe, job)
    solver = make_solver(caffe, job)
    can_snapshot = hasattr(solver, "snapshot")
    if not can_snapshot:
        say("protofit: this pycaffe has no Solver.snapshot")
    if job["max_iter"] is None or not can_snapshot:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the end.
    elif not step_until(solver, job["max_iter"]):
        return
    solver.solve()
    say("Optimization Done.")  # NVCaffe leaves this line to its binary.


if __name__ == "__main__":
    with open(STEM + ".json") as file:
        text = file.read()
    main(json.loads(text))
