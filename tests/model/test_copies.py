import copy
import dataclasses
import pickle
import subprocess
from pathlib import Path

import pytest

import protofit
from protofit import Word
from protofit.files import changes
from protofit.files.writing import write_to
from tests import nets
from tests.support import PROJECT


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


COPIES = pytest.mark.parametrize("copied", [pickled, copy.deepcopy, copy.copy])


def with_batch(model, batch):
    return model.nets[0].data_layers[0].assign("data_param.batch_size", batch)


@pytest.fixture
def model():
    used = protofit.load(nets.classifier())
    protofit.estimate(used)
    return used


@COPIES
def test_the_copy_of_a_used_model_is_estimated_edited_and_written(model, copied):
    twin = copied(model)
    assert protofit.estimate(twin) == protofit.estimate(model)
    edited = copied(twin.edited(with_batch(twin, 3)))
    assert "batch_size: 3" in changes.diff(edited.files)
    written = copied(write_to(edited, Path("out")))
    assert written.changes == write_to(edited, Path("out")).changes != ()
    for result in (written.model, protofit.load(written.paths[0])):
        assert protofit.estimate(result).nets[0].batch_size == 3


@COPIES
def test_the_copy_of_a_preview_keeps_its_fields(model, copied):
    preview = model.previewed(with_batch(model, 3))
    assert protofit.estimate(preview) == protofit.estimate(copied(preview))
    assert protofit.estimate(copied(preview)).nets[0].batch_size == 3


@COPIES
def test_the_copy_of_a_prototxt_is_edited(copied):
    solver = copied(protofit.read(nets.classifier()).set("solver_mode", "CPU"))
    assert type(copied(solver.get("solver_mode"))) is Word
    assert "+max_iter: 77" in solver.set("max_iter", 77).diff()


def test_asdict_gives_each_file_once(model):
    written = write_to(model, Path("out"))
    fields = pickled(dataclasses.asdict(written))
    assert fields["changes"][0]["new"] == "out/net.prototxt"
    assert fields["model"]["files"][1]["original"] == Path("net.prototxt").read_bytes()
    assert repr(fields).count("max_iter") == 2  # As it was read, and as diffs start from it.


def test_copies_work_beside_pycaffe(caffe_python):
    script = f"""
import copy, dataclasses, pickle, sys
sys.path.insert(0, {str(PROJECT)!r})
from protofit.files import load
model = load({str(nets.classifier())!r})
dataclasses.asdict(model)
for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
    edits = twin.nets[0].layers[0].assign("data_param.batch_size", 3)
    print(twin.edited(edits).nets[0].layers[0].param.data_param.batch_size)
"""
    assert subprocess.check_output([caffe_python, "-B", "-c", script]).split() == [b"3", b"3"]
