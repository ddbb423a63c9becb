"""Logs of failures that real Caffe is made to have, on the CPU."""

import os
import subprocess
import sys

import h5py
import pytest

from protofit.errors import FileError
from protofit.files import load
from protofit.plan import estimate
from protofit.tools.diagnose import diagnose
from protofit.tools.diagnose.rebuilding import rebuild
from tests.support import write

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")

SOLVER = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "s" '


def dummy(*shape):
    dims = " ".join(f"dim: {dim}" for dim in shape)
    return layer("d", "DummyData", "", "x", f"dummy_data_param {{ shape {{ {dims} }} }}")


def layer(name, kind, bottoms, top, settings=""):
    reads = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {reads} top: "{top}" {settings} }}\n'


def dense(outputs):
    return layer("fc", "InnerProduct", "x", "y", f"inner_product_param {{ num_output: {outputs} }}")


@pytest.fixture
def train(caffe_binary):
    def run(net, *arguments, solver="solver_mode: CPU", shell='exec "$@"'):
        write("net.prototxt", net)
        write("solver.prototxt", SOLVER + solver)
        command = [caffe_binary, "train", "-solver", "solver.prototxt", *arguments]
        return subprocess.run(
            ["bash", "-c", f"ulimit -c 0; {shell}", "bash", *command],
            stderr=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C"},
            timeout=60,
        ).stderr

    return run


def hollow_hdf5(*shape):
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=True)
    write("l.txt", "d.h5")


HDF5 = layer("d", "HDF5Data", "", "x", 'hdf5_data_param { source: "l.txt" batch_size: 1 }')
CAPPED = 'ulimit -d 1000000; exec "$@"'


def test_a_healthy_run(train):
    diagnosis = diagnose(train(dummy(2, 3) + dense(2)))
    assert (diagnosis.cause, diagnosis.framework, diagnosis.advice) == ("none", "caffe", ())


@pytest.mark.parametrize(
    ("net", "cause", "words"),
    [
        (dummy(4096, 1024, 1024), "blob_too_large", "exceeds INT_MAX"),
        (dummy(1) + layer("z", "Zoom", "x", "y"), "model", "Unknown layer type"),
        (dummy(1) + layer("r", "ReLU", "w", "y"), "model", "Unknown bottom blob"),
        (dummy(1) + layer("r", "ReLU", "x", "y", "hole: 2"), "model", "Error parsing"),
        (dummy(1) + layer("e", "Eltwise", "x", "y"), "model", "Check failed"),
        (HDF5, "setup", "Failed to open source file"),
    ],
    ids=["int_max", "layer", "blob", "field", "check", "file"],
)
def test_a_net_that_caffe_refuses(train, net, cause, words):
    diagnosis = diagnose(train(net))
    assert (diagnosis.cause, diagnosis.framework, diagnosis.phase) == (cause, "caffe", "setup")
    assert words in diagnosis.line


def test_a_blob_that_is_too_large_gets_a_batch_under_the_limit(train):
    diagnosis = diagnose(train(dummy(4096, 1024, 1024) + dense(1)), memory="1000GiB")
    assert "batch_size: 1024 in the training net, with iter_size: 4" in diagnosis.advice[1]


def test_weights_of_another_shape(train):
    train(dummy(2, 3) + dense(2))
    diagnosis = diagnose(train(dummy(2, 3) + dense(5), "-weights", "s_iter_1.caffemodel"))
    assert (diagnosis.cause, diagnosis.phase) == ("model", "setup")
    assert "Cannot copy param" in diagnosis.line


def test_a_snapshot_is_no_log(train):
    train(dummy(2, 300) + dense(200))
    for name in ("s_iter_1.caffemodel", "s_iter_1.solverstate"):
        with pytest.raises(FileError, match="not text"):
            diagnose(name)


def test_a_gpu_asked_of_a_cpu_build(train):
    log = train(dummy(1), solver="solver_mode: GPU")
    if b"CPU-only" not in log:
        pytest.skip("needs a CPU-only Caffe")
    assert diagnose(log).cause == "setup"


@linux
def test_a_batch_that_the_host_cannot_hold(train):
    diagnosis = diagnose(train(dummy(512, 1024, 1024) + dense(1), shell=CAPPED), memory="1GiB")
    assert (diagnosis.cause, diagnosis.requested_bytes) == ("host_memory", 2**31)
    assert diagnosis.plan.settings.batch_size < 512
    assert "--device cpu" in diagnosis.advice[1]


@linux
@pytest.mark.parametrize(("rows", "cause"), [(512, "host_memory"), (4096, "blob_too_large")])
def test_an_hdf5_file_that_is_too_large(train, rows, cause):
    hollow_hdf5(rows, 1024, 1024)
    diagnosis = diagnose(train(HDF5, shell=CAPPED), memory="8GiB")
    assert (diagnosis.cause, diagnosis.phase, diagnosis.plan) == (cause, "setup", None)
    assert "protofit split-hdf5 l.txt" in diagnosis.advice[0]


@linux
def test_bad_alloc(train):
    prefetch = 'source: "db" backend: LMDB batch_size: 1 prefetch: 2000000000'
    net = layer("d", "Data", "", "x", f"data_param {{ {prefetch} }}")
    diagnosis = diagnose(train(net, shell=CAPPED))
    assert (diagnosis.cause, diagnosis.framework) == ("host_memory", "caffe")
    assert "bad_alloc" in diagnosis.line


@linux
def test_a_run_that_is_killed(train):
    os.mkfifo("l.txt")  # Opening it waits for Caffe, which then waits for a name.
    log = train(HDF5, shell='"$@" & exec 3>l.txt; kill -9 $!; wait $!')
    diagnosis = diagnose(log)
    assert (diagnosis.cause, diagnosis.framework) == ("host_memory", "caffe")
    assert "Killed" in diagnosis.line


def test_a_memory_error_in_pycaffe(caffe_python):
    script = "import caffe; bytearray(2**60)"
    run = subprocess.run([caffe_python, "-c", script], capture_output=True)
    assert diagnose(run.stderr).cause == "host_memory"


def residual_net(blocks):
    def convolution(name, bottom, width, kernel, stride=1):
        settings = f"num_output: {width} kernel_size: {kernel} pad: {kernel // 2} stride: {stride}"
        return (
            layer(f"conv{name}", "Convolution", bottom, name, f"convolution_param {{ {settings} }}")
            + layer(f"bn{name}", "BatchNorm", name, name)
            + layer(f"scale{name}", "Scale", name, name, "scale_param { bias_term: true }")
        )

    net, last = dummy(4, 8, 16, 16), "x"
    for block in range(blocks):
        net += convolution(f"{block}_wide", last, 16, 1) + convolution(
            f"{block}_out", f"{block}_wide", 8, 3
        )
        net += layer(f"sum{block}", "Eltwise", f"{last} {block}_out", f"sum{block}")
        last = f"sum{block}"
    return (
        net
        + convolution("_last", last, 32, 3, stride=2)
        + layer("pool", "Pooling", "_last", "p", "pooling_param { pool: AVE kernel_size: 8 }")
        + layer("fc", "InnerProduct", "p", "y", "inner_product_param { num_output: 5 }")
        + layer("loss", "EuclideanLoss", "y y", "loss")
    )


def test_a_net_that_the_log_cuts_short_is_completed_from_its_shapes(train):
    rebuilt = rebuild(train(residual_net(45)).decode())
    guessed, real = (estimate(model) for model in (rebuilt.model, load("solver.prototxt")))
    assert [warning.code for warning in rebuilt.warnings] == ["guessed_layers"]
    assert guessed.nets[0].blobs == real.nets[0].blobs
    assert guessed.buffer_bytes == pytest.approx(real.buffer_bytes, rel=0.01)


def test_a_recurrent_layers_inner_net_is_not_taken_for_the_test_net(train):
    net = dummy(3, 2, 4) + dummy(3, 2).replace('"x"', '"more"').replace('"d"', '"e"')
    net += layer("lstm", "LSTM", "x more", "y", "recurrent_param { num_output: 4 }")
    log = train(net, solver="solver_mode: CPU test_iter: 1 test_interval: 1")
    rebuilt = rebuild(log.decode())
    assert [len(each.layers) for each in rebuilt.model.nets] == [3, 3]
    assert rebuilt.warnings == ()


def test_a_long_net_inside_the_solver_is_rebuilt(caffe_binary):
    settings = SOLVER.replace('net: "net.prototxt"', "solver_mode: CPU iter_size: 3")
    write("solver.prototxt", f"{settings} net_param {{ {residual_net(45)} }}")
    log = subprocess.run([caffe_binary, "train", "-solver", "solver.prototxt"], capture_output=True)
    started = log.stderr.decode().partition("Solver scaffolding done")[0]
    real = estimate(load("solver.prototxt"), device="cpu")
    diagnosis = diagnose(
        f"{started}\nstd::bad_alloc\n", memory=real.buffer_bytes * 3 // 4, overhead=0, headroom=0
    )
    assert diagnosis.estimate.nets[0].blobs == real.nets[0].blobs
    assert "solver_cut" in [warning.code for warning in diagnosis.warnings]
    assert "batch_size: 2 in the training net, with its iter_size × 2" in diagnosis.advice[0]
