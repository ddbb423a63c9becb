"""Layers and weights for the tests of the savings."""

import numpy as np

import protofit
from protofit.memory import build_nets
from protofit.model.schema import message_class
from tests import nets
from tests.nets import layer
from tests.support import write

FIXED = "param { lr_mult: 0 } "
STORED = "batch_norm_param { use_global_stats: true } "
IMAGE = nets.inputs("data", 2, 4, 6, 6)
PASCAL = {"engine": "caffe", "profile": "pascal"}


def conv(name="conv", bottom="data", more="", bias=False):
    settings = f"num_output: 4 kernel_size: 1 bias_term: {str(bias).lower()} {nets.FILLED}"
    return layer("Convolution", name, bottom, f"{more} convolution_param {{ {settings} }}")


def norm(name="norm", bottom="conv", more=STORED, top=None):
    return layer("BatchNorm", name, bottom, more, top or bottom)


def scale(name="scale", bottom="conv", more=FIXED * 2, top=None):
    return layer("Scale", name, bottom, more + "scale_param { bias_term: true }", top or bottom)


def trained(body, last="conv", batch=16, **solver):
    head = nets.dense("score", last) + nets.softmax_loss()
    return nets.classifier(batch, body=body + head, **solver)


def weights_of(source, without=()):
    """As a message, with every value between 0.5 and 1.5."""
    chance, net = np.random.RandomState(0), message_class("NetParameter")()
    for rule in build_nets(protofit.load(source))[0].rules:
        if rule.layer.name not in without:
            blobs = [
                {"shape": {"dim": it.shape}, "data": chance.uniform(0.5, 1.5, it.count).tolist()}
                for it in rule.weights
            ]
            net.layer.add(name=rule.layer.name, blobs=blobs)
    return net


def write_weights(source, without=()):
    return write("old.caffemodel", weights_of(source, without).SerializeToString())


def layers(net):
    """Those between the data and the head, as `name:Type`."""
    ends = ("data", "score", "loss")
    return " ".join(f"{it.name}:{it.type}" for it in net.layers if it.name not in ends)
