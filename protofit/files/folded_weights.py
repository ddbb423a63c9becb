"""The `.caffemodel` of a folded net, made from the old one a layer at a time."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any, Iterator, Mapping, NamedTuple, Sequence

from protofit.errors import FileError
from protofit.files import weights
from protofit.files.weights import Stored
from protofit.model.schema import message_class
from protofit.notices import counted


class Affine(NamedTuple):
    """A layer that makes each channel of its top by multiplying and adding, with so many `blobs`.

    A normalisation has `eps`. A filter has its outputs, in `groups`, on `axis` of its first blob.
    """

    name: str
    blobs: int
    eps: float | None = None
    axis: int | None = None
    groups: int = 1

    @property
    def is_norm(self) -> bool:
        return self.eps is not None

    @property
    def is_filter(self) -> bool:
        return self.axis is not None


@dataclass(frozen=True)
class FoldedWeights:
    """Each of the `runs` becomes its first layer. `shares` names the blobs that layers share."""

    runs: Sequence[Sequence[Affine]]
    shares: Mapping[tuple[str, int], str]

    def __call__(self, path: Path) -> Iterator[bytes]:
        with weights.opened(path) as stream:
            if weights.is_hdf5(stream):
                raise FileError(
                    f"{path} is in HDF5, which cannot be folded. Convert it in pycaffe, with "
                    'caffe.Net(NET, WEIGHTS, caffe.TEST).save("new.caffemodel")'
                )
            layers = weights.stored_layers(stream)
            # Caffe loads in the file's order, so of the layers that share a blob the last one wins.
            found = {
                self._place(name, index): blob
                for name, layer in layers.items()
                for index, blob in enumerate(layer.blobs)
            }
            for run in self.runs:
                name = run[0].name
                blobs = _folded(stream, [(it, self._blobs(it, found, path)) for it in run])
                yield from _layer(layers[name].name if name in layers else name.encode(), blobs)
            folded = {part.name for run in self.runs for part in run}
            for name, layer in layers.items():
                if layer.blobs and name not in folded:
                    yield from _layer(layer.name, [_read(stream, blob) for blob in layer.blobs])

    def _place(self, name: str, index: int) -> object:
        return self.shares.get((name, index), (name, index))

    def _blobs(self, part: Affine, found: Mapping[object, Stored], path: Path) -> list[Stored]:
        *places, beyond = (self._place(part.name, index) for index in range(part.blobs + 1))
        if beyond in found or not all(place in found for place in places):
            raise FileError(
                f"{path} does not have the {counted(part.blobs, 'blob')} of layer '{part.name}', "
                "so that cannot be folded; give --weights the file that was trained with this net"
            )
        return [found[place] for place in places]


def _folded(stream: IO[bytes], run: Sequence[tuple[Affine, Sequence[Stored]]]) -> list[bytes]:
    """Raises ValueError for values that Caffe could not use either."""
    import numpy as np

    (first, (head, *_)), factor, bias = run[0], np.ones(1), np.zeros(1)
    for part, blobs in run:
        small = blobs[1:] if part.is_filter else blobs
        vectors = [_values(_read(stream, it), it).astype(float) for it in small]
        with np.errstate(all="ignore"):
            if part.eps is not None:
                mean, variance, count = vectors
                share = 1 / count[0] if count[0] else 0
                times = 1 / np.sqrt(variance * share + part.eps)
                plus = -mean * share * times
            else:
                times = 1 if part.is_filter else vectors.pop(0)
                plus = vectors[0] if vectors else 0
            factor, bias = factor * times, bias * times + plus
        if not np.isfinite([factor + bias]).all():
            raise ValueError(f"layer '{part.name}' has values that give no number")
    if first.axis is None:
        return [_vector(factor), _vector(bias)]
    data = bytearray(_read(stream, head))
    inner = (
        prod(head.shape) // factor.size if first.axis == 0 else prod(head.shape[first.axis :][1:])
    )
    filters = _values(data, head).reshape(first.groups, -1, factor.size // first.groups, inner)
    filters *= factor.reshape(first.groups, 1, -1, 1)
    return [bytes(data), _vector(bias)]


def _read(stream: IO[bytes], blob: Stored) -> bytes:
    stream.seek(blob.start)
    return stream.read(blob.size)


def _values(data: bytes | bytearray, blob: Stored) -> Any:
    """A view of them in the blob's bytes."""
    import numpy as np

    offset, size, width = blob.values
    if size != prod(blob.shape) * width or not size:
        raise ValueError("a blob's values are missing, or are in a fork's own format")
    return np.frombuffer(data, f"<f{width}", size // width, offset)


def _vector(values: Any) -> bytes:
    blob = message_class("BlobProto")(shape={"dim": [values.size]}, data=values.tolist())
    return bytes(blob.SerializeToString())


def _layer(name: bytes, blobs: Sequence[bytes]) -> list[bytes]:
    """In today's format, with all that Caffe reads of it: the name and the blobs."""
    pieces = [_header(weights.LAYER.name, len(name)), name]
    for blob in blobs:
        pieces += _header(weights.LAYER.blobs, len(blob)), blob
    return [_header(weights.LAYER_FIELD, sum(map(len, pieces))), *pieces]


def _header(field: int, size: int) -> bytes:
    digits = bytearray()
    for number in (field * 8 + weights.DELIMITED, size):
        while number > 0x7F:
            digits.append(number & 0x7F | 0x80)
            number >>= 7
        digits.append(number)
    return bytes(digits)
