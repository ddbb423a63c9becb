import os

import pytest

from tests.support import write

# pycaffe spends most of its start on importing these, for image functions that no run calls.
_UNUSED = {
    "skimage/__init__.py": "",
    "skimage/io.py": "",
    "skimage/transform.py": "resize = None",
    "scipy/__init__.py": "",
    "scipy/ndimage.py": "zoom = None",
}


@pytest.fixture(scope="session")
def empty_image_packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for name, text in _UNUSED.items():
        write(folder / name, text)
    return folder


@pytest.fixture(autouse=True)
def quick_pycaffe(empty_image_packages, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(empty_image_packages), prepend=os.pathsep)
