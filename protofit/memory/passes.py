"""Which passes a model is counted with, and which buffers they touch."""

from __future__ import annotations

from collections import Counter
from itertools import compress
from typing import Iterator, Mapping, Sequence

from protofit.layers import Blob, Buffer, Rule, python_rules, rules_of, show, solver_width, touch
from protofit.memory.graph import Graph
from protofit.model import Model, Net, Shape, Solver
from protofit.model.forks import NVCAFFE, TSN, is_nvcaffe
from protofit.notices import Notice

_ONE_HISTORY = ("SGD", "Nesterov", "AdaGrad", "RMSProp")
_SCHEDULE = ("max_iter", "test_interval", "test_initialization")
_REUSE = "mem_param.optimize_train"


def is_idle(model: Model, net: Net) -> bool:
    """A script usually drives a model that has Python layers, and may run the tests itself."""
    return model.tests != "run" and _never_scheduled(model, net) and not python_rules(model)


def lacks_loss(model: Model) -> bool:
    """Whether a deploy net is to be counted as if it trained."""
    net = model.nets[0]
    if model.mode != "train" or model.solver or net.is_fragment:
        return False
    if any(layer.is_loss for layer in net.layers):
        return False
    return not any(rule.is_loss or rule.may_be_a_loss() for rule in rules_of(model, net))


def assumptions(model: Model) -> Iterator[Notice]:
    if lacks_loss(model):
        yield Notice(
            "assumed_loss",
            "this net has no loss, so it is counted as if its outputs had one. For exact "
            "figures, give the net that trains",
        )
    if model.tests != "run" and _never_scheduled(model, *model.nets[1:]):
        yield Notice(
            "idle_test_net",
            "the solver never runs a test net, but a script may, so it is counted. If none "
            "does, give --tests skip"
            if python_rules(model)
            else "the solver never runs a test net, so only its set-up is counted. If a script "
            "runs it, give --tests run",
        )


def _never_scheduled(model: Model, *nets: Net) -> bool:
    """Whether the solver, left to itself, would never run one of these nets."""
    solver, counts = model.solver, [net.test_iter for net in nets if net.test_iter]
    if solver is None or model.mode != "train" or not counts:
        return False
    if any(node.name in _SCHEDULE for node in solver.placeholders):
        return False
    param = solver.param
    too_late = 0 < param.max_iter < param.test_interval and not param.test_initialization
    return 0 in map(solver.count, counts) or (too_late and not is_nvcaffe(model))


def train_step(graph: Graph, solver: Solver | None) -> None:
    """One step. A solver that is not given, or is a fork's, counts as Adam."""
    forward(graph)
    for rule in reversed(plan_backward(graph)):
        if rule in graph.ready:
            rule.backward()
    _update(graph, solver)


def forward(graph: Graph) -> None:
    for rule in graph.steps:
        if rule in graph.ready:
            rule.forward()
            for top in compress(rule.top, rule.loss_weights):
                touch(top.data, top.diff)


def set_up_only(graph: Graph) -> None:
    """A net that never runs has only the batches that its data layers prefetch.

    Where their number can be set, the top is one of them. In older Caffes it is a copy.
    """
    for rule in graph.rules:
        rule.on_one_engine.clear()
        for buffer in rule.buffers:
            buffer.touched = False
    for rule in graph.data_rules:
        if rule in graph.ready:
            rule.forward()
            for top in rule.top:
                top.data.touched = rule.prefetch_slot() is not None


def assume_loss(graph: Graph) -> None:
    """Put a loss on every output, as training a deploy net would."""
    read_later: set[Blob] = set()
    for rule in reversed(graph.steps):
        if rule.bottom:
            rule.loss_weights = [float(top not in read_later) for top in rule.top]
        read_later.update(rule.bottom)


def plan_backward(graph: Graph) -> list[Rule]:
    """The layers that run backward, each told which of its bottoms and weights get a gradient."""
    needed: list[Rule] = []
    wants_gradient: set[Blob] = set()
    for rule in graph.steps:
        written = () if rule.is_implicit else rule.layer.propagate_down
        if written and len(written) != len(rule.bottom):
            rule.reject("needs one propagate_down for each bottom, or none")
        inherited = [bottom in wants_gradient for bottom in rule.bottom]
        rule.propagates = list(written) or inherited
        rule.learns = [bool(rule.multipliers(index)[0]) for index in range(len(rule.weights))]
        if any(inherited) or any(rule.learns):
            needed.append(rule)
            wants_gradient.update(rule.top)
    running = _leading_to_loss(graph, set(needed))
    if graph.net.definition.param.force_backward:
        for rule in graph.steps:
            rule.propagates = [
                wanted or index != rule.label_bottom for index, wanted in enumerate(rule.propagates)
            ]
            rule.learns = [True] * len(rule.weights)
        return graph.steps
    return [rule for rule in needed if rule in running]


def share_weights(test: Graph, trained: Mapping[str, Sequence[Shape]]) -> None:
    """A test net reads the training net's weights, layer by layer of the same name."""
    sources = dict(trained)
    for rule in test.rules:
        theirs = sources.pop(rule.layer.name, None) if rule.weights else None
        if theirs is None:
            continue
        own = [blob.shape for blob in rule.weights]
        if theirs and rule.is_certain and own != list(theirs):
            rule.reject(
                f"has weights of {', '.join(map(show, own))} in a test net, but of "
                f"{', '.join(map(show, theirs))} in training"
            )
        for blob in rule.weights:  # The training net counts this buffer.
            blob.data = Buffer("weights", blob.data.size, touched=True)


def adjust_for_fork(graph: Graph, trains: bool) -> None:
    """What a fork does to the memory of a whole net, after the layers have had their passes."""
    if graph.context.fork == NVCAFFE:
        _convert_types(graph)
    elif graph.context.fork == TSN and trains and graph.net.definition.flag(_REUSE, True):
        _reuse_gradients(graph)


def _leading_to_loss(graph: Graph, needed: set[Rule]) -> set[Rule]:
    under_loss: set[Blob] = set()
    skipped: set[Blob] = set()
    running = set()
    for rule in reversed(graph.steps):
        contributes = any(rule.loss_weights) or not under_loss.isdisjoint(rule.top)
        cut_off = rule in needed and skipped.issuperset(rule.top)
        if contributes:
            under_loss.update(rule.bottom)
        if cut_off or not contributes:
            rule.propagates = [False] * len(rule.bottom)
        else:
            running.add(rule)
        skipped.update(blob for blob, wanted in zip(rule.bottom, rule.propagates) if not wanted)
    return running


def _update(graph: Graph, solver: Solver | None) -> None:
    """The solver clears, updates and keeps history for all weights, the frozen ones too."""
    copies = 1 if solver and solver.type in _ONE_HISTORY else 2
    l1 = bool(solver and solver.param.regularization_type == "L1" and solver.param.weight_decay)
    width = solver_width(solver)
    for rule, index in graph.learnable():
        blob = rule.weights[index]
        blob.data.touched = blob.diff.touched = True
        size = blob.count * width
        rule.buffers += [Buffer("history", size, touched=True)] * copies
        if l1 and rule.multipliers(index)[1]:
            rule.buffers.append(Buffer("history", size, touched=True))  # The weights' signs.
        if size != blob.data.size:  # NVCaffe updates a copy, in the solver's own precision.
            rule.buffers.append(Buffer("weights", size, touched=True))


def _convert_types(graph: Graph) -> None:
    """A blob that is read in another type than it was written in is kept in both."""
    held: set[tuple[Buffer, int]] = set()
    for rule in graph.steps:
        if rule.is_implicit or rule not in graph.ready:
            held.update((top.diff, rule.widths[1]) for top in rule.top)
            continue
        forward, backward = rule.widths
        for top in rule.top:
            if top not in rule.bottom:
                held.update([(top.data, forward), (top.diff, backward)])
        reads = [(blob, blob.data, forward) for blob in rule.bottom]
        if any(rule.propagates) or any(rule.learns):
            reads += [
                (blob, each, backward) for blob in rule.bottom for each in (blob.data, blob.diff)
            ]
        for blob, buffer, width in reads:
            if (buffer, width) not in held:
                held.add((buffer, width))
                copy = Buffer("activations", blob.count * width, buffer.touched)
                rule.buffers.append(copy)
                if buffer in rule.on_one_engine:
                    rule.touch_on(rule.on_one_engine[buffer], copy)


def _reuse_gradients(graph: Graph) -> None:
    """In TSN's fork, a gradient moves into the first buffer that the backward pass is done with."""
    excluded = graph.net.definition.values("mem_param.exclude_blob")
    kept = {blob.diff for name, blob in graph.blobs.items() if name in excluded}
    kept.update(top.diff for rule in graph.data_rules for top in rule.top)
    readers_left = Counter(top.diff for rule in graph.steps for top in rule.top)
    homes: dict[Buffer, Buffer] = {}
    occupied: dict[Buffer, bool] = {}
    for rule in reversed(graph.steps):
        for gradient in (blob.diff for blob in rule.bottom):
            is_used = gradient.touched or gradient in rule.on_one_engine
            if is_used and gradient not in homes and gradient not in kept:
                home = next((each for each, taken in occupied.items() if not taken), gradient)
                if gradient.touched:
                    homes[gradient], occupied[home] = home, True
                    home.size = max(home.size, gradient.size)
                if home is not gradient:  # If only one engine touches it, this is what that adds.
                    gradient.size = max(gradient.size - home.size, 0)
        for gradient in (top.diff for top in rule.top):
            readers_left[gradient] -= 1
            if not readers_left[gradient] and gradient in homes:
                occupied[homes[gradient]] = False
