"""What each saving gains on three public models, and the memory that folding a large file takes.

    python scripts/benchmark_savings.py RESNET_50_DEPLOY MOBILENET_DEPLOY R_FCN_SOLVER

Prints the table of docs/savings.md. The models are other people's, and are not in this repository.
Needs Linux, and 1 GB of temporary disk space.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import protofit
from protofit.edit import Editor
from protofit.machine import find_target
from protofit.model.schema import message_class
from protofit.options import Options
from protofit.plan.predictor import Predictor
from protofit.text import Replace, distinct, encode

MACHINE = {"engine": "cudnn", "profile": "pascal", "memory": "4GiB"}
BATCH = 16
MIB = 2**20
DATA = f"""layer {{
  name: "data" type: "Data" top: "data" top: "label"
  transform_param {{ crop_size: 224 mean_value: [104, 117, 123] }}
  data_param {{ source: "absent" backend: LMDB batch_size: {BATCH} }}
}}
"""
FOLD = """
import sys, protofit
protofit.set(sys.argv[1], fold=True, weights=sys.argv[2]).write(sys.argv[3])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def for_inference(deploy: Path) -> protofit.Model:
    return protofit.set(deploy, batch_size=BATCH).model


def for_training(deploy: Path) -> protofit.Model:
    """With a data layer, a loss and live BatchNorm. All its layers learn."""
    text = deploy.read_text()
    body = text[text.index("layer {") : text.rindex("layer {")]  # Without the last, a Softmax.
    scores = protofit.load(deploy).nets[0].layers[-1].bottoms[0]
    loss = f'layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "{scores}" bottom: "label" }}'
    return protofit.load(DATA + body.replace("use_global_stats: true", "") + loss, mode="train")


def with_own_blobs(model: protofit.Model) -> protofit.Model:
    """As NetSpec writes it by default: no ReLU works in place."""
    edits, uses = [], defaultdict(list)
    for layer in model.nets[0].layers:
        for node in layer.find_all("bottom"):
            uses[layer.read(node)].append(node)
        if layer.type == "ReLU" and layer.tops == layer.bottoms:
            name = encode(f"before_{layer.name}")
            edits += (Replace(node, name) for node in uses.pop(layer.tops[0]))
        for node in layer.find_all("top"):
            uses[layer.read(node)].append(node)
    return model.edited(edits)


def off_cudnn(model: protofit.Model) -> protofit.Model:
    """With `engine: CAFFE` in every layer."""
    saving = Editor(model).savings["engine"]
    return model.edited(distinct(saving.edits(saving.steps())))


def need(model: protofit.Model, saving: str = "", **asked: object) -> str:
    """In MiB, with those steps of a free saving that save anything."""
    options = Options.of({**MACHINE, **asked})
    try:
        editor = Editor(model, options)
    except protofit.OptionError:  # Freezing is only for training.
        return "-"
    predictor, settings = Predictor(editor, find_target(options, model)), editor.current
    if saving:
        steps = tuple(editor.savings[saving].steps())
        old = predictor.costs_by_layer(settings)
        new = predictor.costs_by_layer(replace(settings, savings=steps))
        steps = tuple(it for it in steps if not it.layer or new[it.layer] < old[it.layer])
        if not steps:
            return "-"
        settings = replace(settings, savings=steps)
    return f"{predictor.estimate(settings).total_bytes / MIB:,.0f}"


def middle(model: protofit.Model) -> str:
    """The last layer before the middle one of the convolutions."""
    layers = model.nets[0].layers
    places = [place for place, layer in enumerate(layers) if layer.type == "Convolution"]
    return layers[places[len(places) // 2] - 1].name


def table(resnet: Path, mobilenet: Path, rfcn: Path) -> None:
    models = {
        "ResNet-50, inference": for_inference(resnet),
        "ResNet-50, training": for_training(resnet),
        "MobileNet, inference": for_inference(mobilenet),
        "MobileNet, training": for_training(mobilenet),
        "R-FCN, training": protofit.load(rfcn),
    }

    def row(title: str, cell) -> None:
        print(f"| {title} | {' | '.join(map(cell, models.values()))} |")

    def both(model: protofit.Model, saving: str) -> str:
        return f"{need(model)} → {need(model, saving)}"

    def folded(model: protofit.Model, **more: object) -> str:
        return need(model, fold=True, freeze_norm=model.mode == "train", **more)

    print(f"| MiB | {' | '.join(models)} |\n|---{'|--:' * len(models)}|")
    row("no saving", need)
    row("`prefetch` 1", lambda model: need(model, "prefetch"))
    row("`engine: CAFFE` added", lambda model: need(model, "engine"))
    row("`engine: CAFFE` removed", lambda model: both(off_cudnn(model), "cudnn"))
    row("ReLU in place", lambda model: both(with_own_blobs(model), "relu"))
    row("`--freeze-norm`", lambda model: need(model, freeze_norm=True))
    row("`--fold` (training: with `--freeze-norm`)", folded)
    row("`--freeze-to` the middle", lambda model: need(model, freeze_to=middle(model)))
    row("all three options", lambda model: folded(model, freeze_to=middle(model)))


def folding_memory(folder: Path) -> None:
    """The worst case: the whole file is one layer, and that layer is folded."""
    inputs, outputs = 125_000, 1000
    (folder / "net.prototxt").write_text(
        f'input: "data" input_shape {{ dim: 1 dim: {inputs} }}\n'
        'layer { name: "dense" type: "InnerProduct" bottom: "data" top: "dense" '
        f"inner_product_param {{ num_output: {outputs} bias_term: false }} }}\n"
        'layer { name: "norm" type: "BatchNorm" bottom: "dense" top: "dense" }\n'
    )
    net = message_class("NetParameter")()
    dense = net.layer.add(name="dense").blobs.add(shape={"dim": [outputs, inputs]})
    row = message_class("BlobProto")(data=[0.5] * inputs).SerializeToString()
    for _ in range(outputs):
        dense.MergeFromString(row)
    sizes = (outputs, outputs, 1)
    net.layer.add(name="norm", blobs=[{"shape": {"dim": [n]}, "data": [2] * n} for n in sizes])
    size = (folder / "old.caffemodel").write_bytes(net.SerializeToString())
    del net, dense
    paths = [folder / name for name in ("net.prototxt", "old.caffemodel", "folded")]
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", FOLD, *paths]))
    print(f"\nFolding {size / 1e6:.0f} MB took {peak / 1e6:,.0f} MB, {peak / size:.1f} times that.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("resnet", "mobilenet", "rfcn"):
        parser.add_argument(name, type=Path)
    table(**vars(parser.parse_args()))
    with tempfile.TemporaryDirectory() as folder:
        folding_memory(Path(folder))


if __name__ == "__main__":
    main()
