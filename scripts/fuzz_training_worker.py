"""Runs under a Python that has pycaffe, for fuzz_training.py: a job in and an answer out per line.

Each job runs in a fork of this process, because Caffe aborts on a file that it rejects.
"""

import json
import os
import signal
import sys
import zlib
from pathlib import Path

import caffe
import numpy as np
from caffe.proto import caffe_pb2
from google.protobuf import text_format

FED = []  # Caffe keeps only pointers to these arrays.


class Flip(caffe.Layer):
    """The models' Python layer. It turns the batch round."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data[::-1]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff[::-1]


def feed(net):
    """A MemoryData layer needs a multiple of its batch."""
    if net.layers[0].type == "MemoryData":
        chance = np.random.RandomState(0)
        samples = chance.randn(144, *net.blobs["data"].data.shape[1:]).astype("f")
        FED.append((samples, chance.randint(0, 3, (144, 1, 1, 1)).astype("f")))
        net.set_input_arrays(*FED[-1])


def outputs(net, passes):
    """By name: an output's shape, its loss weight, and its values in each pass."""
    values = [{name: top.tolist() for name, top in net.forward().items()} for _ in range(passes)]
    read = {
        name
        for layer, names in net.top_names.items()
        if not net.bottom_names[layer]
        for name in names
    }
    return {
        name: {"weight": net.blob_loss_weights[name], "values": [each[name] for each in values]}
        for name in set(net.outputs) - read
    }


def weights(net):
    return [np.array(blob.data, "d").ravel() for layer in net.layers for blob in layer.blobs]


def fill(net):
    """By the layers' names. Caffe's seed is not enough: an LSTM draws for each time step."""
    for name, layer in net.layer_dict.items():
        chance = np.random.RandomState(zlib.crc32(name.encode()))
        for blob in layer.blobs if layer.type != "BatchNorm" else ():
            blob.data[...] = chance.uniform(-1, 1, blob.data.shape) / blob.count**0.25


def scores(net, trained, passes):
    feed(net)
    fill(net)
    net.share_with(trained)
    return outputs(net, passes)


def run(path, others):
    """The scores come first, so that they are those of the same weights on both sides."""
    settings = text_format.Parse(Path(path).read_text(), caffe_pb2.SolverParameter())
    solver = caffe.get_solver(path)
    feed(solver.net)
    fill(solver.net)
    answer = {"tests": [], "others": []}
    for net, passes in zip(solver.test_nets, settings.test_iter):
        answer["tests"].append(scores(net, solver.net, passes))
    for stage, samples in others:
        net = caffe.Net(settings.net, caffe.TEST, stages=[stage])
        answer["others"].append(scores(net, solver.net, samples // net.blobs["data"].shape[0]))
    start = weights(solver.net)
    solver.step(settings.max_iter)
    answer["start"] = [each.tolist() for each in start]
    answer["moved"] = [(new - old).tolist() for old, new in zip(start, weights(solver.net))]
    return answer


for line in sys.stdin:
    if os.fork() == 0:
        signal.alarm(60)  # A few random nets hang Caffe itself.
        try:
            print(json.dumps(run(*json.loads(line))), flush=True)
            os._exit(0)
        except Exception as error:
            print(repr(error), file=sys.stderr, flush=True)
            os._exit(1)
    if os.wait()[1]:
        print("null", flush=True)
