"""Writes the solver and nets of a test-run: training, then the test nets, and no harm done."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from google.protobuf import text_format

from protofit.errors import FileError
from protofit.files import DataMissing, DataUnread, exists, short
from protofit.files.databases import shadow_database
from protofit.layers import DataRule, Rule, data_rules_of, rules_of, small_nets, source_fields
from protofit.machine import Target
from protofit.machine.fields import has_field
from protofit.machine.real_size import given_size_edits
from protofit.memory import build_nets, is_idle, predict
from protofit.model import Layer, Model, Net, Phase, Shape
from protofit.model.forks import fork_of
from protofit.model.solver import NET_PATHS, TRAIN_NETS
from protofit.notices import Notice
from protofit.options import Device
from protofit.run.process import caffe_path
from protofit.sizes import format_size
from protofit.text import Edit, Remove, Value, Word, encode

_BRIEF: dict[str, Value] = {
    "test_initialization": False,  # Memory is at its fullest when a test follows a step.
    "display": 0,
    "snapshot": 0,
    "snapshot_after_train": False,
}
# Only where the solver has them: a Caffe must still meet the fields that it would refuse.
_IF_WRITTEN: dict[str, Value] = {
    "iter_size": 1,
    "eval_type": "classification",  # SSD's scoring of detections aborts on the idle net.
    "test_and_snapshot_last_epochs": 0,  # NVCaffe would test before the last step.
}
_WITHOUT_SOLVER = b'base_lr: 0.0001 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"\n'
_NET_FIELDS = (*NET_PATHS, *TRAIN_NETS, "test_net_param", "test_iter", "test_state")

# The last test net does nothing, for minutes. While it does, Caffe still holds all that it took,
# and can be measured at leisure before it is stopped. That works with a bare binary too.
_IDLE_PASSES = 2**31 - 1

_NEARLY_THE_SAME = 0.85
_DATABASE_MARKS = ("data.mdb", "CURRENT")


class Schedule(NamedTuple):
    """So many training steps, and then so many passes of each test net."""

    steps: int
    passes: tuple[int, ...]

    @classmethod
    def of(cls, model: Model, target: Target) -> Schedule:
        fork = fork_of(model)
        if model.mode != "train":
            return cls(int(fork.tests_first), (1,))
        passes = (fork.tests_first or not is_idle(model, net) for net in model.nets[1:])
        steps = fork.workspace_pass if "cudnn" in target.engines else 1
        return cls(steps, tuple(map(int, passes)))

    @property
    def idle_net(self) -> int:
        return len(self.passes)


@dataclass(frozen=True)
class TrialFiles:
    """`originals` gives, for each temporary file, the user's file that it stands for.

    The real run would take `hidden_bytes` more, for what stand-in data leaves out.
    """

    solver: Path
    schedule: Schedule
    originals: Mapping[str, str]
    hidden_bytes: int
    warnings: tuple[Notice, ...]


class _StandIn(NamedTuple):
    """Zeros of the right shape, for a layer whose own data is on another machine."""

    net: int
    edits: list[Edit]
    lack: str
    hidden_bytes: int


def write_trial_files(model: Model, target: Target, folder: Path, schedule: Schedule) -> TrialFiles:
    """Each net gets a file of its own, since a layer that writes a file cannot share it."""
    trains = model.mode == "train"
    stand_ins = list(_stand_ins(model, target))
    sizes = _given_sizes(model)
    shadows: dict[Path, Path] = {}
    here = Path(caffe_path(folder, model.root))  # The folder, as Caffe is told of it.
    originals = {(here / "solver.prototxt").as_posix(): str(model.files[0].path)}
    fields: list[bytes] = []
    for index, net in enumerate(model.nets):
        place = here / f"net{index}"
        (model.root / place).mkdir()
        edits = [edit for each in stand_ins if each.net == index for edit in each.edits]
        edits += sizes[index]
        for rule in rules_of(model, net):
            edits += _shadowed_sources(rule, here, shadows)
            edits += _diverted_outputs(rule, place)
        path = place / "net.prototxt"
        text = _text_of(model.edited(edits).nets[index])
        if not trains:
            # A solver logs every element that a test net puts out, which may be millions here.
            text += small_nets.silencer(net) + (_one_output(net) if schedule.steps else b"")
        (model.root / path).write_bytes(text)
        originals[path.as_posix()] = net.definition.node.source.name
        if trains and index == 0:
            fields.append(_field("train_net", path))
        else:
            fields += _test_net(path, schedule.passes[index - trains], net.state)
    if not trains:
        text = small_nets.LEAST_TRAINING_NET if schedule.steps else small_nets.IDLE_NET
        (folder / "train.prototxt").write_bytes(text)
        fields.append(_field("train_net", here / "train.prototxt"))
    elif not model.solver:
        fields.append(_block("train_state", model.nets[0].state))
        if has_field(target.caffe, "SolverParameter", "momentum2"):
            fields.append(b"solver_type: ADAM")  # An unknown solver counts at its worst.
    solver = _write_solver(folder, model.root, model, fields, target.device, schedule.steps)
    hidden = sum(each.hidden_bytes for each in stand_ins)
    lacks = dict.fromkeys(each.lack for each in stand_ins)
    warnings = []
    if lacks:
        message = f"{', and '.join(lacks)}, so the test-run used stand-in data of the same shape"
        if hidden:
            message += (
                f". The peak includes {format_size(hidden)} for the batches and threads of the "
                "real data layers"
            )
        warnings.append(Notice("stand_in_data", message))
    if not all(schedule.passes):
        message = "the solver never runs a test net, so the test-run only set it up"
        warnings.append(Notice("test_net_not_run", f"{message}; --tests run runs it"))
    return TrialFiles(solver, schedule, originals, hidden, tuple(warnings))


def write_idle_solver(folder: Path, root: Path, has_python: bool) -> Path:
    """The binary starts its Python only for a layer that needs it."""
    net = small_nets.python_only(_write_probe(folder)) if has_python else b""
    return _write_solver(folder, root, None, [b"train_net_param {%s}" % net], "cpu", steps=0)


def write_probing_solver(
    folder: Path, root: Path, layer: Layer, phase: Phase, bottoms: Sequence[Shape], passes: int
) -> Path:
    """It runs one Python layer, and logs the shapes of its tops after each pass."""
    module = _write_probe(folder, small_nets.python_class(layer))
    net = small_nets.around_python_layer(layer, phase, bottoms, module)
    return _write_solver(folder, root, None, [b"train_net_param {\n%s\n}" % net], "cpu", passes)


def _write_probe(folder: Path, python_class: str = "") -> str:
    """Returns the name of the module."""
    text = Path(__file__).with_name("shape_probe.py").read_text()
    (folder / "protofit_probe.py").write_text(f"{text}\nLAYER = {python_class!a}\n")
    return "protofit_probe"


def _write_solver(
    folder: Path, root: Path, model: Model | None, nets: list[bytes], device: Device, steps: int
) -> Path:
    settings = {
        "max_iter": steps,
        "test_interval": steps or 1,
        **_BRIEF,
        "solver_mode": Word(device.upper()),
        "snapshot_prefix": caffe_path(folder / "snapshot", root),
    }
    kept = _WITHOUT_SOLVER
    if model and model.solver and model.mode == "train":
        settings.update(each for each in _IF_WRITTEN.items() if model.solver.find(each[0]))
        if len(model.nets) > 1 and not model.solver.integer("test_interval"):
            settings["test_interval"] = 0  # For Caffe to refuse, as it would in the real run.
        replaced = (*settings, *_NET_FIELDS, "device_id")
        removals = [Remove(node) for node in model.solver.node.children if node.name in replaced]
        kept = model.files[0].document.edited(removals).data
    (folder / "idle.prototxt").write_bytes(small_nets.IDLE_NET)
    idle = _test_net(Path(caffe_path(folder / "idle.prototxt", root)), _IDLE_PASSES, None)
    lines = [kept, *(_field(*setting) for setting in settings.items()), *nets, *idle, b""]
    (folder / "solver.prototxt").write_bytes(b"\n".join(lines))
    return folder / "solver.prototxt"


def _field(name: str, value: Value | Path) -> bytes:
    return b"%s: %s" % (name.encode(), encode(value))


def _test_net(path: Path, passes: int, state: Any) -> list[bytes]:
    return [_field("test_net", path), _field("test_iter", passes), _block("test_state", state)]


def _block(name: str, message: Any) -> bytes:
    text = "" if message is None else text_format.MessageToString(message, as_one_line=True)
    return f"{name} {{ {text} }}".encode()


def _one_output(net: Net) -> bytes:
    """An input that nothing reads. NVCaffe skips the test nets after one that puts out nothing."""
    shape = b"input_dim: 1 " * 4 if net.definition.find("input_dim") else b"input_shape { dim: 1 }"
    return b'\ninput: "protofit_output" %s\n' % shape


def _text_of(net: Net) -> bytes:
    node = net.definition.node
    data = node.source.data
    return data[node.value_start + 1 : node.value_end - 1] if node.name else data


def _given_sizes(model: Model) -> list[list[Edit]]:
    rules = (rule for net in model.nets for rule in data_rules_of(model, net))
    if model.data_shapes and any(rule.fed_by_script for rule in rules):
        return [list(given_size_edits(graph)) for graph in build_nets(model)]
    return [[] for _ in model.nets]


def _stand_ins(model: Model, target: Target) -> Iterator[_StandIn]:
    rules = [rules_of(model, net) for net in model.nets]
    found = _some_samples(model, [it for own in rules for it in own if isinstance(it, DataRule)])
    lacks = []
    for index, own in enumerate(rules):
        for place, rule in enumerate(own):
            if isinstance(rule, DataRule):
                if rule.layer.tops and (lack := _lack(rule, found)):
                    lacks.append((index, place, rule, lack))
            elif nodes := small_nets.label_fields(rule.layer):
                paths = [str(rule.layer.read(node)) for node in nodes]
                if lack := _first_missing(rule, paths, found):
                    yield _StandIn(index, [Remove(node) for node in nodes], lack, 0)
    if not lacks:
        return
    nets = predict(model, "caffe", target.device, profile=target.profile).nets
    for index, place, rule, lack in lacks:
        layer = rule.layer
        shapes = [nets[index].blobs[top] for top in layer.tops if top in nets[index].blobs]
        if len(shapes) < len(layer.tops) or layer.dialect == "V0":
            message = f"{lack}; give --root DIR if Caffe is started in another folder"
            if layer.dialect != "V0":
                message += ", or --data-shape C,H,W to run on stand-in data"
            raise FileError(message, layer.location)
        hidden = nets[index].layers[place].parts.get("prefetch", 0)
        if target.uses_profile and rule.prefetches:
            hidden += target.profile.thread
        edits = small_nets.stand_in_edits(layer, shapes, rule.stand_in_values)
        yield _StandIn(index, edits, lack, hidden)


def _lack(rule: DataRule, found: str | None) -> str | None:
    if rule.needs_script:
        return f"{rule.layer} is fed by a script"
    if lack := _first_missing(rule, rule.data_files(), found):
        return lack
    try:
        with suppress(DataUnread):
            rule.count_source()
    except DataMissing:  # DIGITS fills in the source.
        return f"{rule.layer} names no data"
    return None


def _first_missing(rule: Rule, paths: Sequence[str], found: str | None) -> str | None:
    """Stand-in data is for data that is elsewhere. It must not hide a mistyped path."""
    path = next((it for it in paths if not exists(rule.context.data.path(it))), None)
    if path and (other := _nearly(rule.context.data.path(path)) or found):
        message = f"{path} is not here, but {other} is. Caffe would stop; check the path"
        raise FileError(message, rule.layer.location)
    return path and f"{path} is not here"


def _some_samples(model: Model, rules: Sequence[DataRule]) -> str | None:
    """A path that shows that the data is here. A mean file or a list may come without it."""
    for rule in rules:
        rule.count_samples()  # Raises for a list that Caffe cannot read, whose paths seem missing.
    samples = (path for rule in rules for path in rule.first_listed_files() or _sources(rule))
    return next((path for path in samples if path and exists(model.path(path))), None)


def _sources(rule: Rule) -> list[str]:
    return [str(rule.layer.read(node)) for node in source_fields(rule)]


def _nearly(path: Path) -> Path | None:
    """The whole path that exists if a letter or two of one name are put right, or a slash."""
    lost = next((it for it in (path, *path.parents) if exists(it.parent)), path)
    names = [it.name for it in lost.parent.glob("*")]
    near = get_close_matches(lost.name, names, cutoff=_NEARLY_THE_SAME)
    near += (f"{it}/{lost.name[len(it) :]}" for it in names if lost.name.startswith(it))
    meant = (lost.parent / name / path.relative_to(lost) for name in near)
    return next((short(it) for it in meant if exists(it)), None)


def _shadowed_sources(rule: Rule, folder: Path, shadows: dict[Path, Path]) -> Iterator[Edit]:
    """Opening a database locks it. Two layers on one database still clash, as they would."""
    for node in source_fields(rule):
        database = rule.context.data.path(str(rule.layer.read(node)))
        if any(exists(database / mark) for mark in _DATABASE_MARKS):
            database = database.resolve()
            if database not in shadows:
                shadows[database] = folder / f"database{len(shadows)}"
                shadow_database(database, rule.context.data.path(str(shadows[database])))
            yield from rule.layer.replace(node, shadows[database].as_posix())


def _diverted_outputs(rule: Rule, folder: Path) -> Iterator[Edit]:
    for node, is_folder in small_nets.output_fields(rule):
        output = folder / f"output{node.value_start}"
        if is_folder:
            rule.context.data.path(str(output)).mkdir()
        if rule.layer.read(node):
            yield from rule.layer.replace(node, output.as_posix())
