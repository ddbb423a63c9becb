"""Edit the batches and crops of random models, and run both sides in real Caffe on the CPU.

    python scripts/fuzz_training.py PYTHON_WITH_CAFFE [MODELS [FIRST_SEED]]

No `identical` may differ in its weights, no score may differ without a warning, and Caffe must
accept every file that is written, but for a crop that is said to be unchecked.
A model counts if protofit edits it and Caffe runs the original.
A fault prints its seed; run again with 1 model and that seed to see the files.
"""

from __future__ import annotations

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
from random_models import Model, divisors, random_model, store_images

import protofit

CARD: dict[str, Any] = {"engine": "caffe", "profile": "pascal"}
WORKER = Path(__file__).resolve().with_name("fuzz_training_worker.py")
TOLERANCE = 1e-3
ROUNDING = 1e-6

Caffe = Callable[..., Any]


class Outcome(NamedTuple):
    """`kind` is the plan's word for training, "cropped", "inference", "refused" or "invalid"."""

    kind: str
    fault: str = ""
    scored: bool = False  # The batch of a net that doesn't train changed, with no warning.


@contextmanager
def started(python: str) -> Iterator[Caffe]:
    """Runs a solver. Gives None if Caffe stops, and leaves its words in caffe.log."""
    settings = {**os.environ, "GLOG_minloglevel": "2", "OPENBLAS_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Path("caffe.log").open("a") as log, subprocess.Popen(
        [python, WORKER], env=settings, stderr=log, **pipes
    ) as worker:

        def run(*job: object) -> Any:
            assert worker.stdin
            assert worker.stdout
            log.truncate(0)
            print(json.dumps(job), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield run


def random_edit(model: Model, chance: random.Random) -> protofit.Plan:
    (first, *tests), way = model.phases, chance.random()
    crop = chance.choice([2, 3, 3, 5, 6, (3, 4)])
    if tests and way < 0.15:
        net = protofit.load("net.prototxt", mode="inference")
        if way < 0.04:
            return protofit.set(net, crop_size=crop, **CARD)
        size = chance.choice(divisors(2 * tests[0].batch))
        return protofit.set(net, batch_size=size, **CARD)
    if way > 0.8:
        return random_fit(chance)
    batches = [size for size in divisors(first.batch * first.passes) if size != first.batch]
    values = {"batch_size": chance.choice([*batches, first.batch // 2, first.batch // 2])}
    if any(each.passes for each in tests) and chance.random() < 0.7:
        values["test_batch_size"] = chance.choice([2, 2, 1, 4, values["batch_size"]])
        if chance.random() < 0.3:
            del values["batch_size"]
    if way > 0.65:
        values["crop_size"] = crop
    return protofit.set(protofit.load("solver.prototxt"), **CARD, **values)


def random_fit(chance: random.Random) -> protofit.Plan:
    model, card = protofit.load("solver.prototxt"), {**CARD, "overhead": 0}
    options = chance.choice(
        [{}, {}, {"grow": True}, {"squeeze": True}, {"min_crop": 2, "prefer": "crop"}]
    )
    share = chance.uniform(0.3, 0.95) + ("grow" in options)
    memory = int(share * protofit.estimate(model, **card).total_bytes)
    plan = protofit.fit(model, memory=memory, headroom=0, verify=False, **card, **options)
    if not (plan.fits and plan.changes):
        raise protofit.EditError("no edit makes it fit")
    return plan


def random_plan(model: Model, seed: int) -> protofit.Plan:
    """Many edits are refused, so it asks for up to three."""
    chance = random.Random(f"edit {seed}")
    for _ in range(2):
        with suppress(protofit.EditError):
            return random_edit(model, chance)
    return random_edit(model, chance)


def weights_differ(old: Any, new: Any) -> bool:
    """Each blob's movement is held against itself, so that a large one hides no other."""
    norm = np.linalg.norm
    whole = sum(norm(each) for each in old["moved"])
    return any(
        len(ours) != len(theirs)
        or not norm(np.subtract(ours, theirs))
        <= TOLERANCE * norm(theirs) + ROUNDING * (10 * whole + norm(start) + 1)
        for start, theirs, ours in zip(old["start"], old["moved"], new["moved"])
    )


def output_differs(old: Any, new: Any, is_score: bool) -> bool:
    """A score is the mean of the passes. Other nets may give values for each sample instead."""
    theirs, ours = np.array(old["values"]), np.array(new["values"])
    resized = sum(one != other for one, other in zip(theirs.shape[1:], ours.shape[1:]))
    if not resized:
        theirs, ours = theirs.mean(0), ours.mean(0)
    elif is_score or resized > 1 or theirs.size != ours.size:
        return True
    else:
        theirs, ours = np.sort(theirs, None), np.sort(ours, None)
    same = np.allclose(ours, theirs, TOLERANCE, 100 * ROUNDING, equal_nan=True)
    return not same or (is_score and old["weight"] != new["weight"])


def has_trained(answer: Any) -> bool:
    return answer is not None and all(np.all(np.abs(each) < 1e3) for each in answer["moved"])


def fault_at_level_0(kind: str, caffe: Caffe) -> str:
    """Runs both solvers as `caffe train` does."""
    answers = []
    for solver in Path("solver.prototxt"), Path("edited/solver.prototxt"):
        Path("at_0.prototxt").write_text(solver.read_text().replace("level: 1", "level: 0"))
        answers.append(caffe("at_0.prototxt", []))
    old, new = answers
    if has_trained(old) and new is None:
        return "Caffe rejects the edited files at level 0"
    differ = has_trained(old) and kind == "identical" and weights_differ(old, new)
    return "the weights differ at level 0" if differ else ""


def try_model(seed: int, caffe: Caffe) -> Outcome:
    model = random_model(seed)
    Path("solver.prototxt").write_text(model.solver)
    Path("net.prototxt").write_text(model.net)
    shutil.rmtree("edited", ignore_errors=True)
    try:
        plan = random_plan(model, seed)
    except protofit.EditError:
        return Outcome("refused")
    except protofit.NetError:
        return Outcome("invalid")
    trains = plan.model.mode == "train"
    idle = [each for each in model.phases if not each.passes] if trains else model.phases[1:2]
    others = [(each.stage, 2 * each.batch) for each in idle]
    old = caffe("solver.prototxt", others) if plan.changes else None
    if not has_trained(old):
        return Outcome("invalid")
    plan.write("edited")
    if not trains:  # The other phases must still run.
        Path("edited/solver.prototxt").write_text(model.solver.replace('"net.', '"edited/net.'))
    new = caffe("edited/solver.prototxt", others)
    kind = plan.training if trains else "inference"
    codes = {each.code for each in plan.warnings}
    if new is None and model.resizes_in_place and "Check fail" not in Path("caffe.log").read_text():
        return Outcome("invalid")
    if new is None and "crop_unchecked" not in codes:
        words = Path("caffe.log").read_text().strip().splitlines()[:3]
        return Outcome(kind, f"Caffe rejects the edited files: {words}")
    if kind == "identical" and weights_differ(old, new):
        return Outcome(kind, "the weights differ")
    if model.has_levels and trains and (fault := fault_at_level_0(kind, caffe)):
        return Outcome(kind, fault)
    if codes & {"crop_cuts", "resized"}:  # Nothing is promised, but that Caffe accepts it.
        return Outcome("cropped", "" if plan.training == "changed" else f"a crop is {kind}")
    if "results_depend_on_batch" in codes:
        return Outcome(kind)
    pairs = [(theirs, ours, True) for theirs, ours in zip(old["tests"], new["tests"]) if trains]
    pairs += (
        (theirs, ours, False)
        for phase, theirs, ours in zip(idle, old["others"], new["others"])
        if phase.rule in model.net or not trains  # A phase with no layer of its own is no net.
    )
    names = [
        name
        for theirs, ours, is_score in pairs
        for name in theirs
        if output_differs(theirs[name], ours[name], is_score)
    ]
    sizes = [[net.batch_size for net in each.nets[trains:]] for each in (plan.before, plan.after)]
    return Outcome(kind, f"the scores {names} differ" if names else "", sizes[0] != sizes[1])


def fuzz(python: str, models: int, first_seed: int = 0) -> tuple[Counter[str], dict[int, str]]:
    """In the current folder, which must be empty. Gives the outcomes, and the faults by seed."""
    store_images()
    kinds: Counter[str] = Counter()
    faults = {}
    with started(python) as caffe:
        for seed in count(first_seed):
            outcome = try_model(seed, caffe)
            kinds.update([outcome.kind, *["scored"] * outcome.scored])
            kinds["compared"] += outcome.kind not in ("refused", "invalid")
            if outcome.fault:
                faults[seed] = outcome.fault
                print(f"seed {seed}: {outcome.fault}", flush=True)
            if kinds["compared"] == models:
                break
            if seed - first_seed > 100 + 10 * kinds["compared"]:
                raise SystemExit(f"Caffe runs too few of the models: {dict(kinds)}")
    return kinds, faults


def main(python: str, models: str = "2000", first_seed: str = "0") -> int:
    python = str(Path(shutil.which(python) or python).absolute())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        kinds, faults = fuzz(python, int(models), int(first_seed))
        if int(models) == 1:
            for path in sorted(Path().glob("**/*.prototxt")):
                print(f"# {path}\n{path.read_text()}")
    print(f"{len(faults)} fault(s);", ", ".join(f"{kind} {n}" for kind, n in kinds.most_common()))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 4 else __doc__)
