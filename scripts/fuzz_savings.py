#!/usr/bin/env python3
"""Makes every saving in random nets, and compares them with the originals in real Caffe.

    scripts/fuzz_savings.py PYTHON_WITH_PYCAFFE [--models 1000] [--first-seed 0]

The outputs must agree in inference, and after ten steps of fine-tuning: in the test net, and in
the deploy net with the snapshot. So must the movement of the weights. For the options that freeze,
the original is frozen by this script. A CPU has no cuDNN, so of the engine edits it shows only that
the net loads and is the same.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

import protofit
from protofit.edit import Editor
from protofit.memory import build_nets
from protofit.model.schema import message_class

MODELS_A_START = 100
SIDE, BATCH = 5, 4
FILLER = 'weight_filler { type: "xavier" }'


@dataclass
class Layer:
    """`rates` has the `lr_mult` of each blob, and `shares` the start of their names."""

    name: str
    type: str
    bottoms: list
    top: str
    settings: str = ""
    rates: list = field(default_factory=list)
    shares: str = ""
    phase: str = ""
    frozen_statistics: object = None  # True, False, or None where it is not written.

    def text(self, deploy):
        fields = [f'name: "{self.name}"', f'type: "{self.type}"']
        fields += [*(f'bottom: "{each}"' for each in self.bottoms), f'top: "{self.top}"']
        if self.phase and not deploy:
            fields.append(f"include {{ phase: {self.phase} }}")
        for index, rate in enumerate(self.rates if self.shares or not deploy else ()):
            name = f'name: "{self.shares}{index}" ' if self.shares else ""
            fields.append(f"param {{ {name}lr_mult: {rate} }}")
        settings = self.settings
        if self.type == "BatchNorm":
            if self.frozen_statistics is not None:
                settings += f" use_global_stats: {str(self.frozen_statistics).lower()}"
            settings = settings and f"batch_norm_param {{ {settings} }}"
        between = " " if len(self.name) % 2 else "\n  "
        return between.join(["layer {", *fields, settings, "}\n"])


class RandomNet:
    """`top` is the blob that the next layer reads. Until one has, a layer may work in place."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layers, self.earlier = [], []
        self.top, self.channels, self.is_read = "data", 3, False
        self.learning = self.random.choice([0.1, 0.5, 0.9])
        for _ in range(self.random.randint(1, 4)):
            self.random.choice([self.stage, self.stage, self.stage, self.twins, self.others])()
        if self.chance(0.6):
            self.dense()
            self.norm()
            self.activation()
        self.add("InnerProduct", f"inner_product_param {{ num_output: 3 {FILLER} }}", top="score")

    def chance(self, share):
        return self.random.random() < share

    def rates(self, count):
        learns = self.chance(self.learning)
        return [int(learns) if self.chance(0.9) else int(not learns) for _ in range(count)]

    def add(self, type, settings="", in_place=0, top=None, beside=(), **more):
        name = f"{type.lower()}{len(self.layers)}"
        top = top or (self.top if not self.is_read and self.chance(in_place) else name)
        self.layers.append(Layer(name, type, [self.top, *beside], top, settings, **more))
        self.top, self.is_read = top, False

    def stage(self):
        if self.chance(0.85):
            self.convolution()
        if self.chance(0.15):
            self.side_output()
        self.norm()
        self.activation()
        self.random.choice([self.others, self.others, self.norm, lambda: None])()
        self.join()

    def convolution(self):
        group = self.random.choice([it for it in (1, 1, 2, 3, 4) if self.channels % it == 0])
        self.channels, kernel = group * self.random.randint(1, 4), self.random.choice([1, 3])
        bias = self.chance(0.5)
        settings = (
            f"num_output: {self.channels} group: {group} kernel_size: {kernel} pad: {kernel // 2} "
            + ("" if bias else "bias_term: false ")
            + self.random.choice(["", "", "engine: CAFFE "])
        )
        kind = self.random.choice(["Convolution", "Convolution", "Deconvolution"])
        self.add(kind, f"convolution_param {{ {settings}{FILLER} }}", rates=self.rates(1 + bias))

    def dense(self):
        bias, transposed = self.random.choices(["true", "false"], k=2)
        settings = f"num_output: {self.random.randint(2, 6)} bias_term: {bias} {FILLER}"
        settings = f"inner_product_param {{ {settings} transpose: {transposed} }}"
        self.add("InnerProduct", settings, rates=self.rates(1 + (bias == "true")))

    def norm(self):
        if self.chance(0.9):
            eps = self.random.choice(["", "", "eps: 0.1"])
            frozen = self.random.choice([True, True, True, None, False])
            rates = self.random.choice([[], [0, 0, 0]])
            self.add("BatchNorm", eps, 0.6, rates=rates, frozen_statistics=frozen)
            if self.chance(0.2):
                self.layers[-1].phase = "TRAIN"
                self.layers.append(replace(self.layers[-1], phase="TEST", frozen_statistics=True))
            if self.chance(0.1):
                self.side_output()
        for _ in range(self.random.choice([0, 1, 1, 1, 1, 2])):
            bias = self.chance(0.7)
            settings = "scale_param { bias_term: true }" if bias else ""
            self.add("Scale", settings, 0.6, rates=self.rates(1 + bias))

    def activation(self):
        kind = self.random.choice(["ReLU"] * 5 + ["Sigmoid", "TanH", "PReLU"])
        settings = ""
        if kind == "ReLU":
            slopes = [f"relu_param {{ negative_slope: {it} }}" for it in (0.1, -0.5)]
            settings = self.random.choice(
                [*slopes, *slopes[:1] * 4, "loss_weight: 0.01", *[""] * 7]
            )
        self.add(kind, settings, 0.25)
        self.is_read = "loss_weight" in settings
        if self.chance(0.15):
            self.add("Scale", in_place=1, rates=self.rates(1))
        if self.chance(0.2):
            self.add("Dropout", "dropout_param { dropout_ratio: 0.2 }", 0.7)

    def others(self):
        kind, settings, in_place = self.random.choice(
            [
                ("Pooling", "pooling_param { pool: AVE kernel_size: 3 pad: 1 }", 0),
                ("LRN", "lrn_param { local_size: 3 engine: CAFFE }", 0),
                ("Reshape", "reshape_param { shape { dim: 0 dim: 0 dim: 0 dim: 0 } }", 0),
                ("Power", "power_param { shift: -0.3 }", 0),
                ("TanH", "", 0.5),
                ("Softmax", "", 0),
                ("Bias", "", 0.5),
                ("Concat", "", 0),
            ]
        )
        self.add(kind, settings, in_place)
        self.random.choice([self.norm, self.activation, self.activation])()

    def side_output(self):
        top, phase = self.top, self.random.choice(["", "TEST"])
        self.add("Reduction", "reduction_param { operation: SUMSQ axis: 1 }", phase=phase)
        self.top, self.is_read = top, True

    def join(self):
        alike = [name for name, channels in self.earlier if channels == self.channels]
        if alike and self.chance(0.7):
            how = self.random.choice(["SUM", "SUM", "MAX", "PROD stable_prod_grad: false"])
            if not how.startswith("PROD") or self.layers[-1].type == "Sigmoid":  # It divides.
                self.add("Eltwise", f"eltwise_param {{ operation: {how} }}", beside=alike[-1:])
                self.activation()
        self.earlier.append((self.top, self.channels))
        self.is_read = True

    def twins(self):
        """Two branches that share their filters, and perhaps more."""
        start, source = len(self.layers), self.top
        self.convolution()
        self.norm()
        shares_all, twins = self.chance(0.6), []
        for layer in self.layers[start:]:
            if layer.type.endswith("onvolution") or (shares_all and layer.type != "Reduction"):
                layer.shares, layer.rates = f"{layer.name}_", layer.rates or [0, 0, 0]
            bottoms = [it if it == source else f"{it}_p" for it in layer.bottoms]
            twins.append(
                replace(layer, name=f"{layer.name}_p", bottoms=bottoms, top=f"{layer.top}_p")
            )
        self.layers += twins
        self.add("Eltwise", "eltwise_param { coeff: 1 coeff: 0.5 }", beside=[f"{self.top}_p"])
        self.activation()


def write_model(folder, layers, images):
    folder.mkdir(parents=True)
    data = (
        'layer { name: "data" type: "ImageData" top: "data" top: "label" transform_param '
        f'{{ scale: 0.01 mean_value: 128 }} image_data_param {{ source: "{images}" '
        f"batch_size: {BATCH} }} }}\n"
    )
    loss = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "l" }'
    body = "".join(layer.text(deploy=False) for layer in layers)
    (folder / "net.prototxt").write_text(data + body + loss)
    (folder / "deploy.prototxt").write_text(
        f'input: "data" input_shape {{ dim: {BATCH} dim: 3 dim: {SIDE} dim: {SIDE} }}\n'
        + "".join(layer.text(deploy=True) for layer in layers if layer.phase != "TRAIN")
    )
    (folder / "solver.prototxt").write_text(
        f'net: "{folder}/net.prototxt" test_iter: 1 test_interval: 100 test_initialization: false\n'
        'base_lr: 0.003 momentum: 0.9 weight_decay: 0.01 lr_policy: "fixed" max_iter: 10\n'
        "clip_gradients: 5 random_seed: 1 solver_mode: CPU\n"
    )


def write_weights(path, solver, seed):
    """Half the time as from a net with one branch, whose twins then load only what they share."""
    numbers, net = np.random.RandomState(seed), message_class("NetParameter")()
    for rule in build_nets(protofit.load(solver))[0].rules:
        layer = rule.layer
        if seed % 2 and layer.name.endswith("_p") and layer.specs and layer.specs[0].name:
            continue
        values = [numbers.normal(0, 0.5, blob.shape) for blob in rule.weights]
        if layer.type == "BatchNorm":
            count = numbers.choice([1, 37.5, 999, 0 if layer.find("batch_norm_param.eps") else 1])
            values = [values[0] * max(count, 1), (0.3 + abs(values[1])) * count, np.array([count])]
        elif rule.filler_block:
            values[0] *= 3 / (values[0].size / rule.top[0].shape[1]) ** 0.5
        blobs = [{"shape": {"dim": it.shape}, "data": it.ravel().tolist()} for it in values]
        net.layer.add(name=layer.name, blobs=blobs)
    path.write_bytes(net.SerializeToString())


def frozen(layers, freeze_norm=False, freeze_to=None):
    """What these options should make of the layers."""
    names = [layer.name for layer in layers]
    trunk = names[: names.index(freeze_to) + 1] if freeze_to else []
    for layer in layers:
        if layer.type == "BatchNorm":
            if freeze_norm or layer.name in trunk:
                layer = replace(layer, frozen_statistics=True)
        elif layer.name in trunk:
            count = len(layer.rates) or int(layer.type in ("PReLU", "Bias"))
            layer = replace(layer, rates=[0] * count)
        yield layer


def prepare(seed, folder, images):
    """Writes the model before and after its savings. Returns what to compare, and their names."""
    net = RandomNet(seed)
    trains, asked = net.chance(0.7), {}
    if trains and net.chance(0.5) and any(it.type == "BatchNorm" for it in net.layers):
        asked["freeze_norm"] = True
    unshared = net.layers[: next((n for n, it in enumerate(net.layers) if it.shares), -1)]
    if trains and net.chance(0.2) and (ends := [it.name for it in unshared if not it.phase]):
        asked["freeze_to"] = net.random.choice(ends)
    write_model(folder / "given", net.layers, images)
    write_model(folder / "old", list(frozen(net.layers, **asked)), images)
    weights, given = folder / "weights.caffemodel", folder / "given"
    write_weights(weights, given / "solver.prototxt", seed)
    if trains:
        model = protofit.load(given / "solver.prototxt", deploy=given / "deploy.prototxt")
    else:
        model = protofit.load(given / "deploy.prototxt")
    try:
        plan = protofit.set(model, weights=weights, fold=True, **asked)
        asked["fold"] = True
    except protofit.EditError as error:
        if "nothing to fold" not in str(error):
            raise
        plan = protofit.set(model, weights=weights, batch_size=BATCH, **asked)
    editor = Editor(plan.model)
    free = (
        it for it in editor.savings.values() if it.name in ("relu", "engine", "cudnn", "prefetch")
    )
    steps = tuple(step for saving in free for step in saving.steps() if net.chance(0.9))
    edited = plan.model.edited(editor.edits(replace(editor.current, savings=steps)))
    written = replace(plan, model=edited).write(folder / "new")
    sides = [[str(folder / "old"), str(weights)], [str(folder / "new"), str(written.model.weights)]]
    return {"seed": seed, "trains": trains, "sides": sides}, {*asked, *(it.saving for it in steps)}


def write_images(folder):
    numbers = np.random.RandomState(0)
    for index in range(12):
        pixels = numbers.randint(0, 256, (SIDE, SIDE, 3), dtype="uint8")
        Image.fromarray(pixels).save(folder / f"{index}.png")
    (folder / "images.txt").write_text("".join(f"{folder}/{n}.png {n % 3}\n" for n in range(12)))
    return folder / "images.txt"


def compare(python, seeds, folder):
    """For each model whose original is stable: its seed, its savings, and what differs."""
    images = write_images(folder)
    made = [prepare(seed, folder / str(seed), images) for seed in seeds]
    run = subprocess.run(
        [python, Path(__file__).with_name("fuzz_savings_worker.py")],
        input=json.dumps([job for job, _ in made]),
        capture_output=True,
        text=True,
        env={**os.environ, "GLOG_minloglevel": "2", "OPENBLAS_NUM_THREADS": "1"},
    )
    answers = [json.loads(line) for line in run.stdout.splitlines()]
    if run.returncode:
        answers.append(f"Caffe stopped: {run.stderr[-1000:]}")
    return [
        (job["seed"], savings, fault)
        for (job, savings), fault in zip(made, answers)
        if fault != "unstable"
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    passed, made, seed = 0, Counter(), arguments.first_seed
    while passed < arguments.models:
        seeds = range(seed, seed + min(MODELS_A_START, arguments.models - passed))
        with tempfile.TemporaryDirectory() as folder:
            results = compare(arguments.python, seeds, Path(folder))
        if faults := [f"seed {seed}: {fault}" for seed, _, fault in results if fault]:
            sys.exit("\n".join(faults))
        made.update(name for _, savings, _ in results for name in savings)
        passed, seed = passed + len(results), seeds.stop
    print(
        f"{passed} models passed, of {seed - arguments.first_seed} made. Of them had:", dict(made)
    )


if __name__ == "__main__":
    main()
