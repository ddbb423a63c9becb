"""The half of fuzz_savings.py that needs pycaffe. It prints one line for each job on its input."""

import json
import sys

import caffe
import numpy as np

ROUNDING = 2e-4  # Of an output's largest value.
DRIFT = 0.01  # Of how far training moved an output, or a blob of weights.


def outputs(net):
    return {name: net.blobs[name].data.copy() for name in {*net.outputs, "score"}}


def weights_of(net):
    layers = net.params.items()
    return {(name, n): it.data.copy() for name, blobs in layers for n, it in enumerate(blobs)}


def load(net, weights, nudge):
    net.copy_from(weights)
    for blob in (it for blobs in net.params.values() for it in blobs if nudge):
        blob.data[...] *= 1 + np.random.RandomState(nudge).normal(0, 1e-6, blob.data.shape)


def inferred(folder, weights, nudge=0):
    net = caffe.Net(folder + "/deploy.prototxt", caffe.TEST)
    load(net, weights, nudge)
    net.forward(data=np.random.RandomState(0).normal(size=net.blobs["data"].data.shape))
    return outputs(net)


def results(folder, weights, trains, nudge=0):
    found = {"at the start": inferred(folder, weights, nudge)}
    if trains:
        solver = caffe.get_solver(folder + "/solver.prototxt")
        load(solver.net, weights, nudge)
        before = weights_of(solver.net)
        caffe.set_random_seed(1)
        solver.step(10)
        moves = {key: it - before[key] for key, it in weights_of(solver.net).items()}
        found["in training"] = {key: it for key, it in moves.items() if it.any()}
        (test,) = solver.test_nets
        test.share_with(solver.net)
        test.forward()
        solver.net.save(folder + "/snapshot.caffemodel")
        found["in the test net"] = outputs(test)
        found["with the snapshot"] = inferred(folder, folder + "/snapshot.caffemodel")
    return found


def fault(old, new):
    if not all(abs(it).max() < 1e6 for each in old.values() for it in each.values()):
        return "unstable"
    start, end = old["at the start"], old.get("with the snapshot", old["at the start"])
    for when, expected in old.items():
        if expected.keys() != new[when].keys():
            return f"{when}, there are {sorted(new[when])}, not {sorted(expected)}"
        for name, values in expected.items():
            allowed = ROUNDING * max(abs(values).max(), 0.1)
            if when == "in training":
                allowed = DRIFT * abs(values).max() + 1e-5
            elif when != "at the start" and name in start:
                allowed += DRIFT * abs(end[name] - start[name]).max()
            error = abs(new[when][name] - values).max()
            if not error <= allowed:
                return f"{when}, '{name}' differs by {error:.2g}, and {allowed:.2g} is allowed"
    return ""


for job in json.load(sys.stdin):
    old, new = (results(*side, job["trains"]) for side in job["sides"])
    found = fault(old, new)
    # An original that a change in the sixth digit moves as far shows nothing.
    nudged = (results(*job["sides"][0], job["trains"], nudge) for nudge in range(1, 6))
    if found and any(fault(old, each) for each in nudged):
        found = "unstable"
    print(json.dumps(found), flush=True)
