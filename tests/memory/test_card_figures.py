"""The estimate against what Caffe's whole process took on real cards."""

import re
from collections import defaultdict
from string import Template

import pytest

import protofit
from protofit.memory import PROFILES, predict
from protofit.sizes import MIB
from tests.memory.test_figures import FIGURES, cases
from tests.nets import codes
from tests.support import write

# The lowest and highest error, and the share of the figures that must lie between them.
BANDS = {
    ("hopper", "caffe"): (-0.03, 0.03, 0.95),
    ("hopper", "cudnn"): (-0.05, 0.06, 0.95),
    ("hopper-uncapped", "cudnn"): (-0.10, 0.25, 0.85),
    ("pascal", "cudnn"): (-0.06, 0.12, 0.90),
    ("volta", "cudnn"): (-0.06, 0.12, 0.90),
}
PEAKS, FORKS = cases(FIGURES / "peaks.jsonl"), cases(FIGURES / "forks.jsonl")


def load(case, public=None):
    if "net" in case:
        net = Template((FIGURES / f"card/{case['net']}.prototxt").read_text())
        write("net.prototxt", net.substitute({"test_batch": 1, **case}))
        source = write("solver.prototxt", f'net: "net.prototxt" base_lr: 0.1 {case["solver"]}')
    elif "batch" in case:
        text = (public / case["file"]).read_text()
        source = re.sub(r"dim: \d+", f"dim: {case['batch']}", text, count=1)
    else:
        source = public / case["file"]
    return protofit.load(source, mode=case["mode"], data_shape=case["data_shape"] or ())


def within_bands(chosen, public=None):
    """For each group, whether each of its figures holds. The buffers must be exact."""
    held = defaultdict(list)
    for case in chosen:
        model = load(case, public)
        estimates = {engine: predict(model, engine) for engine in {run[1] for run in case["runs"]}}
        for profile, engine, peak, buffers in case["runs"]:
            found = estimates[engine].under(PROFILES[profile])
            assert buffers in (None, found.buffer_bytes), case
            low, high, _ = BANDS[profile, engine]
            error = found.total_bytes - peak
            held[profile, engine].append(low <= error / peak <= high or abs(error) <= 64 * MIB)
    return held


def test_our_own_nets():
    held = within_bands(case for case in PEAKS if "net" in case)
    assert {group: (sum(each), len(each)) for group, each in held.items()} == {
        ("hopper", "caffe"): (23, 23),
        ("hopper", "cudnn"): (17, 18),
        ("hopper-uncapped", "cudnn"): (12, 13),
    }


def test_each_group_with_the_public_models(public):
    at_hand = [case for case in PEAKS if "net" in case or (public / case["file"]).exists()]
    assert any("file" in case for case in at_hand)
    for group, held in within_bands(at_hand, public).items():
        assert sum(held) >= BANDS[group][2] * len(held), group


@pytest.mark.parametrize("case", FORKS, ids=lambda case: case.get("net") or case["file"][-40:])
def test_forks(case, request):
    is_ours = "net" in case
    found = predict(load(case, None if is_ours else request.getfixturevalue("public")), "caffe")
    assert found.buffer_bytes == pytest.approx(case["buffer_bytes"], abs=0 if is_ours else 512)
    assert not {"derived_rule", "foreign_fields"} & set(codes(found))
