import inspect
import io
from pathlib import Path

import numpy as np
import pytest

from protofit import OptionError, load
from tests.nets import BODY, conv, database, inputs
from tests.support import write

NET = database(None, 8, 12) + BODY
DEPLOY = inputs("data", 1, 3, 12, 12) + conv("conv", "data")
OPTIONS = list(inspect.signature(load).parameters)[1:]


@pytest.mark.parametrize("argument", ["source", *OPTIONS])
def test_a_wrong_type_names_its_argument(argument):
    arrays = (np.zeros((2, 2)), np.array(1.5))
    for wrong in (1.5, True, object(), [None], [[1.5]], {1: 2}, io.StringIO(NET), len, *arrays):
        with pytest.raises(OptionError, match=rf"^(--)?{argument.replace('_', '-')}\b"):
            load(**{"source": NET, argument: wrong})


def test_none_means_not_given():
    model = load(NET, **dict.fromkeys(OPTIONS))
    assert (len(model.files), model.stages, model.data_shapes, model.defines) == (1, (), {}, {})
    assert load(model) is load(model, **dict.fromkeys(OPTIONS)) is model


@pytest.mark.parametrize(("argument", "value"), [("level", 0), ("data_shape", "3,4,4")])
def test_a_loaded_model_takes_no_options(argument, value):
    with pytest.raises(OptionError, match=r"^this model is already loaded"):
        load(load(NET), **{argument: value})


@pytest.mark.parametrize("several", [list, tuple, iter, set, np.array])
def test_any_collection_gives_several(several):
    paths = [Path(write(name, DEPLOY)) for name in "ab"]
    model = load(
        NET, deploy=several(paths), stage=several(["x", "y"]), data_shape=several(["3,4,4", "b=2"])
    )
    assert [file.path for file in model.files[1:]] == paths
    assert (model.stages, model.data_shapes) == (("x", "y"), {"": (3, 4, 4), "b": (2,)})


@pytest.mark.parametrize("shape", [np.array([3, 12, 12]), range(3, 0, -1), "3,12,12", np.int8(5)])
def test_a_shape_is_whole_numbers(shape):
    wanted = (3, 12, 12) if isinstance(shape, str) else tuple(np.ravel(shape))
    assert load(NET, data_shape=shape).data_shapes == {"": wanted}
    assert load(NET, data_shape={"data": shape}).data_shapes == {"data": wanted}


@pytest.mark.parametrize(
    ("argument", "value"),
    [("data_shape", {3, 4}), ("data_shape", {"data": {3, 4}}), ("test_net", {"a", "b"})],
)
def test_a_set_is_refused_where_the_order_matters(argument, value):
    with pytest.raises(OptionError, match="the order matters"):
        load(NET, **{argument: value})


def test_plain_meanings():
    model = load(bytearray(NET.encode()), level=np.int64(2), root=b".", define={"A": Path("b")})
    assert (type(model.level), model.level, model.defines) == (int, 2, {"A": "b"})
    with pytest.raises(OptionError, match=r"^--define is a dict of names and their values"):
        load(NET, define={"A": None})
