"""The search on nets with many test nets, or that refuse most batches."""

import pytest

import protofit
from protofit.sizes import MIB

TAIL = """
layer { name: "s" type: "Reduction" bottom: "x" top: "s" reduction_param { axis: 1 } }
layer { name: "c" type: "Reshape" bottom: "s" top: "c" reshape_param { shape { dim: [0, 1] } } }
layer { name: "f" type: "InnerProduct" bottom: "c" top: "f" inner_product_param { num_output: 2 } }
layer { name: "l" type: "SoftmaxWithLoss" bottom: "f" bottom: "y" top: "l" }
"""
HALVES = """
layer { name: "h" type: "Slice" bottom: "f" top: "a" top: "b" slice_param { axis: 0 } }
layer { name: "z" type: "Silence" bottom: "a" bottom: "b" }
"""


def data(width, rule):
    return f"""layer {{ name: "d" type: "DummyData" top: "x" top: "y" include {{ {rule} }}
        dummy_data_param {{ shape {{ dim: [8, {width}] }} shape {{ dim: 8 }} }} }}"""


def with_test_nets(widths, rule='stage: "s{0}"', state='stage: "s{0}"', tail=TAIL):
    tests = (data(width, f"phase: TEST {rule.format(n)}") for n, width in enumerate(widths))
    states = (f"test_iter: 1 test_state {{ {state.format(n)} }}" for n in range(len(widths)))
    net = data(1000, "phase: TRAIN") + "".join(tests) + tail
    return protofit.load(f"net_param {{ {net} }} test_interval: 1 {' '.join(states)}")


def fit(model, mib, **options):
    how = {"overhead": 0, "engine": "caffe", "headroom": 0, "verify": False}
    return protofit.fit(model, memory=mib * MIB, **how, **options)


@pytest.mark.parametrize(
    "kind",
    [{}, {"rule": "min_level: {0} max_level: {0}", "state": "level: {0}"}, {"tail": TAIL + HALVES}],
    ids=["stages", "levels", "even batches"],
)
def test_the_first_of_many_test_nets_keep_their_batch(kind):
    plan = fit(with_test_nets([MIB // 4] * 6, **kind), 25)
    assert plan.settings.test_batch_sizes[0] == 8 > plan.settings.test_batch_sizes[-1]


@pytest.mark.parametrize(
    ("mib", "batches"),
    [(35, (1, 4, 1, 1)), (36, (1, 4, 1, 2)), (38, (1, 8, 1, 1)), (60, (4, 4, 1, 2))],
)
def test_each_test_net_in_turn_takes_what_is_left(mib, batches):
    """A sample takes 8, 1, 4 and 2 MiB, and the rest of the model a little over 15."""
    model = with_test_nets([2 * MIB, MIB // 4, MIB, MIB // 2])
    assert fit(model, mib).settings.test_batch_sizes == batches


@pytest.mark.parametrize(("mib", "batch"), [(2, None), (5, 5000)])
def test_batches_that_cut_through_a_group_are_passed_over(mib, batch):
    net = """
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [10000, 100] } } }
    layer { name: "g" type: "Reshape" bottom: "x" top: "g"
            reshape_param { shape { dim: [-1, 500000] } } }
    layer { name: "r" type: "ReLU" bottom: "g" top: "r" }"""
    plan = fit(net, mib)
    assert (plan.settings.batch_size if plan.fits else None) == batch


def test_a_net_that_takes_one_batch_does_not_fit_at_another():
    net = """
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [4099, 100] } } }
    layer { name: "k" type: "Parameter" top: "k" parameter_param { shape { dim: [4099, 100] } } }
    layer { name: "e" type: "Eltwise" bottom: "x" bottom: "k" top: "e" }"""
    assert fit(net, 3).fits is False
