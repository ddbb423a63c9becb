"""The work of a search is counted here. Its time and memory are in scripts/benchmark.py."""

from collections import Counter

import pytest

import protofit
from protofit import memory
from protofit.edit import Editor
from protofit.layers import recurrent
from protofit.memory import Graph
from protofit.model import Layer
from protofit.plan import predictor
from protofit.plan.predictor import Predictor
from protofit.sizes import MIB
from protofit.text import document
from tests.support import cli, find_target, write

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
CONVOLUTIONS = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [64, 3, 200, 200] } } }
layer { name: "a" type: "Convolution" bottom: "x" top: "a"
        convolution_param { num_output: 32 kernel_size: 3 } }
layer { name: "n" type: "BatchNorm" bottom: "a" top: "a" }
layer { name: "b" type: "Convolution" bottom: "a" top: "b"
        convolution_param { num_output: 7 kernel_size: 3 } }
"""


@pytest.fixture
def work(monkeypatch):
    counts = Counter()

    def count(name, owner, attribute):
        original = getattr(owner, attribute)

        def counted(*arguments):
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, attribute, counted)

    count("nets built", Graph, "__init__")
    count("layers read", Layer, "__init__")
    count("rules checked", Layer, "belongs_to")
    count("estimates", predictor, "add_up")
    count("previews", Editor, "on_one_card")
    count("scans", document, "scan")
    return counts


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
def test_more_test_nets_take_hardly_more_estimates(work, kind):
    done = []
    for count in (6, 30):
        work.clear()
        plan = fit(with_test_nets([MIB // 4] * count, **kind), 4 * count + 1)
        assert plan.settings.test_batch_sizes[0] == 8 > plan.settings.test_batch_sizes[-1]
        done.append(work.copy())
    few, many = done
    assert many["estimates"] <= 2 * few["estimates"]
    assert many["previews"] <= 2 * few["previews"]
    assert many["nets built"] <= 6 * few["nets built"]
    assert many["rules checked"] <= 10 * few["rules checked"]


@pytest.mark.parametrize(
    ("mib", "batches"),
    [(35, (1, 4, 1, 1)), (36, (1, 4, 1, 2)), (38, (1, 8, 1, 1)), (60, (4, 4, 1, 2))],
)
def test_each_test_net_in_turn_takes_what_is_left(mib, batches):
    """A sample takes 8, 1, 4 and 2 MiB, and the rest of the model a little over 15."""
    model = with_test_nets([2 * MIB, MIB // 4, MIB, MIB // 2])
    assert fit(model, mib).settings.test_batch_sizes == batches


@pytest.mark.parametrize(("mib", "batch"), [(2, None), (5, 5000)])
def test_batches_that_cut_through_a_group_are_not_tried(work, mib, batch):
    net = """
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [10000, 100] } } }
    layer { name: "g" type: "Reshape" bottom: "x" top: "g"
            reshape_param { shape { dim: [-1, 500000] } } }
    layer { name: "r" type: "ReLU" bottom: "g" top: "r" }"""
    plan = fit(net, mib)
    assert (plan.settings.batch_size if plan.fits else None) == batch
    assert work["previews"] < 20


def test_a_net_that_takes_one_batch_is_not_built_at_all_the_others(work):
    net = """
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [4099, 100] } } }
    layer { name: "k" type: "Parameter" top: "k" parameter_param { shape { dim: [4099, 100] } } }
    layer { name: "e" type: "Eltwise" bottom: "x" bottom: "k" top: "e" }"""
    assert fit(net, 3).fits is False
    assert work["nets built"] < 500


@pytest.mark.parametrize("options", [{}, {"overhead": 0}, {"device": "cpu"}], ids=str)
def test_a_batch_is_ruled_out_unbuilt_only_if_it_does_not_fit(work, options):
    model = protofit.load(CONVOLUTIONS)
    target = find_target(model, memory="700MiB", engine="caffe", **options)
    searching, exact = (Predictor(Editor(model), target) for _ in range(2))
    sizes = range(1, 65)
    fitting = [size for size in sizes if exact.fits(exact.editor.settings({0: size}))]
    assert searching.fits(searching.editor.settings({0: fitting[-1]}))
    work.clear()
    assert (
        searching.largest(sizes, lambda size: searching.editor.settings({0: size})) == fitting[-1]
    )
    for size in range(fitting[-1] + 2, 64):
        assert searching.largest([size], lambda it: searching.editor.settings({0: it})) is None
    assert work["nets built"] < 8


def test_an_edit_reads_only_the_layers_that_it_changes(work):
    model = protofit.load(CONVOLUTIONS)
    editor = Editor(model)
    work.clear()
    edited = model.edited(editor.edits(editor.settings({0: 8})))
    layers = edited.nets[0].layers
    assert work["layers read"] == 1
    assert all(layer.node.source is edited.files[0].document.source for layer in layers)
    assert memory.predict(edited) == memory.predict(protofit.load(edited.files[0].data))


@pytest.mark.parametrize("hidden", [64, 3000, 5000])
def test_bundled_time_steps_take_what_they_do_one_by_one(monkeypatch, hidden):
    model = protofit.load(f"""
    layer {{ name: "x" type: "Input" top: "x" top: "c"
             input_param {{ shape {{ dim: [1500, 110, 8] }} shape {{ dim: [1500, 110] }} }} }}
    layer {{ name: "l" type: "LSTM" bottom: "x" bottom: "c" top: "l"
             recurrent_param {{ num_output: {hidden} }} }}""")
    monkeypatch.setattr(recurrent, "_MOST_LISTED", 50)
    bundled = memory.predict(model, "caffe")
    monkeypatch.setattr(recurrent, "_MOST_LISTED", recurrent.MAX_STEPS)
    assert bundled == memory.predict(model, "caffe")


def test_a_net_whose_batch_is_lowered_is_scanned_once(work):
    write("net.prototxt", CONVOLUTIONS)
    result = cli("fit", "net.prototxt", "--memory", "700MiB", "--no-verify")
    assert "+layer" in result.out
    assert work["scans"] == 1
