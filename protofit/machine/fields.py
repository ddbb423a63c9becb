"""The fields that a Caffe has, read from the protobuf descriptor that its library holds."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Iterable, Iterator

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)
from google.protobuf.message import DecodeError

from protofit.errors import NetError
from protofit.machine.build import mapped
from protofit.machine.installation import Caffe
from protofit.model import Model
from protofit.model.filling import MEANT_CHOICES, Defines, Lack, placeholder_names, value_of
from protofit.model.schema import near_miss
from protofit.notices import Notice, listed
from protofit.options import Options
from protofit.text import Node, Word

# The descriptor starts with its file's name and its package. Then come imports, messages and
# enums, each as a tag and a length in seven-bit digits.
_START = b"caffe.proto\x12\x05caffe"
_ENTRY = re.compile(rb"[\x1a\x22\x2a]([\x80-\xff]{0,3}[\x00-\x7f])")
_SOLVER, _NET = ".caffe.SolverParameter", ".caffe.NetParameter"


class _Schema:
    """Messages and enums by their whole names, such as `.caffe.SolverParameter`."""

    def __init__(self, file: FileDescriptorProto) -> None:
        self.fields: dict[str, dict[str, FieldDescriptorProto]] = {}
        self.choices: dict[str, list[str]] = {}
        self._add(".caffe", file, file.message_type)

    def _add(
        self,
        scope: str,
        owner: FileDescriptorProto | DescriptorProto,
        messages: Iterable[DescriptorProto],
    ) -> None:
        for enum in owner.enum_type:
            self.choices[f"{scope}.{enum.name}"] = [value.name for value in enum.value]
        for message in messages:
            self.fields[f"{scope}.{message.name}"] = {field.name: field for field in message.field}
            self._add(f"{scope}.{message.name}", message, message.nested_type)

    def lacks(self, block: Node, message: str, defines: Defines) -> Iterator[Lack]:
        fields = self.fields[message]
        for node in block.children:
            if node.name not in fields:
                where = f" in {block.name}" if block.name else ""
                yield Lack(node, f"field {node.name}{where}", near_miss(node.name, fields))
                continue
            kind = fields[node.name].type_name
            if kind in self.fields:
                yield from self.lacks(node, kind, defines)
            elif kind in self.choices:
                value = value_of(node, defines)
                is_word = isinstance(value, Word) and not placeholder_names(value)
                if is_word and value not in self.choices[kind]:
                    meant = MEANT_CHOICES.get((node.name, str(value).upper()))
                    yield Lack(node, f"{node.name} {value}", meant)


def has_field(caffe: Caffe | None, message: str, field: str) -> bool | None:
    """As in `has_field(caffe, "SolverParameter", "iter_size")`. None if the library is not read."""
    schema = _schema_of(caffe)
    return field in schema.fields.get(f".caffe.{message}", ()) if schema else None


def caffe_for(
    model: Model, caffe: Caffe | None, options: Options
) -> tuple[Caffe | None, tuple[Notice, ...]]:
    """A Caffe that was merely found says nothing of a model that is written for another fork."""
    if caffe is None or options.caffe or os.environ.get("PROTOFIT_CAFFE"):
        return caffe, ()
    slips = {slip.node for section in model.foreign_sections for slip in section.slips}
    lacks = [lack for lack in _lacks(model, caffe) if lack.node not in slips]
    if not lacks:
        return caffe, ()
    message = (
        f"{lacks[0].node.location}: the Caffe at {caffe.path} has no "
        f"{listed(lack.what for lack in lacks)}, so it cannot run this model, and is not used. "
        "If the model's own Caffe is on this machine, name it with --caffe"
    )
    return None, (Notice("another_caffe", message),)


def with_fields_checked(model: Model, caffe: Caffe | None) -> Model:
    """Raises NetError for a field that `caffe` lacks. If that is not known, near misses warn."""
    if caffe and (lacks := _lacks(model, caffe)):
        node, what, meant = lacks[0]
        others = [lack.what for lack in lacks if lack.what != what]
        problem = f"the Caffe at {caffe.path} has no {what}, so it would refuse this file. "
        if others:
            problem += f"It also has no {listed(others)}. "
        problem += f"Did you mean {meant}?" if meant else "Name the model's own Caffe with --caffe"
        raise NetError(problem, node.location)
    if _schema_of(caffe):
        return model
    slips = [slip for section in model.foreign_sections for slip in section.slips]
    first = {slip.what: slip for slip in reversed(slips)}
    warnings = (
        Notice(
            "misspelt_field",
            f"{node.location}: stock Caffe has no {what}, and would refuse this file. Did "
            f"you mean {meant}? The figures are for the file without it",
        )
        for node, what, meant in reversed(first.values())
    )
    return replace(model, warnings=tuple(dict.fromkeys((*model.warnings, *warnings))))


def _lacks(model: Model, caffe: Caffe | None) -> list[Lack]:
    schema = _schema_of(caffe)
    if schema is None:
        return []
    messages = [_SOLVER if model.solver else _NET, *[_NET] * len(model.files)]
    return [
        lack
        for file, message in zip(model.files, messages)
        for lack in schema.lacks(file.document.root, message, model.defines)
    ]


def _schema_of(caffe: Caffe | None) -> _Schema | None:
    library = caffe.build.library if caffe and caffe.build else None
    return _schema_in(library) if library else None


@lru_cache(maxsize=4)
def _schema_in(library: Path) -> _Schema | None:
    with mapped(library) as data:
        found = data.find(_START, 0)
        if found < 0:
            return None
        start = end = found + len(_START)
        while entry := _ENTRY.match(data, end):
            end = entry.end() + sum((byte & 0x7F) << 7 * n for n, byte in enumerate(entry[1]))
        try:
            schema = _Schema(FileDescriptorProto.FromString(data[start:end]))
        except DecodeError:
            return None
    return schema if _SOLVER in schema.fields and _NET in schema.fields else None
