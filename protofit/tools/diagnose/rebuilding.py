"""Makes a `Model` out of what Caffe printed."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Iterable, Iterator

from protofit.errors import NetError
from protofit.files import load
from protofit.layers import from_shapes
from protofit.model import Model, Shape
from protofit.notices import Notice
from protofit.options import Mode
from protofit.tools.diagnose.guessing import completed, is_split
from protofit.tools.diagnose.printout import Entry, Printed, Step, read_printout, values

# The printed nets are those that these fields led to, with their states already applied.
_NET_FIELDS = re.compile(r"(?:train_|test_)?net(?:_param)?\b|(?:train|test)_state\b|test_iter\b")
# The paths in a log may be those of another machine, so nothing is read from them.
_DATA_PATH = re.compile(rb'(?m)^((?:source|mean_?file): )".*"$')
_OTHER_PHASE = {"phase: TRAIN": "phase: TEST", "phase: TEST": "phase: TRAIN"}
# Fields are printed in the order of their numbers, so these come after a net that is in the solver.
_SOLVER_CUT = Notice(
    "solver_cut",
    "The solver holds a long net, and the log cuts off the fields after it, such as type, "
    "iter_size and clip_gradients. The figures assume SGD; Adam and AdaDelta keep one more copy of "
    "the weights. `protofit fit` reads the whole solver from its file.",
)


@dataclass(frozen=True)
class Rebuilt:
    """`warnings` say where the log fell short. `file` is the likeliest name of what was run.

    The batches of the first `known_tests` test nets are from the log, and any others are assumed.
    Without `whole_solver`, its `iter_size` is unknown. `steps` has the log's account of each net,
    or nothing for one that was guessed in part.
    """

    model: Model
    file: str
    warnings: tuple[Notice, ...]
    known_tests: int
    whole_solver: bool
    steps: tuple[list[Step], ...]


def rebuild(printout: str, *, assume_tests: bool = False) -> Rebuilt:
    """Raises a ProtofitError that says what the log lacks.

    With `assume_tests`, a test net that the log lacks is taken to have the training net's layers.
    """
    solver, nets = read_printout(printout)
    if not solver:
        nets = _last_model(nets, printout)
    if not nets or not _is_known(nets[0]):
        raise NetError("it does not have all of the net")
    if solver and _is_in("TEST", nets[0]):
        raise NetError("it lacks the training net")
    if solver and not solver.whole and not solver.last.endswith("net_param {"):
        raise NetError("it does not have all of the solver")
    test_iters = solver.values("test_iter") if solver else []
    begun = nets[: 1 + len(test_iters) if solver else None]
    nets = [net for net in begun if _is_known(net)]
    missing = max(0, 1 + len(test_iters) - len(nets))
    warnings, known_tests = tuple(_gaps(nets, missing, assume_tests)), len(nets) - 1
    steps = tuple([] if _unprinted(net) else net.steps for net in nets)
    if solver and not solver.whole:
        warnings += (_SOLVER_CUT,)
    if missing and assume_tests:
        inputs = {} if _is_known(begun[-1]) else _inputs(begun[-1])
        inputs = inputs if inputs.keys() == _inputs(nets[0]).keys() else {}
        known_tests += bool(inputs)
        nets += [_as_test_net(nets[0], each) for each in (inputs, *[{}] * (missing - 1))]
    shapes: dict[str, Shape] = {}
    first, *tests = (_net_text(net, number, shapes) for number, net in enumerate(nets))
    if solver:
        settings = [entry for entry in solver.entries if not _NET_FIELDS.match(entry[0])]
        settings += [[f"test_iter: {count}"] for count in test_iters[: len(tests)]]
        model = load(_text(settings), net=first, test_net=tests, data_shape=shapes)
    else:
        mode: Mode = "train" if _trains(nets[0]) else "inference"
        model = load(first, test_net=tests, data_shape=shapes, mode=mode)
    file = "deploy.prototxt" if model.mode == "inference" else "solver.prototxt"
    return Rebuilt(model, file, warnings, known_tests, bool(solver and solver.whole), steps)


def models_set_up(printout: str) -> Iterator[Model]:
    """A model for each net, with only the layers that Caffe had finished setting up."""
    for net in read_printout(printout)[1]:
        steps = net.steps if net.built else net.steps[:-1]
        names = {step.name for step in steps}
        unmade = [each for each in _layers(net) if names.isdisjoint(values(each, "name")[:1])]
        made = replace(
            net,
            entries=[each for each in net.entries if each not in unmade],
            steps=steps,
            built=True,
        )
        if _layers(made):
            shapes: dict[str, Shape] = {}
            text = _net_text(made, 0, shapes)
            yield load(text, data_shape=shapes, mode="train" if _trains(net) else "inference")


def _inputs(net: Printed) -> dict[tuple[str, ...], tuple[Entry, Step]]:
    """The data layers that were both printed and set up, by their tops."""
    steps = {tuple(step.tops): step for step in net.steps if step.shapes and not step.bottoms}
    layers = {
        tuple(values(each, "top")): each for each in _layers(net) if not values(each, "bottom")
    }
    return {tops: (layers[tops], step) for tops, step in steps.items() if tops in layers}


def _as_test_net(training: Printed, inputs: dict[tuple[str, ...], tuple[Entry, Step]]) -> Printed:
    """The training net in the test phase, with these data layers in place of its own."""
    entries = [[_OTHER_PHASE.get(line, line) for line in entry] for entry in training.entries]
    steps = list(training.steps)
    for tops, (layer, step) in inputs.items():
        old_layer, old = _inputs(training)[tops]
        entries[training.entries.index(old_layer)] = layer
        # Layers are guessed by comparing shapes, so all of those keep the training batch.
        shapes = [was[:1] + shape[1:] for was, shape in zip(old.shapes, step.shapes)]
        steps[training.steps.index(old)] = replace(step, shapes=shapes)
    return replace(training, entries=entries, steps=steps)


def _last_model(nets: list[Printed], printout: str) -> list[Printed]:
    """Without a solver: the last training net with the nets after it, or else the last net."""
    training = [number for number, net in enumerate(nets) if _trains(net)]
    if not training and "solver.cpp" in printout:
        raise NetError("it starts after the training net")
    return nets[training[-1] if training else -1 :]


def _trains(net: Printed) -> bool:
    return _is_in("TRAIN", net)


def _is_in(phase: str, net: Printed) -> bool:
    return any(entry[0] == "state {" and f"phase: {phase}" in entry for entry in net.entries)


def _is_known(net: Printed) -> bool:
    return net.whole or net.built


def _layers(net: Printed) -> list[Entry]:
    return [entry for entry in net.entries if entry[0] in ("layer {", "layers {")]


def _unprinted(net: Printed) -> int:
    built = sum(not is_split(step) for step in net.steps) if net.built else 0
    return max(0, built - len(_layers(net)))


def _net_text(net: Printed, number: int, shapes: dict[str, Shape]) -> bytes:
    """Adds the net's samples to `shapes`, under a new name where another net's differ."""
    entries, layers = net.entries, _layers(net)
    if _unprinted(net):
        head = [entry for entry in entries if not entry[0].startswith("layer")]
        entries = [*head, *completed(layers, net.steps)]
    if not all(values(layer, "type") for layer in layers):
        raise NetError("the type of a layer cannot be read in it")
    text = _DATA_PATH.sub(rb'\1""', _text(entries))
    for name, sample in _samples(net):
        if shapes.setdefault(name, sample) != sample:
            shapes[f"{name} #{number}"] = sample
            for side in ("top", "bottom"):
                text = text.replace(
                    _text([[f'{side}: "{name}"']]), _text([[f'{side}: "{name} #{number}"']])
                )
    return text


def _samples(net: Printed) -> Iterator[tuple[str, Shape]]:
    read = {
        top
        for layer in _layers(net)
        if not any(map(from_shapes.writes_its_shapes, values(layer, "type")))
        for top in values(layer, "top")
    }
    for step in net.steps:
        for name, shape in zip(step.tops, step.shapes or [step.announced]):
            if shape and not step.bottoms and name in read:
                yield name, shape[1:]


def _text(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{line}\n" for entry in entries for line in entry).encode(errors="replace")


def _gaps(nets: list[Printed], missing: int, assumed: bool) -> Iterator[Notice]:
    if missing and assumed:
        yield Notice(
            "test_net_missing",
            "The log does not have all of the test net. It is counted with the training net's "
            "layers and as many handles. If the log does not show its batch, the training batch is "
            "used. `protofit fit` reads the real test net from the files.",
        )
    elif missing:
        yield Notice(
            "test_net_missing",
            "The log ends before the test net is printed, so its memory is not counted and its "
            "batch_size and test_iter are unknown. `protofit fit` reads it from the files, and may "
            "need a smaller batch.",
        )
    guessed = max(map(_unprinted, nets))
    if guessed:
        yield Notice(
            "guessed_layers",
            f"The log lacks the text of {guessed} layers (Caffe cuts a net at 30,000 characters), "
            "so they were guessed from their names and shapes. The figures are approximate; "
            "`protofit fit` reads the real ones from the files.",
        )
