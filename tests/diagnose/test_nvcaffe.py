"""Logs in NVCaffe's wording, which show one card's share of each batch."""

import pytest

from protofit.tools.diagnose import diagnose

BANNER = ["This is NVCaffe 0.17.3 started at Mon Mar 14", "CuDNN version: 7605"]
DEATH = "F0314 09:12:03.100000  4100 gpu_memory.hpp:28] Failed to allocate 4096 bytes on device 0\n"


def net(phase, share):
    return [
        f"""Initializing net from parameters:
        state {{ phase: {phase} }}
        layer {{ name: "in" type: "Data" top: "x" top: "label"
            data_param {{ source: "db" batch_size: {share} }} }}
        layer {{ name: "wide" type: "Convolution" bottom: "x" top: "y"
            convolution_param {{ num_output: 256 kernel_size: 1 }} }}
        layer {{ name: "mean" type: "Pooling" bottom: "y" top: "z"
            pooling_param {{ pool: AVE global_pooling: true }} }}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "z" bottom: "label" top: "loss" }}""",
        "Created Layer in (0)",
        "in -> x",
        "in -> label",
        f"[n0.d0.r0] Output data size: {share}, 3, 200, 200",
        f"{phase} Top shape for layer 0 'in' {share} 3 200 200 ({share * 120_000})",
        f"{phase} Top shape for layer 0 'in' {share} ({share})",
        "Network initialization done.",
    ]


def log(*preamble, death=DEATH):
    solver = "Initializing solver from parameters:\ntest_iter: 10\ntest_interval: 5\nmax_iter: 90"
    lines = [*preamble, solver, *net("TRAIN", 64), *net("TEST", 6), "Solver scaffolding done."]
    return "".join(f"I0314 09:12:01.100000  4100 a.cpp:1] {line}\n" for line in lines) + death


def totals(diagnosis):
    settings = diagnosis.plan.settings
    assert f"batch_size: {settings.batch_size} in the training net" in diagnosis.advice[0]
    assert settings.iter_size > 1
    return (
        settings.batch_size * settings.iter_size,
        settings.test_batch_sizes[0] * settings.test_iters[0],
    )


def test_the_batch_is_that_of_all_the_cards():
    three = diagnose(log(*BANNER, "Using GPUs 0, 2, 3"), memory="4GiB")
    one = diagnose(log(*BANNER, "Using GPUs 0"), memory="4GiB")
    assert (totals(one), totals(three)) == ((64, 60), (192, 180))
    assert three.plan.settings.batch_size == 3 * one.plan.settings.batch_size
    assert three.estimate.total_bytes == one.estimate.total_bytes
    assert three.estimate.nets[0].blobs["x"] == (64, 3, 200, 200)
    assert "--gpu 0,2,3" in three.advice[1]


@pytest.mark.parametrize(
    ("death", "expected"),
    [(DEATH, (128, 60)), ("Check failed: error == cudaSuccess (2 vs. 0)\n", (64, 60))],
    ids=["0.15 divides only the training batch", "stock divides none"],
)
def test_a_log_without_the_banner(death, expected):
    assert totals(diagnose(log("Using GPUs 0, 1", death=death), memory="4GiB")) == expected


def test_the_cards_are_those_of_the_run_that_failed_last():
    runs = log(*BANNER, "Using GPUs 0") + log(*BANNER, "Using GPUs 0, 1")
    assert totals(diagnose(runs, memory="4GiB")) == (128, 120)


def test_it_says_so_when_the_number_of_cards_is_lost():
    assert "one_share" in [warning.code for warning in diagnose(log(), memory="4GiB").warnings]
