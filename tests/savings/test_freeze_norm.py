"""`--freeze-norm`, and the statistics that `--freeze-to` freezes."""

import pytest

import protofit
from protofit import EditError, OptionError
from tests import nets
from tests.nets import changed, codes, layer, only
from tests.savings.parts import IMAGE, PASCAL, conv, layers, norm, scale, trained, write_weights
from tests.support import write

LIVE = "batch_norm_param { use_global_stats: false }"
BODY = conv() + norm(more="") + scale(more="")


def test_every_net_keeps_its_statistics_and_the_rest_learns():
    deploy = write("deploy.prototxt", nets.inputs("data", 1, 3, 12, 12) + conv() + norm(more=LIVE))
    model = protofit.load(trained(BODY), deploy=deploy)
    plan = protofit.set(model, freeze_norm=True, weights=write_weights(model))
    assert changed(plan) == [("use_global_stats", False, True), ("use_global_stats", None, True)]
    assert plan.training == "changed"


def test_any_batch_will_then_do_and_fit_offers_it():
    weights = write_weights(trained(BODY), without=["score"])
    solver = trained(BODY, batch=64, crop=1024)
    options = {"memory": "1GiB", "verify": False, **PASCAL}
    refused = protofit.fit(solver, **options)
    assert refused.fits is False
    assert any("--freeze-norm --weights FILE" in hint for hint in refused.hints)
    assert any("--freeze-norm --fold --weights FILE" in hint for hint in refused.hints)
    plan = protofit.fit(solver, freeze_norm=True, weights=weights, **options)
    assert plan.fits and plan.settings.batch_size < 8
    assert not {"batch_norm", "small_batch_norm"} & set(codes(plan))


def test_it_combines_with_folding():
    solver = trained(BODY)
    plan = protofit.set(solver, freeze_norm=True, fold=True, weights=write_weights(solver))
    assert layers(plan.model.nets[0]) == "conv:Convolution norm:Scale scale:Scale"


def test_a_net_that_is_frozen_already_trains_as_before():
    solver = trained(conv() + norm())
    plan = protofit.set(solver, freeze_norm=True, weights=write_weights(solver))
    assert (plan.changes, plan.training) == ((), "identical")


def test_statistics_that_the_weights_lack_are_not_frozen_at_zero():
    solver = trained(BODY)
    with pytest.raises(EditError, match=r"'norm' is not in .*no statistics"):
        protofit.set(solver, freeze_norm=True, weights=write_weights(solver, without=["norm"]))


def test_a_forks_layer_is_frozen_in_its_own_way():
    solver = trained(conv() + layer("BN", "norm", "conv", tops="conv"))
    plan = protofit.set(solver, freeze_norm=True, weights=write_weights(solver))
    assert changed(plan) == [("frozen", None, True)]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (conv(), "no BatchNorm"),
        (conv() + norm(more="batch_norm_param { scale_bias: true }"), "no setting that freezes"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(body, complaint):
    with pytest.raises(EditError, match=complaint):
        protofit.estimate(trained(body), freeze_norm=True)
    with pytest.raises(OptionError, match="about training"):
        protofit.estimate(IMAGE + BODY, freeze_norm=True)


def test_freeze_to_keeps_a_test_net_from_changing_the_statistics():
    solver = trained(conv() + norm(more=only("TRAIN")) + norm(more=only("TEST") + LIVE))
    assert ("use_global_stats", False, True) in changed(protofit.set(solver, freeze_to="norm"))


def test_freeze_to_refuses_a_layer_that_its_fork_always_trains():
    solver = trained(conv() + norm(more="batch_norm_param { scale_bias: true }"))
    with pytest.raises(EditError, match="whatever lr_mult says"):
        protofit.set(solver, freeze_to="norm")
