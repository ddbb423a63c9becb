"""What to refuse before days are spent on a run."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from protofit.edit.crop import weight_files
from protofit.errors import FileError, NetError, OptionError
from protofit.files import DataMissing, DataUnread, short
from protofit.files.fold_mark import marked_weights
from protofit.files.weights import weight_shapes
from protofit.layers import Rule, data_rules_of, frozen_at_zero, rules_of, savings
from protofit.machine import Target
from protofit.model import Model, Solver
from protofit.model.forks import Fork
from protofit.notices import listed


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
            with suppress(DataMissing, DataUnread):
                rule.count_source()  # Refuses a list that Caffe cannot read.
            if lack := rule.missing_data():
                hint = f"give --root DIR if Caffe is not started in {model.root}, or correct it"
                if rule.needs_script:
                    hint = "train with that script"
                raise FileError(f"{lack}; {hint}", rule.layer.location)


def require_useful_weights(model: Model) -> None:
    """Caffe says nothing of a layer that the weights lack, and leaves it as it was filled."""
    files = weight_files(model)
    try:
        trained = {name for file in files for name, blobs in weight_shapes(file).items() if blobs}
    except FileError:  # Caffe will say whether it can read them.
        return
    rules = rules_of(model, model.nets[0])
    if not files:
        _require_no_need_of_weights(model, rules)
    elif trained.isdisjoint(rule.layer.name for rule in rules):
        raise OptionError(
            f"no layer of this net has weights in {listed(file.name for file in files)}, so Caffe "
            f"would load nothing. Layers load by name, and the names there are: "
            f"{listed(sorted(trained)) or 'none'}"
        )
    for rule, filler in frozen_at_zero(rules):  # FCN's script fills such weights.
        if rule.layer.name not in trained:
            raise NetError(
                f"{rule.layer} is frozen (lr_mult: 0) and its weights would stay all zero, so "
                f"nothing would be learned through it; give it `{filler}`, or give --weights a "
                "file that has this layer",
                rule.layer.location,
            )


def _require_no_need_of_weights(model: Model, rules: Sequence[Rule]) -> None:
    if own := marked_weights(model):
        raise OptionError(f"this net was folded, but {short(own)} is not here; give --weights")
    for rule in rules:
        switch = savings.statistics_switch(rule)
        if switch and rule.layer.flag(switch) and not rule.param.blobs:
            raise NetError(
                f"{rule.layer} uses stored statistics, which are all zero without trained weights; "
                "give --weights",
                rule.layer.location,
            )


def make_snapshot_folder(folder: Path) -> None:
    """Caffe makes none, and may only find that out after its last iteration."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        why = error.strerror
        raise FileError(f"cannot make the snapshot folder {short(folder)}: {why}") from None
    if not os.access(folder, os.W_OK):
        raise FileError(f"the snapshot folder {short(folder)} is read-only; change snapshot_prefix")


def require_one_process(model: Model, solver: Solver, target: Target, fork: Fork) -> None:
    """On fewer cards than a solver lists, the effective batch would shrink without a word."""
    count, file = len(solver.device_ids), short(model.files[0].path)
    hint = f"`protofit set {file} --gpu 0 -o one_card` keeps the effective batch on one card"
    if count > 1:
        raise OptionError(
            f"this solver lists {count} cards, for one MPI process each, and `train` starts one "
            f"process; use mpirun, or train a copy: {hint}",
            solver.find_all("device_id")[1].location,
        )
    if len(target.gpu) > 1 and fork.cards in ("one", "process_each"):
        raise OptionError(f"one process of {fork.name} uses one card; give --gpu one number")
