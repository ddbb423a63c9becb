"""`fit` on a pretend card whose memory follows the model. These are simulations."""

import pytest

import protofit
from tests import nets
from tests.nets import codes, conv, layer, message
from tests.support import SAMPLES

CAFFENET = SAMPLES / "caffenet/solver.prototxt"
OWN_STACKS = {
    "h200-plain": "hopper",
    "h200-cudnn9": "hopper",
    "h200-cudnn9-uncapped": "hopper-uncapped",
}


def deep(blocks):
    """Four handles for each block, in each of two nets."""
    body, last = "", "data"
    for name in (f"conv{number}" for number in range(blocks)):
        body += conv(name, last, 16, 3, "pad: 1") + layer("ReLU", f"{name}_relu", name, tops=name)
        last = name
    body += nets.dense("score", last) + nets.softmax_loss()
    return nets.classifier(batch=64, test_batch=16, crop=128, body=body)


def trains(card, plan):
    return card.trains(plan.write("fitted").paths[0], plan.model.root)


@pytest.mark.parametrize("stack", OWN_STACKS)
def test_the_first_answer_is_right_on_a_profiles_own_stack(pretend_card, stack):
    card = pretend_card(stack, 4096)
    predicted = protofit.fit(CAFFENET, caffe=card.caffe, verify=False)
    assert predicted.after.profile.name == OWN_STACKS[stack]
    assert predicted.settings.batch_size < 256 and trains(card, predicted)
    plan = protofit.fit(CAFFENET, caffe=card.caffe)
    assert (plan.verified, plan.trials, plan.settings) == ("gpu", 1, predicted.settings)
    assert plan.peak_bytes == pytest.approx(plan.after.total_bytes, rel=0.01)
    assert "threads" in message(plan, "stand_in_data")


def test_a_net_whose_handles_alone_fill_the_card(pretend_card):
    card, solver = pretend_card("h200-cudnn9", 2048), deep(30)
    assert protofit.check(solver, caffe=card.caffe).phase == "setup"
    assert protofit.fit(solver, caffe=card.caffe, squeeze=False, verify=False).fits is False
    plan = protofit.fit(solver, caffe=card.caffe)
    assert (plan.verified, plan.trials, plan.training) == ("gpu", 1, "identical")
    assert "squeezed_engine" in codes(plan) and trains(card, plan)


def test_a_near_miss_takes_one_more_run(pretend_card):
    card = pretend_card("h200-cudnn9", 3000)
    memory = protofit.fit(CAFFENET, caffe=card.caffe, headroom=0, verify=False).after.total_bytes
    card = pretend_card({"context": 586 + 200}, memory // 2**20 + 1)
    plan = protofit.fit(CAFFENET, caffe=card.caffe, headroom=0)
    assert (plan.verified, plan.trials) == ("gpu", 2) and trains(card, plan)


@pytest.mark.parametrize(
    ("stack", "profile"),
    [
        ({"context": 1700}, None),
        ({"handle": 30}, None),
        ({}, "pascal"),
        ({"context": 250, "thread": 1, "handle": 0.4, "winograd": True}, None),
    ],
    ids=["a large context", "costly handles", "a wrong profile", "all far smaller"],
)
def test_an_unknown_stack_takes_three_runs_at_most(pretend_card, stack, profile):
    card, solver = pretend_card(stack, 2800), deep(12)
    predicted = protofit.fit(solver, caffe=card.caffe, profile=profile, verify=False)
    plan = protofit.fit(solver, caffe=card.caffe, profile=profile)
    assert plan.verified == "gpu" and 1 < plan.trials == card.runs <= 3
    assert plan.settings != predicted.settings
    assert plan.settings.batch_size >= 16 and trains(card, plan)


def test_the_ways_out_allow_for_what_the_runs_measured(pretend_card):
    card, solver = pretend_card({"context": 1500}, 1950), deep(12)
    plan = protofit.fit(solver, caffe=card.caffe)
    assert plan.fits is False and "It would fit with --headroom 0" in " ".join(plan.advice)
    assert trains(card, protofit.fit(solver, caffe=card.caffe, headroom=0))


def test_the_ways_out_are_unsure_after_a_death(pretend_card):
    card, solver = pretend_card({"context": 1500}, 1750), deep(12)
    advice = " ".join(protofit.fit(solver, caffe=card.caffe).advice)
    assert "It may fit with --min-crop" in advice
    assert "would fit" not in advice and "--headroom" not in advice


def test_what_cannot_fit_is_known_after_two_runs(pretend_card):
    card = pretend_card({"context": 3000}, 3072)
    plan = protofit.fit(deep(12), caffe=card.caffe)
    assert (plan.fits, plan.trials) == (False, 2)
    assert "would fit" not in " ".join(plan.advice) and "--headroom" not in " ".join(plan.advice)
