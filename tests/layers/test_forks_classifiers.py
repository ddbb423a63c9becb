"""Mobile nets, SENet and SphereFace."""

import pytest

from tests.layers.fork_nets import BACKWARD, Counted, inputs, layer, rejection

MAP = inputs(x=(2, 6, 8, 8))
DEPTHWISE = "convolution_param { num_output: 6 group: 6 kernel_size: 3 stride: 2 pad: 1 }"


def margin(settings):
    settings = f"margin_inner_product_param {{ {settings} }}"
    return inputs(x=(2, 6), label=(2,)) + layer("MarginInnerProduct", "x label", "y l", settings)


@pytest.mark.parametrize(
    ("kind", "backward_scratch"),
    [("DepthwiseConvolution", 0), ("ConvolutionDepthwise", (6 * 9 + 6) * 32)],
)
def test_depthwise_layers_need_no_columns_and_no_handles(kind, backward_scratch):
    text = MAP + layer(kind, settings=DEPTHWISE)
    net = Counted(text, "cudnn")
    assert (net.blobs["y"], net.weights) == ((2, 6, 4, 4), [(6, 1, 3, 3), (6,)])
    assert (net.floats("scratch"), net.estimate.cudnn_handles) == (0, 0)
    assert Counted(BACKWARD + text).floats("scratch") == backward_scratch
    assert net.training == "identical"


@pytest.mark.parametrize(
    ("text", "bottoms"),
    [
        (MAP + layer("ShuffleChannel", settings="shuffle_channel_param { group: 3 }"), 768),
        (MAP + layer("ReLU6"), 768),
        (inputs(s=(2, 6, 1, 1), x=(2, 6, 8, 8), z=(2, 6, 8, 8)) + layer("Axpy", "s x z"), 1548),
    ],
)
def test_layers_that_need_only_their_blobs(text, bottoms):
    net = Counted(BACKWARD + text, "cudnn")
    assert net.blobs["y"] == (2, 6, 8, 8)
    assert net.estimate.buffer_bytes == 4 * 2 * (bottoms + 768)
    assert net.estimate.complete


@pytest.mark.parametrize(("ceil_mode", "side"), [("true", 4), ("false", 3)])
def test_ceil_mode(ceil_mode, side):
    settings = f"pooling_param {{ kernel_size: 3 stride: 2 ceil_mode: {ceil_mode} }}"
    net = Counted(MAP + layer("Pooling", settings=settings))
    assert net.blobs["y"] == (2, 6, side, side)
    assert "derived_rule" in net.codes


@pytest.mark.parametrize(("kind", "tables"), [("SINGLE", 2), ("TRIPLE", 6), ("QUADRUPLE", 7)])
def test_margin_inner_product(kind, tables):
    net = Counted(margin(f"num_output: 5 type: {kind}"))
    assert (net.blobs["y"], net.blobs["l"], net.weights) == ((2, 5), (1,), [(5, 6)])
    assert (net.floats("scratch"), net.floats("activations")) == (tables * 10, 10 + 1)


def test_an_annealed_margin_counts_passes():
    assert Counted(margin("num_output: 5")).training == "identical"
    dependence = Counted(margin("num_output: 5 gamma: 0.12")).rule.dependence()
    assert (dependence.training, dependence.per_pass) == ("approximate", True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (MAP + layer("Axpy", "x x x"), "one scale for each channel"),
        (MAP + layer("ConvolutionDepthwise"), "kernel and a stride above zero"),
        (margin(""), "num_output above zero"),
        (margin("num_output: 5 type: QUINTUPLE"), "one of SINGLE"),
    ],
)
def test_bad_input(text, complaint):
    assert complaint in rejection(text)
