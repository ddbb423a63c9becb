"""The largest image or batch that fits, in inference."""

import pytest

import protofit
from protofit import EditError, NetError, OptionError
from protofit.memory import Graph
from tests.nets import changed, classifier, codes, conv, dense, inputs, layer, message, pool, shape
from tests.plan.test_answers import EXACT, fit, need
from tests.support import SAMPLES, cli, pycaffe, write

ANY_SIZE = conv("a", "data", 8, 3, "pad: 1") + conv("out", "a", 1, 3, "pad: 1")
SHARPENER = inputs("data", 1, 1, 32, 32) + ANY_SIZE


def sides(plan):
    return protofit.estimate(plan.model.files[0].data).nets[0].blobs["data"]


def test_it_shrinks_from_the_given_size_and_writes_it_in_proportion():
    model = protofit.load(SHARPENER, data_shape="1,90,160")
    assert "--min-crop 45," in " ".join(fit(model, need(SHARPENER, crop_size=(45, 80))).advice)
    plan = fit(model, need(SHARPENER, crop_size="45x80"), min_crop=20)
    assert (changed(plan), sides(plan)) == ([("dim", 32, 45), ("dim", 32, 80)], (1, 1, 45, 80))
    assert plan.before.nets[0].blobs["data"] == (1, 1, 90, 160)
    assert sides(fit(model, "1GiB", min_crop=20)) == (1, 1, 90, 160)
    assert fit(model, "1GiB").changes == ()


def test_tiles_are_advised_only_where_the_output_has_the_size_of_the_input():
    memory = need(SHARPENER, crop_size=20)
    for options in ({}, {"min_crop": 16}):
        assert "into tiles" in " ".join(fit(SHARPENER, memory, **options).advice)
        pooled = SHARPENER + pool("mean", "out", "global_pooling: true")
        assert "into tiles" not in " ".join(fit(pooled, memory, **options).advice)


def test_the_printed_check_is_for_the_size_that_was_written():
    net = write("net.prototxt", SHARPENER)
    words = ["fit", net, "--memory=1GiB", "--data-shape=1,90,160", "-o", "out"]
    assert "--data-shape 1,90,160" in cli(*words).out
    assert "--data-shape" not in cli(*words, "--min-crop=20").out


def test_it_goes_upward_only_as_far_as_it_is_told():
    assert sides(fit(SHARPENER, need(SHARPENER, batch_size=7), max_batch=100))[0] == 7
    assert sides(fit(SHARPENER, "1GiB", max_batch=100)) == (100, 1, 32, 32)
    assert sides(fit(SHARPENER, need(SHARPENER, crop_size=77), max_crop=500)) == (1, 1, 77, 77)
    both = fit(SHARPENER, need(SHARPENER, crop_size=50, batch_size=3), max_crop=50, max_batch=9)
    assert sides(both) == (3, 1, 50, 50)
    assert sides(fit(SHARPENER, "1GiB", max_crop=20)) == (1, 1, 20, 20)
    with pytest.raises(OptionError, match="--grow"):
        fit(classifier(), "1GiB", max_batch=32)


def test_two_sides_need_a_place_for_each():
    with pytest.raises(EditError, match="only give squares"):
        protofit.set(classifier(), crop_size="8x10")
    assert ("crop_size", 12, 8) in changed(protofit.set(classifier(), crop_size="8x8"))
    assert cli("set", classifier(), "--crop-size", "8x").status == 2


def test_a_stand_in_size_is_called_one():
    stub = inputs("data", 1, 3, 1, 1) + ANY_SIZE
    plan = fit(stub, "1GiB")
    assert plan.fits is None and "--data-shape 3," in message(plan, "stand_in_size")
    assert "█" not in cli("fit", write("net.prototxt", stub), "--memory=1GiB").out
    real = fit(protofit.load(stub, data_shape="3,40,60"), "1GiB", min_crop=8)
    assert real.fits and sides(real) == (1, 3, 40, 60)
    assert "stand_in_size" not in codes(
        fit(inputs("data", 9, 3, 1, 1) + conv("a", "data", 4, 1), "1G")
    )
    assert "--data-shape" in fit(SHARPENER, "1GiB").advice[0]


@pytest.mark.parametrize(
    ("net", "is_one"),
    [
        (inputs("data", 1, 3, 8, 8) + ANY_SIZE, True),
        (inputs("raw", 1, 1, 10, 16) + layer("Power", "data", "raw") + ANY_SIZE, True),
        (inputs("data", 1, 1, 28, 28) + ANY_SIZE, False),
        (inputs("data", 1, 3, 12, 12) + conv("a", "data"), False),
        (inputs("data", 1, 13, 8, 8) + ANY_SIZE, False),
        (inputs("data", 1, 1, 8, 8) + ANY_SIZE + pool("m", "out", "global_pooling: true"), False),
        (inputs("data", 1, 1, 8, 8) + ANY_SIZE + layer("EuclideanLoss", "l", "out data"), False),
    ],
    ids=["8×8", "behind a layer", "MNIST", "MTCNN", "a board", "a classifier", "a training patch"],
)
def test_an_image_far_smaller_than_a_photo_is_a_stand_in(net, is_one):
    plan = fit(net, "1GiB")
    assert (plan.fits is None) == ("stand_in_size" in codes(plan)) == is_one


PYRAMID = "".join(
    pool(f"p{bins}", "data", f"pool: AVE kernel_size: {48 // bins} stride: {48 // bins}")
    for bins in (1, 2, 3, 6)
)


def test_a_pyramid_takes_every_size_that_caffes_rounding_allows(caffe_python):
    net, paths, refused = inputs("data", 1, 1, 48, 48) + PYRAMID, [], []
    for size in [*range(6, 48), (41, 23)]:
        try:
            paths += protofit.set(net, crop_size=size).write(f"at{len(paths)}").paths
        except EditError:
            refused.append(size)
    script = """
        outputs = (caffe.Net(path, caffe.TEST).forward() for path in sys.argv[1:])
        print(json.dumps([[each[name].shape[2:] for name in sorted(each)] for each in outputs]))
    """
    assert pycaffe(caffe_python, script, *paths) == [[[n, n] for n in (1, 2, 3, 6)]] * len(paths)
    impossible = [n for n in range(6, 48) if all(-(-n // k) != 6 for k in range(1, n + 1))]
    assert refused == impossible


def test_a_crop_that_keeps_the_outputs_size_is_preferred():
    zoom = layer("Interp", "up", "small", "interp_param { zoom_factor: 8 }")
    net = inputs("data", 1, 3, 97, 97) + conv("small", "data", 4, 3, "pad: 1 stride: 8") + zoom
    plan = fit(net, need(net, crop_size=70), min_crop=20)
    assert plan.settings.crop_size == 65 and "output_size" not in codes(plan)
    assert fit(net, need(net, crop_size=70), min_crop=66).settings.crop_size == 70
    assert protofit.estimate(plan.model, **EXACT).nets[0].blobs["up"][2:] == (65, 65)


def rejoined(stride, other="data"):
    """Takes only sides that are a multiple of `stride`."""
    up = conv("up", "down", 1, stride, f"stride: {stride}").replace('"Conv', '"Deconv')
    down = conv("down", "data", 4, stride, f"stride: {stride}")
    return down + up + layer("Eltwise", "sum", f"up {other}")


BY_16 = inputs("data", 1, 1, 64, 64) + rejoined(16)


def given(net, *shapes):
    return protofit.load(net, data_shape=list(shapes))


@pytest.mark.parametrize(
    ("size", "option", "best"),
    [
        ("1024,1360", {"min_crop": 200}, (496, 656)),
        ("1360,1024", {"min_crop": 32}, (656, 496)),
        ("368,496", {"max_crop": 2000}, (560, 752)),
        ("1080,1920", {"min_crop": 64}, (512, 912)),
        ("100,150", {"max_crop": 2000}, (640, 960)),  # The net refuses both of the given sides.
    ],
)
def test_the_longer_side_moves_to_a_size_that_the_net_accepts(size, option, best):
    model = given(BY_16, f"1,{size}")
    plan = fit(model, need(BY_16, crop_size=best), **option)
    assert sides(plan)[2:] == best
    assert protofit.set(model, crop_size=min(best)).diff() == plan.diff()


def test_real_caffe_runs_a_net_whose_longer_side_has_moved(caffe_python):
    (path,) = (
        protofit.set(inputs("data", 1, 1, 64, 112) + rejoined(16), crop_size=48).write("o").paths
    )
    script = "print(json.dumps(caffe.Net(sys.argv[1], caffe.TEST).forward()['sum'].shape))"
    assert pycaffe(caffe_python, script, path) == [1, 1, 48, 80]


ONE_WIDTH = (
    inputs("data", 1, 1, 400, 1000)
    + layer("Parameter", "row", settings=f"parameter_param {{ {shape(1000)} }}")
    + layer("Bias", "sum", "data row", "bias_param { axis: 3 }")
)


@pytest.mark.parametrize(
    ("net", "most"), [(inputs("data", 1, 1, 1024, 1376) + rejoined(32), 500), (ONE_WIDTH, 2500)]
)
def test_not_every_pair_of_sides_is_tried(monkeypatch, net, most):
    memory, built, build = need(net) // 4, [], Graph.__init__
    monkeypatch.setattr(Graph, "__init__", lambda *all: built.append(build(*all)))
    fit(net, memory, min_crop=32)
    assert len(built) < most


def test_the_least_size_is_found_without_trying_each_that_is_refused(monkeypatch):
    net = inputs("data", 1, 1, 224, 224) + pool("all", "data", "kernel_size: 200")
    built, build = [], Graph.__init__
    monkeypatch.setattr(Graph, "__init__", lambda *all: built.append(build(*all)))
    advice = " ".join(fit(net, 100, min_crop=16).advice)
    assert "The size stops at 200: past it, Pooling layer 'all'" in advice and len(built) < 50


@pytest.mark.parametrize("stride", [3, 5, 48])
def test_a_stride_need_not_be_a_power_of_two(stride):
    net = inputs("data", 1, 1, 480, 480) + rejoined(stride)
    assert sides(fit(net, need(net, crop_size=240), min_crop=7))[2:] == (240, 240)


def test_a_size_that_the_net_refuses_is_answered_with_what_would_work():
    model = given(BY_16, "1,1080,1920")
    with pytest.raises(NetError, match="--data-shape 1,1072,1904"):
        fit(model, "1GiB")
    with pytest.raises(NetError, match="--data-shape 1,1072,1904"):
        protofit.estimate(model)
    with pytest.raises(EditError, match="--data-shape 1,1072,1904 --min-crop 1072"):
        fit(model, "1GiB", min_crop=1080)
    assert fit(given(BY_16, "1,1072,1904"), "1GiB", min_crop=1072).fits
    assert sides(fit(model, "1GiB", min_crop=1072))[2:] == (1072, 1904)
    assert sides(protofit.set(model, crop_size="32x48"))[2:] == (32, 48)

    folded = SHARPENER + layer("Reshape", "r", "out", f"reshape_param {{ {shape(1, 1, 1024)} }}")
    assert sides(fit(given(folded, "1,40,60"), "1GiB"))[2:] == (40, 60)


def test_the_size_in_the_file_need_not_be_one_that_the_net_accepts():
    model = given(inputs("data", 1, 1, 1, 1) + rejoined(16), "1,100,200")
    assert sides(fit(model, "1GiB", min_crop=8))[2:] == (96, 192)


def test_the_verdict_names_a_given_size_that_is_written():
    words = ["--memory=1GiB", "--data-shape=1,90,160", "--min-crop=20"]
    assert "input size 90×160" in cli("fit", write("net.prototxt", SHARPENER), *words).out


def test_a_limit_that_the_net_refuses_costs_neither_the_answer_nor_the_batch():
    net = inputs("data", 4, 1, 64, 64) + rejoined(16)
    assert sides(fit(net, "1GiB", max_crop=50)) == (4, 1, 48, 48)
    memory = need(net, crop_size=80)
    assert sides(fit(net, memory, min_crop=70, max_crop=500)) == (4, 1, 80, 80)
    with pytest.raises(EditError, match=r"--max-crop 10 leaves no crop.* is 16"):
        fit(net, "1GiB", max_crop=10)
    assert fit(inputs("data", 1, 1, 64, 64) + rejoined(4), 100, max_crop=15).fits is False


def test_a_stand_in_that_is_replaced_by_a_real_size_is_known_to_fit():
    stub = inputs("data", 1, 1, 1, 1) + ANY_SIZE
    plan = fit(stub, need(SHARPENER, crop_size=77), max_crop=500)
    assert (plan.fits, sides(plan)[2:], plan.unverified) == (True, (77, 77), "no test-run was made")


@pytest.mark.parametrize(
    "two",
    [
        inputs("data", 1, 1, 32, 32) + inputs("mask", 1, 1, 32, 32),
        'input: "data" input_shape { dim: [1, 1, 32, 32] } '
        'input: "mask" input_shape { dim: [1, 1, 32, 32] }',
    ],
    ids=["layers", "fields"],
)
@pytest.mark.parametrize("shapes", [["1,90,160"], ["1,90,160", "mask=1,90,160"], ["mask=1,90,160"]])
def test_several_inputs_shrink_together(two, shapes):
    net = two + rejoined(2, "mask")
    plan = fit(given(net, *shapes), need(net, crop_size="36x64"), min_crop=8)
    blobs = protofit.estimate(plan.model.files[0].data).nets[0].blobs
    assert blobs["data"] == blobs["mask"] == (1, 1, 36, 64) and not plan.model.data_shapes


IN_MEMORY = "memory_data_param { batch_size: 1 channels: 1 height: 32 width: 32 }"
DUMMY = f"dummy_data_param {{ {shape(1, 1, 32, 32)} }}"


@pytest.mark.parametrize(
    "source",
    [
        layer("MemoryData", "data", settings=IN_MEMORY, tops="data label"),
        layer("DummyData", "data", settings=DUMMY),
        layer("DummyData", "one", settings=f"dummy_data_param {{ {shape(1)} }}")
        + inputs("data", 1, 1, 32, 32),
    ],
    ids=["MemoryData", "DummyData", "an Input after a constant"],
)
def test_the_given_size_counts_for_every_kind_of_input(source):
    net = source + ANY_SIZE
    assert protofit.estimate(given(net, "1,90,160")).nets[0].blobs["out"] == (1, 1, 90, 160)
    plan = fit(given(net, "1,90,160"), need(net, crop_size="45x80"), min_crop=20)
    assert sides(plan) == (1, 1, 45, 80)


def test_no_test_run_at_the_files_size_confirms_a_given_one():
    plan = fit(given(layer("DummyData", "data", settings=DUMMY) + ANY_SIZE, "1,90,160"), "1GiB")
    assert "--data-shape does not match" in plan.unverified


@pytest.mark.parametrize(
    ("net", "shapes", "complaint"),
    [
        (SHARPENER, ["a=8,90,160"], "cannot change 'a'.* 1×8×32×32"),
        (SHARPENER, ["1,90,160", "data=1,8,8"], "gives 'data' two shapes"),
        (layer("MemoryData", "data", settings=IN_MEMORY, tops="data y"), ["y=5"], "change 'y'"),
    ],
)
def test_a_shape_that_would_not_be_used_is_refused(net, shapes, complaint):
    with pytest.raises(OptionError, match=complaint):
        protofit.estimate(given(net, *shapes))


LOADS_FROM_31_TO_34 = (
    inputs("data", 2, 1, 32, 32) + conv("conv", "data", 4, 3, "stride: 4") + dense("score", "conv")
)


def test_in_inference_the_size_stays_where_the_trained_weights_load():
    net = LOADS_FROM_31_TO_34
    assert sides(fit(net, "1GiB", max_crop=500)) == (2, 1, 34, 34)
    assert sides(fit(net, need(net, batch_size=1, crop_size=31), min_crop=8)) == (1, 1, 31, 31)
    too_little = need(net, batch_size=1, crop_size=30)
    assert "--min-crop" not in " ".join(fit(net, too_little).advice)
    assert fit(net, too_little, min_crop=8).fits is False
    assert "weights_reshaped" in codes(protofit.set(net, crop_size=30))
    with pytest.raises(EditError, match=r"'score' would not load.* is 31"):
        fit(net, "1GiB", max_crop=20)
    with pytest.raises(EditError, match=r"'score' would not load.* 1×32×32"):
        fit(given(net, "1,64,64"), "1GiB", min_crop=8)


def test_caffenet_is_not_cropped_to_where_its_weights_do_not_load():
    net = SAMPLES / "caffenet" / "deploy.prototxt"
    words = ["--memory=480MiB", "--min-crop=64", "--profile=pascal", "--no-verify"]
    result = cli("fit", net, *words)
    assert result.status == 1 and "The size stops at 199" in result.out


def test_the_weights_that_a_solver_names_hold_the_crop_too():
    free = classifier(batch=1, test_batch=1, crop=32)
    memory = need(free, crop_size=20)
    assert fit(free, memory, min_crop=8).settings.crop_size == 20
    tuned = write("tuned.prototxt", free.read_text() + 'weights: "elsewhere.caffemodel"')
    assert fit(tuned, memory, min_crop=8).fits is False
    assert "elsewhere" in message(protofit.set(tuned, crop_size=20), "weights_reshaped")


def test_it_says_that_the_weights_stopped_it():
    net, why = LOADS_FROM_31_TO_34, "The size stops at {}: past it, the trained weights of 'score'"
    assert why.format(34) in " ".join(fit(net, "1GiB", max_crop=500).advice)
    assert "stops" not in " ".join(fit(net, "1GiB", max_crop=34).advice)


ENLARGER = 'python_param { module: "enlarger" layer: "Twice" }'


@pytest.mark.parametrize("option", ["max_crop", "max_batch"])
def test_nothing_grows_on_a_lower_bound_that_no_run_confirms(option):
    for unknown in (layer("Python", "up", "out", ENLARGER), layer("Odd", "up", "out", tops="out")):
        with pytest.raises(EditError, match="'up' cannot be counted, and no test-run"):
            fit(SHARPENER + unknown, "1GiB", **{option: 100})
    net = SHARPENER + layer("Python", "up", "out", ENLARGER)
    assert sides(fit(net, "1GiB", max_crop=20))[2:] == (20, 20)
    with pytest.raises(EditError, match="cannot be counted"):
        fit(given(net, "up=1,64,64"), "1GiB", max_crop=100)


def test_it_grows_once_caffe_has_shown_a_python_layers_shapes(caffe_python):
    write(
        "enlarger.py",
        "import caffe\n"
        "class Twice(caffe.Layer):\n"
        "    def setup(self, bottom, top): pass\n"
        "    def forward(self, bottom, top): pass\n"
        "    def reshape(self, bottom, top):\n"
        "        n, c, h, w = bottom[0].data.shape\n"
        "        top[0].reshape(n, c, 2 * h, 2 * w)\n",
    )
    net = write("net.prototxt", BY_16 + layer("Python", "big", "sum", ENLARGER))
    plan = protofit.fit(given(net, "1,50,100"), memory="4GiB", max_crop=100, caffe=caffe_python)
    assert plan.after.nets[0].blobs["big"] == (1, 1, 192, 384)
