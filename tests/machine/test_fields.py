import re
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

import protofit
from protofit import NetError
from protofit.machine.fields import caffe_for, has_field, with_fields_checked
from protofit.machine.installation import Caffe, find_caffe
from protofit.model.schema import message_class
from protofit.options import Options
from tests import nets
from tests.nets import codes
from tests.support import cli, write

NET = """layer {{ type: "Input" top: "d" input_param {{ shape {{ dim: [1, 3, 9, 9] }} }} }}
layer {{ name: "c" type: "Convolution" bottom: "d" top: "c" {1}
  convolution_param {{ num_output: 2 kernel_size: 3 {0} }} }}"""
SLIPS = pytest.mark.parametrize(
    ("in_block", "in_solver", "place", "meant"),
    [
        ("strides: 2", "", "net.prototxt:3", "stride"),
        ("padding: 1", "", "net.prototxt:3", "pad"),
        ('weight_filter { type: "xavier" }', "", "net.prototxt:3", "weight_filler"),
        ("bias_filler { valeu: 1 }", "", "net.prototxt:3", "value"),
        ("", "momentun: 0.9", "solver.prototxt:7", "momentum"),
    ],
)


def model_with(in_block="", in_solver="", in_layer=""):
    return protofit.load(nets.solver(NET.format(in_block, in_layer), in_solver))


@pytest.fixture
def stock(caffe_python):
    return find_caffe(caffe_python, Path())


def binary_with(descriptor):
    return Caffe(write("caffe", b"Solver scaffolding done\0\n\x0b" + descriptor + b"\0more"))


@pytest.fixture
def fork():
    """It has `padding`, and lacks `iter_size`."""
    file = FileDescriptorProto()
    message_class("NetState").DESCRIPTOR.file.CopyToProto(file)
    file.name, file.package = "caffe.proto", "caffe"
    for each in file.message_type:
        for field in each.field:
            if field.type_name:
                field.type_name = field.type_name.replace(".protofit", ".caffe")
            field.name = {"iter_size": "richness", "pad": "padding"}.get(field.name, field.name)
    return binary_with(file.SerializeToString())


@SLIPS
def test_a_field_that_caffe_lacks_is_an_error(stock, in_block, in_solver, place, meant):
    with pytest.raises(NetError, match=rf"^{place}:.* Did you mean {meant}\?"):
        with_fields_checked(model_with(in_block, in_solver), stock)


@SLIPS
def test_without_caffe_a_near_miss_is_a_warning(in_block, in_solver, place, meant):
    model = with_fields_checked(with_fields_checked(model_with(in_block, in_solver), None), None)
    (warning,) = model.warnings
    assert (warning.code, warning.gravity) == ("misspelt_field", "danger")
    assert warning.message.startswith(place) and f"mean {meant}?" in warning.message


def pooled(settings):
    pool = f'layer {{ type: "Pooling" bottom: "x" top: "y" pooling_param {{ {settings} }} }}'
    return protofit.load('input: "x" input_shape { dim: [1, 3, 8, 8] }\n' + pool)


@pytest.mark.parametrize("word", ["AVG", "AVERAGE", "avg"])
def test_a_near_miss_of_a_choice_is_named(stock, word):
    model, meant = pooled(f"pool: {word} kernel_size: 2"), rf"has no pool {word}, .* mean AVE\?"
    (warning,) = with_fields_checked(model, None).warnings
    assert re.search(meant, warning.message)
    with pytest.raises(NetError, match=meant):
        with_fields_checked(model, stock)


def test_a_forks_choice_is_no_near_miss(stock):
    model = pooled("pool: MAXOUT kernel_size: 2")
    assert not with_fields_checked(model, None).warnings
    assert caffe_for(model, stock, Options())[0] is None


def test_a_near_miss_that_breaks_the_net_is_named_with_the_error():
    with pytest.raises(NetError, match=r"needs a kernel.* did you mean global_pooling\?"):
        protofit.estimate(pooled("global_pool: true"))


def test_the_fields_of_forks_are_no_near_misses():
    in_layer = "selu_param {} softmaxloss_param {} bn_param {} unpooling_param {}"
    model = model_with("hole: 2 kernel_d: 3 filter_stride: 1", "min_lr: 0", in_layer)
    assert not with_fields_checked(model, None).warnings


@pytest.mark.parametrize(
    ("in_block", "lack"),
    [("batch_size: 1", "field batch_size in convolution_param"), ("engine: MKL", "engine MKL")],
)
def test_the_test_is_by_message_and_by_value(stock, in_block, lack):
    with pytest.raises(NetError, match=f"has no {lack},"):
        with_fields_checked(model_with(in_block), stock)


def test_old_dialects_are_tested_as_they_are_written(stock):
    net = 'layers { name: "d" type: %s top: "d" blobs_lr: 1 layer { batchsize: 1 } }'
    v1 = net.replace("layer { batchsize: 1 }", "data_param { batch_size: 1 }")
    for text in (net % "DATA", v1 % "DATA"):
        assert not with_fields_checked(protofit.load(text), stock).warnings
    with pytest.raises(NetError, match="has no type IMAGE_SEG_DATA"):
        with_fields_checked(protofit.load(v1 % "IMAGE_SEG_DATA"), stock)


def test_a_fork_takes_its_own_fields_and_lacks_some_stock_ones(fork):
    assert not with_fields_checked(model_with("padding: 1", "richness: 2"), fork).warnings
    with pytest.raises(NetError, match="has no field iter_size"):
        with_fields_checked(model_with(in_solver="iter_size: 2"), fork)


def test_a_caffe_is_asked_for_one_field(stock, fork):
    answers = [has_field(each, "SolverParameter", "iter_size") for each in (stock, fork, None)]
    assert answers == [True, False, None]
    assert has_field(stock, "NetParameter", "iter_size") is False


@pytest.mark.parametrize("descriptor", [b"", b"caffe.proto\x12\x05caffe\x22\x7fcut short"])
def test_a_library_without_a_descriptor_is_not_read(descriptor):
    caffe = binary_with(descriptor)
    assert has_field(caffe, "SolverParameter", "iter_size") is None
    assert codes(with_fields_checked(model_with("strides: 2"), caffe)) == ["misspelt_field"]


def test_a_caffe_that_was_only_found_gives_way_to_a_forks_net(stock):
    caffe, (warning,) = caffe_for(model_with("hole: 2"), stock, Options())
    assert (caffe, warning.code) == (None, "another_caffe")
    assert "has no field hole" in warning.message
    assert caffe_for(model_with("hole: 2"), stock, Options(caffe=str(stock.path))) == (stock, ())
    assert caffe_for(model_with("strides: 2"), stock, Options()) == (stock, ())


@pytest.mark.parametrize(
    "command",
    [
        "fit --memory 2GiB",
        "set --batch-size 1",
        "estimate",
        "check --device cpu",
        "train --device cpu",
    ],
)
def test_every_command_stops_at_the_field(stock, command):
    solver = nets.solver(NET.format("strides: 2", ""))
    result = cli(*command.split(), str(solver), "--caffe", str(stock.path))
    assert result.status == 2
    assert "has no field strides" in result.err
