"""A size from --data-shape or a crop option, judged against the net as its file has it."""

import pytest

import protofit
from protofit import EditError, NetError
from tests.nets import codes, conv, dense, inputs, layer, message, pool, shape
from tests.plan.test_answers import fit, need
from tests.plan.test_input_size import ANY_SIZE, ONE_WIDTH, SHARPENER, given, sides
from tests.support import cli, pycaffe, write

AVERAGED = (
    inputs("data", 1, 3, 32, 32)
    + conv("conv", "data", 8, 3, "pad: 1")
    + pool("mean", "conv", "pool: AVE kernel_size: 32")
    + dense("score", "mean")
)


def blobs(plan):
    return protofit.estimate(plan.model.files[0].data).nets[0].blobs


def test_a_given_size_is_written_with_the_edits_that_keep_the_weights(caffe_python):
    old = write("net.prototxt", AVERAGED)
    pycaffe(caffe_python, "caffe.Net(sys.argv[1], caffe.TEST).save('w.caffemodel'); print(1)", old)
    plan = fit(given(old, "3,64,64"), "1GiB", min_crop=32, weights="w.caffemodel")
    assert plan.diff() == protofit.set(old, crop_size=64).diff()
    script = "print(len(caffe.Net(sys.argv[1], 'w.caffemodel', caffe.TEST).forward()))"
    assert pycaffe(caffe_python, script, *plan.write("out").paths) == 1
    assert fit(given(old, "3,64,64"), "1GiB", weights="w.caffemodel").diff() == plan.diff()
    flat = write("flat.prototxt", AVERAGED.replace("AVE", "MAX"))
    with pytest.raises(EditError, match="inputs of 3×32×32, and leave out --data-shape"):
        fit(given(flat, "3,64,64"), "1GiB", weights="w.caffemodel")


def test_a_given_size_is_judged_with_its_linked_edits():
    model, written = given(AVERAGED, "3,480,640"), protofit.set(AVERAGED, crop_size="480x640")
    plan = fit(model, need(AVERAGED, crop_size="480x640"))
    assert plan.fits and plan.diff() == written.diff() == protofit.set(model, batch_size=1).diff()
    found = protofit.estimate(model)
    assert found.total_bytes == written.after.total_bytes
    assert "480×640" in message(found, "size_needs_edits")


def test_a_pool_does_not_turn_global_because_it_covers_a_stand_in():
    stub = inputs("data", 1, 1, 1, 1) + ANY_SIZE + pool("half", "out", "pool: AVE kernel_size: 1")
    assert blobs(fit(given(stub, "1,40,60"), "1GiB", min_crop=8))["half"] == (1, 1, 40, 60)


def test_a_given_size_alone_says_that_the_weights_would_not_load():
    flat = given(SHARPENER + dense("score", "out"), "1,64,64")
    for result in (fit(flat, "1GiB", max_batch=8), protofit.estimate(flat)):
        assert "inputs of 1×32×32" in message(result, "weights_reshaped")
    with pytest.raises(EditError, match="'flat' would not load"):
        fit(given(AVERAGED + dense("flat", "conv"), "3,64,64"), "1GiB")
    assert "weights_reshaped" not in codes(fit(given(SHARPENER, "1,64,64"), "1GiB"))


ZOOMED = (
    inputs("data", 1, 3, 97, 97)
    + conv("small", "data", 4, 3, "pad: 1 stride: 8")
    + layer("Interp", "up", "small", "interp_param { zoom_factor: 8 }")
)


@pytest.mark.parametrize(
    ("size", "room", "best"),
    [("200,200", (70, 70), (65, 65)), ("200,400", (70, 140), (65, 129))],
)
def test_the_output_follows_the_input_as_it_does_in_the_file(size, room, best):
    plan = fit(given(ZOOMED, f"3,{size}"), need(ZOOMED, crop_size=room), min_crop=20)
    assert sides(plan)[2:] == blobs(plan)["up"][2:] == best
    assert "output_size" not in codes(plan)


def test_a_given_size_that_changes_the_outputs_size_says_so():
    model = given(ZOOMED, "3,200,200")
    assert "output_size" in codes(fit(model, "1GiB", min_crop=20))
    assert "output_size" in codes(fit(model, need(ZOOMED, crop_size=70), min_crop=66))


WITH_STYLE = SHARPENER + inputs("style", 1, 1, 20, 20) + conv("look", "style", 8, 3)
WITH_HALF = (
    inputs("data", 1, 1, 32, 48)
    + inputs("half", 1, 2, 16, 24)
    + conv("down", "data", 8, 3, "pad: 1 stride: 2")
    + layer("Concat", "both", "down half")
)


def test_two_sides_leave_the_given_size_of_another_input():
    after = protofit.set(given(WITH_STYLE, "style=1,50,50"), crop_size="10x12").after.nets[0]
    assert (after.blobs["data"][2:], after.blobs["style"][2:]) == ((10, 12), (50, 50))
    assert blobs(protofit.set(given(WITH_HALF, "half=2,5,6"), crop_size="10x12"))["both"][3] == 6
    with pytest.raises(NetError):
        protofit.set(given(WITH_HALF, "half=2,7,7"), crop_size="10x12")


def test_a_target_follows_a_given_size():
    settings = "memory_data_param { batch_size: 1 channels: 3 height: 28 width: 28 }"
    net = inputs("data", 1, 3, 30, 30) + conv("out", "data", 3)
    net += layer("MemoryData", "target", settings=settings, tops="target unused")
    plan = fit(given(net + layer("EuclideanLoss", "loss", "out target"), "3,48,64"), "1GiB")
    assert plan.fits and blobs(plan)["target"] == (1, 3, 46, 62)


def test_every_stand_in_needs_a_real_size():
    pair = "".join(f'input: "{name}" input_shape {{ dim: [1, 3, 1, 1] }} ' for name in "lr")
    pair += conv("a", "l", 4, 3, "pad: 1") + conv("b", "r", 4, 3, "pad: 1")
    for options in ({}, {"min_crop": 8}):
        plan = fit(given(pair, "3,40,60"), "1GiB", **options)
        assert plan.fits is None and "--data-shape r=3," in message(plan, "stand_in_size")
    assert fit(given(pair, "3,40,60", "r=3,40,60"), "1GiB").fits


@pytest.mark.parametrize(
    ("shapes", "option"),
    [([], {"max_crop": 500}), (["1,200,300", "half=2,100,150"], {"min_crop": 8})],
)
def test_an_input_that_meets_a_smaller_map_changes_in_proportion(shapes, option):
    plan = fit(given(WITH_HALF, *shapes), need(WITH_HALF, crop_size=48), **option)
    assert (blobs(plan)["data"][2:], blobs(plan)["half"][2:]) == ((48, 72), (24, 36))
    assert "crop_impossible" not in codes(plan)


def test_it_says_why_a_crop_option_leaves_a_size():
    plan = fit(given(WITH_STYLE, "style=1,900,900"), "1MiB", min_crop=8)
    assert "'style' cannot change" in message(plan, "crop_impossible")
    one_size = ONE_WIDTH.replace(shape(1000), shape(400, 1000)).replace("axis: 3", "axis: 2")
    assert "'sum'" in message(fit(one_size, "1GiB", max_crop=410), "crop_impossible")


def test_squeeze_is_named_where_it_allows_a_larger_size():
    net = inputs("data", 1, 3, 64, 64) + conv("a", "data", 32, 3) + conv("b", "a", 32, 1)
    how = {"memory": "3000MiB", "profile": "hopper-uncapped", "engine": "cudnn", "verify": False}
    plain, lean = (protofit.fit(net, max_crop=4000, squeeze=it, **how) for it in (None, True))
    assert f"a size of {lean.settings.crop_size} " in message(plain, "try_squeeze")
    assert "try_squeeze" not in codes(protofit.fit(net, max_crop=100, **how))


def test_no_memory_is_advised_for_a_blob_that_caffe_cannot_hold():
    net = inputs("data", 1, 64, 32, 32) + conv("out", "data", 1, 3)
    plan = protofit.fit(given(net, "64,2160,3840"), memory="1GiB", verify=False)
    assert "INT_MAX" in " ".join(plan.advice) and "--memory" not in " ".join(plan.advice)


def test_what_does_not_fit_is_the_least_size_that_is_allowed():
    plan = fit(SHARPENER, need(SHARPENER), min_crop=200, max_crop=300)
    assert plan.before.nets[0].blobs["data"] == (1, 1, 200, 200)
    words = ["--memory=300MiB", "--min-crop=4000", "--max-crop=5000"]
    assert cli("fit", write("net.prototxt", SHARPENER), *words).out.startswith("It does not fit.")


def test_learned_shapes_are_not_left_for_settings_at_which_they_count_as_nothing(caffe_python):
    write(
        "pairs.py",
        "import caffe\n"
        "class Pairs(caffe.Layer):\n"
        "    def setup(self, bottom, top): pass\n"
        "    def forward(self, bottom, top): pass\n"
        "    def reshape(self, bottom, top):\n"
        "        n, c, h, w = bottom[0].data.shape\n"
        "        top[0].reshape(n * n, h * w, h, w)\n",
    )
    pairs = layer("Python", "p", "data", 'python_param { module: "pairs" layer: "Pairs" }')
    net = write("net.prototxt", inputs("data", 4, 1, 32, 32) + pairs + conv("c", "p", 8, 1))
    how = {"caffe": caffe_python, "overhead": 0, "engine": "caffe"}

    plan = protofit.fit(net, memory="32MiB", min_crop=16, **how)
    advice = " ".join(plan.advice)
    assert plan.fits is False and "would fit" not in advice
    assert "'p' has known shapes only at this batch" in advice
    assert "do not hold for other sizes" in message(plan, "crop_impossible")

    plan = protofit.fit(net, memory="1GiB", max_crop=100, max_batch=100, **how)
    assert not plan.changes and "crop_impossible" in codes(plan)
    with pytest.raises(EditError, match="'p' are not known"):
        protofit.fit(net, memory="1GiB", max_crop=20, **how)


def test_caffe_is_not_asked_for_when_it_has_failed_to_show_the_shapes(caffe_python):
    absent = layer("Python", "p", "out", 'python_param { module: "absent" layer: "Any" }')
    net = write("net.prototxt", SHARPENER + absent)
    with pytest.raises(EditError, match="Caffe did not show its shapes"):
        protofit.fit(net, memory="1GiB", max_crop=100, caffe=caffe_python)
