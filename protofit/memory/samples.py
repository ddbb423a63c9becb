"""Builds a model's nets, with what the user, the deploy nets and the losses say of absent data."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from math import prod
from typing import Iterator, Sequence

from protofit.errors import FileError, NetError, OptionError
from protofit.files.weights import weight_shapes
from protofit.layers import (
    Blob,
    Context,
    DataRule,
    Rule,
    ShapeClue,
    data_rules_of,
    forks,
    show,
    unknown,
)
from protofit.memory.graph import Adapt, Graph
from protofit.memory.guessing import with_guesses, without_python_data_rules
from protofit.model import Model, Net, Shape


def build_net(
    model: Model, index: int, first: Graph | None = None, adapt: Adapt | None = None
) -> Graph:
    """A test net takes its samples' shapes from the `first` net, if its own data is not here."""
    net = model.nets[index]
    context, key = Context.of(model, net), unknown.net_key(model, net)
    deploy_clues = (clue for deploy in model.deploys for clue in _deploy_clues(model, deploy))
    context = replace(
        context,
        given=given_shapes(model, net),
        clues=dict((*deploy_clues, *(training_clues(first) if first else ()))),
        learned={layer: seen for (of_net, layer), seen in model.learned.items() if of_net == key},
    )
    try:
        graph = Graph(context, adapt)
    except NetError as refusal:
        graph = without_python_data_rules(context, refusal)
        context = graph.context
    # A data layer's label needs no shape from the user: the loss that reads it has only one.
    labels = {} if graph.complete else dict(_label_shapes(graph))
    if labels:
        graph = Graph(replace(context, given={**labels, **context.given}), adapt)
    return graph


def guessed(model: Model, graph: Graph) -> Graph:
    """Only figures may rest on a guess. Edits and checks go by the nets without one."""
    return graph if graph.is_whole else with_guesses(graph, _trained_shapes(model))


def _trained_shapes(model: Model) -> dict[str, list[Shape]]:
    key = "weights", model.weights
    if model.weights and key not in model.data_read:
        model.data_read[key] = {}
        with suppress(FileError):  # The check of the weights says what is wrong with them.
            model.data_read[key] = weight_shapes(model.weights)
    return dict(model.data_read.get(key, {}))


def build_nets(model: Model, adapts: Sequence[Adapt] = (), guess: bool = False) -> list[Graph]:
    """A graph for each of `model.nets`."""
    _check_names(model)
    graphs: list[Graph] = []
    for index, adapt in zip_longest(range(len(model.nets)), adapts):
        graph = build_net(model, index, graphs[0] if graphs else None, adapt)
        graphs.append(guessed(model, graph) if guess else graph)
    if not adapts:
        _check_that_shapes_are_used(model, graphs)
    if model.config and not any(forks.faster_rcnn.is_configured(it.rules) for it in graphs):
        raise OptionError(
            "--config is for py-faster-rcnn and py-R-FCN, but this model has none of their layers"
        )
    return graphs


def training_clues(graph: Graph) -> Iterator[tuple[str, ShapeClue]]:
    for rule in graph.data_rules:
        for name, shape in rule.stored_samples().items():
            yield name, ShapeClue(shape, "the training data")


def build_deploy(model: Model, net: Net, adapt: Adapt | None = None) -> Graph:
    return Graph(Context.of(model, net), adapt)


def pins_size(deploy: Graph) -> bool:
    """Whether the deploy net's weights would differ at twice the input's size."""
    larger = {
        name: (shape[0], *(2 * side for side in shape[1:]))
        for name, shape in _input_samples(deploy)
        if len(shape) > 2
    }
    try:
        doubled = Graph(replace(deploy.context, given=larger))
    except NetError:
        return True
    return doubled.weight_shapes() != deploy.weight_shapes()


def given_shapes(model: Model, net: Net) -> dict[str, Shape]:
    """The shapes of `--data-shape`, by the names of this net's blobs."""
    given = dict(model.data_shapes)
    if "" in given and net.data_layers:
        given.setdefault(_first_input(model, net), given[""])
    return given


def _first_input(model: Model, net: Net) -> str:
    """Of the first layer that reads data, or else that a script fills, or else of any input."""
    rules = data_rules_of(model, net)
    readers = [rule for rule in rules if not rule.is_written_out and not rule.fed_by_script]
    fed = [rule for rule in rules if rule.fed_by_script]
    return [*(rule.layer for rule in readers + fed), *net.data_layers][0].tops[0]


def _check_that_shapes_are_used(model: Model, graphs: Sequence[Graph]) -> None:
    """A shape that changes nothing would give an answer for another size than the one asked for."""
    for key, given in model.data_shapes.items():
        names = [key or (it.data_rules and _first_input(model, it.net)) for it in graphs]
        tops = [
            (rule, name, top)
            for graph, wanted in zip(graphs, names)
            for rule in graph.rules
            for name, top in zip(rule.layer.tops, rule.top)
            if name == wanted
        ]
        if not tops:
            raise OptionError("--data-shape has no use here, since the net has no input")
        if all(model.data_shapes.get(name, given) != given for _, name, _ in tops):
            raise OptionError(f"--data-shape gives '{tops[0][1]}' two shapes")
        if not any(_may_use(given, rule, top) for rule, _, top in tops):
            rule, name, top = tops[0]
            raise OptionError(
                f"--data-shape cannot change '{name}': {rule.layer} always makes it "
                f"{show(top.shape)}",
                rule.layer.location,
            )


def _may_use(given: Shape, rule: Rule, top: Blob) -> bool:
    """A reader of images may crop them, and its labels follow."""
    reads_images = isinstance(rule, DataRule) and rule.reads_images
    return reads_images or not top.known or prod(given) in (prod(top.shape[1:]), top.count)


def _check_names(model: Model) -> None:
    tops = {top for net in model.nets for layer in net.layers for top in layer.tops}
    for name in model.data_shapes.keys() - tops - {""}:
        inputs = ", ".join(
            dict.fromkeys(top for layer in model.nets[0].data_layers for top in layer.tops)
        )
        raise OptionError(
            f"--data-shape names '{name}', but the net has no such blob; its inputs are {inputs}"
        )


def _input_samples(graph: Graph) -> Iterator[tuple[str, Shape]]:
    for rule in graph.data_rules:
        yield from (
            (name, top.shape[1:])
            for name, top in zip(rule.layer.tops, rule.top)
            if len(top.shape) > 1
        )


def _deploy_clues(model: Model, net: Net) -> Iterator[tuple[str, ShapeClue]]:
    graph = build_deploy(model, net)
    pinned, origin = pins_size(graph), net.definition.node.source.name
    trained = [top for layer in model.nets[0].data_layers for top in layer.tops]
    for index, (name, shape) in enumerate(_input_samples(graph)):
        renamed = index == 0 and trained and name not in trained
        yield trained[0] if renamed else name, ShapeClue(shape, origin, pinned)


def _label_shapes(graph: Graph) -> Iterator[tuple[str, Shape]]:
    missing = {
        name
        for rule in graph.data_rules
        for name, top in zip(rule.layer.tops, rule.top)
        if not top.known
    }
    images = {rule.layer.tops[0] for rule in graph.data_rules if rule.reads_images}
    for rule in graph.rules:
        name = rule.layer.bottoms[rule.label_bottom or -1] if len(rule.bottom) > 1 else ""
        shape = rule.label_shape() if name in missing and rule.bottom[0].known else None
        if shape and shape[0] == (graph.batch_size or 1):  # Not so where each row is a region.
            sample = shape[1:]
            yield name, (1,) * (3 - len(sample)) + sample if name in images else sample
