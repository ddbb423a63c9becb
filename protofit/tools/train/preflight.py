"""What to refuse or warn of before days are spent on a run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator

from protofit.errors import FileError, NetError, OptionError
from protofit.files import exists, short
from protofit.files.weights import layer_names
from protofit.layers import data_rules_of, frozen_at_zero, rules_of
from protofit.machine import Target
from protofit.model import Model, Solver
from protofit.model.forks import Fork
from protofit.notices import Notice
from protofit.tools.train.snapshots import snapshot_prefix


def require_solver(model: Model) -> Solver:
    if model.solver is None:
        raise OptionError(f"{model.files[0].path} is a net; training needs its solver")
    if model.mode != "train":
        raise OptionError("training contradicts --mode inference")
    for section in model.sections:
        section.require_numbers()
    return model.solver


def require_data(model: Model) -> None:
    for net in model.nets:
        for rule in data_rules_of(model, net):
            if lack := rule.missing_data():
                cure = (
                    "give --root DIR if Caffe is started in another folder than "
                    f"{model.root}, or correct the path"
                )
                cure = "train with that script" if rule.needs_script else cure
                raise FileError(f"{lack}; {cure}", rule.layer.location)


def require_live_weights(model: Model, solver: Solver, weights: Path | None) -> None:
    """FCN's script fills its frozen Deconvolution weights. Left at zero, nothing is learned."""
    dead = list(frozen_at_zero(rules_of(model, model.nets[0])))
    if not dead:
        return
    written = (part.strip() for entry in solver.param.weights for part in entry.split(","))
    for file in [weights] if weights else map(model.path, written):
        names = layer_names(file)
        dead = [(rule, filler) for rule, filler in dead if names and rule.layer.name not in names]
    for rule, filler in dead:
        raise NetError(
            f"{rule.layer} is frozen (lr_mult: 0) and its weights would stay all zero, so nothing "
            f"would be learned through it; give it `{filler}`, or give --weights a file that has "
            "this layer",
            rule.layer.location,
        )


def snapshot_warnings(model: Model, solver: Solver) -> Iterator[Notice]:
    """Raises FileError for a folder that cannot take the snapshot which Ctrl-C asks for."""
    folder = Path(snapshot_prefix(model, solver) + "_").parent
    if not exists(folder):
        raise FileError(f"the snapshot folder {short(folder)} does not exist; create it")
    if not os.access(folder, os.W_OK):
        raise FileError(f"the snapshot folder {short(folder)} is read-only; change snapshot_prefix")
    if not 0 < solver.param.snapshot < solver.param.max_iter:
        ever = "before its end" if solver.param.snapshot_after_train else "at all"
        yield Notice(
            "no_snapshots",
            f"the solver takes no snapshots {ever}, so a crash starts the training over; set "
            "`snapshot` to the number of iterations that you can afford to lose",
        )


def require_one_process(model: Model, solver: Solver, target: Target, fork: Fork) -> None:
    """On fewer cards than a recipe lists, the effective batch would shrink without a word."""
    listed, file = len(solver.device_ids), short(model.files[0].path)
    cure = f"`protofit set {file} --gpu 0 -o one_card` keeps the effective batch on one card"
    if listed > 1:
        raise OptionError(
            f"this solver lists {listed} cards, for one MPI process each, and `train` starts one "
            f"process; use mpirun, or train a copy: {cure}",
            solver.find_all("device_id")[1].location,
        )
    if len(target.gpu) > 1 and fork.cards in ("one", "process_each"):
        raise OptionError(f"one process of {fork.name} uses one card; give --gpu one number")
