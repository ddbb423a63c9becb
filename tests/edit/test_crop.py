import pytest
from PIL import Image

import protofit
from protofit import EditError
from tests import nets
from tests.nets import (
    BODY,
    changed,
    classifier,
    codes,
    conv,
    database,
    dense,
    inputs,
    layer,
    message,
    pool,
    shape,
)
from tests.support import SAMPLES, pycaffe, write

TAIL = dense("score", "pool") + nets.softmax_loss()
STRIDED = conv("conv", "data", 4, 3, "stride: 4")
WHOLE_MAP = STRIDED + pool("pool", "conv", "pool: AVE kernel_size: 8 stride: 1")
CAFFENET = SAMPLES / "caffenet"


def crop(path, size, **options):
    return protofit.set(protofit.load(path, **options), crop_size=size)


def test_training_test_and_deploy_change_together_and_keep_their_differences():
    solver = nets.solver(
        database("TRAIN", 8, 32) + database("TEST", 4, 34) + WHOLE_MAP + TAIL, test_iter=1
    )
    plan = crop(
        solver, 20, deploy=write("deploy.prototxt", inputs("data", 1, 3, 34, 34) + WHOLE_MAP)
    )
    assert [net.blobs["data"][2:] for net in plan.after.nets] == [(20, 20), (22, 22)]
    assert plan.model.files[2].data.decode() == inputs("data", 1, 3, 22, 22) + STRIDED + pool(
        "pool", "conv", "pool: AVE global_pooling: true"
    )
    assert plan.training == "changed"
    assert "crop_cuts" in codes(plan)
    assert "weights_reshaped" not in codes(plan)


def test_a_deploy_net_with_a_size_of_its_own_keeps_it():
    write("deploy.prototxt", inputs("data", 1, 3, 256, 256) + STRIDED)
    assert "deploy_kept" in codes(crop(classifier(), 10, deploy="deploy.prototxt"))
    assert "deploy_not_given" not in codes(crop(classifier(), 10))
    write("deploy.prototxt", inputs("data", 1, 3, 12, 12) + STRIDED)
    for size in (10, "10x10"):
        assert "--deploy deploy.prototxt" in message(crop(classifier(), size), "deploy_not_given")


def test_the_deploy_stage_of_an_all_in_one_net_follows():
    deploy = layer(
        "Input",
        "data",
        settings=f'include {{ stage: "deploy" }} input_param {{ {shape(1, 3, 12, 12)} }}',
    )
    body = BODY.replace('top: "loss"', 'top: "loss" exclude { stage: "deploy" }')
    solver = nets.solver(
        database('TRAIN stage: "train"', 8, 12) + deploy + body, 'train_state { stage: "train" }'
    )
    assert changed(crop(solver, 10)) == [("crop_size", 12, 10), ("dim", 12, 10), ("dim", 12, 10)]


def test_without_a_crop_the_resize_changes_or_a_crop_is_added():
    settings = 'image_data_param { source: "list" batch_size: 2 new_height: 20 new_width: 40 }'
    resized = crop(layer("ImageData", "data", settings=settings, tops="data label") + BODY, 10)
    assert changed(resized) == [("new_height", 20, 10), ("new_width", 40, 20)]
    assert "crop_cuts" not in codes(resized)
    assert (
        changed(crop(classifier(crop=None), 10, data_shape="3,16,16"))
        == [("crop_size", None, 10)] * 2
    )


def test_a_size_that_the_net_does_not_accept_names_the_nearest():
    with pytest.raises(EditError, match=r"'pool5' would have .* accepts: 39"):
        crop(CAFFENET / "solver.prototxt", 30)
    up = conv("up", "conv", 3, 3, "stride: 4").replace('"Convolution"', '"Deconvolution"')
    with pytest.raises(EditError, match="accepts: 19 and 23"):
        crop(inputs("data", 1, 3, 31, 31) + STRIDED + up + layer("Eltwise", "sum", "data up"), 21)
    with pytest.raises(EditError, match=r"out of 3×16×16 images.* accepts: 16"):
        crop(classifier(), 20, data_shape="3,16,16")


def test_images_and_label_maps_are_not_cropped_apart():
    both = database(None, 2, None, "data") + database(None, 2, None, "label")
    net = both + conv("score", "data", 3, 1) + nets.softmax_loss()
    with pytest.raises(EditError, match="line up"):
        crop(net, 10, data_shape=["data=3,16,16", "label=1,16,16"])


def test_labels_from_a_second_database_are_not_cropped():
    both = database(None, 2, 12, "data") + database(None, 2, None, "label")
    assert changed(crop(both + BODY, 10)) == [("crop_size", 12, 10)]


def test_hdf5_has_no_crop():
    with pytest.raises(EditError, match="no crop or size"):
        crop(nets.hdf5(None, 2) + BODY, 10)


def test_lost_weights_are_named_with_the_range_that_keeps_them():
    notice = message(crop(CAFFENET / "solver.prototxt", 160), "weights_reshaped")
    assert "Crops from 199 to 230" in notice
    assert "rename 'fc6' to 'fc6_160'" in notice


PYRAMID = "".join(
    pool(f"p{bins}", "data", f"pool: AVE kernel_size: {24 // bins} stride: {24 // bins}")
    for bins in (1, 2, 3)
)
FOLLOWERS = {
    "whole-map pool": (inputs("data", 2, 3, 32, 32) + WHOLE_MAP, {"pool": [2, 4, 1, 1]}),
    "pyramid": (
        inputs("data", 2, 3, 24, 24) + PYRAMID,
        {"p1": [2, 3, 1, 1], "p2": [2, 3, 2, 2], "p3": [2, 3, 3, 3]},
    ),
    "map in Reshape": (
        inputs("data", 2, 6, 24, 24)
        + layer("Reshape", "r", "data", f"reshape_param {{ {shape(-1, 3, 24, 24)} }}"),
        {"r": [4, 3, 18, 18]},
    ),
    "area in Reshape": (
        inputs("data", 2, 6, 24, 24)
        + layer("Reshape", "r", "data", f"reshape_param {{ {shape(0, 6, 576)} }}"),
        {"r": [2, 6, 324]},
    ),
    "two inputs": (
        inputs("data", 2, 3, 24, 24)
        + inputs("mask", 2, 1, 24, 24)
        + layer("Concat", "c", "data mask"),
        {"c": [2, 4, 18, 18]},
    ),
}


@pytest.mark.parametrize("case", FOLLOWERS)
def test_real_caffe_runs_the_cropped_net(case, caffe_python):
    net, expected = FOLLOWERS[case]
    (path,) = crop(net, 18).write("out").paths
    script = """
        outputs = caffe.Net(sys.argv[1], caffe.TEST).forward()
        print(json.dumps({name: blob.shape for name, blob in outputs.items()}))
    """
    assert pycaffe(caffe_python, script, path) == expected


def constant(*dims):
    return layer("DummyData", "c", settings=f"dummy_data_param {{ {shape(*dims)} }}")


IMAGE = inputs("data", 2, 3, 64, 64)
VALID = IMAGE + conv("map", "data", 3, 5)
QUARTER = IMAGE + conv("map", "data", 3, 3, "pad: 1 stride: 4")
JOINED = layer("Concat", "out", "map near")
WRITTEN_OUT = {
    "label": (VALID + inputs("c", 2, 1, 60, 60) + nets.softmax_loss("map", label="c"), [33, 46]),
    "three axes": (VALID + inputs("c", 2, 60, 60) + nets.softmax_loss("map", label="c"), [33, 46]),
    "label and weights": (
        VALID
        + inputs("label", 2, 3, 60, 60)
        + constant(2, 3, 60, 60)
        + layer("Eltwise", "weighted", "label c")
        + layer("EuclideanLoss", "loss", "map weighted"),
        [33, 46],
    ),
    "both flattened": (
        VALID
        + constant(2, 3, 60, 60)
        + layer("Flatten", "a", "map")
        + layer("Flatten", "b", "c")
        + layer("EuclideanLoss", "loss", "a b"),
        [33, 46],
    ),
    "written first": (constant(2, 3, 16, 16) + QUARTER + layer("Eltwise", "e", "c map"), [10, 13]),
    "Scale": (
        QUARTER + constant(16, 16) + layer("Scale", "out", "map c", "scale_param { axis: 2 }"),
        [10, 13],
    ),
    "behind a convolution": (
        QUARTER + constant(2, 1, 40, 40) + conv("near", "c", 1, 25) + JOINED,
        [34, 37],
    ),
    "behind a pool": (
        QUARTER + constant(2, 1, 32, 32) + pool("near", "c", "kernel_size: 2 stride: 2") + JOINED,
        [20, 26],
    ),
    "a border to trim": (VALID + constant(2, 1, 56, 56) + layer("Crop", "cut", "map c"), [29, 42]),
    "a U-Net's skip": (
        QUARTER + constant(2, 1, 16, 16) + layer("Crop", "near", "data c") + JOINED,
        [10, 13],
    ),
    "a fixed window": (VALID + constant(2, 1, 8, 8) + layer("Crop", "cut", "map c"), [8, 8]),
    "of its own": (VALID + constant(2, 1, 60, 60) + conv("other", "c"), [60, 60]),
}


def test_a_written_out_input_takes_the_size_that_its_reader_needs(caffe_python):
    plans = {name: crop(net, "37x50") for name, (net, _) in WRITTEN_OUT.items()}
    paths = [plan.write(name).paths[0] for name, plan in plans.items()]
    script = """
        nets = (caffe.Net(path, caffe.TEST) for path in sys.argv[1:])
        print(json.dumps([net.blobs["c"].data.shape[-2:] for net in nets if net.forward()]))
    """
    found = dict(zip(plans, pycaffe(caffe_python, script, *paths)))
    assert found == {name: sides for name, (_, sides) in WRITTEN_OUT.items()}


def test_a_constant_follows_the_crop_that_fit_chooses():
    net = database(None, 1, 64) + conv("map", "data", 8, 3, "pad: 1 stride: 2")
    net += constant(1, 2, 32, 32) + layer("Concat", "out", "map c")
    need = protofit.set(net, crop_size=40, overhead=0).after.total_bytes
    plan = protofit.fit(net, memory=need, headroom=0, overhead=0, min_crop=8, verify=False)
    assert changed(plan) == [("crop_size", 64, 40), ("dim", 32, 20), ("dim", 32, 20)]


@pytest.mark.parametrize("names", [("crop_height", "crop_width"), ("crop_h", "crop_w")])
def test_a_forks_crop_of_two_sides_counts_and_is_set(names):
    height, width = names
    net = database(None, 2, 12).replace("crop_size: 12", f"{height}: 24 {width}: 12") + BODY
    found = protofit.estimate(protofit.load(net, data_shape="3,64,32"))
    assert found.nets[0].blobs["data"] == (2, 3, 24, 12) and "foreign_fields" not in codes(found)
    assert changed(crop(net, "20x16")) == [(height, 24, 20), (width, 12, 16)]
    assert "16×8 of each image" in message(crop(net, 8), "crop_cuts")


def image_list(more="", after=""):
    settings = f'image_data_param {{ source: "list.txt" batch_size: 2 {more} }} {after}'
    return layer("ImageData", "data", settings=settings, tops="data label")


V0 = 'layer { type: "images" source: "list.txt" batchsize: 2 cropsize: 24 }'
DUMMY = f"dummy_data_param {{ {shape(2, 3, 24, 24)} }}"
READERS = {
    "crop": image_list(after="transform_param { crop_size: 24 }"),
    "no crop yet": image_list(),
    "resize": image_list("new_height: 24 new_width: 24"),
    "V1": image_list("crop_size: 24")
    .replace("layer", "layers")
    .replace('"ImageData"', "IMAGE_DATA"),
    "V0": f'layers {{ {V0} top: "data" top: "label" }}',
    "DummyData": layer("DummyData", "data", settings=DUMMY),
}


def test_real_caffe_reads_the_new_size_however_it_is_written(caffe_python):
    Image.new("RGB", (30, 30)).save("image.png")
    write("list.txt", "image.png 0\n")
    paths = [crop(net, 18).write(name).paths[0] for name, net in READERS.items()]
    script = "print(json.dumps([caffe.Net(p, 0).forward()['data'].shape for p in sys.argv[1:]]))"
    assert pycaffe(caffe_python, script, *paths) == [[2, 3, 18, 18]] * len(READERS)


def test_real_caffe_loads_the_old_weights_exactly_where_it_is_said_to(caffe_python):
    path = write("net.prototxt", inputs("data", 1, 3, 32, 32) + STRIDED + dense("score", "conv"))
    pycaffe(caffe_python, "caffe.Net(sys.argv[1], caffe.TEST).save('old.caffemodel')", path)
    assert "Crops from 31 to 34" in message(crop(path, 30), "weights_reshaped")
    renamed = crop(path, 30).model.files[0].data.replace(b'name: "score"', b'name: "score_30"')
    paths = [crop(path, size).write(str(size)).paths[0] for size in (30, 31, 34, 35)]
    script = """
        import os
        def loads(path):
            if os.fork() == 0:  # A mismatch aborts the process.
                caffe.Net(path, caffe.TEST, weights="old.caffemodel")
                os._exit(0)
            return os.wait()[1] == 0
        print(json.dumps([loads(path) for path in sys.argv[1:]]))
    """
    assert pycaffe(caffe_python, script, *paths, write("renamed.prototxt", renamed)) == [
        False,
        True,
        True,
        False,
        True,
    ]

    model, options = (
        protofit.load(path),
        {"headroom": 0, "overhead": 0, "min_crop": 8, "verify": False},
    )
    need = protofit.set(model, crop_size=30, overhead=0).after.total_bytes
    assert protofit.fit(model, memory=need, **options).fits is False
    stopped = protofit.fit(model, memory=need, weights="old.caffemodel", **options)
    assert stopped.fits is False and "The size stops at 31" in " ".join(stopped.advice)
    free = protofit.load(renamed.replace(b"dim: 30", b"dim: 32"))
    plan = protofit.fit(free, memory=need, weights="old.caffemodel", **options)
    assert plan.settings.crop_size == 30
    with pytest.raises(EditError, match="will not load"):
        protofit.set(model, crop_size=30, weights="old.caffemodel")
    assert protofit.set(
        protofit.load("renamed.prototxt"), crop_size=20, weights="old.caffemodel"
    ).changes


@pytest.mark.parametrize(
    "body",
    [
        conv("score", "data", 3, 1) + layer("EuclideanLoss", "loss", "other score"),
        conv("score", "data", 3, 1)
        + layer("Scale", "scaled", "other")
        + layer("EuclideanLoss", "loss", "score scaled"),
        layer("Concat", "pool", "data other") + TAIL,
    ],
)
def test_no_two_maps_that_meet_are_cropped_apart(body):
    both = database(None, 2, 12) + database(None, 2, 12, "other")
    with pytest.raises(EditError, match="line up"):
        crop(both + body, 10)


def test_two_streams_that_meet_as_vectors_are_cropped():
    both = database(None, 2, 12) + database(None, 2, 12, "other")
    body = dense("a", "data") + dense("b", "other") + layer("Concat", "pool", "a b") + TAIL
    assert changed(crop(both + body, 10)) == [("crop_size", 12, 10)] * 2


def test_a_test_net_that_resizes_while_training_cuts_is_named():
    listed = 'image_data_param { source: "list" batch_size: 2 new_height: 12 new_width: 12 }'
    resizing = layer("ImageData", "data", settings=nets.only("TEST") + listed, tops="data label")
    solver = nets.solver(database("TRAIN", 2, 12) + resizing + BODY, test_iter=1)
    assert "ImageData" in message(crop(solver, 10), "scales_differ")
    assert "scales_differ" not in codes(crop(classifier(), 10))


def test_an_output_that_loses_the_inputs_size_is_named():
    up = layer(
        "Deconvolution",
        "up",
        "conv",
        "convolution_param { num_output: 1 kernel_size: 2 stride: 2 }",
    )
    net = inputs("data", 1, 3, 16, 16) + conv("conv", "data", 4, 2, "stride: 2") + up
    assert "'up'" in message(crop(net, 11), "output_size")
    assert "output_size" not in codes(crop(net, 12))


FOLDED = layer("Reshape", "pool", "data", f"reshape_param {{ {shape(0, 3, 144)} }}")
PHASES = database("TRAIN", 2, 12) + database("TEST", 2, 12)


def test_a_phase_that_the_solver_does_not_run_is_cropped_too():
    plan = crop(nets.solver(PHASES + FOLDED + TAIL), 10)
    assert changed(plan) == [("crop_size", 12, 10), ("crop_size", 12, 10), ("dim", 144, 100)]


@pytest.mark.parametrize(
    ("body", "crops"),
    [(pool("pool", "data", "pool: AVE kernel_size: 12") + TAIL, 1), (FOLDED, 2), (BODY, 2)],
)
def test_a_crop_for_inference_reaches_training_only_through_shared_shapes(body, crops):
    plan = crop(PHASES + body, 10, mode="inference")
    assert changed(plan).count(("crop_size", 12, 10)) == crops


def priors(name, settings):
    return layer("PriorBox", f"{name}_boxes", f"{name} data", f"prior_box_param {{ {settings} }}")


SSD = (
    inputs("data", 1, 3, 300, 300)
    + pool("fine", "data", "kernel_size: 8 stride: 8")
    + pool("coarse", "fine", "kernel_size: 16 stride: 16")
    + priors("fine", "min_size: 30 max_size: 61 step: 8")
    + priors("coarse", "min_size: 213 max_size: 264.5 step: 100 img_size: 300")
)
IN_TWO_STEPS = {
    "SSD": (SSD, [(130, 263), (231, 165), (411, 512), (77, 299)]),
    "SSD at 640": (SSD.replace("300", "640"), [(262, 563), (403, 639)]),
    "pyramid": (inputs("data", 1, 3, 24, 24) + PYRAMID, [(17, 41), (41, 18), ((12, 30), (18, 18))]),
    "4:3": (inputs("data", 1, 3, 480, 640), [(100, 240), (50, 479), (701, 333)]),
    "16:9": (inputs("data", 1, 3, 1280, 720), [(100, 360), (77, 719)]),
    "7:6": (inputs("data", 1, 3, 112, 96), [(39, 84)]),
    "a map that comes back": (inputs("data", 1, 3, 32, 32) + WHOLE_MAP, [(20, 31)]),
    "a window that slides": (
        inputs("data", 1, 3, 14, 14) + pool("pool", "data", "pool: AVE kernel_size: 5 stride: 3"),
        [(5, 11), (4, 20)],
    ),
}


@pytest.mark.parametrize("case", IN_TWO_STEPS)
def test_cropping_in_two_steps_gives_what_one_step_gives(case):
    def cropped(text, size):
        return crop(text, size).model.files[0].data.decode()

    net, ways = IN_TWO_STEPS[case]
    for first, second in ways:
        assert cropped(cropped(net, first), second) == cropped(net, second) != net
