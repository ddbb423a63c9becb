"""From what the user names to a `Model`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Mapping, Sequence

from protofit.errors import FileError, Location, NetError, OptionError
from protofit.files.config import read_config
from protofit.files.reading import Input, Locator, read_file
from protofit.model import portable_path
from protofit.model.filling import Defines, value_of
from protofit.model.model import File, Model
from protofit.model.net import Net
from protofit.model.solver import TRAIN_NETS, Solver, is_net, is_solver
from protofit.notices import Notice, listed
from protofit.options import DataShape, Mode, Options
from protofit.text import Add, Document, distinct, encode

_DATA_PATHS = ("source", "mean_file", "meanfile")


def load(
    source: Input | Model,
    *,
    deploy: Input | Iterable[Input] | None = (),
    net: Input | None = None,
    test_net: Input | Iterable[Input] | None = (),
    root: str | os.PathLike[str] | None = None,
    mode: Mode | None = None,
    define: Mapping[str, object] | None = None,
    data_shape: DataShape | None = (),
    stage: str | Iterable[str] | None = (),
    level: int | None = None,
    config: str | os.PathLike[str] | None = None,
) -> Model:
    """Read a solver and the nets it names, or a net alone. A `Model` is returned as it is.

    Each file may be a path, prototxt text, a `caffe_pb2` message or a `NetSpec`. The other
    arguments mean what the command line's options of the same names do. None means not given.
    """
    options = Options.of(locals())
    if isinstance(source, Model):
        if net is not None or options != Options():
            raise OptionError("this model is already loaded; give options to `load` with its file")
        return source
    defines = options.define
    first = read_file(source)
    locator = Locator(first.path, None if options.root is None else Path(options.root))
    files = _Files()
    if is_solver(first.document.root):
        if mode != "inference" and (options.stage or level is not None):
            raise OptionError(
                "--stage and --level are for a net alone; a solver sets them in train_state and "
                "test_state"
            )
        net_files = _add_solver(files, first, net, options.test_net, locator, defines)
    elif net is not None:
        raise OptionError(f"--net replaces a solver's net, but {first.path} is not a solver")
    else:
        files.add_net(first)
        tests = (
            read_file(it, _test_name(n), "--test-net") for n, it in enumerate(options.test_net)
        )
        net_files = list(map(files.add_net, tests))
    deploys = (read_file(each, "deploy.prototxt", "--deploy") for each in options.deploy)
    deploy_files = list(map(files.add_net, deploys))
    model = Model(
        files=tuple(files.files),
        net_files=tuple(net_files),
        deploy_files=tuple(deploy_files),
        mode=mode or "train",
        mode_given=mode is not None,
        root=locator.root(_data_paths(files.files, defines)),
        data_shapes=options.data_shape,
        defines=defines,
        stages=options.stage,
        level=options.level,
        config=read_config(options.config) if options.config is not None else {},
        warnings=(*locator.warnings, *files.warnings),
    )
    if mode is None and not model.solver and not _trains(model.nets[0]):
        model = replace(model, mode="inference")
    _check_iter_size(model)
    model = _with_stages_named(model)
    _check_layers(model)
    return _with_whole_numbers(model)


class _Files:
    """Collects a model's files: each once, and without the flaws that Caffe would reject."""

    def __init__(self) -> None:
        self.files: list[File] = []
        self.warnings: list[Notice] = []
        self._places: dict[Path, int] = {}

    def add(self, file: File) -> int:
        if file.original is not None:
            index = self._places.setdefault(file.path.resolve(), len(self.files))
            if index < len(self.files):
                return index
        document = file.document
        for what, flaw in {flaw.what: flaw for flaw in reversed(document.flaws)}.items():
            place = document.source.locate(flaw.start)
            self.warnings.append(_mended(place, what))
        self.files.append(replace(file, document=document.mended()))
        return len(self.files) - 1

    def add_net(self, file: File) -> int:
        if is_solver(file.document.root):
            raise FileError(f"{file.path} is a solver, not a net")
        if not is_net(file.document.root):
            what = "is neither a net nor a solver" if file.data.strip() else "is empty"
            raise FileError(f"{file.path} {what}")
        return self.add(file)


def _add_solver(
    files: _Files,
    file: File,
    net: Input | None,
    tests: Sequence[Input],
    locator: Locator,
    defines: Defines,
) -> list[int]:
    if file.original is None:  # Text gets its name before it is known to be a solver.
        name = "solver.prototxt"
        file = replace(file, path=Path(name), document=Document.parse(file.data, name))
    files.add(file)
    files.files[0] = _with_net_fields(files.files[0], net is not None, len(tests))
    solver = Solver(files.files[0].document.root, defines)
    if net is not None and solver.train_net().is_block:
        raise OptionError("--net cannot replace a net that is written inside the solver")
    given = iter(tests)
    indices = []
    for node in solver.net_paths:
        written = str(solver.read(node))
        source, option = (
            (next(given, None), "--test-net") if node.name == "test_net" else (net, "--net")
        )
        if source is None:
            source = locator.net(written, node.location)
        indices.append(files.add_net(read_file(source, portable_path(written).name, option)))
    return indices


def _test_name(place: int) -> str:
    return f"test_{place + 1}.prototxt" if place else "test.prototxt"


def _with_net_fields(file: File, has_net: bool, tests: int) -> File:
    """A solver from a script may leave its nets out and have them handed over beside it."""
    root = file.document.root
    missing = [("test_net", _test_name(it)) for it in range(len(root.find_all("test_net")), tests)]
    if missing and file.original is not None:
        raise OptionError(
            f"--test-net replaces a test_net, but {file.path} has "
            f"{len(root.find_all('test_net'))} of them"
        )
    if has_net and not any(node.name in TRAIN_NETS for node in root.children):
        missing.insert(0, ("net", "net.prototxt"))
    return file.edited([Add(root, name, encode(path)) for name, path in missing])


def _with_whole_numbers(model: Model) -> Model:
    mends = [edit for section in model.sections for edit in section.mends]
    if not mends:
        return model
    warnings = dict.fromkeys(
        _mended(edit.node.location, f"a {edit.node.name} that is not written as a whole number")
        for edit in mends
    )
    return replace(model.edited(distinct(mends)), warnings=(*model.warnings, *warnings))


def _mended(place: Location, what: str) -> Notice:
    message = f"{place}: Caffe rejects {what}; the file is repaired when it is written"
    return Notice("mended", message)


def _trains(net: Net) -> bool:
    rules = (rule for layer in net.layers for rule in layer.includes)
    has_train_layer = any(rule.HasField("phase") or "train" in rule.stage for rule in rules)
    return bool(net.data_layers) and (has_train_layer or any(each.is_loss for each in net.layers))


def _with_stages_named(model: Model) -> Model:
    """Without a solver nothing selects a stage, and the data of one would be left out unseen."""
    if model.solver or model.is_digits:
        return model
    definition = model.nets[0].definition
    used = {layer for net in model.nets for layer in net.layers}
    unused = [each for each in definition.layers if not each.bottoms and each not in used]
    stages = [stage for each in unused for rule in each.includes for stage in rule.stage]
    choose = "Give its solver, or choose with --stage"
    if stages and not model.nets[0].data_layers:
        problem = f"this net has data only in the stages {listed(map(repr, stages))}. {choose}"
        raise NetError(problem, unused[0].location)
    left_out = [repr(stage) for stage in stages if stage != "deploy"]
    if not left_out or model.mode != "train":
        return model
    message = f"the nets of the stages {listed(left_out)} are not counted. {choose}"
    return replace(model, warnings=(*model.warnings, Notice("stages_left_out", message)))


def _check_iter_size(model: Model) -> None:
    """Caffe accepts an iter_size of 0 and trains to NaN, which no test-run would show."""
    solver = model.solver if model.mode == "train" else None
    if solver and (node := solver.find("iter_size")) not in solver.placeholders:
        solver.count(node)


def _check_layers(model: Model) -> None:
    for net in (*model.nets, *model.deploys):
        if not net.layers:
            message = f"this net has no layers in the {net.phase.upper()} phase"
            raise NetError(message, net.definition.location)


def _data_paths(files: list[File], defines: Defines) -> list[str]:
    nodes = (node for file in files for node in file.document.root.walk())
    return [str(value_of(node, defines)) for node in nodes if node.name in _DATA_PATHS]
