"""A test-run is on the data that Caffe would read, and stand-ins hide no slip."""

from pathlib import Path

import pytest
from PIL import Image

from protofit import FileError, check, fit, load
from protofit.run.trial_files import Schedule, write_trial_files
from tests.run import models
from tests.run.models import HEAD, codes, stored_data
from tests.support import cli, find_target, write

CROP = "transform_param { crop_size: 4 }"
NO_TEST = {"test_iter": None, "test_interval": None}


def images(folder="images/"):
    Path("images").mkdir()
    Image.new("RGB", (8, 8)).save("images/a.png")
    layer = f"""layer {{ type: "ImageData" top: "data" top: "label" {CROP}
                image_data_param {{ source: "list" root_folder: "{folder}" batch_size: 2 }} }}"""
    return models.solver(layer + HEAD, **NO_TEST)


@pytest.mark.parametrize("command", [check, fit])
@pytest.mark.parametrize("shape", [None, "3,8,8"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.png 0\n".encode("utf-8-sig"), "byte order mark|BOM"),
        ("a.png 0\n".encode("utf-16"), "UTF-16"),
        (b"a.png 0\n\n", "blank|empty"),
    ],
)
def test_a_list_that_caffe_cannot_read(caffe_binary, command, shape, content, cause):
    write("list", content)
    with pytest.raises(FileError, match=cause):
        command(load(images(), data_shape=shape), device="cpu", memory="1GiB", caffe=caffe_binary)


@pytest.mark.parametrize(
    ("net", "path"),
    [
        (stored_data("train_db", extra=CROP) + stored_data("val", 2, "TEST", extra=CROP), "val"),
        (stored_data("trian_db", extra=CROP) + models.dummy_data(2, "TEST"), "trian_db"),
        (
            stored_data("train_db", extra='transform_param { mean_file: "mean" }')
            + models.dummy_data(2, "TEST"),
            "mean",
        ),
    ],
)
def test_one_mistyped_path(caffe_binary, net, path):
    models.make_lmdb("train_db")
    result = cli("check", models.solver(net + HEAD), "--device=cpu", "--caffe", caffe_binary)
    assert result.status == 2 and f"{path} is not here, but train_db is" in result.text


@pytest.mark.parametrize("folder", ["imges/", "images"])
def test_a_mistyped_folder_of_images(caffe_binary, folder):
    write("list", "a.png 0\n")
    with pytest.raises(FileError, match=rf"{folder}a\.png is not here, but images/a\.png is"):
        check(images(folder), device="cpu", caffe=caffe_binary)


def test_a_list_that_came_without_its_images_is_stood_in_for(caffe_binary):
    write("list", "a.png 0\n")
    trial = check(images("elsewhere/"), device="cpu", caffe=caffe_binary)
    assert (trial.outcome, codes(trial.warnings)) == ("fits", ["stand_in_data"])


SSD = """
layer { name: "data" type: "AnnotatedData" top: "data" top: "label"
  transform_param { mean_value: [1, 1, 1] resize_param { height: 8 width: 8 } }
  data_param { source: "voc" batch_size: 2 backend: LMDB } }
layer { name: "loc" type: "InnerProduct" bottom: "data" top: "loc"
  inner_product_param { num_output: 256 } }
layer { name: "conf" type: "InnerProduct" bottom: "data" top: "conf"
  inner_product_param { num_output: 128 } }
layer { name: "prior" type: "PriorBox" bottom: "data" bottom: "data" top: "prior"
  prior_box_param { min_size: 4 } }
layer { name: "loss" type: "MultiBoxLoss" bottom: ["loc", "conf", "prior", "label"] top: "loss"
  include { phase: TRAIN } multibox_loss_param { num_classes: 2 } }
layer { name: "out" type: "DetectionOutput" bottom: ["loc", "conf", "prior"] top: "out"
  include { phase: TEST } detection_output_param { num_classes: 2 save_output_param {
    output_directory: "results" label_map_file: "labels" name_size_file: "sizes" } } }
layer { name: "score" type: "DetectionEvaluate" bottom: ["out", "label"] top: "score"
  include { phase: TEST } detection_evaluate_param { num_classes: 2 name_size_file: "sizes" } }
"""


def test_ssd_without_its_data_gets_no_boxes_and_no_lists(tmp_path):
    model = load(models.solver(SSD))
    (tmp_path / "trial").mkdir()
    target = find_target(model, device="cpu")
    files = write_trial_files(model, target, tmp_path / "trial", Schedule.of(model, target))
    for net in load(files.solver).nets[:2]:
        assert [it.value for it in net.layers[0].param.dummy_data_param.data_filler] == [0, -1]
    assert "_file" not in Path("trial/net1/net.prototxt").read_text()
    assert "labels is not here" in files.warnings[0].message


def test_ssd_without_its_data_passes_in_its_own_caffe(any_caffe):
    if (
        b"MultiBoxLoss"
        not in find_target(None, device="cpu", caffe=any_caffe).caffe.build.library.read_bytes()
    ):
        pytest.skip("needs SSD's Caffe")
    trial = check(models.solver(SSD, eval_type='"detection"'), device="cpu", caffe=any_caffe)
    assert (trial.outcome, codes(trial.warnings)) == ("fits", ["stand_in_data"])
    assert not Path("results").exists()
