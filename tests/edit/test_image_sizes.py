"""Caffe stops at a batch of images of several sizes, and at an image smaller than the crop."""

import sys

import lmdb
import pytest
from PIL import Image

import protofit
from protofit import EditError
from tests import nets
from tests.nets import changed, conv, layer, only, pool, shape
from tests.run.models import record
from tests.support import write

BODY = conv("conv", "data", 64) + pool("score", "conv", "global_pooling: true")
BODY += nets.softmax_loss()


def images(sides, batch, phase=None, more=""):
    """`sides` has each image's height and width, or one number for both."""
    for side in set(sides):
        Image.new("RGB", side[::-1] if isinstance(side, tuple) else (side, side)).save(
            f"{side}.png"
        )
    write(f"{phase}.txt", "".join(f"{side}.png 0\n" for side in sides))
    settings = (
        f'{only(phase)} {more} image_data_param {{ source: "{phase}.txt" batch_size: {batch} }}'
    )
    return layer("ImageData", "data", settings=settings, tops="data label")


def fit(model, share, **options):
    memory = int(share * protofit.estimate(model, overhead=0).total_bytes)
    return protofit.fit(model, memory=memory, headroom=0, overhead=0, verify=False, **options)


def test_images_that_are_sorted_into_batches_are_only_split_evenly():
    solver = nets.solver(images([9] * 4 + [10] * 4, 4) + BODY, "iter_size: 3")
    with pytest.raises(EditError, match=r"several sizes.*Keep its batch of 4"):
        protofit.set(solver, batch_size=3)
    assert fit(solver, 0.95).settings.batch_size == 2
    nets.solver(images([9] * 8, 4) + BODY, "iter_size: 3")
    assert fit(solver, 0.95).settings.batch_size == 3


@pytest.mark.parametrize("test_iter", [8, None])
@pytest.mark.parametrize(("last", "batch"), [(9, 8), (10, 1)])
def test_a_batch_does_not_grow_if_that_of_a_linked_net_cannot(test_iter, last, batch):
    linked = layer("Reshape", "flat", "label", f"reshape_param {{ {shape(1, 1)} }}")
    net = images([9], 1, "TRAIN") + images([9, last], 1, "TEST") + linked + BODY
    assert (
        fit(nets.solver(net, "iter_size: 8", test_iter), 99, grow=True).settings.batch_size == batch
    )


@pytest.mark.parametrize("more", ["", "transform_param { crop_size: 6 }"])
def test_a_crop_must_fit_a_small_image_that_comes_late(more):
    net = images([12] * 50 + [13, (10, 8)], 1, more=more) + BODY
    with pytest.raises(EditError, match=r"some have a side of 8.*accepts: 8\b(?! and)"):
        protofit.set(net, crop_size=9)
    assert protofit.set(net, crop_size=8).settings.crop_size == 8


def records(sides, more=""):
    with lmdb.open("db") as database, database.begin(write=True) as writing:
        for number, side in enumerate(sides):
            writing.put(b"%03d" % number, record(side))
    settings = f'{more} data_param {{ source: "db" backend: LMDB batch_size: 1 }}'
    return layer("Data", "data", settings=settings, tops="data label")


def test_a_crop_must_fit_a_small_raw_record_that_comes_late():
    net = records([12, 12, 8], "transform_param { crop_size: 6 }") + BODY
    with pytest.raises(EditError, match="some have a side of 8"):
        protofit.set(net, crop_size=9)
    assert protofit.set(net, crop_size=8).settings.crop_size == 8


def test_only_a_list_is_told_of_new_height():
    with pytest.raises(EditError, match="one size with --crop-size, or with new_height"):
        protofit.set(images([8, 9], 1) + BODY, batch_size=2, effective_batch=2)
    with pytest.raises(EditError, match=r"one size with --crop-size(?!,)"):
        protofit.set(records([8, 9]) + BODY, batch_size=2, effective_batch=2)


@pytest.mark.parametrize(("sides", "added"), [([8, 8], False), ([8, 9], True), ([(8, 9)], True)])
def test_a_crop_of_the_first_images_size_is_added_if_it_cuts_anything(sides, added):
    plan = protofit.set(images(sides, 1) + BODY, crop_size=8)
    assert changed(plan) == [("crop_size", None, 8)] * added


def test_data_that_is_here_but_unread_makes_the_answer_a_guess(monkeypatch):
    write("db/CURRENT", "MANIFEST-000002\n")
    monkeypatch.setitem(sys.modules, "plyvel", None)
    net = nets.database(None, 4, 12, source="db").replace("LMDB", "LEVELDB") + BODY
    plan = protofit.fit(net, memory="4GiB", verify=False)
    assert plan.fits is None and "protofit[leveldb]" in nets.message(plan, "unknown_shape")
    assert protofit.fit(protofit.load(net, data_shape="40,16,16"), memory="4GiB", verify=False).fits
