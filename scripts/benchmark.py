"""How long `fit` takes: beside pycaffe, as nets grow, and beside halving the batch by trial.

    PROTOFIT_CAFFE=/path/to/python python scripts/benchmark.py

Prints the tables of docs/speed.md. Needs Linux, and an otherwise idle machine.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Iterator, NamedTuple

PROJECT = Path(__file__).resolve().parent.parent
RESNET_50, RESNET_152 = (3, 4, 6, 3), (3, 8, 36, 3)
REPEATS = 7
CAFFE = os.environ.pop("PROTOFIT_CAFFE", "")


class Cost(NamedTuple):
    seconds: float
    mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mib:.0f} MiB"


def layer(kind: str, name: str, bottoms: str, top: str, *settings: str) -> str:
    fields = [f'name: "{name}"', f'type: "{kind}"', *(f'bottom: "{b}"' for b in bottoms.split())]
    fields += [*(f'top: "{each}"' for each in top.split()), *settings]
    return "layer {\n" + "".join(f"  {field}\n" for field in fields) + "}\n"


def block(name: str, *fields: str) -> str:
    return f"{name} {{\n" + "".join(f"    {field}\n" for field in fields) + "  }"


def resnet(blocks: tuple[int, ...], filler: tuple[str, ...]) -> Iterator[str]:
    def unit(name: str, bottom: str, outputs: int, kernel: int, stride: int = 1) -> str:
        geometry = (f"kernel_size: {kernel}", f"pad: {kernel // 2}", f"stride: {stride}")
        settings = (f"num_output: {outputs}", *geometry, "bias_term: false", *filler)
        return (
            layer("Convolution", name, bottom, name, block("convolution_param", *settings))
            + layer("BatchNorm", f"{name}_bn", name, name)
            + layer("Scale", f"{name}_scale", name, name, block("scale_param", "bias_term: true"))
        )

    def relu(name: str) -> str:
        return layer("ReLU", f"{name}_relu", name, name)

    yield unit("stem", "data", 64, 7, 2) + relu("stem")
    yield layer(
        "Pooling", "pool", "stem", "pool", block("pooling_param", "kernel_size: 3", "stride: 2")
    )
    last = "pool"
    for stage, units in enumerate(blocks):
        width = 64 << stage
        for index in range(units):
            name, skip, stride = f"res{stage}_{index}", last, 2 if stage and not index else 1
            if index == 0:
                skip = f"{name}_skip"
                yield unit(skip, last, 4 * width, 1, stride)
            yield unit(f"{name}a", last, width, 1, stride) + relu(f"{name}a")
            yield unit(f"{name}b", f"{name}a", width, 3) + relu(f"{name}b")
            yield unit(f"{name}c", f"{name}b", 4 * width, 1)
            yield layer("Eltwise", name, f"{skip} {name}c", name) + relu(name)
            last = name
    yield layer(
        "Pooling", "mean", last, "mean", block("pooling_param", "pool: AVE", "kernel_size: 7")
    )
    yield layer(
        "InnerProduct",
        "score",
        "mean",
        "score",
        block("inner_product_param", "num_output: 1000", *filler),
    )


def write_deploy(name: str, batch: int, blocks: tuple[int, ...] = RESNET_152) -> str:
    shape = f"input_param {{ shape {{ dim: [{batch}, 3, 224, 224] }} }}"
    Path(name).write_text(layer("Input", "data", "", "data", shape) + "".join(resnet(blocks, ())))
    return name


def write_solver(blocks: tuple[int, ...] = RESNET_152) -> str:
    def data(phase: str, batch: int) -> str:
        shapes = (f"shape {{ dim: [{batch}, 3, 224, 224] }}", f"shape {{ dim: {batch} }}")
        settings = (f"include {{ phase: {phase} }}", block("dummy_data_param", *shapes))
        return layer("DummyData", "data", "", "data label", *settings)

    body = "".join(resnet(blocks, ('weight_filler { type: "msra" }',)))
    loss = layer("SoftmaxWithLoss", "loss", "score label", "loss")
    Path("net.prototxt").write_text(data("TRAIN", 32) + data("TEST", 25) + body + loss)
    Path("solver.prototxt").write_text('net: "net.prototxt" test_iter: 2000 test_interval: 1000')
    return "solver.prototxt"


def run(*command: object) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        env={**os.environ, "GLOG_minloglevel": "2"},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def medians(*commands: tuple[object, ...]) -> list[Cost]:
    """The commands take turns, so a busy moment falls on all alike. The first turn warms up."""
    turns = [[run(*command) for command in commands] for _ in range(REPEATS + 1)][1:]
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*turns)]


def fit(file: str, memory: str) -> tuple[object, ...]:
    return (sys.executable, "-m", "protofit", "fit", file, "--memory", memory, "--no-verify")


def beside_pycaffe() -> None:
    print(
        "| ResNet-152 | `fit --no-verify` | pycaffe starts and builds it | ratio "
        "|\n|---|---|---|---|"
    )
    for label, file, build in (
        ("solver, batches 32 and 25, into 11 GiB", write_solver(), "get_solver(sys.argv[1])"),
        ("deploy net, batch 1, which fits", write_deploy("one", 1), "Net(sys.argv[1], 1)"),
        ("deploy net, batch 64, into 11 GiB", write_deploy("many", 64), "Net(sys.argv[1], 1)"),
    ):
        ours, theirs = medians(
            fit(file, "11GiB"), (CAFFE, "-c", f"import caffe, sys; caffe.{build}", file)
        )
        print(f"| {label} | {ours} | {theirs} | {ours.seconds / theirs.seconds:.2f} |", flush=True)


def as_nets_grow() -> None:
    print("\n| layers | `fit --no-verify` | time | memory |\n|---|---|---|---|")
    files = [
        write_deploy(f"x{scale}", 64, tuple(scale * units for units in RESNET_152))
        for scale in (1, 10)
    ]
    costs = medians(fit(files[0], "11GiB"), fit(files[1], "110GiB"))
    for file, cost in zip(files, costs):
        layers = Path(file).read_text().count("layer {")
        print(
            f"| {layers} | {cost} | ×{cost.seconds / costs[0].seconds:.1f} | "
            f"×{cost.mib / costs[0].mib:.1f} |",
            flush=True,
        )


def protofit(*arguments: object) -> dict:
    command = [sys.executable, "-m", "protofit", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def halving(solver: Path, *options: object) -> tuple[int, str]:
    """The runs that it takes, and the batches that it ends at, to halve both until a run passes."""
    settings = protofit("set", solver, "--gpu", 0)["settings"]
    batch, (test,), (test_iter,) = map(
        settings.get, ("batch_size", "test_batch_sizes", "test_iters")
    )
    scored = test * test_iter
    for runs in count(1):
        protofit("set", solver, "--batch-size", batch, "--test-batch-size", test, "-o", "halved")
        if (
            protofit("check", "halved/solver.prototxt", "--root", ".", *options)["outcome"]
            == "fits"
        ):
            return runs, f"{batch} / {test}"
        if batch == 1:
            break
        batch = batch // 2
        test = next(size for size in range(max(test // 2, 1), 0, -1) if scored % size == 0)
    return runs, "none"


def fitting(solver: Path, *options: object) -> tuple[int, str]:
    plan = protofit("fit", solver, *options)
    if not plan["fits"]:
        return plan["trials"], "none"
    edited = len(plan["settings"]["plain_layers"])
    batches = " / ".join(str(net["batch_size"]) for net in plan["after"]["nets"])
    return plan["trials"], batches + f", {edited} engines" * bool(edited)


def beside_halving() -> None:
    solver = copy_of(PROJECT / "sample_models/caffenet/solver.prototxt")
    print("\n| CaffeNet into 1500 MiB | runs of Caffe | seconds | batches |\n|---|---|---|---|")
    for label, way in (("`fit`", fitting), ("halving", halving)):
        start = time.perf_counter()
        runs, batches = way(solver, "--device", "cpu", "--memory", "1500MiB", "--caffe", CAFFE)
        print(f"| {label} | {runs} | {time.perf_counter() - start:.1f} | {batches} |", flush=True)


def on_a_pretend_card() -> None:
    sys.path.insert(0, str(PROJECT))
    from tests.pretend_card import lay_out

    caffenet = copy_of(PROJECT / "sample_models/caffenet/solver.prototxt")
    resnet = copy_of(Path(write_solver(RESNET_50)))
    unknown = {"context": 1100, "thread": 120, "handle": 16}
    print("\n| net | pretend card | `fit`: runs | batches | halving: runs | batches |")
    print("|---|---|---|---|---|---|")
    for number, (name, solver, label, stack, gib) in enumerate(
        (name, solver, *build, gib)
        for name, solver, gib in (("CaffeNet", caffenet, 3), ("ResNet-50", resnet, 8))
        for build in (
            ("no cuDNN", "h200-plain"),
            ("cuDNN 9", "h200-cudnn9"),
            ("cuDNN 9, uncapped", "h200-cudnn9-uncapped"),
            ("a stack that no profile knows", unknown),
        )
    ):
        card = lay_out(f"card{number}", stack, gib * 1024)
        os.environ.update(card.environment)
        figures = (
            each for way in (fitting, halving) for each in way(solver, "--caffe", card.caffe)
        )
        print(f"| {name} | {gib} GiB, {label} | {' | '.join(map(str, figures))} |", flush=True)


def copy_of(solver: Path) -> Path:
    """In a folder of its own, with this folder as its root."""
    folder = Path(tempfile.mkdtemp(dir="."))
    for file in solver.parent.glob("*.prototxt"):
        text = re.sub(r'net: "(?:[^"]*/)?', f'net: "{folder.name}/', file.read_text(), count=1)
        (folder / file.name).write_text(text)
    return folder / solver.name


def main() -> None:
    if not CAFFE:
        sys.exit("Set PROTOFIT_CAFFE to a Python that has pycaffe.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Installed packages have their bytecode; a checkout may not have been allowed to write it.
        os.environ.update(
            PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder, XDG_CONFIG_HOME=folder
        )
        beside_pycaffe()
        as_nets_grow()
        beside_halving()
        on_a_pretend_card()


if __name__ == "__main__":
    main()
