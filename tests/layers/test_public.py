"""The rules against other people's models, and against their own page in the docs."""

import csv
import re

import pytest

import protofit
from protofit.layers.forks.base import ForkRule
from protofit.layers.rule import RULES, VARIANTS
from protofit.memory import build_nets, predict
from tests.support import PROJECT

SSD = "BVLC__caffe@intel/models/intel_optimized_models/ssd/VGGNet/VOC0712/SSD_300x300"
PSPNET = "hszhao__PSPNet/evaluation/prototxt/pspnet101_{}.prototxt"
DEEPLAB = "TheLegendAli__DeepLab-Context/voc12/config/vgg128_noup/train.prototxt"


@pytest.fixture(scope="module")
def page():
    """What the docs say is covered, and what they say is not."""
    text = (PROJECT / "docs/layers.md").read_text(encoding="utf-8")
    return text.split("## Not covered")


@pytest.fixture(scope="module")
def models(public):
    """Every net, and every solver whose nets are among the files."""
    with (public / "INDEX.tsv").open(encoding="utf-8") as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    loaded = {}
    for row in (row for row in rows if row["kind"] in ("net", "solver")):
        try:
            loaded[row["path"]] = protofit.load(public / row["path"])
        except protofit.FileError as error:
            assert "cannot find the net" in error.message
    assert len(loaded) > 200
    return loaded


def named(text):
    return set(re.findall(r"`(\w+)`", text))


def test_the_docs_name_every_type(page):
    built_in = {name for name, rule in RULES.items() if rule.__name__ != "Custom"}
    assert built_in - named(page[0]) == set()
    assert built_in & named(page[1].split("##")[0]) == set()


def test_the_docs_name_every_source(page):
    rules = [*RULES.values(), *(rule for each in VARIANTS.values() for _, rule in each)]
    sources = {rule.read_from for rule in rules if issubclass(rule, ForkRule)}
    assert {source for source in sources if source not in page[0]} == set()


def test_what_is_unknown_has_a_reason(models, page):
    excused = {"Python", *named(page[1])}
    for path, model in models.items():
        rules = [rule for graph in build_nets(model) for rule in graph.rules]
        for rule in (rule for rule in rules if not rule.complete):
            codes = {notice.code for notice in rule.warnings}
            has_rule = rule.layer.type in RULES and "unknown_layer" not in codes
            lacks_input = has_rule and codes & {"placeholder", "unknown_shape"}
            assert lacks_input or rule.layer.type in excused, f"{path}: {rule.layer}"
        assert predict(model, "cudnn").complete == all(rule.complete for rule in rules), path


def test_halving_the_batch_changes_only_the_lines_that_it_reports(models):
    halved = 0
    for path, model in models.items():
        batch = build_nets(model)[0].batch_size
        if not batch or batch % 2:
            continue
        plan = protofit.set(model, batch_size=batch // 2, engine="caffe")
        assert plan.after.nets[0].batch_size == batch // 2, path
        for old, new in zip(model.files, plan.model.files):
            changes = [each for each in plan.changes if each.file == old.document.root.source.name]
            replaced = {change.line for change in changes if change.old is not None}
            before, after = old.data.splitlines(), new.data.splitlines()
            kept = [line for number, line in enumerate(before, 1) if number not in replaced]
            remaining = iter(after)
            assert all(line in remaining for line in kept), path
            assert len(after) - len(before) <= sum(change.old is None for change in changes), path
        halved += 1
    assert halved > 100


def test_ssd300_has_8732_priors(models):
    train, test = predict(models[f"{SSD}/solver.prototxt"], "caffe").nets
    assert train.blobs["mbox_priorbox"] == test.blobs["mbox_priorbox"] == (1, 2, 8732 * 4)


def test_ssd_follows_its_size_into_every_net(public):
    model = protofit.load(public / SSD / "solver.prototxt", deploy=public / SSD / "deploy.prototxt")
    plan = protofit.set(model, crop_size=360, engine="caffe")
    assert [net.blobs["data"][2:] for net in plan.after.nets] == [(360, 360)] * 2
    sizes = [(each.old, each.new) for each in plan.changes if each.field == "min_size"]
    assert sizes.count((30, 36)) == 3
    assert len(sizes) == 3 * 6


def test_pspnet_713_set_to_473_is_the_473_net(models):
    plan = protofit.set(models[PSPNET.format("cityscapes_713")], crop_size=473, engine="caffe")
    wanted = predict(models[PSPNET.format("VOC2012_473")], "caffe").nets[0].blobs
    got = plan.after.nets[0].blobs
    assert {name for name in wanted if got[name] != wanted[name]} == {"conv6", "conv6_interp"}
    assert got["conv6_interp"] == (1, 19, 473, 473)  # Cityscapes has other classes.


def test_deeplab_takes_8n_plus_1(public):
    model = protofit.load(public / DEEPLAB, define={"NUM_LABELS": 21})
    blobs = protofit.set(model, crop_size=8 * 30 + 1, engine="caffe").after.nets[0].blobs
    assert blobs["label_shrink"][2:] == (31, 31)
    with pytest.raises(protofit.EditError, match="241"):
        protofit.set(model, crop_size=242, engine="caffe")
