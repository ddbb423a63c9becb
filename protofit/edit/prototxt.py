"""Reads and sets any field of one file, for scripts that prepare models."""

from __future__ import annotations

import os
import re
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Sequence

from google.protobuf.message import Message

from protofit.errors import EditError, NetError, OptionError, ParseError
from protofit.files import Input, changes, load, read_file, replace_files
from protofit.memory import build_nets
from protofit.model import File, Phase, Solver
from protofit.model.net import PHASES, LayerCache, NetDefinition
from protofit.model.schema import fields_of
from protofit.model.solver import INLINE_NETS, is_net, is_solver
from protofit.options import as_path, refuse
from protofit.text import Add, Document, Edit, Node, Remove, Replace, Value, Word, decode, encode

_LAYER_FIELDS = ("layer", "layers")
_STEP = re.compile(r"([A-Za-z_]\w*)(?:\[(-?\d{1,9})\])?")
_MOST_PARAMS = 100
# What changes nothing, for the places before an index. An empty `include` or `shape` would.
_FILLERS = {"param": b"{ }", "blobs_lr": b"1", "weight_decay": b"1"}


def read(source: Input) -> Prototxt:
    """One solver or net: a path, prototxt text, a `caffe_pb2` message or a `NetSpec`."""
    file = read_file(source)
    return Prototxt(file.path, file.document, file.original, file.first_text)


class Prototxt(File):
    """A file that cannot change: each edit returns a new one, with every other byte as it was.

    A `field` is a dotted path in the file's own dialect, from the top or from the `layer` of that
    name; `phase` picks among layers of one name. `dim[2]` picks among fields of one name.
    """

    def __str__(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def layer_names(self) -> tuple[str, ...]:
        return tuple(_name_of(layer) for layer, _ in _layers_in(self.document.root))

    def get(
        self, field: str, *, layer: str | None = None, phase: Phase | None = None
    ) -> Value | None:
        """The value as written, or None if the field is not there."""
        node = _select_one(self._start(layer, phase), field)
        return _scalar(node) if node else None

    def get_all(
        self, field: str, *, layer: str | None = None, phase: Phase | None = None
    ) -> tuple[Value, ...]:
        return tuple(map(_scalar, _select(self._start(layer, phase), field)))

    def set(
        self,
        field: str,
        value: Value | os.PathLike[str],
        *,
        layer: str | None = None,
        phase: Phase | None = None,
    ) -> Prototxt:
        """Change the field, or add it with the blocks that lead to it.

        For `param[n]`, those include an empty `param` for each earlier one that is missing.
        """
        node = _select_one(self._start(layer, phase), field)
        if node is None:
            return self.add(field, value, layer=layer, phase=phase)
        old = _scalar(node)
        if old == _plain(value):
            return self
        kind = _stock_kind(field)
        is_old_or_foreign_enum = isinstance(old, Word) and (kind is None or node.name == "type")
        return self._with([Replace(node, _raw(value, kind == "enum" or is_old_or_foreign_enum))])

    def add(
        self,
        field: str,
        value: Input | Value,
        *,
        layer: str | None = None,
        phase: Phase | None = None,
    ) -> Prototxt:
        """Add one more field of this name. A message, or text in `{ }`, adds a block."""
        start = self._start(layer, phase)
        kind = _stock_kind(field)
        if isinstance(value, Message):
            raw = _braced(_bytes_of(value))
        elif isinstance(value, str) and value.lstrip().startswith("{") and kind != "string":
            raw = _bytes_of(value)
        else:
            raw = _raw(value, kind == "enum")
        return self._with(_additions(start, field, raw))

    def remove(
        self, field: str, *, layer: str | None = None, phase: Phase | None = None
    ) -> Prototxt:
        """Remove every field that the path leads to."""
        start = self._start(layer, phase)
        nodes = _select(start, field)
        if not nodes:
            raise EditError(f"there is no {field} to remove", start.location)
        return self._with([Remove(node) for node in nodes])

    def add_layer(
        self,
        layer: str | Message,
        *,
        after: str | None = None,
        before: str | None = None,
        first: bool = False,
        phase: Phase | None = None,
    ) -> Prototxt:
        """Add a layer `after` or `before` the one named, or `first`, or else last.

        Text may have `layer { }` around it or not.
        """
        if not isinstance(layer, (str, Message)):
            refuse("layer", "prototxt text or a message", layer)
        if not isinstance(first, bool):
            refuse("first", "True or False", first)
        if [after is not None, before is not None, first].count(True) > 1:
            raise OptionError("give only one of after, before and first")
        _check_phase(phase)
        root, named = self.document.root, after if before is None else before
        places = list(_layers_in(root)) if named is None else [_find_layer(root, named, phase)]
        anchor, net = places[0 if first else -1] if places else (None, root)
        name, goes_before = anchor.name if anchor else "layer", first or before is not None
        if anchor and goes_before:
            anchor = _field_before(anchor, net)
        text = _bytes_of(layer)
        fields = Document.parse(text, "the new layer").root.children
        if fields and all(node.name in _LAYER_FIELDS for node in fields):
            blocks = [text[node.value_start : node.value_end] for node in fields]
        else:
            blocks = [_braced(text)]
        return self._with(
            [
                Add(net, name, raw, anchor, first=goes_before and bool(places) and not anchor)
                for raw in blocks
            ]
        )

    def remove_layer(self, name: str, *, phase: Phase | None = None) -> Prototxt:
        _check_phase(phase)
        return self._with([Remove(_find_layer(self.document.root, name, phase)[0])])

    def diff(self) -> str:
        return changes.diff([self])

    def write(self, path: str | os.PathLike[str]) -> Path | None:
        """Write the file atomically. Returns the backup, if a different file was there.

        Raises EditError if the edits broke a net that was whole.
        """
        target = Path(as_path("path", path))
        in_place = self.original is not None and target.resolve() == self.path.resolve()
        fault = _fault(self)
        if fault and not _fault(read_file(self.first_text)):
            raise EditError(f"the edits would break the net: {fault.message}", fault.location)
        contents = {target: self.document.mended().data}
        return replace_files(contents, based_on=[self] if in_place else []).get(target)

    def _start(self, layer: str | None, phase: Phase | None) -> Node:
        _check_phase(phase)
        root = self.document.root
        return root if layer is None else _find_layer(root, layer, phase)[0]

    def _with(self, edits: Sequence[Edit]) -> Prototxt:
        edited = replace(self, document=self.document.edited(edits))
        root = edited.document.root
        try:
            for net in Solver(root, {}).inline_nets if is_solver(root) else [root]:
                NetDefinition(net, {}, LayerCache())  # Reading it checks every field's type.
        except (ParseError, NetError) as error:
            raise EditError(error.message, error.location) from None
        return edited


def _fault(file: File) -> NetError | None:
    try:
        if is_net(file.document.root):
            build_nets(load(file))
    except NetError as error:
        return error
    return None


def _additions(block: Node, field: str, raw: bytes) -> list[Edit]:
    """The new field, inside whichever of the blocks that lead to it are missing."""
    steps, written = _steps_of(field), field.split(".")
    if block.name == "layers" and steps[0][0] == "param" and len(steps) > 1:
        raise EditError(
            f"a V1 layer has no {field}; set blobs_lr[n] or weight_decay[n] in its place",
            block.location,
        )
    while len(steps) > 1 and (inner := _select_one(block, written[0])):
        block, steps, written = inner, steps[1:], written[1:]
    twins = block.find_all(steps[0][0])
    raws = [raw]
    for depth, (name, index) in reversed(list(enumerate(steps))):
        skipped = 0 if index is None else index - (0 if depth else len(twins))
        filler = _FILLERS.get(name, b"")
        can_fill = filler and filler.startswith(b"{") == raws[0].startswith(b"{")
        if not block.is_block or not 0 <= skipped <= (_MOST_PARAMS if can_fill else 0):
            raise EditError(f"there is no {field}, and it cannot be added", block.location)
        raws = [filler] * skipped + raws
        if depth:
            colon = b"" if raws[0].startswith(b"{") else b":"
            raws = [b"{ %s }" % b" ".join(name.encode() + colon + b" " + each for each in raws)]
    return [Add(block, steps[0][0], each, twins[-1] if twins else None) for each in raws]


def _field_before(layer: Node, net: Node) -> Node | None:
    earlier = [node for node in net.children if node.value_start < layer.value_start]
    if earlier and earlier[-1].start == layer.start:
        raise EditError("a layer cannot be added inside a list in [ ]", layer.location)
    return earlier[-1] if earlier else None


def _plain(value: Any) -> Value | os.PathLike[str]:
    plain = value.item() if getattr(value, "size", None) == 1 else value  # NumPy's numbers.
    if not isinstance(plain, (bool, int, float, str, os.PathLike)):
        raise OptionError(f"a field takes a number, a bool, a string or a path, not {plain!r}")
    return plain


def _raw(value: object, is_enum: bool) -> bytes:
    plain = _plain(value)
    return encode(Word(plain) if is_enum and isinstance(plain, str) else plain)


def _bytes_of(fields: str | Message) -> bytes:
    return textwrap.dedent(str(fields)).strip().encode(errors="surrogateescape")


def _braced(fields: bytes) -> bytes:
    return b"{\n%s\n}" % b"\n".join(b"  " + line for line in fields.splitlines())


def _steps_of(path: str) -> list[tuple[str, int | None]]:
    """Each name on the path, with its index if it has one."""
    if not isinstance(path, str):
        refuse("field", "a path such as input_param.shape.dim[0]", path)
    matches = [_STEP.fullmatch(step) for step in path.split(".")]
    if not all(matches):
        raise OptionError(f"{path!r} is not a path such as input_param.shape.dim[0]")
    return [(match[1], int(match[2]) if match[2] else None) for match in matches if match]


def _select(start: Node, path: str) -> list[Node]:
    nodes = [start]
    for name, index in _steps_of(path):
        nodes = [child for node in nodes for child in node.find_all(name)]
        if index is not None:
            nodes = [nodes[index]] if -len(nodes) <= index < len(nodes) else []
    return nodes


def _select_one(start: Node, path: str) -> Node | None:
    nodes = _select(start, path)
    if len(nodes) > 1:
        message = f"there are {len(nodes)} of {path}; choose one with an index such as [0]"
        raise EditError(message, nodes[0].location)
    return nodes[0] if nodes else None


def _scalar(node: Node) -> Value:
    if node.raw is None:
        raise EditError(f"{node.name} is a block; name one of the fields in it", node.location)
    return decode(node.raw)


def _layers_in(block: Node) -> Iterator[tuple[Node, Node]]:
    """Each layer of a net, or of the nets inside a solver, with the block that holds it."""
    for node in block.children:
        if node.name in _LAYER_FIELDS:
            yield node, block
        elif node.name in INLINE_NETS:
            yield from _layers_in(node)


def _name_of(layer: Node) -> str:
    name = layer.find("name") or layer.find("layer.name")
    return str(_scalar(name)) if name else ""


def _check_phase(phase: object) -> None:
    if phase is not None and not (isinstance(phase, str) and phase.lower() in PHASES):
        raise OptionError(f"the phase is train or test, not {phase!r}")


def _find_layer(root: Node, name: str, phase: Phase | None) -> tuple[Node, Node]:
    if not isinstance(name, str):
        refuse("layer", "a layer's name", name)
    found = [pair for pair in _layers_in(root) if _name_of(pair[0]) == name]
    if phase:
        found = [pair for pair in found if phase.upper() in _phases_of(pair[0])]
    if not found:
        where = f" in the {phase} phase" if phase else ""
        raise EditError(f"{root.source.name} has no layer '{name}'{where}")
    if len(found) > 1:
        message = (
            f"{len(found)} layers are called '{name}'; choose with phase=, or by a path such as "
            "layer[0]"
        )
        raise EditError(message, found[1][0].location)
    return found[0]


def _stock_kind(path: str) -> str | None:
    """The kind of field that a path leads to from a stock layer, net or solver, if to any."""
    names = [name for name, _ in _steps_of(path)]
    kinds = (
        _kind_in(each, names) for each in ("LayerParameter", "NetParameter", "SolverParameter")
    )
    return next(filter(None, kinds), None)


def _kind_in(message: str, names: list[str]) -> str | None:
    field = fields_of(message).get(names[0])
    if field is None or len(names) == 1:
        return field.kind if field else None
    return _kind_in(field.message, names[1:]) if field.kind == "message" else None


def _phases_of(layer: Node) -> set[str]:
    included, excluded = (
        {str(_scalar(node)) for node in layer.find_all(path)}
        for path in ("include.phase", "exclude.phase")
    )
    return included or {"TRAIN", "TEST"} - excluded
