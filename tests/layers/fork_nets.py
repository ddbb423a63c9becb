"""Small nets for the forks' rules. Each expected figure is worked out from the fork's source."""

import pytest

import protofit
from protofit.memory import build_nets, predict

BACKWARD = "force_backward: true\n"


def inputs(**shapes):
    tops = " ".join(f'top: "{name}"' for name in shapes)
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return f'layer {{ name: "in" type: "Input" {tops} input_param {{ {dims} }} }}\n'


def layer(kind, bottoms="x", tops="y", settings="", name="it"):
    blobs = [f'bottom: "{each}"' for each in bottoms.split()]
    blobs += [f'top: "{each}"' for each in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {settings} }}\n'


class Counted:
    """The estimate of a net, and the rule of its layer 'it'. Sizes are in floats."""

    def __init__(self, text, engine="caffe", **options):
        options.setdefault("mode", "train" if BACKWARD in text else "inference")
        self.model = protofit.load(text, **options)
        self.estimate = predict(self.model, engine)
        self.blobs = self.estimate.nets[0].blobs
        self.codes = {notice.code for notice in self.estimate.warnings}
        graph = build_nets(self.model)[0]
        self.rule = next((rule for rule in graph.rules if rule.layer.name == "it"), None)

    def floats(self, kind, name="it"):
        layers = self.estimate.nets[0].layers
        return next(each for each in layers if each.name == name).parts.get(kind, 0) / 4

    @property
    def weights(self):
        return [blob.shape for blob in self.rule.weights]

    @property
    def training(self):
        dependence = self.rule.dependence()
        return dependence.training if dependence else "identical"


def rejection(text, **options):
    """The message, having checked that it points to the net's last line."""
    with pytest.raises(protofit.ProtofitError) as caught:
        Counted(text, **options)
    assert caught.value.location.line == text.count("\n")
    return caught.value.message


def changed(text, **values):
    """The old and new values that `set` writes, by field."""
    plan = protofit.set(protofit.load(text), engine="caffe", **values)
    return [(change.field, change.old, change.new) for change in plan.changes]
