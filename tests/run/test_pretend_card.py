"""The pretend card is only of use if protofit sees it as it would a real one."""

import protofit
from protofit.sizes import MIB
from tests.support import write

SOLVER = """
base_lr: 0.01 lr_policy: "fixed" max_iter: 10
net_param {
  layer { name: "in" type: "DummyData" top: "in"
          dummy_data_param { shape { dim: 1 dim: 8 dim: 8 dim: 8 } } }
  layer { name: "conv" type: "Convolution" bottom: "in" top: "conv"
          convolution_param { num_output: 8 kernel_size: 1 group: 8 } }
  layer { name: "loss" type: "EuclideanLoss" bottom: "conv" bottom: "in" top: "loss" }
}
"""


def test_a_test_run_measures_the_cards_own_peak(pretend_card):
    card = pretend_card({"context": 300, "handle": 10}, 1024)
    write("solver.prototxt", SOLVER)
    trial = protofit.check("solver.prototxt", caffe=card.caffe)
    assert (trial.outcome, card.runs) == ("fits", 1)
    assert 540 * MIB < trial.peak_bytes < 544 * MIB  # The context and 24 handles.
    assert abs(card.peak("solver.prototxt") - trial.peak_bytes) < MIB


def test_handles_can_fill_it(pretend_card):
    card = pretend_card("h200-cudnn9", 700)
    write("solver.prototxt", SOLVER)
    trial = protofit.check("solver.prototxt", caffe=card.caffe)
    assert (trial.outcome, trial.phase) == ("out_of_memory", "setup")
    assert not card.trains("solver.prototxt")
