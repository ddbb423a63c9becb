"""A Python layer that writes its bottoms' shapes to the log at each pass.

It runs in Caffe's own Python, which may be 2.7, or inside the binary. The copy that runs has one
more line, which names the user's layer.
"""

import importlib
import json
import os
import sys
import traceback

MYPY = False
if MYPY:
    from typing import Any  # noqa: F401

caffe = importlib.import_module("caffe")  # type: Any
LAYER = "module:Class"


def telling(function):
    # type: (Any) -> Any
    """The binary aborts at a Python exception without showing it."""

    def call(*arguments):
        # type: (Any) -> Any
        try:
            return function(*arguments)
        except Exception:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    return call


@telling
def users_layer(param):
    # type: (Any) -> Any
    module, name = LAYER.split(":", 1)
    layer = getattr(importlib.import_module(module), name)(param)
    for method in ("setup", "reshape", "forward"):
        setattr(layer, method, telling(getattr(layer, method)))
    return layer


class Probe(caffe.Layer):  # type: ignore[misc]
    def setup(self, bottom, top):
        # type: (Any, Any) -> None
        pass

    def reshape(self, bottom, top):
        # type: (Any, Any) -> None
        pass

    def forward(self, bottom, top):
        # type: (Any, Any) -> None
        # Some builds can only index their blobs, and old ones give only the data a shape.
        blobs = [bottom[place] for place in range(len(bottom))]
        shapes = [list((blob if hasattr(blob, "shape") else blob.data).shape) for blob in blobs]
        os.write(2, ("\nprotofit: shapes " + json.dumps(shapes) + "\n").encode())

    def backward(self, top, propagate_down, bottom):
        # type: (Any, Any, Any) -> None
        pass
