"""Telling the forks apart: by a model's fields, a library's text and a log's lines."""

from pathlib import Path

import pytest

from protofit.files import load
from protofit.machine.build import hears_signals
from protofit.model.forks import (
    INTEL,
    NVCAFFE,
    STOCK,
    TSN,
    fork_in_log,
    fork_of,
)
from tests.support import find_target, write

OLD_NVCAFFE = "NVIDIA/caffe 0.15"
SEGNET = "alexgkendall/caffe-segnet"


def net(*fields):
    return load("".join(f'layer {{ type: "Other" {each} }}\n' for each in fields))


@pytest.mark.parametrize(
    ("field", "name", "fork"),
    [
        ("data_param { cache: true }", NVCAFFE, NVCAFFE),
        ("dropout_param { engine: CUDNN }", NVCAFFE, NVCAFFE),
        ("transform_param { random_seed: 1 }", NVCAFFE, NVCAFFE),
        ("detectnet_groundtruth_param { }", NVCAFFE, NVCAFFE),
        ("transform_param { is_flow: true }", TSN, TSN),
        ("relu_param { engine: MKL2017 }", INTEL, INTEL),
        ("dropout_param { engine: MKLDNN }", INTEL, INTEL),
        ("loss_param { class_weighting: 2 }", SEGNET, None),
        ("convolution_param { hole: 2 }", "DeepLab v1", None),
        # Several forks have these, or none has them in this place.
        ("data_param { shuffle: true }", STOCK.name, None),
        ("batch_norm_param { engine: CUDNN }", STOCK.name, None),
        ("transform_param { resize_param { } }", STOCK.name, None),
        ("window_data_param { cache: true }", STOCK.name, None),
        ("own_param { scale_bias: true }", STOCK.name, None),
    ],
)
def test_by_a_field(field, name, fork):
    assert (fork_of(net(field)).name, fork_of(net(field)).family) == (name, fork)


def test_by_a_field_of_the_solver():
    write("net.prototxt", 'layer { type: "Other" }')
    assert fork_of(load(write("s.prototxt", 'net: "net.prototxt" rampup_lr: 0.1'))).name == NVCAFFE


@pytest.mark.parametrize(
    ("marks", "name", "fork"),
    [
        ("AllocateFindExWorkspace divide_batch_size", NVCAFFE, NVCAFFE),
        ("divide_batch_size Cannot use GPU in CPU-only Caffe", OLD_NVCAFFE, NVCAFFE),
        ("more_fix_crop", TSN, TSN),
        ("dense_image_data_param", SEGNET, None),
        ("", STOCK.name, None),
    ],
)
def test_by_the_library(marks, name, fork):
    write("caffe", f"Solver scaffolding done. {marks}").chmod(0o755)
    model = find_target(None, device="cpu", caffe="./caffe").reading(net(""))
    assert (fork_of(model).name, fork_of(model).family) == (name, fork)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("caffe.cpp:703] This is NVCaffe 0.17.3 started at Mon", NVCAFFE),
        ("solver.cpp:41] Solver data type: FLOAT", NVCAFFE),
        ("gpu_memory.cpp:159] GPUMemory::Manager initialized", OLD_NVCAFFE),
        ("common.cpp:62] Running parallel training with MPI support!", TSN),
        ("dense_image_data_layer.cpp:36] Opening file train.txt", SEGNET),
        ("caffe.cpp:204] Using GPUs 0", None),
    ],
)
def test_by_the_log(line, name):
    fork = fork_in_log(f"I0102 03:04:05.678901  1234 {line}")
    assert (fork and fork.name) == name


def test_a_binary_shows_whether_it_hears_signals(caffe_binary):
    assert hears_signals(caffe_binary) is True
    assert hears_signals(write("old", "Need a solver definition to train.")) is False
    assert hears_signals(write("script", "#!/bin/sh")) is None
    assert hears_signals(Path("gone")) is None
