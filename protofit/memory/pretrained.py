"""Whether Caffe will load a `.caffemodel` into a net."""

from __future__ import annotations

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator

from protofit.errors import EditError, NetError, ParseError
from protofit.files.weights import loads_into, weight_shapes
from protofit.layers import Rule, show
from protofit.memory.graph import Graph
from protofit.memory.samples import build_nets
from protofit.model import Model, Shape


def require_weights_to_match(model: Model) -> None:
    """For a run of the model as it is. What cannot be told for certain is left to Caffe."""
    weights = model.weights
    if weights is None or (weights.suffix == ".h5" and not find_spec("h5py")):
        return
    with suppress(NetError, ParseError):
        for graph in build_nets(model):
            if not any(rule.shape_is_assumed for rule in graph.data_rules):
                require_loadable(graph, weights)


def require_loadable(graph: Graph, weights: Path) -> None:
    """Raise EditError that names each layer on which Caffe would abort, and what to do."""
    stored = weight_shapes(weights)
    clashes = list(_clashes(graph, stored))
    if not clashes:
        return
    taken = {*stored, *(rule.layer.name for rule in graph.rules)}
    lines = [f"shape mismatch: Caffe will not load {weights.name} into this net."]
    for rule in clashes:
        name = fresh = rule.layer.name
        while fresh in taken:
            fresh += "_new"
        wanted = ", ".join(show(blob.shape) for blob in rule.weights)
        lines.append(
            f"'{name}' needs weights of {wanted}, and the file has "
            f"{', '.join(map(show, stored[name])) or 'none'}. Rename the layer to '{fresh}'."
        )
    lines.append("A renamed layer is trained from the start, and the others load.")
    raise EditError("\n".join(lines), clashes[0].layer.location)


def _clashes(graph: Graph, stored: dict[str, list[Shape]]) -> Iterator[Rule]:
    """A fork may keep more or other blobs, so only the first of its layer's is compared."""
    for rule in graph.rules:
        blobs = stored.get(rule.layer.name)
        is_stock = not (graph.context.fork or rule.layer.foreign)
        if blobs is None or not rule.weights or (rule.derived_from() and not rule.filler_block):
            continue
        pairs = list(zip(blobs, (blob.shape for blob in rule.weights)))
        differ = not all(loads_into(*pair) for pair in (pairs if is_stock else pairs[:1]))
        may_be_shared = any(spec.name for spec in rule.layer.specs)  # HDF5 stores those once.
        if differ or (is_stock and not may_be_shared and len(blobs) != len(rule.weights)):
            yield rule
