"""A prototxt file, and the set of them that Caffe runs together."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple

from protofit.errors import NetError
from protofit.model.filling import Defines, value_of
from protofit.model.net import PHASES, LayerCache, Net, NetDefinition
from protofit.model.schema import message_class
from protofit.model.section import Section
from protofit.model.solver import Solver, is_solver
from protofit.notices import Notice
from protofit.options import Mode, Tests
from protofit.text import Document, Edit, Node, Replace, decode, encode

_Apply = Callable[[Document, Sequence[Edit]], Document]


@dataclass(frozen=True, eq=False)
class File:
    """`original` is what the disk held when the file was read, or None if it never lay there.

    `first_text` is the text that diffs start from.
    """

    path: Path
    document: Document = field(repr=False)
    original: bytes | None = field(repr=False)
    first_text: bytes = field(repr=False)

    @property
    def data(self) -> bytes:
        return self.document.data

    def edited(self, edits: Sequence[Edit], apply: _Apply = Document.edited) -> File:
        """With those of `edits` that are in this file."""
        own = [edit for edit in edits if edit.node.source is self.document.source]
        return replace(self, document=apply(self.document, own)) if own else self


def portable_path(written: str) -> Path:
    """A path from a prototxt, which may have been written on Windows."""
    return Path(written.replace("\\", "/"))


Shape = Tuple[int, ...]
Reweighing = Callable[[Path], Iterable[bytes]]

_DIGITS_STAGES = {"train", "val", "deploy"}


class Seen(NamedTuple):
    """What Caffe gave a Python layer.

    `inputs` has a data layer's batch, or else the dims of all the bottoms in a row.
    """

    inputs: tuple[int, ...]
    tops: tuple[Shape, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A solver with its nets, or a net alone, with the deploy nets that follow it.

    `files[0]` is the file that was given; the other fields with `files` in their name are places
    in that tuple. `net_files` has one for each path in the solver, or without a solver, for each
    test net. `tests` is what the user wants of the test nets, and `fork` the Caffe that will read
    the files, where its library says so. `config` has the settings of py-faster-rcnn, and
    `learned` the tops that Caffe gave Python layers, by phase and name. `weights` is the
    `.caffemodel` that it will be run with. A folded net cannot load that file, and until it is
    written has `reweighing`, which makes the right one from it.
    """

    files: tuple[File, ...]
    net_files: tuple[int, ...]
    deploy_files: tuple[int, ...]
    mode: Mode
    root: Path
    data_shapes: Mapping[str, Shape] = field(default_factory=dict)
    defines: Defines = field(default_factory=dict)
    stages: tuple[str, ...] = ()
    level: int | None = None
    warnings: tuple[Notice, ...] = ()
    _layers: LayerCache = field(default_factory=LayerCache)
    tests: Tests | None = None
    fork: str | None = None
    config: Mapping[str, object] = field(default_factory=dict)
    learned: Mapping[tuple[str, str], tuple[Seen, ...]] = field(default_factory=dict)
    weights: Path | None = None
    reweighing: Reweighing | None = None
    mode_given: bool = False
    data_read: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # Its edits share this.

    def __repr__(self) -> str:
        return f"<Model {', '.join(str(file.path) for file in self.files)}>"

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties: protobuf cannot pickle messages from a private pool."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def path(self, written: str) -> Path:
        """Where a path in these files leads from `root`, the folder that Caffe is started in."""
        return self.root / portable_path(written)

    @cached_property
    def solver(self) -> Solver | None:
        root = self.files[0].document.root
        return Solver(root, self.defines) if is_solver(root) else None

    @cached_property
    def nets(self) -> tuple[Net, ...]:
        """The nets that are on the card together: a training net and its test nets, or one."""
        if self.mode == "train":
            nets = self._nets_of(self.solver) if self.solver else self._nets_without_solver()
            return nets[:1] if self.tests == "skip" else nets
        of_solver = self._nets_of(self.solver) if self.solver else ()
        if len(of_solver) > 1:
            return of_solver[1:2]
        definition = of_solver[0].definition if of_solver else self._in_files[0]
        deploy = definition.select("test", self._state("deploy", PHASES.index("test")))
        if self.is_digits and not deploy.data_layers:  # DIGITS adds the input itself.
            return (definition.select("test", self._state("val")),)
        return (deploy,)

    @cached_property
    def is_digits(self) -> bool:
        """Whether it is a net for DIGITS, which makes the solver, and gives each net a stage."""
        if self.solver or self.stages or self._in_files[0].param.state.stage:
            return False
        definition = self._in_files[0]
        if not definition.stages or not _DIGITS_STAGES.issuperset(definition.stages):
            return False
        # Plain Caffe often has a `deploy` stage too, but there a database has a `source`.
        databases = [node for layer in definition.layers for node in layer.find_all("data_param")]
        return definition.stages != ["deploy"] or not all(it.find("source") for it in databases)

    @cached_property
    def deploys(self) -> tuple[Net, ...]:
        return tuple(self._in_files[index].select("test") for index in self.deploy_files)

    @property
    def definitions(self) -> list[NetDefinition]:
        return [*self._in_files.values(), *self._in_solver.values()]

    @property
    def sections(self) -> list[Section]:
        """The solver, every net as written, and the layers of every phase."""
        layers = [layer for definition in self.definitions for layer in definition.layers]
        return [*filter(None, [self.solver]), *self.definitions, *layers]

    @cached_property
    def foreign_sections(self) -> list[Section]:
        """Those with a field that stock Caffe lacks."""
        return [section for section in self.sections if section.foreign]

    def as_it_can_run(self, build: Callable[[Model], object]) -> Model:
        """For inference, if it is a deploy net with a leftover loss that `build` refuses."""
        if self.solver or self.mode_given or self.mode != "train" or len(self.nets) > 1:
            return self
        inference = replace(self, mode="inference")
        (net,) = inference.nets
        fields = (node.name for layer in net.data_layers for node in layer.view.walk())
        if not net.data_layers or "source" in fields or any(it.is_loss for it in net.layers):
            return self
        try:
            build(replace(self, data_shapes={}))
        except NetError as error:
            place = f"{error.location}: " if error.location else ""
            message = f"{place}this net cannot train, so it is read for inference: {error.message}"
            return replace(inference, warnings=(*self.warnings, Notice("cannot_train", message)))
        return self

    def edited(self, edits: Sequence[Edit]) -> Model:
        """The model with its text changed, and proven."""
        return self._with(Document.edited, edits)

    def previewed(self, edits: Sequence[Edit]) -> Model:
        """The model with its fields changed but not its text: for estimates, never for writing."""
        return self._with(Document.previewed, edits)

    def filled(self) -> Model:
        """The model as Caffe must see it: each defined placeholder replaced by its value."""
        if not self.defines:
            return self
        nodes = (node for file in self.files for node in file.document.root.walk())
        values = ((it, decode(it.raw), value_of(it, self.defines)) for it in nodes if it.raw)
        return self.edited([Replace(node, encode(new)) for node, old, new in values if new != old])

    def _with(self, apply: _Apply, edits: Sequence[Edit]) -> Model:
        if not edits:
            return self
        files = tuple(file.edited(edits, apply) for file in self.files)
        return replace(self, files=files, _layers=LayerCache(self._layers))

    @cached_property
    def _in_files(self) -> dict[int, NetDefinition]:
        nets = list(enumerate(self.files))[1 if self.solver else 0 :]
        return {
            index: NetDefinition(file.document.root, self.defines, self._layers)
            for index, file in nets
        }

    @cached_property
    def _in_solver(self) -> dict[int, NetDefinition]:
        inline = self.solver.inline_nets if self.solver else []
        return {it.value_start: NetDefinition(it, self.defines, self._layers) for it in inline}

    def _nets_of(self, solver: Solver) -> tuple[Net, ...]:
        file_at = {node.value_start: index for node, index in zip(solver.net_paths, self.net_files)}

        def definition(node: Node) -> NetDefinition:
            if node.is_block:
                return self._in_solver[node.value_start]
            return self._in_files[file_at[node.value_start]]

        train = definition(solver.train_net()).select("train", solver.param.train_state)
        tests = (
            definition(node).select("test", state, test_iter)
            for node, state, test_iter in solver.test_nets()
        )
        return (train, *tests)

    def _nets_without_solver(self) -> tuple[Net, ...]:
        train = self._in_files[0].select("train", self._state("train"))
        tests = [
            self._in_files[index].select("test", self._state("val"))
            for index in self.net_files or (0,)
        ]
        has_own_data = not set(train.layers).issuperset(tests[0].data_layers)
        return (train, *tests) if self.net_files or has_own_data else (train,)

    def _state(self, digits_stage: str, phase: int | None = None) -> Any:
        stages = (digits_stage,) if self.is_digits else self.stages
        return message_class("NetState")(phase=phase, stage=stages, level=self.level)
