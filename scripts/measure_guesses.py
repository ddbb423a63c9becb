"""How near the guesses come, on the models in the folder that PROTOFIT_PUBLIC names.

Each fork layer's rule is hidden in turn, and the guessed figure is compared with the rule's. It
also prints the share of the models that get a whole figure. -v lists the cases that miss.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import protofit
from protofit.layers.rule import RULES
from protofit.memory import PROFILES, Graph, build_nets
from protofit.memory.estimate import add_up, count_nets
from protofit.model import Model

LOW, HIGH = 0.9, 1.3
VERBOSE = "-v" in sys.argv

# What a user would give for data that is not in the folder, by a part of the model's path.
SIZES = {
    "siamese": {"pair_data": (2, 28, 28)},
    "mnist": {"data": (1, 28, 28)},
    "lenet": {"data": (1, 28, 28)},
    "cifar10": {"data": (3, 32, 32)},
    "hdf5_classification": {"data": (4,)},
    "vdsr": {"data": (1, 41, 41)},
    "sphereface": {"data": (3, 112, 96)},
    "kitti": {"data": (3, 384, 1248), "label": (1, 100, 16)},
    "LRCN": {"data": (3, 227, 227)},
}
OTHER_SIZE = (3, 500, 500)


def models(folder: Path) -> dict[Path, Model]:
    """Those that load, with --data-shape for the first input if nothing else gives its size."""
    found = {}
    for path in sorted(each for each in folder.rglob("*") if each.suffix in (".prototxt", ".pt")):
        with suppress(protofit.ProtofitError):
            model = protofit.load(path)
            inputs = build_nets(model, guess=True)[0].data_rules
            if inputs and not inputs[0].top[0].known:
                sizes = (size for part, size in SIZES.items() if part in str(path))
                model = protofit.load(path, data_shape=next(sizes, OTHER_SIZE))
            found[path.relative_to(folder)] = model
    return found


def figure(model: Model) -> tuple[list[Graph], int]:
    """With cuDNN, under `pascal`. It is 0 unless it is for the whole of every net."""
    graphs = build_nets(model, guess=True)
    if not all(graph.is_whole for graph in graphs):
        return graphs, 0
    estimate = add_up(model, count_nets(model, graphs), "cudnn", "gpu", None, PROFILES["pascal"])
    return graphs, estimate.total_bytes


def fork_types(graphs: list[Graph]) -> set[str]:
    """The names of the rules for types that stock Caffe lacks."""
    names = {
        rule.param.python_param.layer or rule.layer.type for graph in graphs for rule in graph.rules
    }
    return {name for name in names & RULES.keys() if ".forks." in RULES[name].__module__}


def hidden(model: Model, name: str) -> int:
    with patch.dict(RULES), suppress(protofit.ProtofitError):
        del RULES[name]
        return figure(model)[1]
    return 0


def is_near(ratio: float) -> bool:
    return LOW <= ratio <= HIGH


def main() -> None:
    loaded = models(Path(os.environ["PROTOFIT_PUBLIC"]))
    ratios: dict[str, list[float]] = defaultdict(list)
    whole = 0
    for path, model in loaded.items():
        graphs, true = figure(model)
        whole += bool(true)
        if VERBOSE and not true:
            print(f"no whole figure: {path}")
        for name in sorted(fork_types(graphs)) if all(it.complete for it in graphs) else ():
            ratios[name].append(hidden(model, name) / true)
            if VERBOSE and not is_near(ratios[name][-1]):
                print(f"{name}: {ratios[name][-1]:.2f} {path}")

    print(f"\n{'hidden type':24} cases  near  none  lowest  highest")
    for name, own in sorted(ratios.items()):
        made = [ratio for ratio in own if ratio] or [0.0]
        counts = f"{len(own):5} {sum(map(is_near, own)):5} {own.count(0):5}"
        print(f"{name:24} {counts} {min(made):7.2f} {max(made):8.2f}")
    cases = [ratio for own in ratios.values() for ratio in own]
    made = sorted(filter(None, cases))
    by_type = mean(mean(map(is_near, own)) for own in ratios.values())
    print(f"\n{len(cases)} cases of {len(ratios)} types; {cases.count(0)} get no guess")
    print(f"within -10% and +30%: {mean(map(is_near, cases)):.0%} ({by_type:.0%} by type)")
    for share in (0, 2, 5, 10, 50, 90, 95, 100):
        print(f"percentile {share}: {made[(len(made) - 1) * share // 100] - 1:+.0%}")
    print(f"a whole figure: {whole} of {len(loaded)} models, {whole / len(loaded):.1%}")


if __name__ == "__main__":
    main()
