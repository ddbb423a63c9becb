"""Random small models for fuzz_training.py. Their shapes are worked out here, not by protofit."""

from __future__ import annotations

import random
import zlib
from math import prod
from pathlib import Path
from typing import Callable, NamedTuple, Sequence, Tuple

import h5py
import lmdb
import numpy as np

Shape = Tuple[int, ...]

CLASSES = 3
STORED = 53  # Samples in each source. No batch divides it, so the batches keep changing.
MOST_VALUES = 4000
MEAN_FILE = 'mean_file: "mean.binaryproto"'
LEARNERS = ("InnerProduct", "Convolution", "Scale", "Bias", "PReLU")
NEVER_IN_PLACE = ("AbsVal", "Flatten", "Reshape", "Split")  # Caffe refuses these.
SOLVERS = [
    "momentum: 0.9",
    "weight_decay: 0.01",
    "clip_gradients: 0.2",
    'type: "Nesterov" momentum: 0.9',
    'type: "Adam" momentum: 0.9 delta: 0.1',
    'type: "AdaDelta" momentum: 0.9 delta: 0.01',
    'type: "AdaGrad" delta: 0.1',
    'type: "RMSProp" delta: 0.1',
]
NEURONS = {
    **dict.fromkeys(["ReLU", "Sigmoid", "TanH", "ELU", "BNLL", "AbsVal"], ""),
    "Dropout": "dropout_param { dropout_ratio: 0 }",
    "Exp": "exp_param { scale: 0.1 }",
    "Log": "log_param { scale: 0.1 shift: 9 }",
    "Power": "power_param { scale: 0.5 shift: 0.3 }",
}


class Blob(NamedTuple):
    name: str
    shape: Shape
    is_label: bool = False


class Phase(NamedTuple):
    """One net of the file. The solver runs it if it has `passes`."""

    name: str
    stage: str
    batch: int
    passes: int
    level: int | None = None  # Only where the training net has a twin at another level.

    @property
    def rule(self) -> str:
        stage = f'stage: "{self.stage}"' if self.stage else 'not_stage: "b"'
        level = {None: "", 0: "max_level: 0", 1: "min_level: 1"}[self.level]
        return f"include {{ phase: {self.name} {stage if self.name == 'TEST' else level} }}"


class Model(NamedTuple):
    solver: str
    net: str
    phases: Sequence[Phase]
    has_levels: bool
    resizes_in_place: bool  # Caffe then writes past its buffers, and may crash at any batch.


class DoesNotApplyError(Exception):
    """The step has no blob to work on."""


def need(condition: object) -> None:
    if not condition:
        raise DoesNotApplyError


def dims(shape: Sequence[int]) -> str:
    return "shape { " + " ".join(f"dim: {dim}" for dim in shape) + " }"


def with_axis(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def stored(tops: Sequence[Blob]) -> str:
    """The list of an HDF5 file with these tops. Its name decides its values."""
    name = "-".join(f"{top.name}{top.is_label:d}{list(top.shape[1:])}" for top in tops)
    if not Path(f"{name}.txt").exists():
        chance = np.random.RandomState(zlib.crc32(name.encode()))
        path = f"{zlib.crc32(name.encode()):x}{len(name)}.h5"
        with h5py.File(path, "w") as file:
            for top in tops:
                shape = (STORED, *top.shape[1:])
                values = chance.randint(0, CLASSES, shape) if top.is_label else chance.randn(*shape)
                file[top.name] = values.astype("f")
        Path(f"{name}.txt").write_text(f"{path}\n")
    return f"{name}.txt"


def store_images() -> None:
    """The same 3×4×4 images as files, windows and a database. One list starts with a larger one."""
    chance = np.random.RandomState(0)
    with lmdb.open("images", 1 << 20) as database, database.begin(write=True) as records:
        for index in range(STORED):
            pixels, label = chance.bytes(48), chance.randint(CLASSES)
            Path(f"{index}.ppm").write_bytes(b"P6 4 4 255\n" + pixels)
            with Path("images.txt").open("a") as listing:
                print(f"{index}.ppm {label}", file=listing)
            with Path("windows.txt").open("a") as windows:
                boxes = f"{1 + label % 2} 1 0 0 3 3\n0 0 0 0 2 2"
                print(f"# {index}\n{index}.ppm\n3 4 4 2\n{boxes}", file=windows)
            datum = bytes([8, 3, 16, 4, 24, 4, 34, 48]) + pixels + bytes([40, label])
            records.put(b"%02d" % index, datum)
    Path("large.ppm").write_bytes(b"P6 6 6 255\n" + chance.bytes(108))
    Path("mixed.txt").write_text("large.ppm 0\n" + Path("images.txt").read_text())
    mean = np.full(48, 128, "<f4").tobytes()
    Path("mean.binaryproto").write_bytes(bytes([8, 1, 16, 3, 24, 4, 32, 4, 42, 192, 1]) + mean)


class Net:
    """Grows step by step. The nets of one model take the same steps, each at its own batch."""

    def __init__(self, phase: Phase, oddness: float) -> None:
        self.batch, self.trains, self.oddness = phase.batch, phase.name == "TRAIN", oddness
        self.blobs: list[Blob] = []
        self.read: set[str] = set()
        self.lines: list[str] = []
        self.step = 0
        self.resizes_in_place = False
        self.chance = random.Random()

    def take(self, step: Callable[[Net], object], seed: str) -> list[str]:
        """The step's layers, without their closing braces."""
        self.chance, self.lines, self.step = random.Random(seed), [], self.step + 1
        before = list(self.blobs), set(self.read)
        try:
            step(self)
        except DoesNotApplyError:
            self.blobs, self.read = before
            return []
        return self.lines

    # Tools for the steps.

    def odd(self) -> bool:
        return self.chance.random() < self.oddness

    def pick(self, least_rank: int = 0, most_rank: int = 5, label: bool | None = False) -> Blob:
        fitting = [
            blob
            for blob in self.blobs
            if least_rank <= len(blob.shape) <= most_rank and label in (None, blob.is_label)
        ]
        need(fitting)
        return fitting[-1] if self.chance.random() < 0.6 else self.chance.choice(fitting)

    def axis(self, blob: Blob) -> tuple[int, int]:
        """An axis, and a way to write it."""
        rank = len(blob.shape)
        axis = self.chance.randrange(rank) if self.odd() else 1
        need(axis < rank)
        return axis, axis - rank * (self.chance.random() < 0.2)

    def add(
        self,
        kind: str,
        bottoms: Sequence[Blob],
        shapes: Sequence[Shape],
        settings: str = "",
        *,
        label: bool = False,
        often_in_place: bool = False,
        is_read: bool = True,
    ) -> list[Blob]:
        need(all(0 < prod(shape) <= MOST_VALUES and len(shape) <= 5 for shape in shapes))
        name = f"s{self.step}_{len(self.lines)}"
        tops = [Blob(name + "'" * place, shape, label) for place, shape in enumerate(shapes)]
        share = 0.5 if often_in_place else 0 if kind in NEVER_IN_PLACE else self.oddness / 3
        for place, (bottom, top) in enumerate(zip(bottoms, tops)):
            is_free = bottom.name not in self.read and bottoms.count(bottom) == 1
            if self.chance.random() < share and is_free and bottom in self.blobs:
                tops[place] = top._replace(name=bottom.name)
                self.blobs.remove(bottom)
                self.resizes_in_place |= top.shape != bottom.shape
        self.read.update({blob.name for blob in bottoms} - {blob.name for blob in tops})
        self.blobs += tops * is_read
        weighs = is_read and bottoms and not label and "loss_weight" not in settings
        if weighs and len(tops) == 1 and self.odd() and self.chance.random() < 0.3:
            settings += " loss_weight: 0.02"
            self.read.add(tops[0].name)
        if bottoms and tops and self.odd() and self.chance.random() < 0.1:
            settings += " propagate_down: false" * len(bottoms)
        if kind in LEARNERS and len(bottoms) == 1 and self.odd() and "param { name" not in settings:
            settings += " param { lr_mult: 0 }"
        links = [f'bottom: "{blob.name}"' for blob in bottoms]
        links += (f'top: "{blob.name}"' for blob in tops)
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {" ".join(links)} {settings}')
        return tops

    def constant(self, shape: Shape, value: float = 1, label: bool = False) -> Blob:
        if self.chance.random() < 0.2 and value != 1 and not label:
            return self.add("Input", [], [shape], f"input_param {{ {dims(shape)} }}")[0]
        settings = f"dummy_data_param {{ {dims(shape)} data_filler {{ value: {value} }} }}"
        return self.add("DummyData", [], [shape], settings, label=label)[0]

    def source(self, shape: Shape, label: bool = False) -> Blob:
        need(shape and prod(shape) <= MOST_VALUES)
        (top,) = self.add("HDF5Data", [], [shape], label=label)
        self.lines[-1] += f'hdf5_data_param {{ source: "{stored([top])}" batch_size: {shape[0]} }}'
        return top

    def like(self, shape: Shape, label: bool = False, besides: Blob | None = None) -> Blob:
        """A blob of this shape: an old one, a further source, or a constant."""
        old = [blob for blob in self.blobs if blob[1:] == (shape, label) and blob != besides]
        if old and self.chance.random() < 0.8:
            return self.chance.choice(old)
        if self.chance.random() < 0.6:
            return self.source(shape, label)
        return self.constant(shape, 2 if label else 0.5, label)

    def loss_weight(self) -> str:
        return self.chance.choice(["", "", "loss_weight: 0.5", "loss_weight: 0" * self.odd()])

    # The steps.

    def data(self) -> None:
        rare = ["WindowData", "MemoryData"] * self.odd()
        kind = self.chance.choice(["HDF5Data", "Data", "ImageData"] * 2 + rare)
        batch, mean = self.batch, self.chance.choice(["mean_value: 128", MEAN_FILE])
        crop, listing = self.chance.choice(
            [
                ("", '"images.txt"'),
                ("", '"mixed.txt" new_height: 4 new_width: 4'),
                ("crop_size: 4", '"images.txt"' if mean == MEAN_FILE else '"mixed.txt"'),
            ]
        )
        self.blobs += Blob("data", (batch, 3, 4, 4)), Blob("label", (batch,), True)
        source = {
            "HDF5Data": f'hdf5_data_param {{ source: "{stored(self.blobs)}"',
            "Data": 'data_param { source: "images" backend: LMDB',
            "ImageData": f"image_data_param {{ source: {listing}",
            "WindowData": 'window_data_param { source: "windows.txt" fg_fraction: 0.5',
            "MemoryData": "memory_data_param { channels: 3 height: 4 width: 4",
        }[kind]
        crop = "crop_size: 4" if kind == "WindowData" else crop
        is_transformed = kind not in ("HDF5Data", "MemoryData")
        scale = f"transform_param {{ scale: 0.01 {mean} {crop} }}" * is_transformed
        start = f'layer {{ name: "data" type: "{kind}" top: "data" top: "label"'
        self.lines.append(f"{start} {scale} {source} batch_size: {batch} }}")

    def second_source(self) -> None:
        batch = self.chance.choice([self.batch, self.batch // 2, self.batch * 2])
        self.source((batch, 3, 4, 4))

    def neuron(self) -> None:
        blob, (kind, settings) = self.pick(), self.chance.choice(list(NEURONS.items()))
        self.add(kind, [blob], [blob.shape], settings, often_in_place=kind != "AbsVal")

    def dense(self, outputs: int = 0) -> Blob:
        blob, outputs = self.pick(1), outputs or self.chance.choice([2, CLASSES, 4, 8])
        axis, written = self.axis(blob)
        name = f"w{prod(blob.shape[axis:])}_{outputs}"
        shared = f'param {{ name: "{name}" }}' * (self.chance.random() < 0.4)
        settings = f"inner_product_param {{ num_output: {outputs} axis: {written} }}"
        shape = (*blob.shape[:axis], outputs)
        return self.add("InnerProduct", [blob], [shape], f"{shared} {settings}")[0]

    def window(self) -> None:
        blob, kind = (
            self.pick(3),
            self.chance.choice(["Convolution"] * 2 + ["Deconvolution", "Im2col"]),
        )
        axis, written = self.axis(blob)
        sides, channels = blob.shape[axis + 1 :], blob.shape[axis]
        need(len(sides) == 2 and min(sides) > 1)
        channels = channels * 4 if kind == "Im2col" else CLASSES
        sides = tuple(side + (1 if kind == "Deconvolution" else -1) for side in sides)
        settings = f"num_output: {CLASSES} kernel_size: 2 axis: {written}"
        shape = (*blob.shape[:axis], channels, *sides)
        self.add(kind, [blob], [shape], f"convolution_param {{ {settings} }}")

    def over_maps(self) -> None:
        blob = self.pick(4, 4)
        rows, channels, height, width = blob.shape
        need(min(height, width) > 1)
        whole = f"pooling_param {{ pool: AVE kernel_h: {height} kernel_w: {width} }}"
        halves = (rows, channels, -(-height // 2), -(-width // 2))
        kind, shape, settings = self.chance.choice(
            [
                ("Pooling", (rows, channels, 1, 1), "pooling_param { global_pooling: true }"),
                ("Pooling", (rows, channels, 1, 1), whole),
                ("Pooling", halves, "pooling_param { kernel_size: 2 stride: 2 }"),
                ("SPP", (rows, channels * 5), "spp_param { pyramid_height: 2 }"),
                ("SPP", (rows, channels, 1, 1), "spp_param { pyramid_height: 1 pool: AVE }"),
                ("LRN", blob.shape, "lrn_param { local_size: 3 }"),
                ("LRN", blob.shape, "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
                ("MVN", blob.shape, "mvn_param { eps: 1 normalize_variance: false }"),
            ]
        )
        self.add(kind, [blob], [shape], settings)

    def normalise(self) -> None:
        blob, kind = self.pick(2), self.chance.choice(["BatchNorm", "Softmax", "PReLU"])
        frozen = (
            self.chance.choice(
                ["", "use_global_stats: false", f"use_global_stats: {self.trains:d}"]
            )
            if self.odd()
            else "use_global_stats: true"
        )
        settings = {
            "BatchNorm": f"batch_norm_param {{ eps: 1 {frozen} }}",
            "Softmax": f"softmax_param {{ axis: {self.axis(blob)[1]} }}",
            "PReLU": f"prelu_param {{ channel_shared: {self.odd():d} }}",
        }[kind]
        self.add(kind, [blob], [blob.shape], settings, often_in_place=True)

    def broadcast(self) -> None:
        blob, kind = self.pick(1), self.chance.choice(["Scale", "Bias"])
        axis, written = self.axis(blob)
        spans = self.chance.randint(0, len(blob.shape) - axis) if self.odd() else 1
        settings, bottoms, way = f"axis: {written} num_axes: {spans}", [blob], self.chance.random()
        operand = blob.shape[axis : axis + spans]
        if way < 0.2:
            settings, bottoms = "axis: 0", [blob, self.like(blob.shape[:2], besides=blob)]
        elif way < 0.4:
            bottoms.append(
                self.like(operand, besides=blob) if self.odd() else self.constant(operand, 0.5)
            )
        elif way < 0.6 and self.odd():
            bottoms += self.add(
                "Parameter", [], [operand], f"parameter_param {{ {dims(operand)} }}"
            )
        elif kind == "Scale":
            settings += f" bias_term: {way < 0.8:d}"
        settings = f"{kind.lower()}_param {{ {settings} }}"
        self.add(kind, bottoms, [blob.shape], settings, often_in_place=True)

    def eltwise(self) -> None:
        blob, operation = self.pick(), self.chance.choice(["SUM", "PROD", "MAX"])
        bottoms = [blob, self.like(blob.shape, besides=blob)]
        settings = f"eltwise_param {{ operation: {operation} }}"
        self.add("Eltwise", bottoms, [blob.shape], settings)

    def reshape(self) -> None:
        blob = self.pick(1, label=None if self.odd() else False)
        first = self.chance.randrange(len(blob.shape)) if self.odd() else 0
        last = self.chance.randint(first + 1, len(blob.shape))
        rest, new = prod(blob.shape[first:last]), []
        if not self.odd():
            new, rest = [blob.shape[first]], rest // blob.shape[first]
        for _ in range(self.chance.randint(0, 2)):
            new.append(self.chance.choice(divisors(rest)[:4]))
            rest //= new[-1]
        new.insert(self.chance.choice([0, len(new)]) if self.odd() else len(new), rest)
        written = [
            0 if blob.shape[axis : axis + 1] == (dim,) and self.chance.random() < 0.4 else dim
            for axis, dim in enumerate(new, first)
        ]
        if self.chance.random() < 0.5:
            written[self.chance.randrange(len(written))] = -1
        settings = f"reshape_param {{ {dims(written)} axis: {first} num_axes: {last - first} }}"
        shape = (*blob.shape[:first], *new, *blob.shape[last:])
        self.add("Reshape", [blob], [shape], settings, label=blob.is_label)

    def flatten(self) -> None:
        blob = self.pick(1)
        first, written = self.axis(blob)
        last = self.chance.randint(first + 1, len(blob.shape))
        shape = (*blob.shape[:first], prod(blob.shape[first:last]), *blob.shape[last:])
        settings = f"flatten_param {{ axis: {written} end_axis: {last - 1} }}"
        self.add("Flatten", [blob], [shape], settings)

    def concat(self) -> None:
        blob = self.pick(1)
        axis, written = self.axis(blob) if self.chance.random() < 0.7 else (0, 0)
        bottoms = [blob, self.like(blob.shape)][: 1 if self.chance.random() < 0.1 else 2]
        shape = with_axis(blob.shape, axis, blob.shape[axis] * len(bottoms))
        self.add("Concat", bottoms, [shape], f"concat_param {{ axis: {written} }}")
        if axis == 0:
            labels = [self.like(blob.shape[:1], label=True) for _ in bottoms]
            self.add("Concat", labels, [shape[:1]], "concat_param { axis: 0 }", label=True)

    def slice(self) -> None:
        blob = self.pick(1)
        axis, written = self.axis(blob) if blob.shape[0] <= self.batch else (0, 0)
        length = blob.shape[axis]
        need(length > 1)
        point = self.chance.randrange(1, length) if self.odd() else length // 2
        is_written = 2 * point != length or self.chance.random() < 0.5
        settings = f"slice_param {{ axis: {written} {f'slice_point: {point}' * is_written} }}"
        shapes = [with_axis(blob.shape, axis, each) for each in (point, length - point)]
        self.add("Slice", [blob], shapes, settings)

    def tile(self) -> None:
        blob = self.pick(1, label=None if self.odd() else False)
        axis, written = self.axis(blob)
        shape = with_axis(blob.shape, axis, 2 * blob.shape[axis])
        settings = f"tile_param {{ axis: {written} tiles: 2 }}"
        self.add("Tile", [blob], [shape], settings, label=blob.is_label)

    def crop(self) -> None:
        blob = self.pick(1)
        axis, written = self.axis(blob)
        cut = [self.chance.choice([dim, -(-dim // 2)]) for dim in blob.shape[axis:]]
        shape = (*blob.shape[:axis], *cut)
        offsets = (self.chance.choice([0, old - new]) for old, new in zip(blob.shape[axis:], cut))
        settings = f"crop_param {{ axis: {written} offset: {list(offsets)} }}"
        self.add("Crop", [blob, self.like(shape, besides=blob)], [shape], settings)

    def reduce(self) -> None:
        blob, operation = self.pick(1), self.chance.choice(["SUM", "MEAN", "ASUM", "SUMSQ"])
        axis, written = self.axis(blob) if self.chance.random() < 0.5 else (0, 0)
        weight = "loss_weight: 0.1" * (self.chance.random() < 0.5)
        settings = f"reduction_param {{ operation: {operation} axis: {written} coeff: 0.2 }}"
        shapes = [blob.shape[:axis]]
        self.add(
            "Reduction", [blob], shapes, f"{settings} {weight}", is_read=bool(axis) or self.odd()
        )

    def route(self) -> None:
        blob, kind = self.pick(1), self.chance.choice(["Split", "Embed", "BatchReindex", "Filter"])
        if kind == "Split":
            self.add(kind, [blob], [blob.shape] * 2)
        elif kind == "Embed":
            words = self.pick(1, label=True)
            settings = f"embed_param {{ num_output: 3 input_dim: {CLASSES} }}"
            self.add(kind, [words], [(*words.shape, 3)], settings)
        else:
            need(self.odd())
            picks = self.constant(blob.shape[:1], int(kind == "Filter"), label=True)
            self.add(kind, [blob, picks], [blob.shape])

    def recur(self) -> None:
        need(self.odd())
        blob, kind = self.pick(3), self.chance.choice(["LSTM", "RNN", "LSTMUnit"])
        if kind == "LSTMUnit":
            shape = (1, blob.shape[0], prod(blob.shape[1:]))
            cell = self.add("Reshape", [blob], [shape], f"reshape_param {{ {dims(shape)} }}")
            four = "tile_param { axis: 2 tiles: 4 }"
            gates = self.add("Tile", cell, [(*shape[:2], 4 * shape[2])], four)
            self.add(kind, [*cell, *gates, self.constant(shape[:2], label=True)], [shape] * 2)
            return
        bottoms = [blob, self.constant(blob.shape[:2], label=True)]
        settings = "recurrent_param { num_output: 2 }"
        self.add(kind, bottoms, [(*blob.shape[:2], 2)], settings)

    def streams(self) -> None:
        """The samples as the streams of two time steps. The last step's output goes on."""
        blob, kind = self.pick(2), self.chance.choice(["LSTM", "RNN"])
        rows, width = blob.shape[0], prod(blob.shape[1:])
        shape = (1, rows, width)
        step = self.add(
            "Reshape", [blob], [shape], f"reshape_param {{ {dims(shape)} }}", is_read=False
        )
        steps = self.add(
            "Tile", step, [(2, rows, width)], "tile_param { axis: 0 tiles: 2 }", is_read=False
        )
        states = self.chance.choice([0, *[1 + (kind == "LSTM")] * 3])
        bottoms = [*steps, self.constant((2, rows), label=True)]
        bottoms += (self.constant((1, rows, 3), 0.5) for _ in range(states))
        settings = f"recurrent_param {{ num_output: 3 expose_hidden: {bool(states):d} }}"
        shapes = [(2, rows, 3), *[(1, rows, 3)] * states]
        output, *last = self.add(kind, bottoms, shapes, settings, is_read=False)
        first, second = self.add(
            "Slice", [output], [(1, rows, 3)] * 2, "slice_param { axis: 0 }", is_read=False
        )
        self.add("Silence", [first, *last], [])
        self.add("Reshape", [second], [(rows, 3)], f"reshape_param {{ {dims((-1, 3))} }}")

    def script(self) -> None:
        need(self.odd())
        blob = self.pick(1)
        self.add(
            "Python", [blob], [blob.shape], 'python_param { module: "__main__" layer: "Flip" }'
        )

    def decide(self) -> None:
        """These have no gradient, so only a figure without a weight reads them."""
        blob = self.pick(2)
        axis, written = self.axis(blob)
        kind, shape, settings = self.chance.choice(
            [
                (
                    "ArgMax",
                    with_axis(blob.shape, axis, 1),
                    f"argmax_param {{ axis: {written} out_max_val: true }}",
                ),
                ("Threshold", blob.shape, "threshold_param { threshold: 0.123 }"),
            ]
        )
        tops = self.add(kind, [blob], [shape], settings, is_read=False)
        self.add("Reduction", tops, [()], "reduction_param { operation: MEAN }", is_read=False)

    def classify(self) -> None:
        scores = self.pick(2)
        axis, written = self.axis(scores)
        if scores.shape[axis] < CLASSES or self.chance.random() < 0.6:
            scores = self.dense(CLASSES)
            axis = written = len(scores.shape) - 1
        need(axis)
        kind = self.chance.choice(
            ["SoftmaxWithLoss"] * 4 + ["InfogainLoss", "HingeLoss", "MultinomialLogisticLoss"]
        )
        labels = self.like(scores.shape[:axis] + scores.shape[axis + 1 :], label=True)
        bottoms, settings = [scores, labels], f"softmax_param {{ axis: {written} }}"
        if kind == "InfogainLoss":
            bottoms.append(self.constant((scores.shape[axis],) * 2))
            settings = f"infogain_loss_param {{ axis: {written} }}"
        elif kind == "MultinomialLogisticLoss":
            need(len(scores.shape) == 2)
            bottoms[:1] = self.add("Softmax", [scores], [scores.shape], is_read=False)
        settings += f" {self.loss_param()} {self.loss_weight()}"
        self.add(kind, bottoms, [()], settings, is_read=self.odd())
        if self.chance.random() < 0.4:
            shapes = [(), (scores.shape[axis],)][: 1 + self.odd()]
            settings = f"accuracy_param {{ axis: {written} {'ignore_label: 0' * self.odd()} }}"
            self.add("Accuracy", [scores, labels], shapes, settings, is_read=False)

    def loss_param(self) -> str:
        way = self.chance.choice(["VALID", "FULL", "BATCH_SIZE", "NONE"])
        written = self.chance.choice(
            [*[f"normalization: {way}"] * 3, "normalize: false", *[""] * 5]
        )
        return f"loss_param {{ {written} {'ignore_label: 0' * self.odd()} }}"

    def regress(self) -> None:
        blob = self.dense() if self.chance.random() < 0.5 else self.pick(1)
        kind = self.chance.choice(["EuclideanLoss", "SigmoidCrossEntropyLoss", "ContrastiveLoss"])
        bottoms = [blob, self.like(blob.shape, kind == "SigmoidCrossEntropyLoss", besides=blob)]
        if kind == "ContrastiveLoss":
            need(len(blob.shape) == 2)
            bottoms.append(self.like(blob.shape[:1], label=True))
        self.add(
            kind, bottoms, [()], f"{self.loss_param()} {self.loss_weight()}", is_read=self.odd()
        )

    def silence(self) -> None:
        """Most of what is left over. The rest are outputs."""
        for blob in list(self.blobs):
            if blob.name not in self.read and blob.shape and not (self.odd() and self.odd()):
                self.add("Silence", [blob], [])


TRUNK: list[Callable[[Net], object]] = [
    *(Net.dense, Net.neuron, Net.reshape, Net.broadcast, Net.window, Net.concat) * 2,
    *(Net.second_source, Net.over_maps, Net.normalise, Net.eltwise, Net.flatten, Net.slice),
    *(Net.tile, Net.crop, Net.reduce, Net.route, Net.recur, Net.streams, Net.script, Net.decide),
]
HEADS: list[Callable[[Net], object]] = [Net.classify, Net.classify, Net.regress]


def random_model(seed: int) -> Model:
    """Writes the data that it reads into the current folder, where `store_images` has been."""
    chance = random.Random(seed)
    batch, oddness = chance.choice([4, 6, 8, 12]), chance.choice([0, 0.15, 0.3, 0.6])
    phases = [Phase("TRAIN", "", batch, chance.choice([1, 1, 2]))]
    for stage in ["", "b"][: chance.choice([0, 1, 1, 1, 2])]:
        phases.append(
            Phase("TEST", stage, chance.choice([batch, batch, 12]), chance.choice([0, 2, 2]))
        )
    has_levels = chance.random() < 0.15
    if has_levels:  # The solver names level 1, but `caffe train` sets level 0.
        phases[0] = phases[0]._replace(level=1)
        phases.append(phases[0]._replace(level=0, batch=chance.choice([batch, 2 * batch, 4])))
    nets = [Net(phase, oddness) for phase in phases]
    steps = [Net.data, *chance.choices(TRUNK, k=chance.randint(1, 8)), chance.choice(HEADS)]
    shared = len(steps)
    steps += [*chance.choices(TRUNK + HEADS * 4, k=chance.randint(0, 4)), Net.silence]
    text = ["force_backward: true\n"] * (chance.random() < oddness / 3)
    for index, step in enumerate(steps):
        skips = shared <= index < len(steps) - 1 and chance.random() < 0.5
        left_out = chance.choice(nets) if skips else None
        found = [
            net.take((lambda _: None) if net is left_out else step, f"{seed} {index}")
            for net in nets
        ]
        if found.count(found[0]) == len(found) and chance.random() < (0.9 if index else 0.3):
            text += [f"{line} }}\n" for line in found[0]]
        else:
            text += [
                f"{line} {each.rule} }}\n" for each, lines in zip(phases, found) for line in lines
            ]
    if has_levels:
        phases.pop()
    solver = [
        'net: "net.prototxt" base_lr: 0.05 lr_policy: "fixed" max_iter: 2 solver_mode: CPU',
        f"random_seed: {seed} iter_size: {phases[0].passes} {chance.choice(SOLVERS)}",
        "test_interval: 100 test_initialization: false",
        "train_state { level: 1 }" if has_levels else "",
        *(
            f'test_iter: {each.passes} test_state {{ stage: "{each.stage or "a"}" }}'
            for each in phases[1:]
            if each.passes
        ),
    ]
    resizes = any(net.resizes_in_place for net in nets)
    return Model("\n".join(solver) + "\n", "".join(text), phases, has_levels, resizes)
