import copy
import dataclasses
import pickle
import re

import pytest

import protofit
from protofit.memory import PROFILES, Profile, build_nets, predict
from protofit.memory.estimate import count_nets, layer_costs
from protofit.memory.overhead import rounding
from protofit.sizes import KIB, MIB
from tests import nets
from tests.nets import codes, conv, inputs, layer, message
from tests.support import PROJECT

COUNTING = Profile("counting", "calibrated", 10**6, 10**5, 10**4, 100, 1, "capped", "copies")
SMALL = inputs("data", 2, 6, 8, 8) + conv("c", "data", 4, 3, "group: 2") + layer("ReLU", "r", "c")
COPY = 4 * (2 * 6 * 8 * 8 + 2 * 4 * 6 * 6 + 4 * 3 * 9) // 2
LARGE = inputs("data", 1, 1, 1200, 1200) + conv("c", "data", 1, 1)
LARGE_COPY = 4 * (2 * 1200**2 + 1)
DEPTHWISE = inputs("data", 1, 128, 8, 8) + conv("c", "data", 128, 3, "group: 128")


def priced(net, engine="cudnn", **changes):
    return predict(protofit.load(net), engine, profile=dataclasses.replace(COUNTING, **changes))


def own_costs(net, engine="cudnn", profiles=(COUNTING,)):
    model = protofit.load(net)
    layers = [it for each in count_nets(model, build_nets(model)) for it in each.on(engine, ())]
    costs = layer_costs(model, layers, profiles)
    return [costs[name] - size for (name, _), size in priced(net, engine).layer_sizes().items()]


def test_each_term_is_counted():
    found = priced(SMALL)
    assert found.overhead_parts["context"] == 10**6 + 10**5
    assert found.overhead_parts["handles"] == 7 * 100 + 6
    assert own_costs(SMALL) == [0, 6 * (101 + COPY), 100]
    assert own_costs(SMALL, profiles=()) == [0, 0, 0]
    assert priced(SMALL, "caffe").overhead_parts["context"] == 10**6


def test_each_net_has_its_own_threads():
    found = priced(nets.classifier(), "caffe")
    assert found.overhead_parts["threads"] == 2 * 10**4
    assert own_costs(nets.classifier(), "caffe")[0] == 2 * 10**4


@pytest.mark.parametrize(
    ("net", "changes", "size"),
    [
        (SMALL, {}, 6 * COPY),
        (SMALL, {"workspace": "uncapped"}, 12 * COPY),
        (SMALL, {"workspace": "pooled"}, 3 * COPY),
        (SMALL, {"workspace": "shared"}, COPY),
        (SMALL, {"algorithm": "winograd"}, 6 * 64 * 3 * 2),
        (LARGE, {}, 0),
        (LARGE, {"workspace": "uncapped"}, 6 * LARGE_COPY),
        (LARGE, {"algorithm": "winograd", "workspace": "uncapped"}, 0),
        ("mem_param {}\n" + LARGE, {"workspace": "uncapped"}, 3 * LARGE_COPY),
        ("default_forward_type: FLOAT\n" + LARGE, {"workspace": "uncapped"}, LARGE_COPY),
    ],
    ids=range(10),
)
def test_the_workspace(net, changes, size):
    assert priced(net, **changes).overhead_parts["workspace"] == size


def test_richness_limits_the_pooled_workspace():
    assert priced(nets.solver(LARGE, "richness: 2")).overhead_parts["workspace"] == 3 * 2 * MIB


@pytest.mark.parametrize(
    ("sizes", "mib"),
    [
        ([], 0),
        ([4, 4, MIB], 2),
        ([MIB, MIB, 4], 4),
        ([2 * MIB + 1], 4),
        ([MIB + 1, 500 * KIB], 2),
        ([MIB + 600 * KIB, 500 * KIB], 4),
        ([3 * MIB, 500 * KIB], 6),
    ],
)
def test_buffers_are_rounded_and_packed_into_blocks(sizes, mib):
    assert (sum(sizes) + rounding(sizes)) // (2 * MIB) * 2 == mib


@pytest.mark.parametrize(
    "profile",
    [*PROFILES.values(), dataclasses.replace(COUNTING, workspace="shared")],
    ids=lambda profile: profile.name,
)
def test_under_agrees_with_a_new_estimate(profile):
    model = protofit.load(DEPTHWISE + conv("wide", "c", 1, 200, "pad: 100"))
    moved, fresh = predict(model).under(profile), predict(model, profile=profile)
    for one, other in ((moved, fresh), (moved.other_engine, fresh.other_engine)):
        assert dataclasses.replace(one, nets=(), other_engine=None) == dataclasses.replace(
            other, nets=(), other_engine=None
        )


def test_under_chooses_the_larger_engine_again():
    found = predict(protofit.load(DEPTHWISE + conv("wide", "c", 1, 200, "pad: 100")))
    assert (found.engine, found.under(PROFILES["hopper"]).engine) == ("caffe", "cudnn")
    assert "3611 MiB" in message(found.under(PROFILES["hopper"]), "many_handles")
    assert "many_handles" not in codes(
        found.under(dataclasses.replace(COUNTING, workspace="shared"))
    )


@pytest.mark.parametrize("options", [{"overhead": 5}, {"device": "cpu"}])
def test_a_profile_changes_nothing_that_it_does_not_price(options):
    found = predict(protofit.load(SMALL), **options)
    assert found.under(PROFILES["hopper"]).total_bytes == found.total_bytes
    assert (found.under(COUNTING).profile is None) == ("device" in options)


def test_an_estimate_can_be_copied_but_not_changed():
    found = predict(protofit.load(nets.classifier()))
    assert dataclasses.asdict(found)["nets"][0]["blobs"] == found.nets[0].blobs
    for same in (found, pickle.loads(pickle.dumps(found)), copy.deepcopy(found)):
        assert same.under(COUNTING) == found.under(COUNTING)
        net = same.nets[0]
        for mapping in (same.parts, same.overhead_parts, net.blobs, net.layers[0].parts):
            with pytest.raises(TypeError):
                mapping["weights"] = 0
            with pytest.raises(TypeError):
                mapping.clear()


def test_the_docs_give_every_figure_and_its_origin():
    page = (PROJECT / "docs/memory.md").read_text(encoding="utf-8")
    for name, profile in PROFILES.items():
        sizes = (profile.context, profile.cudnn, profile.thread, profile.handle, profile.stream)
        origin = f"({profile.basis}|assumed)"
        cells = "".join(rf"{size / 2**20:.3g}, {origin} \| " for size in sizes)
        assert re.search(rf"`{name.split('-')[0]}` \| {cells}{profile.algorithm} ", page)
    assert all(f"`{name}`" in page for name in PROFILES)
