"""Logs of failures that real Caffe is made to have, on the CPU."""

import math
import os
import shlex
import subprocess
import sys
from functools import partial

import h5py
import pytest
from PIL import Image

from protofit.errors import FileError
from protofit.model.schema import message_class
from protofit.tools.diagnose import diagnose
from protofit.tools.diagnose.rebuilding import rebuild
from tests.support import cli, write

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


LONG_NET = dummy(4, 8) + "".join(layer(f"relu{n}", "ReLU", "x", "x") for n in range(500))
OUT_OF_MEMORY = (
    b"F0314 09:12:03.100000  4100 syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)\n"
)


def dying_after(mark, log):
    """A real log up to a line, and then the failure that only a card can give."""
    return log[: log.index(b"\n", log.index(mark)) + 1] + OUT_OF_MEMORY


def test_a_net_that_the_log_cuts_short_is_left_to_fit(train):
    diagnosis = diagnose(dying_after(b"scaffolding done", train(LONG_NET)), memory="1GiB")
    (warning,) = diagnosis.warnings
    assert (warning.code, diagnosis.estimate) == ("no_model", None)
    assert "30,000 characters" in warning.message
    assert diagnosis.hints[0].command.startswith("protofit fit solver.prototxt --memory 1GiB")


def test_caffe_test_after_training_gets_the_settings_for_inference(train, caffe_binary):
    net = layer("d", "Input", "", "x", "input_param { shape { dim: 64 dim: 1048576 } }") + dense(1)
    trained = train(net.replace("64", "1"))
    write("deploy.prototxt", net)
    command = [caffe_binary, "test", "-model", "deploy.prototxt", "-weights", "s_iter_1.caffemodel"]
    tested = subprocess.run([*command, "-iterations", "3"], capture_output=True).stderr
    log = trained + dying_after(b"Running for", tested)
    diagnosis = diagnose(log, memory="100MiB", overhead=0)
    batch = diagnosis.plan.settings.batch_size
    assert (diagnosis.mode, diagnosis.phase) == ("inference", "test")
    assert f"batch_size to {batch}. " in diagnosis.advice[0]
    assert f"-iterations {math.ceil(3 * 64 / batch)}," in diagnosis.advice[0]
    fitted = cli(*shlex.split(diagnosis.hints[1].command)[1:], "--no-verify", "--json")
    assert fitted.json["settings"]["batch_size"] == batch < 64
    assert "phase      inference" in cli("diagnose", "-", stdin=log).out


def images(*sides, settings=""):
    for number, side in enumerate(sides):
        Image.new("RGB", (side, side)).save(f"{number}.png")
    write("list.txt", "".join(f"{number}.png 0\n" for number in range(len(sides))))
    source = 'image_data_param { source: "list.txt" batch_size: 2 }'
    return layer(
        "d", "ImageData", "", "x", f'top: "label" {source} transform_param {{ {settings} }}'
    )


def with_a_mean_of(side):
    mean = message_class("BlobProto")(num=1, channels=3, height=side, width=side)
    mean.data.extend([0] * 3 * side * side)
    write("mean", mean.SerializeToString())
    return images(8, 8, settings='crop_size: 4 mean_file: "mean"')


def reading_two(kind, first, second):
    other = dummy(*second).replace('"x"', '"other"').replace('"d"', '"e"')
    return dummy(*first) + other + layer("both", kind, "x other", "y")


KERNEL = "convolution_param { num_output: 1 kernel_size: 9 }"
WRONG_SIZES = {
    "crop": (lambda: images(30, 30, settings="crop_size: 36"), "crop is larger than the image"),
    "crop, later": (lambda: images(40, 30, settings="crop_size: 36"), "smaller than the crop"),
    "larger image": (lambda: images(30, 40), "differs from the first image"),
    "mean": (lambda: with_a_mean_of(4), "mean file has another size"),
    **{
        kind: (partial(reading_two, kind, (2, 3, 8, 8), (2, 1, 6, 6)), "label does not match")
        for kind in ("SoftmaxWithLoss", "Accuracy", "EuclideanLoss", "SigmoidCrossEntropyLoss")
    },
    "label's batch": (partial(reading_two, "HingeLoss", (2, 3), (4,)), "label does not match"),
    **{
        kind: (partial(reading_two, kind, (2, 3, 6, 6), (2, 3, 8, 8)), "do not go together")
        for kind in ("Eltwise", "Concat", "Crop")
    },
    "kernel": (
        lambda: dummy(1, 1, 4, 4) + layer("c", "Convolution", "x", "y", KERNEL),
        "too small",
    ),
}


@pytest.mark.parametrize("name", WRONG_SIZES)
def test_a_size_that_caffe_refuses_is_named_and_not_blamed_on_memory(train, name):
    net, words = WRONG_SIZES[name]
    diagnosis = diagnose(train(net()))
    assert (diagnosis.cause, diagnosis.mode) == ("model", "train")
    assert words in diagnosis.summary, diagnosis.line
    assert "not a lack of memory" in diagnosis.advice[-1]


def test_a_recurrent_layers_inner_net_is_not_taken_for_the_test_net(train):
    net = dummy(3, 2, 4) + dummy(3, 2).replace('"x"', '"more"').replace('"d"', '"e"')
    net += layer("lstm", "LSTM", "x more", "y", "recurrent_param { num_output: 4 }")
    log = train(net, solver="solver_mode: CPU test_iter: 1 test_interval: 1")
    rebuilt = rebuild(log.decode())
    assert [len(each.layers) for each in rebuilt.model.nets] == [3, 3]
    assert not rebuilt.assumes_tests
