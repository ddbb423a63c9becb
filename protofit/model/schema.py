"""Stock Caffe's schema, and the near misses of its names.

The schema is in a pool of its own, so that it never meets `caffe_pb2`.
"""

from __future__ import annotations

from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any, Collection, Mapping, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Type = descriptor_pb2.FieldDescriptorProto
_KINDS = {
    _Type.TYPE_BOOL: "bool",
    _Type.TYPE_BYTES: "bytes",
    _Type.TYPE_DOUBLE: "float",
    _Type.TYPE_ENUM: "enum",
    _Type.TYPE_FLOAT: "float",
    _Type.TYPE_INT32: "int32",
    _Type.TYPE_INT64: "int64",
    _Type.TYPE_MESSAGE: "message",
    _Type.TYPE_STRING: "string",
    _Type.TYPE_UINT32: "uint32",
}

_ALIKE = 0.65  # As `rate` and `ratio` are.

_FILE = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("caffe.desc").read_bytes()
).file[0]
_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(_FILE.SerializeToString())


class Field(NamedTuple):
    kind: str
    repeated: bool
    message: str
    choices: Mapping[str, int]


@lru_cache(maxsize=None)
def message_class(name: str) -> Any:
    descriptor = _POOL.FindMessageTypeByName(f"{_FILE.package}.{name}")
    factory: Any = message_factory
    if hasattr(factory, "GetMessageClass"):
        return factory.GetMessageClass(descriptor)
    return factory.MessageFactory(_POOL).GetPrototype(descriptor)  # Before protobuf 4.22.


@lru_cache(maxsize=None)
def fields_of(name: str) -> Mapping[str, Field]:
    (message,) = (message for message in _FILE.message_type if message.name == name)
    return {field.name: _describe(field) for field in message.field}


def _describe(field: descriptor_pb2.FieldDescriptorProto) -> Field:
    kind = _KINDS[field.type]
    values = _POOL.FindEnumTypeByName(field.type_name[1:]).values if kind == "enum" else ()
    return Field(
        kind=kind,
        repeated=field.label == _Type.LABEL_REPEATED,
        message=field.type_name.rpartition(".")[2],
        choices={value.name: value.number for value in values},
    )


def near_miss(name: str, known: Collection[str]) -> str | None:
    """The known name that differs in one misspelt, shortened or lengthened word.

    Forks name their fields with other words, or with letters as in `kernel_d`.
    """
    words, likeness = name.lower().split("_"), {}
    for other in known:
        theirs = other.split("_")
        if "".join(theirs) == "".join(words) or other == f"{name}_size":
            return other
        differing = [pair for pair in zip(words, theirs) if pair[0] != pair[1]]
        if len(words) == len(theirs) and len(differing) == 1:
            short, long = sorted(differing[0], key=len)
            ratio = SequenceMatcher(None, short, long).ratio()
            if len(short) > 2 and (long.startswith(short) or ratio >= _ALIKE):
                likeness[other] = ratio
    return max(likeness, key=likeness.__getitem__, default=None)
