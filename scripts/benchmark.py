"""How long `fit` takes: beside pycaffe, as files grow, and beside halving the batch by trial.

    PROTOFIT_CAFFE=/path/to/python python scripts/benchmark.py [TABLE ...]

Prints the tables of docs/architecture.md and docs/memory.md, or those that are named. Needs Linux,
and an otherwise idle machine.
"""

from __future__ import annotations

import argparse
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
REPEATS_BESIDE_PYCAFFE = 45  # A busy spell can last for many short runs, and so move a median.
OLD_CARD = ("--profile", "pascal")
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


def write_deploy(name: str, batch: int) -> str:
    Path(name).write_text(
        written_input("data", batch, 3, 224, 224) + "".join(resnet(RESNET_152, ()))
    )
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


def shape(*dims: int) -> str:
    return f"shape {{ dim: {list(dims)} }}"


def written_input(name: str, *dims: int) -> str:
    return layer("Input", name, "", name, block("input_param", shape(*dims)))


def labelled_data(width: int, *rules: str) -> str:
    shapes = block("dummy_data_param", shape(64, width), shape(64))
    return layer("DummyData", "data", "", "data label", *rules, shapes)


def classifier(bottom: str) -> str:
    outputs = block("inner_product_param", "num_output: 10")
    return layer("InnerProduct", "score", bottom, "score", outputs) + layer(
        "SoftmaxWithLoss", "loss", "score label", "loss"
    )


def solver_for(net: str, *fields: str) -> str:
    return "\n".join([f"net_param {{\n{net}}}", *fields])


def with_layers(scale: int) -> tuple[str, str]:
    blocks = tuple(scale * units for units in RESNET_152)
    return written_input("data", 64, 3, 224, 224) + "".join(resnet(blocks, ())), f"{11 * scale}GiB"


def with_layers_and_no_room(scale: int) -> tuple[str, str]:
    return with_layers(scale)[0], "200MiB"


def with_test_nets(scale: int) -> tuple[str, str]:
    """A stage for each. There is room for only some of them to keep their batch."""
    stages = [f'stage: "s{number}"' for number in range(2 * scale)]
    net = labelled_data(1_000_000, "include { phase: TRAIN }")
    net += "".join(labelled_data(100_000, f"include {{ phase: TEST {each} }}") for each in stages)
    net += layer("Reduction", "sum", "data", "sum", block("reduction_param", "axis: 1"))
    net += layer("Reshape", "column", "sum", "column", block("reshape_param", shape(0, 1)))
    tests = (f"test_iter: 10 test_state {{ {stage} }}" for stage in stages)
    solver = solver_for(net + classifier("column"), "test_interval: 5", *tests)
    return solver, f"{290 + 25 * scale}MiB"


def run(*command: object) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        env={**os.environ, "GLOG_minloglevel": "2"},
    )
    _, ending, usage = os.wait4(process.pid, 0)
    if not os.WIFEXITED(ending) or os.WEXITSTATUS(ending) > 1:
        sys.exit(f"failed: {command}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def medians(*commands: tuple[object, ...], repeats: int = REPEATS) -> list[Cost]:
    """The commands take turns, so a busy moment falls on all alike. The first turn warms up."""
    turns = [[run(*command) for command in commands] for _ in range(repeats + 1)][1:]
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*turns)]


def fit(file: str, memory: str, *options: str) -> tuple[object, ...]:
    words = ("fit", file, "--memory", memory, "--no-verify", *options)
    return (sys.executable, "-m", "protofit", *words)


def fits(file: str, memory: str) -> str:
    return "yes" if protofit(*fit(file, memory)[3:])["fits"] else "no"


def beside_pycaffe() -> None:
    print("| ResNet-152 | fits | pycaffe | `--profile pascal` | ratio | unknown card | ratio |")
    print("|---|---|---|---|---|---|---|")
    solver, one, many = write_solver(), write_deploy("one", 1), write_deploy("many", 64)
    for label, file, memory in (
        ("deploy net, batch 1", one, "11GiB"),
        ("deploy net, batch 64", many, "11GiB"),
        ("solver, batch 32", solver, "24GiB"),
        ("solver, batch 32", solver, "11GiB"),
        ("deploy net, batch 64", many, "400MiB"),
        ("solver, batch 32", solver, "1GiB"),
    ):
        build = "get_solver(sys.argv[1])" if file == solver else "Net(sys.argv[1], 1)"
        theirs, *ours = medians(
            (CAFFE, "-c", f"import caffe, sys; caffe.{build}", file),
            fit(file, memory, *OLD_CARD),
            fit(file, memory),
            repeats=REPEATS_BESIDE_PYCAFFE,
        )
        cells = [f"{label}, into {memory}", fits(file, memory), f"{theirs.seconds:.2f} s"]
        for each in ours:
            cells += f"{each.seconds:.2f} s", f"{each.seconds / theirs.seconds:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def as_files_grow() -> None:
    print("| what grows | fits | smaller | ten times as large | time |\n|---|---|---|---|---|")
    for label, write in (
        ("layers: 670 to 6,520", with_layers),
        ("layers: 670 to 6,520", with_layers_and_no_room),
        ("test nets: 2 to 20", with_test_nets),
    ):
        commands = []
        for scale in (1, 10):
            text, memory = write(scale)
            Path(f"x{scale}.prototxt").write_text(text)
            commands.append(
                fit(
                    f"x{scale}.prototxt",
                    memory,
                    *(["--overhead=0"] if write is with_test_nets else []),
                )
            )
        small, large = medians(*commands)
        answer = "yes" if protofit(*commands[0][3:])["fits"] else "no"
        print(
            f"| {label} | {answer} | {small} | {large} | ×{large.seconds / small.seconds:.1f} |",
            flush=True,
        )


def cost_of_caution() -> None:
    """The batch for an unknown card, and for those that can be named."""
    machines = {
        "unknown": (),
        "`hopper`": ("--profile=hopper",),
        "`volta`": ("--profile=volta",),
        "`pascal`": OLD_CARD,
    }
    caffenet = copy_of(PROJECT / "sample_models/caffenet/solver.prototxt")
    resnet = copy_of(Path(write_solver(RESNET_50)))
    print(f"| training batch | {' | '.join(machines)} |\n|---|{'---|' * len(machines)}")
    for name, solver, sizes in (
        ("CaffeNet", caffenet, (2, 4)),
        ("ResNet-50", resnet, (6,)),
    ):
        for gib in sizes:
            plans = (protofit(*fit(solver, f"{gib}GiB", *it)[3:]) for it in machines.values())
            batches = (str(it["settings"]["batch_size"]) if it["fits"] else "none" for it in plans)
            print(f"| {name} in {gib} GiB | {' | '.join(batches)} |", flush=True)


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
    print("| CaffeNet into 1500 MiB | runs of Caffe | seconds | batches |\n|---|---|---|---|")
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
    print("| net | pretend card | `fit`: runs | batches | halving: runs | batches |")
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


TABLES = {
    table.__name__: table
    for table in (beside_pycaffe, as_files_grow, cost_of_caution, beside_halving, on_a_pretend_card)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    names = parser.parse_args().tables or list(TABLES)
    if unknown := [name for name in names if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]}; choose from {', '.join(TABLES)}")
    if not CAFFE and {"beside_pycaffe", "beside_halving"}.intersection(names):
        sys.exit("Set PROTOFIT_CAFFE to a Python that has pycaffe.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Installed packages have their bytecode; a checkout may not have been allowed to write it.
        os.environ.update(
            PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder, XDG_CONFIG_HOME=folder
        )
        # The pretend card comes last, since it stays in the environment.
        for name in (name for name in TABLES if name in names):
            TABLES[name]()
            print()


if __name__ == "__main__":
    main()
