"""The predictor keeps each net's count, and must still give what a fresh estimate does."""

import itertools
from dataclasses import replace

import pytest

import protofit
from protofit import memory
from protofit.edit import Editor, Step
from protofit.plan.predictor import Predictor
from tests.support import find_target

NET = """
layer { name: "d" type: "DummyData" top: "x" top: "y" include { phase: TRAIN }
        dummy_data_param { shape { dim: [8, 3, 64, 64] } shape { dim: 8 } } }
layer { name: "d" type: "DummyData" top: "x" top: "y" include { phase: TEST }
        dummy_data_param { shape { dim: [6, 3, 64, 64] } shape { dim: 6 } } }
layer { name: "c" type: "Convolution" bottom: "x" top: "c"
        convolution_param { num_output: 64 kernel_size: 3 } }
layer { name: "r" type: "ReLU" bottom: "c" top: "c" }
layer { name: "f" type: "InnerProduct" bottom: "c" top: "f" inner_product_param { num_output: 2 } }
layer { name: "l" type: "SoftmaxWithLoss" bottom: "f" bottom: "y" top: "l" }
"""
# In both nets, but in proportion to the training batch alone.
SHARED = """
layer { name: "n" type: "DummyData" top: "n" dummy_data_param { shape { dim: [8, 1000] } } }
"""


def predictor_of(text):
    model = protofit.load(text)
    return Predictor(Editor(model), find_target(model, memory="1GiB", profile="hopper"))


@pytest.mark.parametrize("text", [NET, NET + SHARED], ids=["apart", "shared layer"])
def test_kept_counts_give_what_a_fresh_estimate_does(text):
    predictor = predictor_of(text)
    editor, profile = predictor.editor, predictor.target.profile
    cases = itertools.product((8, 4), (6, 3), ((), ("r",), ("r", "c")), ("caffe", "cudnn"))
    for batch, test_batch, plain, engine in cases:
        settings = replace(
            editor.settings({0: batch, 1: test_batch}),
            savings=tuple(Step("engine", name) for name in plain),
        )
        written = editor.model.edited(editor.edits(settings))
        assert predictor.under(engine, settings) == memory.predict(written, engine, profile=profile)


def test_a_net_is_not_counted_again_when_another_changes():
    predictor = predictor_of(NET)
    first, other_test, other_batch = (
        predictor.under("cudnn", predictor.editor.settings(batches)).nets
        for batches in ({}, {1: 3}, {0: 4})
    )
    assert other_test[0].blobs is first[0].blobs
    assert other_batch[1].blobs is first[1].blobs
    assert (other_test[1].batch_size, other_batch[0].batch_size) == (3, 4)
