"""The shapes of Python layers, learned from a real Caffe."""

from dataclasses import replace
from pathlib import Path

import pytest

import protofit
from protofit.memory import predict
from protofit.run import python_shapes
from protofit.run.python_shapes import with_learned_shapes
from protofit.sizes import MIB
from tests import nets
from tests.nets import codes, message
from tests.support import find_target

LAYERS = """
import ast, itertools, time
import caffe

class Base(caffe.Layer):
    def setup(self, bottom, top):
        self.settings = ast.literal_eval(self.param_str or "{}")
    def reshape(self, bottom, top):
        pass
    def forward(self, bottom, top):
        pass

class Pictures(Base):
    sides = itertools.cycle([(20, 30), (28, 16)])
    def reshape(self, bottom, top):
        sides = next(self.sides) if self.phase == caffe.TRAIN else (12, 12)
        top[0].reshape(1, 3, *sides)
        top[1].reshape(1, 1, *sides)

class Late(Base):
    def reshape(self, bottom, top):
        top[0].reshape(1)
        top[1].reshape(1)
    def forward(self, bottom, top):
        batch = self.settings["batch_size"] + self.settings.get("more", 0)
        top[0].reshape(2 * batch, 3, 10, 10)
        top[1].reshape(2 * batch)

class Wider(Base):
    def reshape(self, bottom, top):
        count, channels, height, width = bottom[0].data.shape
        top[0].reshape(count, 2 * channels, height + self.settings.get("more", 0), width)

class Broken(Base):
    def setup(self, bottom, top):
        open("absent.txt")

class Slow(Base):
    def setup(self, bottom, top):
        time.sleep(60)

class Greedy(Base):
    def setup(self, bottom, top):
        self.held = b"x" * (400 << 20)
        time.sleep(60)
"""


def python(name, param_str="", bottom="", tops="data label"):
    block = f'python_param {{ module: "mine" layer: "{name}" param_str: "{param_str}" }}'
    return nets.layer("Python", name.lower(), bottom, block, tops)


def learn(net, caffe, timeout=None, settings=None, **options):
    Path("mine.py").write_text(LAYERS)
    model = protofit.load(nets.solver(net, **(settings or {})), **options)
    return with_learned_shapes(
        model, find_target(model, memory="1GiB", caffe=caffe, timeout=timeout)
    )


def blobs_after(model, **values):
    return protofit.set(model, engine="caffe", **values).after.nets[0].blobs


SEGMENTER = python("Pictures") + nets.conv("score", "data", 5, 1) + nets.softmax_loss()


def test_each_net_is_counted_at_the_largest_sides_seen(any_caffe):
    model = learn(SEGMENTER, any_caffe, settings={"test_iter": 1})
    found = predict(model, "caffe")
    assert found.complete
    assert [net.blobs["score"] for net in found.nets] == [(1, 5, 28, 30), (1, 5, 12, 12)]
    assert codes(found) == ["varying_size", "learned_shapes"]
    assert "'data' 1×3×28×30" in message(found, "varying_size")
    assert {path.name for path in Path().iterdir()} == {
        "mine.py",
        "net.prototxt",
        "solver.prototxt",
    }


def test_tops_that_are_sized_in_forward_follow_the_batch(caffe_binary):
    model = learn(python("Late", "{'batch_size': 12}") + nets.BODY, caffe_binary)
    plan = protofit.set(model, batch_size=4, engine="caffe")
    assert plan.before.nets[0].blobs["data"] == (24, 3, 10, 10)
    assert plan.after.nets[0].blobs["data"] == (8, 3, 10, 10)
    assert (plan.after.complete, plan.training) == (True, "unknown")


def test_tops_that_cannot_follow_the_batch_are_not_used(caffe_binary):
    model = learn(python("Late", "{'batch_size': 12, 'more': 1}") + nets.BODY, caffe_binary)
    assert "not in proportion" in message(model, "shapes_not_learned")
    assert not predict(model).complete


@pytest.mark.parametrize(("more", "cropped"), [(0, (4, 6, 9, 9)), (1, None)])
def test_a_layer_with_bottoms_follows_a_crop_or_is_unknown(caffe_binary, more, cropped):
    net = nets.database("TRAIN", 16, 12) + python("Wider", {"more": more}, "data", "wide")
    model = learn(net + nets.dense("score", "wide") + nets.softmax_loss(), caffe_binary)
    assert blobs_after(model, batch_size=4)["wide"] == (4, 6, 12 + more, 12)
    assert blobs_after(model, batch_size=4, crop_size=9).get("wide") == cropped
    assert not predict(model).complete  # It may hold weights of its own.


def test_a_failure_is_a_warning_with_caffes_line(any_caffe):
    model = learn(python("Broken") + nets.BODY, any_caffe)
    assert "absent.txt" in message(model, "shapes_not_learned")
    assert not model.learned


def test_a_slow_layer_is_stopped(caffe_binary):
    model = learn(python("Slow") + nets.BODY, caffe_binary, timeout=0.2)
    assert "within 0.2 s" in message(model, "shapes_not_learned")


def test_a_greedy_layer_is_stopped(caffe_binary, monkeypatch):
    monkeypatch.setattr(python_shapes, "_MOST_MEMORY", 300 * MIB)
    model = learn(python("Greedy") + nets.BODY, caffe_binary)
    assert "held 300 MiB" in message(model, "shapes_not_learned")


def test_nothing_runs_where_the_user_gave_the_shape(caffe_binary):
    model = learn(python("Broken") + nets.BODY, caffe_binary, data_shape="3,8,8")
    assert (model.learned, model.warnings) == ({}, ())


def test_without_caffe_one_warning_names_the_shape_to_give():
    model = protofit.load(nets.solver(SEGMENTER, test_iter=1))
    assert (
        with_learned_shapes(model, replace(find_target(model, memory="1GiB"), caffe=None)) is model
    )
    (asked,) = (each.message for each in predict(model).warnings if "--data-shape" in each.message)
    assert "--data-shape data=C,H,W" in asked
