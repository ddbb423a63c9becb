"""Whether the input's size may change, and what that does to the weights and to training."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from itertools import combinations
from math import prod
from pathlib import Path
from typing import Callable, Iterator, Sequence

from protofit.edit.resizing import (
    LONGEST_GAP,
    NewSize,
    Resizing,
    Sides,
    resizable,
    sides_of,
    size_of,
)
from protofit.errors import EditError, FileError, ProtofitError
from protofit.files import load
from protofit.files.weights import weight_shapes
from protofit.layers import Blob, show
from protofit.machine import shell
from protofit.memory import Graph, build_nets
from protofit.model import Model
from protofit.notices import Notice, listed

_MOST_GROWTH = 4
_USUAL_STRIDES = (1, 2, 4, 8, 16, 32, 64, LONGEST_GAP)
_STRIDES = tuple(dict.fromkeys((*_USUAL_STRIDES, *range(1, LONGEST_GAP))))


class Cropping(Resizing):
    """`trained` names the layers in the weights that it starts from, if they can be read."""

    def __init__(
        self,
        model: Model,
        graphs: Sequence[Graph],
        like: Sides | None = None,
        as_written: Graph | None = None,
    ) -> None:
        super().__init__(model, graphs, like, as_written or graphs[0])
        self._weight_files = weight_files(model)
        self.trained: set[str] = set()
        with suppress(FileError):
            self.trained = {name for file in self._weight_files for name in weight_shapes(file)}

    @property
    def largest(self) -> int:
        """The stored images' size, or failing that, as far as it is worth looking."""
        lead = self.graphs[0].data_rules[0]
        stored = lead.stored if lead.crops else None
        return min(stored[1:]) if stored else _MOST_GROWTH * (self.size or 0)

    @property
    def is_an_example(self) -> bool:
        """Whether a script feeds images of any size: the output has the size of the input."""
        graph = self.graphs[0]
        fed = bool(self.size) and graph.complete and graph.data_rules[0].fed_by_script
        return fed and bool(_outputs_of_input_size(self._meant))

    @property
    def would_cut(self) -> bool:
        """Whether no crop is written, and one of `size` would not leave the images as they are."""
        lead = self.graphs[0].data_rules[0]
        if lead.size_slots()[0].written:
            return False
        return len(set(lead.top[0].shape[-2:])) > 1 or bool(lead.mixes_sizes())

    @property
    def must_load_weights(self) -> bool:
        """In inference they are trained ones, even if no file is named."""
        return bool(self._weight_files) or self.model.mode == "inference"

    def lost_weights(self, size: NewSize) -> list[str]:
        """The layers whose weights no longer load at a size that the net accepts.

        Without a `.caffemodel` to look into, every layer is taken to have weights in it.
        """
        reshaped = reshaped_weights(self.graphs[0], self.graph_at(size))
        return [name for name in reshaped if name in self.trained or not self.trained]

    def weights_notice(self, size: NewSize) -> Notice | None:
        lost = self.lost_weights(size)
        if not lost:
            return None
        names = listed(f"'{name}'" for name in lost)
        files = listed(map(str, self._weight_files)) or "a .caffemodel trained at the old size"
        suffix = size if isinstance(size, int) else size[0]
        renamed = listed(f"'{name}' to '{name}_{suffix}'" for name in lost)
        return Notice(
            "weights_reshaped",
            f"at a crop of {_shown(size)}, the weights of {names} have another shape, so Caffe "
            f"will not load {files}. Crops from {self._last_kept(1)} to "
            f"{self._last_kept(self.largest)} keep them. To load the other layers and train these "
            f"from the start, rename {renamed}",
            "changed",
        )

    @cached_property
    def obstacle(self) -> EditError | None:
        """Why no other size is possible at all, if that is so."""
        graph = self.graphs[0]
        if self.size is None:
            layer = graph.data_rules[0].layer if graph.data_rules else graph.net.layers[0]
            message = f"{layer} has no crop or size in the files that could be changed"
            return EditError(message, layer.location)
        readers = [rule for rule in graph.data_rules if rule.reads_images]
        if self.size == 0 and len(readers) > 1:
            layer = readers[1].layer
            return EditError(
                f"{layer} may have to line up with the images; give both shapes with --data-shape",
                layer.location,
            )
        cutting = [rule for rule in resizable(graph) if rule.crops and rule.training]
        for one, other in combinations(cutting, 2):
            if _must_line_up(graph, one.top[0], other.top[0]):
                return EditError(
                    f"{other.layer} and {one.layer} would each crop at a random place of their "
                    "own, so their maps (an image and its label map, say) would no longer line "
                    "up; store smaller samples instead",
                    other.layer.location,
                )
        return None

    def notices(self, size: NewSize) -> Iterator[Notice]:
        lead = resizable(self.graphs[0])[0]
        if lead.crops:
            window = show(sides_of(self.graph_at(size)))
            message = (
                f"a crop cuts a window and does not resize: the net now sees {window} of each "
                "image, at the same scale"
            )
            yield Notice("crop_cuts", message, "changed")
        else:
            message = f"the input's size goes from {self.size} to {_shown(size)}"
            yield Notice("resized", message, "changed")
        tests = (graph.data_rules[0] for graph in self.graphs[1:] if size_of(graph))
        for rule in (each for each in tests if each.reads_images):
            if lead.crops != rule.crops and rule.size_slots()[0].written:
                message = (
                    f"one net cuts its images and another resizes them ({rule.layer}), so training "
                    "and testing now see things at different scales"
                )
                yield Notice("scales_differ", message, "changed")
        yield from self.notices_on_outputs(size)
        if not all(graph.complete for graph in (self.graph_at(size), *self.graphs[1:])):
            message = "some shapes are unknown, so the new size could not be checked in every layer"
            yield Notice("crop_unchecked", message, "changed")
        for graph in self._deploys:
            if graph not in self._following:
                message = (
                    f"{graph.net.definition.node.source.name} keeps its size, which is not the "
                    "crop and is not fixed by its weights"
                )
                yield Notice("deploy_kept", message, "changed")
        if forgotten := " ".join(self._deploys_beside()):
            message = f"a deploy net keeps the old size. To change it too, add {forgotten}"
            yield Notice("deploy_not_given", message, "changed")
        yield from filter(None, [self.weights_notice(size)])

    def notices_on_outputs(self, size: NewSize) -> Iterator[Notice]:
        kept = _outputs_of_input_size(self.graph_at(size))
        for name in _outputs_of_input_size(self._meant):
            if name not in kept:
                message = (
                    f"'{name}' had the input's height and width, and at {_shown(size)} it no "
                    "longer has"
                )
                yield Notice("output_size", message, "changed")

    def inputs_left_behind(self, size: int) -> list[str]:
        """In inference, the other images that a script feeds, and that keep their size."""
        return [
            name
            for old, new in zip(self.graphs[0].data_rules, self.graph_at(size).data_rules)
            if old.fed_by_script and self.model.mode == "inference"
            for name, was, now in zip(old.layer.tops, old.top, new.top)
            if was.shape == now.shape and _may_be_a_map(was)
        ]

    def farthest(self, start: int, limit: int, allows: Callable[[int], bool]) -> int:
        """The last allowed size on the way to `limit`, from one that is allowed.

        The sizes that a net accepts come round with its stride, so it halves steps of that length.
        """
        if start == limit or allows(limit):
            return limit
        way, distance = 1 if limit > start else -1, abs(limit - start)
        strides = (way * each for each in _STRIDES if each < distance)
        stride = next((each for each in strides if self.accepts(start + each)), 0)
        for power in reversed(range(distance.bit_length() if stride else 0)):
            step = stride * 2**power
            if abs(step) < abs(limit - start) and allows(start + step):
                start += step
        return start

    def _last_kept(self, limit: int) -> int:
        return self.farthest(
            self.size or 0, limit, lambda size: self.accepts(size) and not self.lost_weights(size)
        )

    def _deploys_beside(self) -> Iterator[str]:
        """Those in the solver's folder that --deploy would change."""
        model, first = self.model, self.model.files[0]
        if model.mode != "train" or model.deploys or first.original is None:
            return
        own = {file.path.resolve() for file in model.files}
        for path in sorted(first.path.parent.glob("*deploy*.p*t")):
            with suppress(ProtofitError):
                deploy = build_nets(load(path, mode="inference"))[0]
                if path.resolve() not in own and self._must_follow(deploy):
                    yield shell.quoted("--deploy", path)


def reshaped_weights(old: Graph, new: Graph) -> list[str]:
    """The layers whose weights have another shape."""
    now = new.weight_shapes()
    return [name for name, shapes in old.weight_shapes().items() if now.get(name, shapes) != shapes]


def weight_files(model: Model) -> list[Path]:
    """Those that the user gave, or else the solver's own."""
    if model.weights:
        return [model.weights]
    entries = model.solver.param.weights if model.solver else ()
    return [model.path(part.strip()) for entry in entries for part in entry.split(",")]


def _shown(size: NewSize) -> str:
    return str(size) if isinstance(size, int) else show(size)


def _outputs_of_input_size(graph: Graph) -> list[str]:
    """The maps that no layer reads and that have the first input's height and width."""
    size = graph.data_rules[0].top[0].shape[2:]
    return [
        name
        for name, blob in graph.blobs.items()
        if size and blob not in graph.read_blobs and blob.shape[2:] == size
    ]


def _must_line_up(graph: Graph, one: Blob, other: Blob) -> bool:
    """Whether two inputs meet while both are maps, or one is the target of a loss on the other."""
    ones, others = _reached(graph, one), _reached(graph, other)
    for rule in graph.steps:
        left = [blob for blob in rule.bottom if blob in ones and blob not in others]
        right = [blob for blob in rule.bottom if blob in others and blob not in ones]
        if not (left and right and rule.top) or rule.stacks_samples():
            continue
        is_target = not all(ones[blob] for blob in left) or not all(others[blob] for blob in right)
        if (rule.layer.is_loss and is_target) or all(map(_may_be_a_map, left + right)):
            return True
    return False


def _reached(graph: Graph, start: Blob) -> dict[Blob, bool]:
    """The blobs computed from this one, and whether weights lie on the way to each."""
    learned = {start: False}
    for rule in graph.steps:
        ways = [learned[blob] for blob in rule.bottom if blob in learned]
        if ways:
            learned.update(dict.fromkeys(rule.top, any(ways) or bool(rule.weights)))
    return learned


def _may_be_a_map(blob: Blob) -> bool:
    return not blob.known or prod(blob.shape[2:]) > 1
