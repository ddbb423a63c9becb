"""`--fold`: what becomes of which layers, in every net. test_fuzzed.py checks the arithmetic."""

import runpy
import shutil

import pytest

import protofit
from protofit import EditError
from tests import nets
from tests.nets import codes, layer, message, only
from tests.savings.parts import (
    FIXED,
    IMAGE,
    PASCAL,
    STORED,
    conv,
    layers,
    norm,
    scale,
    trained,
    write_weights,
)
from tests.support import PROJECT, SAMPLES, cli, write

FROZEN = conv(more=FIXED)
SHARED = 'param { name: "w" lr_mult: 0 }'
SHARED_NORM = STORED + "".join(f'param {{ name: "s{n}" lr_mult: 0 }} ' for n in range(3))


def fold(source, **reading):
    model = protofit.load(source, **reading)
    return protofit.set(model, fold=True, weights=write_weights(model))


@pytest.mark.parametrize(
    ("body", "folded"),
    [
        (FROZEN + norm() + scale(), "conv:Convolution"),
        (FROZEN + norm(), "conv:Convolution"),
        (conv() + norm() + scale(), "conv:Convolution norm:Scale"),
        (conv(more=FIXED, bias=True) + norm(), "conv:Convolution norm:Scale"),
        (conv() + norm() + scale(more=""), "conv:Convolution norm:Scale scale:Scale"),
        (FROZEN + norm() + scale(more=FIXED), "conv:Convolution scale:Scale"),
        (conv(more='param { name: "alone" lr_mult: 0 }') + norm(), "conv:Convolution"),
        (
            conv(more=SHARED) + norm() + conv("twin", more=SHARED),
            "conv:Convolution norm:Scale twin:Convolution",
        ),
        (
            conv("a", more=FIXED)
            + layer("Silence", "other", "a", only("TEST"), "")
            + norm(bottom="a", top="conv"),
            "a:Convolution norm:Scale",
        ),
        (FROZEN + norm(more=STORED + only("TRAIN")) + norm(more=only("TEST")), "conv:Convolution"),
        (
            conv("a")
            + layer("Concat", "v", "a")
            + norm(bottom="v")
            + scale(bottom="v", top="conv"),
            "a:Convolution v:Concat norm:Scale scale:Scale",
        ),
    ],
    ids=[
        "frozen",
        "no Scale",
        "it learns",
        "its bias learns",
        "both learn",
        "the Scale's bias learns",
        "named weights",
        "shared weights",
        "a reader in the test net",
        "one for each phase",
        "it writes over a view",
    ],
)
def test_what_the_layers_become(body, folded):
    plan = fold(trained(body))
    assert layers(plan.model.nets[0]) == folded
    assert layers(plan.model.nets[1]).replace("other:Silence ", "") == folded
    assert plan.training == "identical"
    assert plan.after.buffer_bytes < plan.before.buffer_bytes


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (conv(), "no BatchNorm"),
        (FROZEN + norm(more="") + scale(), "only with --freeze-norm.*'norm'"),
        (FROZEN + layer("BN", "norm", "conv", "bn_param { frozen: true }", "conv"), "a fork's"),
        (FROZEN + norm(more="batch_norm_param { scale_bias: true }"), "a fork's.*'norm'"),
        (FROZEN + norm(more=STORED + "propagate_down: false"), "unusual"),
        (
            FROZEN
            + norm(more=STORED + only("TRAIN"))
            + norm(more=only("TEST") + "batch_norm_param { eps: 0.1 }"),
            "nets differ",
        ),
        (
            FROZEN + norm(more=SHARED_NORM) + norm("live", more=SHARED_NORM[len(STORED) :]),
            "live.*'live'.*'norm'",
        ),
    ],
)
def test_nothing_to_fold_is_said_with_the_reason(body, reason):
    with pytest.raises(EditError, match=f"nothing to fold: .*{reason}"):
        fold(trained(body))


def test_a_forks_filter_is_left_alone_and_named():
    settings = "convolution_param { num_output: 4 kernel_size: 1 }"
    plan = fold(IMAGE + layer("ConvolutionDepthwise", "conv", "data", settings) + norm())
    assert layers(plan.model.nets[0]) == "conv:ConvolutionDepthwise norm:Scale"
    assert "'conv'" in message(plan, "not_folded")


def test_outputs_keep_their_names_and_other_layers_their_bytes():
    rest = "# Mine.\nlayer{ name:'relu' type:'ReLU' bottom:'out' top:'out' }  # Also mine.\n"
    plan = fold(IMAGE + conv() + norm(top="normed") + scale(bottom="normed", top="out") + rest)
    assert plan.model.nets[0].layers[1].tops == ("out",)
    text = plan.model.files[0].data.decode()
    assert text.startswith(IMAGE) and text.endswith(rest)
    assert message(plan, "blobs_gone").endswith("'conv', 'normed'")


@pytest.mark.parametrize(
    ("body", "deployed", "folded"),
    [
        (conv() + norm(), conv() + norm(more=""), "conv:Convolution norm:Scale"),
        (FROZEN + norm(), conv() + norm(more="", top="out"), "conv:Convolution"),
        (FROZEN + norm() + scale(), conv() + norm(), "conv:Convolution"),
    ],
    ids=["it learns in training", "other blobs", "the deploy net ends before the Scale"],
)
def test_a_deploy_net_is_folded_as_the_training_net_is(body, deployed, folded):
    deploy = write("deploy.prototxt", nets.inputs("data", 1, 3, 12, 12) + deployed)
    model = fold(trained(body), deploy=deploy).model
    assert layers(model.deploys[0]) == folded
    assert layers(model.nets[0]) == folded + " scale:Scale" * ("scale" in body)


def test_another_stage_is_folded_alike_and_its_readers_count():
    staged = 'include { stage: "features" } '
    body = FROZEN + layer("Silence", "other", "conv", staged, "") + norm(top="normed")
    body += conv("more", "normed", FIXED + staged) + norm("last", "more", STORED + staged)
    solver = trained(body, "normed")
    weights = write_weights(protofit.load("net.prototxt", stage=["features"], mode="train"))
    (definition,) = protofit.set(solver, fold=True, weights=weights).model.definitions
    assert layers(definition) == "conv:Convolution other:Silence norm:Scale more:Convolution"


def test_a_fine_tuned_net_folds_further_for_inference():
    plan = fold(IMAGE + conv() + scale("norm") + scale(more=""))
    assert layers(plan.model.nets[0]) == "conv:Convolution"
    assert "for inference" in message(plan, "folded")


def test_clipped_gradients_of_frozen_layers_are_not_the_same_training():
    solver = trained("force_backward: true\n" + FROZEN + norm(), settings="clip_gradients: 1")
    assert fold(solver).training == "approximate"


def test_the_estimate_needs_no_weights():
    net = IMAGE + conv() + norm() + scale()
    plain = protofit.estimate(IMAGE + conv(bias=True), **PASCAL)
    assert protofit.estimate(net, fold=True, **PASCAL).buffer_bytes == plain.buffer_bytes
    assert cli("set", write("net.prototxt", net), "--fold", "-o", "out").status == 2


def test_fit_offers_it_without_weights_and_the_hint_works():
    net = write("net.prototxt", nets.inputs("data", 1, 4, 4096, 4096) + conv() + norm() + scale())
    plan = protofit.fit(net, memory="1GiB", verify=False, **PASCAL)
    assert plan.fits is False and "folded" not in codes(plan)
    assert any("--fold --weights FILE" in hint for hint in plan.hints)
    weights = write_weights(net)
    assert protofit.fit(net, memory="1GiB", verify=False, fold=True, weights=weights, **PASCAL).fits


def test_the_manuals_example_gives_the_batches_that_it_names():
    shutil.copytree(SAMPLES / "resnet", "sample_models/resnet")
    page = (PROJECT / "docs/savings.md").read_text(encoding="utf-8")
    script, *commands = (line.split()[2:] for line in page.splitlines() if line.startswith("$ "))
    runpy.run_path(*script, run_name="__main__")
    batches = [cli(*words, "--json").json["settings"]["batch_size"] for words in commands]
    assert f"a batch of {batches[1]}, at" in page and f"second gives {batches[2]}," in page
