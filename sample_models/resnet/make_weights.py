"""Writes random.caffemodel beside this file: random numbers that stand in for trained weights."""

from pathlib import Path

import numpy as np

import protofit
from protofit.memory import build_nets
from protofit.model.schema import message_class


def main() -> None:
    folder, chance = Path(__file__).parent, np.random.RandomState(0)
    net = message_class("NetParameter")()
    for rule in build_nets(protofit.load(folder / "deploy.prototxt"))[0].rules:
        layer = net.layer.add(name=rule.layer.name, type=rule.layer.type)
        for blob in rule.weights:
            if len(blob.shape) > 1:
                values = chance.normal(0, (blob.shape[0] / blob.count) ** 0.5, blob.count)
            else:
                values = chance.uniform(0.5, 1.5, blob.count)  # A variance must be above zero.
            layer.blobs.add(shape={"dim": blob.shape}, data=values.tolist())
    (folder / "random.caffemodel").write_bytes(net.SerializeToString())
    print(f"Wrote {folder / 'random.caffemodel'}")


if __name__ == "__main__":
    main()
