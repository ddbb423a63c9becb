"""C3D, video-caffe, TSN, and pooling in three dimensions."""

import pytest

from tests.layers.fork_nets import BACKWARD, Counted, changed, inputs, layer, rejection

CLIP = inputs(x=(2, 3, 4, 6, 6))
CROP = "transform_param { crop_size: 8 }"
GEOMETRY = 2 * 4 + 4 * 3  # Two shapes, and four settings for each axis.
KERNEL = "num_output: 5 kernel_size: 3 kernel_depth: 2"


def video(settings, more=CROP):
    return layer(
        "VideoData", "", "x label", f"video_data_param {{ batch_size: 2 {settings} }} {more}"
    )


def on_clip(kind, block, settings):
    return CLIP + layer(kind, settings=f"{block}_param {{ {settings} }}")


@pytest.mark.parametrize(
    ("settings", "clip", "label", "batches"),
    [
        ("new_length: 16", (3, 16, 8, 8), (2,), 4),
        ("new_length: 4 use_multiple_label: true num_of_labels: 7", (3, 4, 8, 8), (2, 7), 4),
        ("new_length: 5 num_segments: 3", (30, 8, 8), (2, 1, 1, 1), 1),
        ("num_segments: 3 modality: RGB", (9, 8, 8), (2, 1, 1, 1), 1),
    ],
)
def test_video_data_by_its_fields(settings, clip, label, batches):
    net = Counted(video(settings))
    assert net.blobs == {"x": (2, *clip), "label": label}
    assert net.floats("prefetch") == (batches - 1) * net.floats("activations")


def test_frames_of_unknown_size_are_asked_for():
    text = video("new_length: 4", more="")
    assert "unknown_shape" in Counted(text).codes
    assert Counted(text, data_shape="3,6,7").blobs["x"] == (2, 3, 4, 6, 7)


def test_c3d_in_its_first_dialect():
    text = """
        layers { name: "data" type: VIDEO_DATA top: "x" top: "label" image_data_param {
            batch_size: 2 crop_size: 112 new_height: 128 new_width: 171 new_length: 16 } }
        layers { name: "conv" type: CONVOLUTION3D bottom: "x" top: "c" convolution_param {
            num_output: 64 kernel_size: 3 kernel_depth: 3 pad: 1 temporal_pad: 1 } }
        layers { name: "pool" type: POOLING3D bottom: "c" top: "p" pooling_param {
            kernel_size: 2 kernel_depth: 1 stride: 2 } }
    """
    net = Counted(text)
    assert (net.blobs["label"], net.blobs["p"]) == ((2, 1, 1, 1, 1), (2, 64, 16, 56, 56))
    assert net.floats("prefetch", "data") == 0
    assert changed(text, crop_size=96) == [("crop_size", 112, 96)]


def test_c3d_gives_five_input_dims():
    dims = "".join(f"input_dim: {dim}\n" for dim in (2, 3, 16, 12, 12))
    text = f'input: "x"\n{dims}layers {{ type: RELU bottom: "x" top: "y" }}'
    assert Counted(text).blobs["y"] == (2, 3, 16, 12, 12)
    assert changed(text, crop_size=8) == [("input_dim", 12, 8)] * 2


def test_convolution_3d():
    text = on_clip("Convolution3D", "convolution3d", f"{KERNEL} temporal_stride: 2")
    net, columns = Counted(BACKWARD + text), 3 * 18 * 32
    assert (net.blobs["y"], net.weights) == ((2, 5, 2, 4, 4), [(5, 3, 2, 3, 3), (5,)])
    assert Counted(text).floats("scratch") == columns + 32 + GEOMETRY
    assert net.floats("scratch") == 2 * columns + 32 + GEOMETRY
    assert (net.training, Counted(text).training) == ("changed", "identical")


def test_deconvolution_3d():
    net = Counted(on_clip("Deconvolution3D", "convolution3d", f"{KERNEL} stride: 2"))
    assert (net.blobs["y"], net.weights[0]) == ((2, 5, 5, 13, 13), (3, 5, 2, 3, 3))
    assert net.floats("scratch") == 5 * 18 * 144 + 5 * 169 + GEOMETRY


@pytest.mark.parametrize(
    ("kind", "block", "settings", "volume", "indexed", "handles"),
    [
        ("Pooling3D", "pooling3d", "kernel_size: 3 kernel_depth: 2 stride: 2", (3, 3, 3), 0, 0),
        ("NdPooling", "pooling", "kernel_shape { dim: [1, 2, 2] }", (4, 5, 5), 0, 1),
        ("Pooling", "pooling", "kernel_size_3d: 2 stride_3d: [1, 2, 2]", (3, 3, 3), 1, 0),
        ("Pooling", "pooling", "kernel_size: [1, 3, 3] stride: 3", (2, 2, 2), 1, 0),
        ("Pooling", "pooling", "pool: AVE global_pooling: true", (1, 1, 1), 0, 0),
    ],
)
def test_pooling_in_three_dimensions(kind, block, settings, volume, indexed, handles):
    net = Counted(on_clip(kind, block, settings), "cudnn")
    assert net.blobs["y"] == (2, 3, *volume)
    assert net.floats("scratch") == indexed * net.floats("activations")
    assert net.estimate.cudnn_handles == handles


@pytest.mark.parametrize(("depth", "shape"), [(3, (2, 5, 2, 6, 6)), (4, (2, 5, 6, 6))])
def test_nd_convolution_drops_an_axis_of_one(depth, shape):
    settings = (
        f"num_output: 5 kernel_shape {{ dim: [{depth}, 3, 3] }} pad_shape {{ dim: [0, 1, 1] }}"
    )
    net = Counted(on_clip("NdConvolution", "convolution", settings), "cudnn")
    assert (net.blobs["y"], net.weights[0]) == (shape, (5, 3, depth, 3, 3))
    assert (net.floats("scratch"), net.estimate.cudnn_handles) == (0, 3)


@pytest.mark.parametrize(("engine", "is_told"), [("caffe", True), ("cudnn", False)])
def test_nd_convolution_needs_cudnn(engine, is_told):
    text = on_clip("NdConvolution", "convolution", "num_output: 5 kernel_shape { dim: [3, 3, 3] }")
    assert ("needs_fork" in [it.code for it in Counted(text, engine).estimate.warnings]) == is_told


def test_tsn_follows_the_crop_into_its_reshape():
    reshape = "reshape_param { shape { dim: [-1, 3, 8, 8] } }"
    text = video("num_segments: 3 modality: RGB") + layer("Reshape", settings=reshape, name="fold")
    assert changed(text, crop_size=6) == [("crop_size", 8, 6), ("dim", 8, 6), ("dim", 8, 6)]


@pytest.mark.parametrize(("optimize", "gradients"), [("true", 30 + 20), ("false", 30 + 20 + 10)])
def test_tsn_reuses_gradients(optimize, gradients):
    """Going backward, c's buffer is free by the time that a needs one."""
    text = f"mem_param {{ optimize_train: {optimize} }}\n" + inputs(x=(1, 2), label=(1, 10))
    for bottom, top, size in ("x", "a", 30), ("a", "b", 20), ("b", "c", 10):
        text += layer(
            "InnerProduct", bottom, top, f"inner_product_param {{ num_output: {size} }}", top
        )
    net = Counted(text + layer("EuclideanLoss", "c label", "loss"), mode="train")
    assert net.estimate.parts["activations"] == 4 * (2 + 10 + 60 + 2 + gradients)


def test_tsn_reuses_a_gradient_that_only_caffes_engine_fetches():
    """The first convolution that learns fetches the gradient of the frozen one's top."""
    frozen = "param { lr_mult: 0 } param { lr_mult: 0 }"
    text = "mem_param { }\n" + inputs(x=(1, 2, 3, 3), label=(1, 2, 3, 3))
    for bottom, top, more in ("x", "a", frozen), ("a", "b", ""), ("b", "c", ""):
        settings = f"convolution_param {{ num_output: 2 kernel_size: 1 }} {more}"
        text += layer("Convolution", bottom, top, settings, top)
    text += layer("EuclideanLoss", "c label", "loss")
    own, on_cudnn = (Counted(text, it, mode="train").estimate for it in ("caffe", "cudnn"))
    assert own.parts["activations"] == on_cudnn.parts["activations"]


def test_bn_is_called_derived_only_where_it_runs_on_cudnn():
    text = inputs(x=(2, 3, 4, 5)) + layer("BN", settings="bn_param { engine: CUDNN }")
    for engine, is_derived in ("cudnn", True), ("caffe", False):
        codes = [notice.code for notice in Counted(text, engine).estimate.warnings]
        assert ("derived_rule" in codes) == is_derived


def test_in_tsn_bn_is_on_cudnn_unless_told_otherwise():
    text = "mem_param { }\n" + inputs(x=(2, 3, 4, 5))
    assert Counted(text + layer("BN"), "cudnn").estimate.cudnn_handles == 1
    told = layer("BN", settings="bn_param { engine: CAFFE }")
    assert Counted(text + told, "cudnn").estimate.cudnn_handles == 0


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (video("new_length: 0"), "new_length above zero"),
        (video("num_segments: 0"), "num_segments above zero"),
        (video("modality: DEPTH"), "one of RGB, FLOW"),
        (CLIP + layer("Convolution3D"), "kernel_depth above zero"),
        (on_clip("Convolution3D", "convolution3d", KERNEL.replace("2", "6")), "output of -1×4×4"),
        (inputs(x=(1, 1, 4, 4)) + layer("Pooling3D"), "five axes"),
        (on_clip("NdPooling", "pooling", "kernel_shape { dim: [2, 2] }"), "dim for 3 axes"),
        (on_clip("NdConvolution", "convolution", "num_output: 1"), "kernel and a stride above"),
        (on_clip("Pooling", "pooling", "kernel_size_3d: [2, 2]"), "2 values of kernel_size"),
    ],
)
def test_bad_input(text, complaint):
    assert complaint in rejection(text)
