"""Finding a Caffe, and what it was built with."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from protofit import check
from protofit.errors import OptionError
from protofit.files import load
from protofit.machine import find_caffe
from tests.run.models import simple
from tests.support import find_target, write

CORE = b"Solver scaffolding done\0"
CUDA = b"Check failed: error == cudaSuccess\0"
CUDNN = b"Check failed: status == CUDNN_STATUS_SUCCESS\0"


def program(name, content=b""):
    write(name, content).chmod(0o755)
    return Path(name).absolute()


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(sys, "executable", str(program("own/bin/python3.11")))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "own/packages")])
    for name in ("CAFFE_ROOT", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


def test_the_places_are_tried_in_order(bare_machine, monkeypatch):
    def found(path=None):
        return find_caffe(path, Path("root")).path

    assert find_caffe(None, Path("root")) is None
    assert program("root/build/tools/caffe") == found()
    monkeypatch.setenv("CAFFE_ROOT", "checkout")
    assert program("checkout/build/tools/caffe") == found()
    assert program("path/caffe") == found()
    write("own/packages/caffe/_caffe.so", b"libpython3.11.so")
    assert found() == Path(sys.executable)
    monkeypatch.setenv("PROTOFIT_CAFFE", "checkout")
    assert found() == Path("checkout/build/tools/caffe").absolute()
    assert found("caffe") == Path("path/caffe").absolute()


def test_pycaffe_on_pythonpath_goes_with_the_python_it_was_built_for(bare_machine, monkeypatch):
    write("checkout/python/caffe/_caffe.so", b"libpython2.7.so.1.0\0libcaffe.so.1.0.0\0")
    write("checkout/build/lib/libcaffe.so.1.0.0", CORE + CUDA)
    binary = program("checkout/build/tools/caffe")
    monkeypatch.setenv("PYTHONPATH", "checkout/python")
    sys.path.append("checkout/python")
    python2 = program("path/python2")
    caffe = find_caffe(None, Path())
    assert (caffe.path, caffe.engine, caffe.binary) == (python2, "caffe", binary)


@pytest.mark.parametrize(
    ("library", "engine", "has_iter_size"),
    [
        (CORE + CUDA + CUDNN + b"iter_size", "cudnn", True),
        (CORE + CUDA, "caffe", False),
        (CORE + b"Cannot use GPU in CPU-only Caffe iter_size", None, True),
        (b"something else", None, None),
        (b"", None, None),
    ],
)
def test_the_build_is_read_from_its_library(library, engine, has_iter_size):
    write("lib/libcaffe-nv.so.0.17", library)
    for content in (b"\0libcaffe-nv.so.0.17\0", library):
        caffe = find_caffe(program("bin/caffe", content), Path())
        assert (caffe.engine, caffe.has_iter_size) == (engine, has_iter_size)


def test_real_caffe_is_known_without_starting_it(any_caffe, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    caffe = find_caffe(any_caffe, Path())
    assert caffe.has_iter_size
    assert caffe.identity.is_python == (any_caffe.name != "caffe")


def test_a_wrapper_script_works(any_caffe):
    wrapper = program("start", f'#!/bin/sh\n"{any_caffe}" "$@"\nexit $?\n'.encode())
    asked, read = (find_caffe(path, Path()).identity for path in (wrapper, any_caffe))
    assert (asked.is_python, asked.cpu_only) == (read.is_python, read.cpu_only)
    trial = check(load(simple(train=50)), device="cpu", caffe=wrapper)
    assert trial.outcome == "fits" and 50 << 20 < trial.peak_bytes < 80 << 20


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("gone", "does not exist"),
        ("", "does not exist"),
        (".", "no Caffe in it"),
        ("text", "not a program"),
    ],
)
def test_a_named_caffe_must_be_there(name, complaint):
    write("text", "")
    with pytest.raises(OptionError, match=complaint):
        find_caffe(name, Path())


@pytest.mark.skipif(os.name == "nt", reason="uses shell scripts")
@pytest.mark.parametrize(
    ("name", "script", "complaint"),
    [
        ("python", f'#!/bin/sh\nexec {sys.executable} -I -S "$@"', r"cannot import caffe \(Module"),
        ("caffe", '#!/bin/sh\necho "$@"', "does not answer as Caffe does"),
        ("caffe", "not a script", "cannot start"),
    ],
)
def test_a_program_that_is_not_caffe(name, script, complaint, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    target = find_target(None, device="cpu", caffe=program(name, script.encode()))
    with pytest.raises(OptionError, match=complaint):
        target.why_not_runnable()


@pytest.mark.parametrize("name", ["libcaffe.so.1.0.0-rc3", "libcaffe.1.0.0-rc3.dylib"])
def test_the_library_is_the_one_of_that_very_name(name):
    write("lib/libcaffe.so.1.0.0", CORE + CUDA + CUDNN)
    binary = program("bin/caffe", bytes(2 << 20) + f"{name}\0".encode())  # As without -O2.
    assert find_caffe(binary, Path()).build is None
    write(f"lib/{name}", CORE + CUDA)
    assert find_caffe(binary, Path()).build.library.name == name


@pytest.mark.parametrize(
    ("marks", "cuda", "cudnn", "workspace"),
    [
        (b"", None, None, None),
        (b"libcudart.so.8.0\0libcudnn.so.5", (8, 0), 5, "capped"),
        (b"libcudnn.so.9", None, 9, None),
        (b"libcudnn.so.9\0cudnnGetConvolutionForwardAlgorithm_v7", None, 9, "capped"),
        (b"ForwardAlgorithm_v7\0cuDNN did not return a suitable algorithm", None, None, "uncapped"),
    ],
)
def test_a_build_tells_only_what_its_library_shows(marks, cuda, cudnn, workspace):
    build = find_caffe(program("caffe", CORE + CUDA + CUDNN + marks), Path()).build
    assert (build.cuda, build.cudnn, build.workspace) == (cuda, cudnn, workspace)


def test_the_binary_belongs_to_the_pycaffe(bare_machine, monkeypatch):
    def lay_out(package, binary, library):
        write(f"{package}/caffe/_caffe.so", Path(library).name)
        write(library, CORE)
        return program(binary, Path(library).name.encode())

    python = program("env/bin/python")
    stock = lay_out("env/lib/python3.8/site-packages", "env/bin/caffe", "env/lib/libcaffe.so.1")
    assert find_caffe(python, Path()).binary == stock
    ssd = lay_out("ssd/python", "ssd/build/tools/caffe", "ssd/build/lib/libcaffe.so.1-rc3")
    monkeypatch.setenv("PYTHONPATH", "ssd/python")
    assert find_caffe(python, Path()).binary == ssd
    ssd.unlink()
    assert find_caffe(python, Path()).binary is None


@pytest.mark.parametrize(
    "folder", ["build/tools", "build/tools/Release", "bin", "Build/x64/Release", "."]
)
def test_the_folders_of_a_build_for_windows(folder):
    assert program(f"checkout/{folder}/caffe.exe") == find_caffe("checkout", Path()).path
