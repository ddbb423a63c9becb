import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml
import pytest
from hypothesis import HealthCheck, settings

from protofit.machine import installation
from tests.pretend_fixture import pretend_card  # noqa: F401
from tests.run.machine import Machine
from tests.support import PUBLIC, find_target, write

STAND_INS = Path(__file__).with_name("run")

# pycaffe spends most of its start on importing these, for image functions that no run calls.
_UNUSED = {
    "skimage/__init__.py": "",
    "skimage/io.py": "",
    "skimage/transform.py": "resize = None",
    "scipy/__init__.py": "",
    "scipy/ndimage.py": "zoom = None",
}

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Taken out of the environment, so that only the tests that ask for a Caffe find one.
_CAFFE = os.environ.pop("PROTOFIT_CAFFE", "") or os.environ.get("PROTOFIT_TEST_CAFFE", "")
os.environ["PROTOFIT_TEST_CAFFE"] = _CAFFE  # For xdist's workers.


def _without_caffe(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def caffe_python():
    """A Python that has pycaffe."""
    if not _CAFFE:
        _without_caffe("needs Caffe: set PROTOFIT_CAFFE, or run scripts/install-caffe")
    for python in (Path(_CAFFE), Path(_CAFFE).with_name("python")):
        tried = python.exists() and subprocess.run(
            [python, "-c", "import caffe"], capture_output=True
        )
        if tried and tried.returncode == 0:
            return python
    return _without_caffe(f"needs pycaffe, which {_CAFFE} does not have")


@pytest.fixture(scope="session")
def caffe_binary(caffe_python):
    binary = installation.find_caffe(caffe_python, Path()).binary
    return binary or _without_caffe(f"needs the caffe binary that goes with {caffe_python}")


@pytest.fixture(scope="session")
def public():
    """Other people's prototxt files, which are not part of this repository."""
    if not PUBLIC.is_dir():
        pytest.skip("needs the public models: set PROTOFIT_PUBLIC to their folder")
    return PUBLIC


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_kept_profiles(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


@pytest.fixture(autouse=True)
def _output_as_in_a_pipe(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def no_caffe_found(monkeypatch):
    """The Python that runs the tests may have pycaffe itself."""
    monkeypatch.setattr(installation, "_usual_places", lambda root: ())


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in NVML needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, STAND_INS / "nvml.c"], check=True)
    return library


@pytest.fixture
def no_driver(nvml_library, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(nvml_library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


@pytest.fixture
def machine(no_driver, nvml_library, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards")
    monkeypatch.setenv("STAND_IN_NVML", str(folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(folder)


@pytest.fixture
def pretend_caffe(machine, monkeypatch, tmp_path_factory):
    """Makes any Python a GPU build of pycaffe that holds so many MiB in each phase."""
    folder = tmp_path_factory.mktemp("pretend")
    shutil.copy(STAND_INS / "pretend_caffe.py", folder / "caffe.py")
    monkeypatch.setenv("PYTHONPATH", str(folder))

    def holding(setup, train, test):
        monkeypatch.setenv("PRETEND_MIB", f"{setup} {train} {test}")
        return sys.executable

    return holding


@pytest.fixture(params=["python", "binary"])
def any_caffe(request):
    return request.getfixturevalue(f"caffe_{request.param}")


@pytest.fixture
def gpu_caffe(any_caffe):
    reason = find_target(None, memory="1GiB", caffe=any_caffe).why_not_runnable()
    return pytest.skip(f"needs a card and a Caffe for it: {reason}") if reason else any_caffe


@pytest.fixture
def temp_folder(monkeypatch, tmp_path_factory):
    """Where protofit and Caffe put temporary files during this test."""
    folder = tmp_path_factory.mktemp("temp")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture(autouse=True)
def _one_blas_thread(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def empty_image_packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for name, text in _UNUSED.items():
        write(folder / name, text)
    return folder


@pytest.fixture(autouse=True)
def quick_pycaffe(empty_image_packages, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(empty_image_packages), prepend=os.pathsep)
