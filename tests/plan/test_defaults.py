"""With no option given, "it fits" is true on any card, and `fit` does no harm."""

import re
from pathlib import Path

import pytest

import protofit
from protofit.memory import PROFILES
from tests import nets
from tests.nets import codes, conv, layer, message
from tests.support import SAMPLES, cli, write

CAFFENET = SAMPLES / "caffenet/solver.prototxt"
PASCAL = {"profile": "pascal", "verify": False}
HEAD = nets.pool("score", "x", "pool: AVE global_pooling: true") + nets.softmax_loss()

pytestmark = pytest.mark.usefixtures("no_caffe_found", "no_driver")


def test_the_answer_for_an_unknown_card_fits_under_every_profile():
    plan = protofit.fit(CAFFENET, memory="2GiB")
    assert plan.fits and plan.training == "identical"
    for profile in PROFILES:
        assert protofit.estimate(plan.model, profile=profile).total_bytes <= plan.budget_bytes
    cheapest = protofit.fit(CAFFENET, memory="2GiB", profile="pascal").settings.batch_size
    assert cheapest > plan.settings.batch_size
    assert f"--profile pascal allows a batch of {cheapest}" in message(plan, "assumed_profile")


@pytest.mark.parametrize("stack", ["h200-plain", "h200-cudnn9", "h200-cudnn9-uncapped"])
def test_it_trains_on_a_pretend_card_that_it_has_not_seen(stack, request):
    plan = protofit.fit(CAFFENET, memory="2GiB")
    card = request.getfixturevalue("pretend_card")(stack, 2048)
    assert card.trains(plan.write("fitted").paths[0], plan.model.root)


def test_where_only_some_profiles_fit_they_are_named():
    result = cli("fit", CAFFENET, "--memory", "1500MiB", "-o", "out")
    assert result.status == 1 and result.out.startswith("It does not fit on every card.")
    assert "\n  --profile pascal for a GTX 10 or older card, CUDA up to 10.1 and" in result.out
    assert "--profile hopper" not in result.text


def test_a_plain_answer_takes_ten_lines_at_most():
    report = cli("fit", CAFFENET, "--memory", "2GiB").out.rpartition("\n\n")[2]
    assert report.startswith("It fits: ") and len(report.splitlines()) <= 10


def fed_by_a_script():
    shapes = f"input_param {{ {nets.shape(64, 3, 224, 224)} {nets.shape(64)} }}"
    return nets.solver(
        layer("Input", "in", "", shapes, "data label") + conv("x", "data", 64) + HEAD
    )


def test_a_cheaper_card_is_not_said_to_keep_a_net_that_was_asked_to_grow():
    def told(**options):
        plan = protofit.fit(SAMPLES / "caffenet/deploy.prototxt", memory="2GiB", **options)
        return any("stay as it is" in notice.message for notice in plan.warnings)

    assert told() and not told(max_crop=2000)


def test_a_net_that_a_script_fills_keeps_its_batch():
    plan = protofit.fit(fed_by_a_script(), memory="700MiB", **PASCAL)
    assert plan.fits is False and "--effective-batch 14, at a batch of 14" in plan.hints[0]
    plan = protofit.fit(fed_by_a_script(), memory="700MiB", effective_batch=14, **PASCAL)
    assert (plan.settings.batch_size, plan.settings.iter_size) == (14, 1)
    assert not protofit.fit(fed_by_a_script(), memory="700MiB", effective_batch=28, **PASCAL).fits


def test_labels_from_a_script_are_enough_to_keep_the_batch():
    images = f"dummy_data_param {{ {nets.shape(64, 3, 224, 224)} }}"
    net = layer("DummyData", "data", "", images) + nets.inputs("label", 64)
    solver = nets.solver(net + conv("x", "data", 64) + HEAD)
    assert protofit.fit(solver, memory="700MiB", **PASCAL).fits is False
    assert protofit.set(solver, batch_size=8).training == "changed"


def test_set_says_that_more_passes_change_what_a_script_trains():
    plan = protofit.set(fed_by_a_script(), batch_size=8)
    assert plan.training == "changed" and "fed_by_script" in codes(plan)


def test_a_target_beside_other_data_is_taken_for_zeros_and_the_user_is_told():
    images = layer("DummyData", "data", "", "dummy_data_param { shape { dim: [64, 4] } }")
    score = layer("InnerProduct", "score", "data", "inner_product_param { num_output: 3 }")
    loss = nets.inputs("target", 64, 3) + layer("EuclideanLoss", "loss", "score target")
    plan = protofit.set(nets.solver(images + score + loss), batch_size=8)
    assert plan.training == "identical"
    assert "is taken to hold zeros" in nets.message(plan, "fed_by_script")


def test_a_test_batch_does_not_go_first_where_a_split_may_change_training():
    center = layer("CenterLoss", "center", "score label", "loss_weight: 0.01")
    solver = nets.classifier(64, 64, crop=224, body=conv("x", "data", 64) + HEAD + center)
    memory = protofit.set(solver, batch_size=32, test_batch_size=4, profile="pascal").after
    plan = protofit.fit(solver, memory=int(memory.total_bytes * 1.3), headroom=0, **PASCAL)
    assert plan.settings.batch_size == 32 and plan.settings.test_batch_sizes[0] < 64


def test_digits_users_get_their_two_numbers():
    def data(stage, batch):
        return nets.database(None, batch, 224).replace("\n}", f' include {{ stage: "{stage}" }} }}')

    net = write("net.prototxt", data("train", 64) + data("val", 32) + conv("x", "data", 64) + HEAD)
    result = cli("fit", net, "--memory", "1GiB", "--profile", "pascal")
    assert "It fits: Batch size 8, Batch Accumulation 8." in result.out
    assert result.out.count("batch_size: 8") == 2  # DIGITS has one field for both.


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (layer("BatchNorm", "norm", "x", tops="x"), "takes its mean and variance"),
        (
            layer("Parameter", "b", settings=f"parameter_param {{ {nets.shape(64)} }}")
            + layer("Bias", "add", "x b", tops="x"),
            "learns from only the last",
        ),
    ],
    ids=["BatchNorm", "Parameter"],
)
def test_where_only_a_harmful_batch_fits_nothing_is_written(middle, named):
    solver = nets.solver(nets.database(None, 64, 224) + conv("x", "data", 64) + middle + HEAD)
    words = ["fit", solver, "--memory", "650MiB", "--profile", "pascal", "-o", "out"]
    result = cli(*words)
    assert result.status == 1 and not Path("out").exists()
    hint = next(line for line in result.out.splitlines() if "--min-batch" in line)
    assert named in hint
    assert cli(*words, *re.search(r"--min-batch \d+", hint)[0].split()).status == 0
