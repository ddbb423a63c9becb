from pathlib import Path

import pytest

import protofit
from protofit import EditError, NetError, ParseError
from tests import nets
from tests.nets import changed, codes, message
from tests.support import pycaffe, write

TODAY = (
    nets.database(None, 8, 12)
    + nets.layer(
        "Convolution",
        "conv",
        "data",
        "param { lr_mult: 0 } param { lr_mult: 0 } convolution_param "
        "{ num_output: 4 kernel_size: 3 pad: 1 }",
    )
    + nets.pool("pool", "conv", "pool: AVE kernel_size: 12")
    + nets.dense("score", "pool")
    + nets.softmax_loss()
)
V1 = """
layers { name: "data" type: DATA top: "data" top: "label" transform_param { crop_size: 20 }
  data_param { source: "absent" batch_size: 8 crop_size: 12 } }
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 0 blobs_lr: 0
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layers { name: "pool" type: 17 bottom: "conv" top: "pool"
  pooling_param { pool: AVE kernel_size: 12 } }
layers { name: "score" type: INNER_PRODUCT bottom: "pool" top: "score"
  inner_product_param { num_output: 3 } }
layers { name: "loss" type: SOFTMAX_LOSS bottom: "score" bottom: "label" top: "loss" }
"""
V0 = """
layers { layer { name: "data" type: "data" source: "absent" batchsize: 8 cropsize: 12 }
  top: "data" top: "label" }
layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "data" top: "padded" }
layers { layer { name: "conv" type: "conv" num_output: 4 kernelsize: 3 blobs_lr: 0 blobs_lr: 0 }
  bottom: "padded" top: "conv" }
layers { layer { name: "pool" type: "pool" pool: AVE kernelsize: 12 } bottom: "conv" top: "pool" }
layers { layer { name: "score" type: "innerproduct" num_output: 3 } bottom: "pool" top: "score" }
layers { layer { name: "loss" type: "softmax_loss" } bottom: "score" bottom: "label" top: "loss" }
"""


@pytest.mark.parametrize("old", [V1, V0])
def test_an_old_dialect_needs_what_todays_does(old):
    theirs, ours = (protofit.estimate(protofit.load(text)) for text in (old, TODAY))
    assert (theirs.parts, theirs.nets[0].blobs) == (ours.parts, ours.nets[0].blobs)


@pytest.mark.parametrize(("old", "field"), [(V1, "batch_size"), (V0, "batchsize")])
def test_edits_stay_in_the_dialect_and_warn_of_its_age(old, field, no_caffe_found):
    plan = protofit.set(protofit.load(nets.solver(old)), batch_size=2)
    assert changed(plan) == [(field, 8, 2), ("iter_size", None, 4)]
    assert plan.model.files[1].data.decode() == old.replace(f"{field}: 8", f"{field}: 2")
    assert "too old for iter_size" in message(plan, "old_dialect")


def test_the_crop_that_counts_is_the_one_edited():
    assert changed(protofit.set(protofit.load(V1), crop_size=10)) == [
        ("crop_size", 12, 10),
        ("kernel_size", 12, None),
        ("global_pooling", None, True),
    ]
    assert changed(protofit.set(protofit.load(V0), crop_size=10)) == [
        ("cropsize", 12, 10),
        ("kernelsize", 12, 10),
    ]
    ignored = TODAY.replace("batch_size: 8", "batch_size: 8 crop_size: 5")
    assert protofit.estimate(protofit.load(ignored)).nets[0].blobs["data"] == (8, 3, 12, 12)


@pytest.mark.parametrize(
    "header",
    [
        'input: "data" input_dim: 4 input_dim: 3 input_dim: 9 input_dim: 9',
        'input: "data" input_shape { dim: [4, 3, 9, 9] }',
    ],
)
def test_a_nets_own_inputs(header, caffe_python):
    path = write("deploy.prototxt", header + "\n" + nets.conv("conv", "data"))
    protofit.set(protofit.load(path), batch_size=2, crop_size=7).write_in_place()
    assert Path(path).read_text().startswith(header.replace("4", "2").replace("9", "7"))
    script = "print(json.dumps(caffe.Net(sys.argv[1], caffe.TEST).blobs['conv'].data.shape))"
    assert pycaffe(caffe_python, script, path) == [2, 4, 5, 5]


def test_a_net_inside_the_solver_is_edited_there():
    solver = write("s.prototxt", f"max_iter: 5\nnet_param {{\n{TODAY}}}\n")
    protofit.set(protofit.load(solver), batch_size=4).write_in_place()
    assert (
        solver.read_text()
        == f"max_iter: 5\niter_size: 2\nnet_param {{\n{TODAY.replace('size: 8', 'size: 4')}}}\n"
    )


def test_dialects_do_not_mix():
    with pytest.raises(NetError, match="both"):
        protofit.load(TODAY + V1)
    with pytest.raises(ParseError, match="bare word"):
        protofit.load(V1.replace("CONVOLUTION", '"Convolution"'))


@pytest.mark.parametrize(("placeholder", "name"), [("${CLASSES}", "CLASSES"), ("cls3x", "cls3x")])
def test_a_placeholder_hides_its_layer_until_it_is_defined(placeholder, name):
    solver = nets.solver(TODAY.replace("num_output: 3", f"num_output: {placeholder}"))
    open_ = protofit.estimate(protofit.load(solver))
    assert not open_.complete
    assert f"--define {name}=" in message(open_, "placeholder")
    assert protofit.set(protofit.load(solver), batch_size=4).training == "identical"
    plan = protofit.set(protofit.load(solver, define={name: 7}), batch_size=4)
    assert plan.after.nets[0].blobs["score"] == (4, 7)
    assert "placeholder" not in codes(plan)
    assert placeholder.encode() in plan.model.files[1].data
    assert b"num_output: 7" in plan.model.filled().files[1].data


def test_a_batch_that_is_not_a_number():
    template = TODAY.replace("batch_size: 8", "batch_size: ${BATCH}")
    with pytest.raises(ParseError, match="not a number"):
        protofit.estimate(protofit.load(template))
    with pytest.raises(EditError, match="would have to be 4"):
        protofit.set(protofit.load(template, define={"BATCH": 8}), batch_size=4)
