import re
import shlex

import pytest

from protofit.files import load
from protofit.plan import estimate
from protofit.tools.diagnose import diagnose
from tests.diagnose.support import PASTES, caffe_log
from tests.support import cli, write

PREFIX = "I0314 09:12:01.100000  4100 net.cpp:1] "
DEATH = (
    "F0314 09:12:03.100000  4100 syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)\n"
)


def values(settings):
    return settings.batch_size, settings.iter_size, settings.test_batch_sizes, settings.test_iters


def codes(diagnosis):
    return {warning.code for warning in diagnosis.warnings}


def write_files(log):
    """The files that the log came from."""
    solver, train, test = re.findall(r"(?s)parameters: \n(.*?)\nI1225", log)
    write("train.prototxt", train)
    write("test.prototxt", test)
    nets = 'train_net: "train.prototxt" test_net: "test.prototxt"'
    write("solver.prototxt", solver.replace('net: "train_val.prototxt"', nets))


@pytest.mark.parametrize(
    ("name", "phase"), [("setup", "setup"), ("test", "test"), ("backward", "train")]
)
def test_the_phase_is_found_with_or_without_the_stack(name, phase):
    log = caffe_log(name)
    for text in (log, log.partition("***")[0], log[log.index("F1225") :]):
        diagnosis = diagnose(text)
        assert (diagnosis.cause, diagnosis.framework) == ("gpu_memory", "caffe")
        assert diagnosis.phase == phase


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("", {"memory": "2GiB"}),
        ("", {"memory": "900MiB", "profile": "pascal"}),
        ("GPU 0: NVIDIA H200", {"memory": "1600MiB"}),
        ("GPU 0: Tesla K80", {"memory": "3GiB", "headroom": "1GiB"}),
    ],
)
def test_the_printed_command_finds_the_same_settings_in_the_files(head, options):
    write_files(caffe_log("test"))
    diagnosis = diagnose(f"{PREFIX}{head}\n{caffe_log('test')}", **options)
    batch, iter_size, (test_batch,), (test_iter,) = values(diagnosis.plan.settings)
    assert re.findall(r"(\w+): (\d+)", diagnosis.advice[0]) == [
        ("batch_size", str(batch)),
        ("iter_size", str(iter_size)),
        ("batch_size", str(test_batch)),
        ("test_iter", str(test_iter)),
    ]
    assert cli(*shlex.split(diagnosis.hints[1].command)[1:], "--no-verify").status == 0
    fitted = load("fitted/solver.prototxt")
    assert fitted.solver.iter_size == iter_size > 1
    assert fitted.solver.count(fitted.nets[1].test_iter) == test_iter
    assert [net.batch_size for net in estimate(fitted).nets] == [batch, test_batch]


def test_where_only_a_harmful_edit_fits_the_hints_work_with_the_printed_command():
    norm = 'layer {\n name: "bn"\n type: "BatchNorm"\n bottom: "data"\n top: "data"\n}\n'
    log = caffe_log("test").replace('layer {\n  name: "c1"', norm + 'layer {\n  name: "c1"')
    write_files(log)
    diagnosis = diagnose(log, memory="700MiB", profile="pascal")
    assert diagnosis.plan.fits is False
    assert "no harmless edit" in diagnosis.advice[0]
    (option,) = re.findall(r"--min-batch \d+", " ".join(diagnosis.advice))
    command = [*shlex.split(diagnosis.hints[-1].command)[1:], "--no-verify"]
    assert (cli(*command).status, cli(*command, *option.split()).status) == (1, 0)


@pytest.mark.parametrize("paste", PASTES)
def test_the_model_is_rebuilt_however_the_log_was_pasted(paste):
    log = caffe_log("backward")
    pasted, clean = (
        diagnose(each, memory="4GiB", overhead=0) for each in (PASTES[paste](log), log)
    )
    assert [file.data for file in pasted.plan.model.files] == [
        file.data for file in clean.plan.model.files
    ]
    assert pasted.advice == clean.advice
    assert pasted.phase == "train"


def test_a_log_that_ends_before_the_test_net_says_so():
    diagnosis = diagnose(caffe_log("setup"), memory="2GiB")
    batch, iter_size, test_batches, _ = values(diagnosis.plan.settings)
    assert (batch * iter_size, test_batches) == (256, ())
    assert batch < 256
    assert "test_net_missing" in codes(diagnosis)
    assert [net.batch_size for net in diagnosis.estimate.nets] == [256, 256]
    assert "or less in the test net" in diagnosis.advice[0]


def test_without_the_solver_the_factors_are_given():
    log = caffe_log("backward")
    diagnosis = diagnose(log[log.index("solver_mode") :], memory="2GiB")
    assert f"its iter_size × {diagnosis.plan.settings.iter_size}" in diagnosis.advice[0]


@pytest.mark.parametrize(
    "cut",
    [
        lambda log: log[log.index('name: "c3"') :],
        lambda log: log[: log.index('name: "c3"')] + "\n...\n" + log[log.index("F1225") :],
    ],
)
def test_no_settings_are_made_up_from_part_of_the_training_net(cut):
    diagnosis = diagnose(cut(caffe_log("backward")), memory="2GiB")
    assert (diagnosis.cause, diagnosis.plan) == ("gpu_memory", None)
    assert "no_model" in codes(diagnosis)
    assert "protofit fit solver.prototxt --memory 2GiB" in diagnosis.advice[0]


def test_each_net_gets_the_samples_that_its_own_shapes_show():
    log = caffe_log("backward").replace("    crop_size: 227\n", "")
    log = log.replace("50 3 227 227", "50 3 229 229")
    train, test = diagnose(log).estimate.nets
    assert (256, 3, 227, 227) in train.blobs.values()
    assert (50, 3, 229, 229) in test.blobs.values()


def test_clipping_follows_the_split():
    log = caffe_log("backward").replace(
        "gamma: 0.1", "gamma: 0.1\nclip_gradients: 10\niter_size: 2"
    )
    diagnosis = diagnose(log, memory="2GiB")
    assert f"clip_gradients: {5 * diagnosis.plan.settings.iter_size}" in diagnosis.advice[0]


def test_a_cudnn_build_is_named_when_it_would_fit():
    log = f"""{PREFIX}Initializing net from parameters:
        layer {{ name: "in" type: "Input" top: "x"
            input_param {{ shape {{ dim: 1 dim: 64 dim: 1000 dim: 1000 }} }} }}
        layer {{ name: "c" type: "Convolution" bottom: "x" top: "y"
            convolution_param {{ num_output: 8 kernel_size: 5 }} }}
        {PREFIX}Network initialization done.\n{DEATH}"""
    diagnosis = diagnose(log, memory="2GiB", profile="pascal")
    assert diagnosis.plan.fits is False
    assert "--engine cudnn" in " ".join(diagnosis.advice)
    assert "protofit fit deploy.prototxt" in diagnosis.advice[-1]


def test_a_model_that_should_have_fitted_points_at_the_rest_of_the_card():
    assert "protofit gpus" in diagnose(caffe_log("backward"), memory="24GiB").advice[0]


def test_a_layer_without_a_rule_makes_the_settings_a_guess():
    log = caffe_log("backward").replace('"LRN"', '"Novel"')
    diagnosis = diagnose(log, memory="2GiB", profile="pascal")
    assert diagnosis.plan.fits is None
    assert "guessed" in diagnosis.advice[0] and "predicted" not in diagnosis.advice[0]


def test_the_logs_shapes_correct_a_wrong_guess_in_the_printed_command_too():
    log = caffe_log("test").replace('"Pooling"', '"Novel"')
    log = re.sub(r"pooling_param \{[^}]*\}", "", log)
    write_files(log)
    diagnosis = diagnose(log, memory="2GiB", profile="pascal")
    assert diagnosis.estimate.nets[0].blobs == diagnose(caffe_log("test")).estimate.nets[0].blobs
    assert "--data-shape p1=96,27,27 " in diagnosis.hints[1].command
    fitted = cli(*shlex.split(diagnosis.hints[1].command)[1:], "--no-verify", "--json").json
    assert fitted["settings"]["batch_size"] == diagnosis.plan.settings.batch_size


def test_of_several_runs_the_last_to_fail_is_explained():
    first, second = caffe_log("backward"), caffe_log("test").replace("size: 256", "size: 128")
    diagnosis = diagnose(first + second)
    assert (diagnosis.phase, diagnosis.estimate.nets[0].batch_size) == ("test", 128)
    restarted = first + second.partition("F1225")[0]
    assert "later_run" in codes(diagnose(restarted))
    ending = f"{PREFIX}Iteration 20, loss = 0.1\n{PREFIX}Optimization Done.\n"
    assert diagnose(restarted + ending).cause == "none"


def test_a_cudnn_build_is_not_advised_to_its_owner():
    stack = "    @     0x7f0000002000  caffe::CuDNNConvolutionLayer<>::Forward_gpu()\n"
    assert "cuDNN build" in " ".join(diagnose(DEATH).advice)
    assert "cuDNN" not in " ".join(diagnose(DEATH + stack).advice)
    assert "cuDNN" not in " ".join(diagnose(DEATH, engine="cudnn").advice)


@pytest.mark.parametrize("quotes", ["“”", "””", "„“"])
def test_curly_quotes_are_read(quotes):
    log = caffe_log("test")
    curly = re.sub(r'"(.*)"', rf"{quotes[0]}\1{quotes[1]}", log)
    assert diagnose(curly, memory="2GiB").advice == diagnose(log, memory="2GiB").advice


@pytest.mark.parametrize(
    ("name", "pattern", "instead", "count"),
    [
        ("test", r'"(.*)"', r"«\1»", 0),
        ("setup", r'"(.*)"', r"«\1»", 0),
        ("test", r" +stride: 2\n", "", 1),
        ("test", r'  name: "hidden"\n', "", 1),
        ("test", r".*Initializing net from.*\n", "", 1),
        ("test", r"momentum: .*", "[snip]", 1),
        ("setup", r" +stride: 2", "  ...", 1),
    ],
)
def test_a_model_that_is_read_only_in_part_gives_no_figure(name, pattern, instead, count):
    found = diagnose(re.sub(pattern, instead, caffe_log(name), count=count), memory="2GiB")
    assert (codes(found), found.plan) == ({"no_model"}, None)


def test_a_field_that_the_logs_caffe_printed_is_not_called_misspelt():
    text = caffe_log("backward")
    forked = text.replace("num_output:", "strides: 1 num_output:")
    found = diagnose(forked, memory="2GiB")
    assert "foreign_fields" in codes(found) and "misspelt_field" not in codes(found)
