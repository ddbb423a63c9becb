import ast
import re
import subprocess
import sys

import pytest

from protofit.layers.rule import BUILT_IN
from tests.support import PROJECT

PACKAGE = PROJECT / "protofit"
TIERS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["tools"],
    ["plan"],
    ["edit"],
    ["run"],
    ["machine"],
    ["memory"],
    ["layers"],
    ["files"],
    ["model"],
    ["text"],
    ["options"],
    ["sizes"],
    ["errors", "notices"],
]
DEPTH = {name: depth for depth, tier in enumerate(TIERS) for name in tier}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("own", DEPTH)
def test_imports_point_down(own):
    paths = [*PACKAGE.glob(f"{own}.py"), *(PACKAGE / own).rglob("*.py")]
    assert paths
    for path in paths:
        for top, *rest in (name.split(".") for name in imported(path)):
            assert own == "cli" or top not in ("click", "rich"), f"{path} knows of terminals"
            other = rest[0] if rest and rest[0] in DEPTH else "__init__"
            if top == "protofit" and other != own:
                assert DEPTH[other] > DEPTH[own], f"{path} imports {other}"


def test_every_package_has_a_tier():
    assert {
        path.stem
        for path in PACKAGE.iterdir()
        if path.suffix == ".py" or (path / "__init__.py").exists()
    } == DEPTH.keys()


def test_importing_leaves_the_heavy_libraries_alone():
    script = "import sys, protofit; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {
        "caffe",
        "click",
        "h5py",
        "lmdb",
        "matplotlib",
        "numpy",
        "PIL",
        "psutil",
        "pynvml",
        "rich",
        "yaml",
    } & set(loaded)


def trees(*packages):
    paths = (path for package in packages for path in (PACKAGE / package).rglob("*.py"))
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def test_only_layers_knows_layer_types():
    found = trees(*DEPTH.keys() - {"layers"})
    del found[PACKAGE / "model/dialects.py"]  # The old formats spell types in ways of their own.
    for path, tree in found.items():
        texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        texts -= {"Input", "Split"} if path.name == "__init__.py" else set()  # Our own classes.
        texts -= {"Parameter"} if path.name == "net.py" else set()  # See `data_layers`.
        assert not texts & BUILT_IN, path
        nets = [text for text in texts if re.search(r'\btype: ("|[A-Z_]{3})', str(text))]
        assert not nets, path
        assert not any(name.count(".") > 2 and ".layers." in name for name in imported(path)), path
