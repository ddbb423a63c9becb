"""NVCaffe and Intel's Caffe, which change what stock layers allocate."""

from dataclasses import replace

import pytest

import protofit
from protofit.memory import build_nets, predict
from protofit.model.forks import is_nvcaffe
from tests.layers.fork_nets import BACKWARD, Counted, inputs, layer, rejection

HALF = "default_forward_type: FLOAT16 default_backward_type: FLOAT16\n"
FULL = "default_forward_type: FLOAT\n"
MAP = inputs(x=(2, 3, 4, 5))
DENSE = (
    inputs(x=(1, 10), label=(1, 6))
    + layer("InnerProduct", settings="inner_product_param { num_output: 6 bias_term: false }")
    + layer("EuclideanLoss", "y label", "loss", name="loss")
)


def batch_norm(settings="scale_bias: true", top="y"):
    return FULL + MAP + layer("BatchNorm", "x", top, f"batch_norm_param {{ {settings} }}")


def test_nvcaffe_is_told_by_its_fields():
    assert is_nvcaffe(protofit.load(FULL + DENSE))
    assert not is_nvcaffe(protofit.load(DENSE))


def test_float16_halves_every_buffer_in_inference():
    half, full = Counted(HALF + DENSE), Counted(DENSE)
    assert 2 * half.estimate.buffer_bytes == full.estimate.buffer_bytes
    assert "derived_rule" in half.codes - full.codes


def test_math_types_are_not_stored():
    net = Counted("default_forward_math: FLOAT16\n" + DENSE)
    assert net.estimate.buffer_bytes == Counted(DENSE).estimate.buffer_bytes


@pytest.mark.parametrize(("kind", "weights", "history"), [("FLOAT", 2 + 4, 4), ("FLOAT16", 2, 2)])
def test_the_solver_keeps_weights_and_history_in_its_own_type(kind, weights, history):
    solver = f"solver_data_type: {kind} base_lr: 1 net_param {{ {HALF} {DENSE} }}"
    parts = predict(protofit.load(solver), "caffe").parts
    assert (parts["weights"], parts["history"]) == (60 * weights, 60 * history)
    assert parts["gradients"] == 60 * 2


def test_a_gradient_that_only_caffes_engine_fetches_is_converted_too():
    types = "forward_type: FLOAT backward_type: FLOAT"
    settings = f"convolution_param {{ num_output: 1 kernel_size: 1 }} {types}"
    text = (
        HALF + inputs(x=(1, 3, 4, 4), label=(1, 1, 4, 4)) + layer("Convolution", settings=settings)
    )
    text += layer("EuclideanLoss", "y label", "loss", name="loss")
    own, on_cudnn = (Counted(text, it, mode="train").estimate for it in ("caffe", "cudnn"))
    assert own.parts["activations"] - on_cudnn.parts["activations"] == 48 * (2 + 4)


def test_a_blob_that_is_read_in_another_type_is_kept_in_both():
    net = Counted(HALF + MAP + layer("Power", settings="forward_type: FLOAT"))
    assert net.estimate.buffer_bytes == 120 * (2 + 4 + 4)


def test_a_loss_with_a_type_of_its_own_trains_as_any_other():
    text = inputs(x=(2, 3), z=(2, 3)) + layer("EuclideanLoss", "x z", "l", "forward_type: FLOAT")
    assert Counted(text).training == "identical"


@pytest.mark.parametrize(
    ("settings", "weights"),
    [("", 3), ("scale_bias: true", 5), ("scale_filler { value: 1 }", 5)],
)
def test_batch_norm_may_have_a_scale_and_a_bias(settings, weights):
    assert Counted(batch_norm(settings)).weights == [(3,), (3,), (1,), (3,), (3,)][:weights]


@pytest.mark.parametrize(
    ("engine", "top", "testing", "training"),
    [
        ("cudnn", "y", 0, 0),
        ("cudnn", "x", 240, 360),
        ("caffe", "y", 120, 480),
    ],
)
def test_batch_norm_buffers(engine, top, testing, training):
    assert Counted(batch_norm(top=top), engine).floats("scratch") == testing
    assert Counted(BACKWARD + batch_norm(top=top), engine).floats("scratch") == training


def test_batch_norm_cannot_be_frozen_in_training():
    assert Counted(BACKWARD + batch_norm("use_global_stats: true")).training == "approximate"


@pytest.mark.parametrize(
    ("head", "settings", "blobs"),
    [
        (FULL, "", 3 + 2),
        ("eltwise_mem_sharing: true\n", "", 2 + 1),
        ("eltwise_mem_sharing: false\n", "", 3 + 3),
        (FULL, "eltwise_param { coeff: [1, -1] }", 3 + 3),
    ],
)
def test_a_plain_sum_shares_its_buffers(head, settings, blobs):
    text = BACKWARD + head + inputs(x=(2, 5), z=(2, 5)) + layer("Eltwise", "x z", "y", settings)
    assert Counted(text).estimate.buffer_bytes == 4 * 10 * blobs


def test_layers_share_one_handle_and_one_workspace():
    grouped = "convolution_param { num_output: 3 group: 3 kernel_size: 3 pad: 1 }"
    text = MAP + layer("Convolution", settings=grouped) + layer("ReLU", "y", "y", name="relu")
    assert Counted(text, "cudnn").estimate.cudnn_handles == 9 + 1
    shared = Counted(FULL + text, "cudnn").estimate
    assert (shared.cudnn_handles, shared.overhead_parts["workspace"]) == (1, 64)


@pytest.mark.parametrize(
    ("transform", "threads", "batches"),
    [
        ("", "", 3),
        ("use_gpu_transform: true", "threads: 2 parser_threads: 3", 2 + 6),
        ("use_gpu_transform: true", "", 2 + 8),
        ("use_gpu_transform: true img_rand_resize_lower: 4", "", 3),
    ],
)
def test_batches_on_the_card(transform, threads, batches):
    settings = f"""transform_param {{ crop_size: 4 {transform} }}
        data_param {{ batch_size: 2 prefetch: 9 {threads} }}"""
    net = Counted(FULL + layer("Data", "", "x", settings), mode="train")
    assert net.estimate.buffer_bytes == 4 * 96 * batches
    assert net.rule.prefetch_slot() is None


def test_a_type_that_nvcaffe_cannot_store():
    assert "one of DOUBLE" in rejection(MAP + layer("Power", settings="forward_type: HALF"))


def test_an_mkl_engine_rules_out_cudnn():
    relu = layer("ReLU", settings="relu_param { engine: MKL2017 }")
    net = Counted(MAP + relu + layer("TanH", "y", "y", name="tanh"), "cudnn")
    assert (net.estimate.cudnn_handles, net.estimate.buffer_bytes) == (0, 4 * 240)
    assert "fork" in net.codes


def test_intel_drops_a_last_window_of_one_beyond_the_map():
    text = inputs(x=(1, 1, 4, 4))
    text += layer("Pooling", settings="pooling_param { kernel_size: 1 stride: 2 }")
    assert Counted(text).blobs["y"] == (1, 1, 3, 3)
    assert Counted('engine: "MKLDNN"\n' + text).blobs["y"] == (1, 1, 2, 2)


def in_release(text, fork):
    model = replace(protofit.load(text, mode="train"), fork=fork)
    return build_nets(model)[0].rules[-1], predict(model, "caffe")


def test_only_later_releases_share_the_buffers_of_a_sum():
    text = BACKWARD + inputs(x=(2, 3), z=(2, 3)) + layer("Eltwise", "x z")
    stock, early, late = (
        in_release(text, fork)[1].parts["activations"]
        for fork in (None, "NVIDIA/caffe 0.15", "NVIDIA/caffe")
    )
    assert stock == early > late


def test_only_early_releases_let_batch_norm_stop_learning():
    frozen = "param { lr_mult: 0 } " * 5 + 'batch_norm_param { scale_filler { type: "constant" } }'
    text = MAP + layer("BatchNorm", settings=frozen)
    early, late = (in_release(text, fork)[0] for fork in ("NVIDIA/caffe 0.15", "NVIDIA/caffe"))
    assert [early.multipliers(place)[0] for place in range(5)] == [0] * 5
    assert [late.multipliers(place)[0] for place in range(5)] == [0, 0, 0, 1, 1]
    assert [blob.count for blob in early.weights] == [3, 3, 3, 3, 1]
    assert (early.always_learns, late.always_learns) == (False, True)
