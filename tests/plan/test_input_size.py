"""The largest image or batch that fits, in inference."""

import pytest

import protofit
from protofit import EditError, OptionError
from tests.nets import changed, classifier, codes, conv, inputs, layer, message, pool
from tests.plan.test_answers import EXACT, fit, need
from tests.support import cli, pycaffe, write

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
