import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import protofit
from protofit import OptionError
from protofit.edit import Editor, Step
from protofit.files.writing import write_to
from protofit.machine import Caffe
from protofit.sizes import MIB
from tests import nets
from tests.nets import BODY, changed, classifier, codes, conv, database, inputs, message
from tests.support import SAMPLES, pycaffe

CAFFENET = protofit.load(SAMPLES / "caffenet/solver.prototxt")


def fit(model, memory, **options):
    return protofit.fit(
        model,
        memory=memory,
        **{"headroom": 0, "overhead": 0, "engine": "caffe", "verify": False, **options},
    )


def need(model, **values):
    return protofit.set(model, engine="caffe", overhead=0, **values).after.total_bytes


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


@st.composite
def recipes(draw):
    batch, passes = draw(st.sampled_from([1, 6, 16, 40, 97])), draw(st.integers(1, 4))
    test_batch, test_iter = draw(st.sampled_from([1, 7, 12, 50])), draw(st.integers(1, 6))
    net = database("TRAIN", batch, 12) + database("TEST", test_batch, 12) + BODY
    model = protofit.load(f"iter_size: {passes}\ntest_iter: {test_iter}\n", net=net)
    return model, batch, batch * passes, test_batch, test_batch * test_iter


@settings(max_examples=40)
@given(recipes(), st.floats(0.01, 1.5), st.booleans())
def test_fit_chooses_what_trying_every_allowed_pair_would(editor, share, grow):
    model, batch, effective, test_batch, scored = editor
    budget = int(need(model) * share) + 1
    fitting = (
        (size, test)
        for size in reversed(divisors(effective))
        for test in reversed(divisors(scored))
        if (grow or size <= batch) and min(size / 8, test_batch) <= test <= test_batch
        if need(model, batch_size=size, test_batch_size=test) <= budget
    )
    best, plan = next(fitting, None), fit(model, budget, grow=grow)
    assert plan.fits == (best is not None)
    if best:
        chosen = plan.settings
        assert (chosen.batch_size, *chosen.test_batch_sizes) == best
        assert protofit.estimate(plan.model, engine="caffe", overhead=0).total_bytes <= budget
        assert chosen.batch_size * plan.model.solver.iter_size == effective
        assert chosen.test_batch_sizes[0] * plan.model.solver.param.test_iter[0] == scored
        assert fit(plan.model, budget, grow=grow).changes == ()


def scored_with_ignore_label(body=BODY):
    settings = nets.only("TEST") + "accuracy_param { ignore_label: 0 }"
    accuracy = nets.layer("Accuracy", "accuracy", "score label", settings)
    return protofit.load(classifier(batch=16, test_batch=48, body=body + accuracy))


def test_a_test_batch_on_which_scores_depend_is_kept_as_large_as_it_can_be():
    model = scored_with_ignore_label()
    kept = fit(model, need(model, batch_size=4))
    assert kept.settings.batch_sizes == (4, 48)
    assert kept.training == "identical"
    assert "results_depend_on_batch" not in codes(kept)
    lowered = fit(model, need(model, batch_size=1, test_batch_size=24))
    assert lowered.settings.batch_sizes == (1, 24)
    assert "'accuracy'" in message(lowered, "results_depend_on_batch")


def test_training_is_not_changed_for_the_sake_of_test_scores():
    norm = nets.layer("BatchNorm", "norm", "conv")
    body = conv("conv", "data") + norm + nets.dense("score", "norm") + nets.softmax_loss()
    model = scored_with_ignore_label(body)
    plan = fit(model, need(model, test_batch_size=24))
    assert (plan.settings.batch_sizes, plan.training) == ((16, 24), "identical")
    assert "results_depend_on_batch" in codes(plan)


@settings(max_examples=25)
@given(
    recipes(),
    st.sampled_from([{}, {"squeeze": True}, {"min_crop": 4}, {"min_crop": 4, "prefer": "crop"}]),
)
def test_more_memory_never_gives_a_smaller_batch(editor, options):
    model = editor[0]
    plans = [
        fit(model, int(need(model) * share) + 1, **options)
        for share in (0.01, 0.03, 0.1, 0.3, 0.6, 1)
    ]
    sizes = [plan.settings.batch_size if plan.fits else 0 for plan in plans]
    assert sizes == sorted(sizes)
    assert sizes[-1] == editor[1]
    assert all(plan.after.total_bytes <= plan.budget_bytes for plan in plans if plan.fits)


def test_headroom_comes_off_the_memory():
    assert protofit.fit(CAFFENET, memory="10000MiB", verify=False).budget_bytes == 9000 * MIB
    assert fit(CAFFENET, "8GiB", headroom="1GiB").budget_bytes == 7168 * MIB


def test_inference_takes_the_largest_batch_whether_it_divides_or_not():
    model = protofit.load(SAMPLES / "caffenet/deploy.prototxt")
    assert changed(fit(model, need(model, batch_size=7))) == [("dim", 10, 7)]


def test_a_batch_that_the_net_does_not_accept_is_passed_over():
    model = protofit.load(
        inputs("data", 10, 100)
        + nets.layer("Slice", "halves", "data", "slice_param { axis: 0 }", "a b")
    )
    assert fit(model, need(model, batch_size=8) - 1).settings.batch_size == 6


def test_when_nothing_fits_the_advice_works():
    known = {"engine": "caffe", "profile": "pascal", "verify": False}
    plan = protofit.fit(CAFFENET, memory="1GiB", **known)
    assert (plan.fits, plan.changes, plan.after) == (False, (), None)
    with pytest.raises(protofit.EditError):
        plan.write("out")
    advice = " ".join(plan.advice)
    least, crop = (
        int(re.search(pattern, advice)[1])
        for pattern in (r"--memory (\d+)MiB", r"--min-crop (\d+)")
    )
    outcomes = [
        protofit.fit(CAFFENET, **known, **options).fits
        for options in (
            {"memory": least * MIB},
            {"memory": (least - 1) * MIB},
            {"memory": "1G", "min_crop": crop},
            {"memory": "1G", "min_crop": crop + 1},
        )
    ]
    assert outcomes == [True, False, True, False]


def test_cudnn_is_named_as_the_cure_at_batch_one():
    model = protofit.load(inputs("data", 1, 64, 500, 500) + conv("conv", "data", 64, 3))
    assert any("--engine cudnn" in line for line in fit(model, "300MiB").advice)


def test_a_caffe_without_iter_size_is_offered_another_effective_batch(monkeypatch, no_caffe_found):
    monkeypatch.setattr(Caffe, "has_iter_size", False)
    model, old = protofit.load(classifier(test_iter=None)), {"caffe": sys.executable}
    budget = need(model, batch_size=4)
    plan = fit(model, budget, **old)
    assert plan.fits is False
    assert any("--effective-batch 4" in line for line in plan.advice)
    assert changed(fit(model, budget, effective_batch=4, **old)) == [("batch_size", 16, 4)]
    with pytest.raises(protofit.EditError, match=r"no iter_size.*--effective-batch 4"):
        protofit.set(model, batch_size=4, **old)
    assert "no_iter_size" in codes(protofit.set("net.prototxt", batch_size=4, **old))


def test_min_batch():
    plan = fit(CAFFENET, "1GiB", min_batch=64)
    assert plan.fits is False
    assert (
        f"It would fit with --min-batch {fit(CAFFENET, '1GiB').settings.batch_size}." in plan.advice
    )


def test_a_model_that_fits_gets_no_advice():
    assert fit(CAFFENET, "4GiB").advice == ()


def test_the_crop_goes_last_unless_it_is_preferred():
    model = protofit.load(classifier(crop=40))
    assert (
        fit(model, need(model, batch_size=1, test_batch_size=1), min_crop=10).settings.crop_size
        == 40
    )
    last = fit(
        model, need(model, batch_size=1, test_batch_size=1, crop_size=25), min_crop=10
    ).settings
    assert (last.batch_size, last.crop_size) == (1, 25)
    first = fit(
        model, need(model, test_batch_size=2, crop_size=25), min_crop=10, prefer="crop"
    ).settings
    assert (first.batch_size, first.crop_size) == (16, 25)
    both = fit(
        model,
        need(model, batch_size=4, test_batch_size=1, crop_size=30),
        min_crop=30,
        prefer="crop",
    ).settings
    assert (both.batch_size, both.crop_size) == (4, 30)


def test_grow_only_reports_what_would_change_training():
    model = protofit.load(classifier(batch=4, settings="iter_size: 4"), data_shape="3,14,14")
    plan = fit(model, need(model, batch_size=50, effective_batch=50), grow=True)
    assert changed(plan) == [("batch_size", 4, 16), ("iter_size", 4, 1)]
    assert "room for a batch of 50" in plan.advice[0]
    assert "room for a crop of 14" in plan.advice[1]


def test_squeeze_goes_before_the_batch_and_only_as_far_as_needed():
    assert fit(CAFFENET, "8GiB", squeeze=True).changes == ()
    assert "batch of 256" in message(fit(CAFFENET, "3500MiB"), "try_squeeze")
    plan = fit(CAFFENET, need(CAFFENET) - 1, squeeze=True)
    assert (changed(plan), plan.training) == ([("prefetch", None, 3)] * 2, "identical")
    assert "saves 180 MiB" in message(plan, "squeezed_prefetch")
    assert "2017" in message(plan, "squeezed_prefetch")


def test_real_caffe_trains_a_squeezed_net(caffe_python):
    source = (Path(__file__).parents[1] / "memory/figures/data/train_lmdb").resolve()
    Path("db").mkdir()
    Path("db/data.mdb").write_bytes((source / "data.mdb").read_bytes())
    grouped = conv("wide", "data", 64, 1) + conv("conv", "wide", 64, 3, "group: 64")
    model = protofit.load(
        nets.solver(
            database(None, 2, 9, source="db")
            + grouped
            + nets.dense("score", "conv", 10)
            + nets.softmax_loss()
        )
    )
    editor = Editor(model)
    settings = replace(editor.current, savings=(Step("prefetch", rank=9), Step("engine", "conv")))
    squeezed = model.edited(editor.edits(settings))
    assert re.search(b"prefetch: 1.*engine: CAFFE", squeezed.files[1].data, re.DOTALL)
    script = """
        def trained(path):
            solver = caffe.get_solver(path)
            solver.step(3)
            return solver.net.params["conv"][0].data.copy()
        print(json.dumps(bool((trained(sys.argv[1]) == trained(sys.argv[2])).all())))
    """
    assert pycaffe(
        caffe_python, script, "solver.prototxt", write_to(squeezed, Path("out")).paths[0]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"prefer": "crop"},
        {"grow": True, "squeeze": True},
        {"min_batch": 512},
        {"min_crop": 300},
        {"device": "cpu", "gpu": [0]},
        {"device": "cpu", "engine": "cudnn"},
        {"headroom": "100%"},
        {"gpu": [0, 0]},
    ],
)
def test_options_that_contradict(options):
    with pytest.raises(OptionError):
        fit(CAFFENET, "2GiB", **options)
