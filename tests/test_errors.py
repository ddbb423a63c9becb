import copy
import pickle

import pytest

import protofit


def family(error):
    return [error, *(each for child in error.__subclasses__() for each in family(child))]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("kind", family(protofit.ProtofitError))
def test_an_error_survives_copying_and_pickling(kind, clone):
    with pytest.raises(protofit.ParseError) as raised:
        protofit.read('name: "net"\nlayer {\n')
    place = raised.value.location
    assert place
    for error in (kind("no place"), kind("a place", place), kind("long " * 2000, location=place)):
        twin = clone(error)
        assert (type(twin), twin.args, vars(twin)) == (kind, error.args, vars(error))
        assert str(twin) == str(error)
