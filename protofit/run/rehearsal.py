"""Writes the solver and nets of a test-run: one step, then every test net, and no harm done."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

from protofit.errors import FileError, Notice
from protofit.layers import (
    IDLE_NET,
    Rule,
    missing_data,
    output_fields,
    rules_of,
    silencer,
    source_fields,
    stand_in_edits,
)
from protofit.machine import Target
from protofit.memory import Device, estimate
from protofit.model import Model, Net
from protofit.model.data import shadow_database
from protofit.model.files import exists
from protofit.model.solver import NET_PATHS, TRAIN_NETS
from protofit.sizes import format_size
from protofit.text import Edit, Remove, Value, Word, encode

_ONE_STEP: dict[str, Value] = {
    "max_iter": 1,
    "test_interval": 1,
    "test_initialization": False,  # Memory is at its fullest when a test follows a step.
    "display": 0,
    "snapshot": 0,
    "snapshot_after_train": False,
}
_WITHOUT_SOLVER = b'base_lr: 0.0001 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"\n'
_NET_FIELDS = (*NET_PATHS, *TRAIN_NETS, "test_net_param", "test_iter", "test_state")

# The last test net does nothing, for minutes. While it does, Caffe still holds all that it took,
# and can be measured at leisure before it is stopped. That works with a bare binary too.
_IDLE_PASSES = 2**31 - 1

_DATABASE_MARKS = ("data.mdb", "CURRENT")


@dataclass(frozen=True)
class Rehearsal:
    """`originals` gives, for each temporary file, the user's file that it stands for.

    The real run would take `hidden_bytes` more, for what stand-in data leaves out.
    """

    solver: Path
    idle_net: int
    originals: Mapping[str, str]
    hidden_bytes: int
    warnings: tuple[Notice, ...]


class _StandIn(NamedTuple):
    """Zeros of the right shape, for a layer whose own data is on another machine."""

    net: int
    edits: list[Edit]
    lack: str
    hidden_bytes: int


def write_rehearsal(model: Model, target: Target, folder: Path) -> Rehearsal:
    """Each net gets a file of its own, since a layer that writes a file cannot share it."""
    trains = model.mode == "train"
    stand_ins = list(_stand_ins(model, target))
    shadows: dict[Path, Path] = {}
    originals = {str(folder / "solver.prototxt"): str(model.files[0].path)}
    fields: list[bytes] = []
    for index, net in enumerate(model.nets):
        place = folder / f"net{index}"
        place.mkdir()
        edits = [edit for each in stand_ins if each.net == index for edit in each.edits]
        for rule in rules_of(model, net):
            edits += _shadowed_sources(rule, folder, shadows)
            edits += _diverted_outputs(rule, place)
        path = place / "net.prototxt"
        # A solver logs every element that a test net puts out, which may be millions in inference.
        ending = b"" if trains else silencer(net)
        path.write_bytes(_text_of(model.edited(edits).nets[index]) + ending)
        originals[str(path)] = net.definition.node.source.name
        if trains and index == 0:
            fields += [_field("train_net", path), *_state("train_state", net, model)]
        else:
            passes = model.solver.count(net.test_iter) if model.solver else 1
            fields += _test_net(path, min(passes, 1) if trains else 1, net.state)
    if not trains:
        fields.append(b"train_net_param {}")
    return Rehearsal(
        solver=_write_solver(folder, model, fields, target.device),
        idle_net=len(model.nets) - trains,
        originals=originals,
        hidden_bytes=sum(each.hidden_bytes for each in stand_ins),
        warnings=(_stand_in_warning(stand_ins),) if stand_ins else (),
    )


def idle_solver(folder: Path) -> Path:
    return _write_solver(folder, None, [b"train_net_param {}"], "cpu")


def _write_solver(folder: Path, model: Model | None, nets: list[bytes], device: Device) -> Path:
    trains = model is not None and model.mode == "train"
    settings = {
        **_ONE_STEP,
        "max_iter": int(trains),
        "solver_mode": Word(device.upper()),
        "snapshot_prefix": (folder / "snapshot").as_posix(),
    }
    kept = _WITHOUT_SOLVER
    if model and model.solver and trains:
        # An old Caffe must still meet the iter_size that it would refuse in the real run.
        settings.update({"iter_size": 1} if model.solver.find("iter_size") else {})
        if len(model.nets) > 1 and not model.solver.integer("test_interval"):
            settings["test_interval"] = 0  # For Caffe to refuse, as it would in the real run.
        replaced = (*settings, *_NET_FIELDS, "device_id")
        removals = [Remove(node) for node in model.solver.node.children if node.name in replaced]
        kept = model.files[0].document.edited(removals).data
    (folder / "idle.prototxt").write_bytes(IDLE_NET)
    idle = _test_net(folder / "idle.prototxt", _IDLE_PASSES, None)
    lines = [kept, *(_field(*setting) for setting in settings.items()), *nets, *idle, b""]
    (folder / "solver.prototxt").write_bytes(b"\n".join(lines))
    return folder / "solver.prototxt"


def _field(name: str, value: Value | Path) -> bytes:
    return b"%s: %s" % (name.encode(), encode(value))


def _test_net(path: Path, passes: int, state: Any) -> list[bytes]:
    return [_field("test_net", path), _field("test_iter", passes), _block("test_state", state)]


def _state(name: str, net: Net, model: Model) -> list[bytes]:
    return [] if model.solver else [_block(name, net.state)]


def _block(name: str, message: Any) -> bytes:
    from google.protobuf import text_format

    text = "" if message is None else text_format.MessageToString(message, as_one_line=True)
    return f"{name} {{ {text} }}".encode()


def _text_of(net: Net) -> bytes:
    node = net.definition.node
    data = node.source.data
    return data[node.value_start + 1 : node.value_end - 1] if node.name else data


def _stand_ins(model: Model, target: Target) -> Iterator[_StandIn]:
    lacks = [
        (index, place, rule.layer, lack)
        for index, net in enumerate(model.nets)
        for place, rule in enumerate(rules_of(model, net))
        if rule.layer in net.data_layers and (lack := missing_data(rule))
    ]
    if not lacks:
        return
    nets = estimate(model, "caffe", target.device, profile=target.profile).nets
    for index, place, layer, lack in lacks:
        shapes = [nets[index].blobs[top] for top in layer.tops if top in nets[index].blobs]
        if len(shapes) < len(layer.tops) or layer.dialect == "V0":
            cure = ", or --data-shape C,H,W to run on stand-in data" * (layer.dialect != "V0")
            raise FileError(
                f"{lack}; give --root DIR if Caffe is started in another folder{cure}",
                layer.location,
            )
        real = nets[index].layers[place]
        hidden = real.parts.get("prefetch", 0) + real.overhead_bytes
        yield _StandIn(index, stand_in_edits(layer, shapes), lack, hidden)


def _stand_in_warning(stand_ins: list[_StandIn]) -> Notice:
    lacks = ", and ".join(dict.fromkeys(each.lack for each in stand_ins))
    message = f"{lacks}, so the test-run used stand-in data of the same shape"
    if hidden := sum(each.hidden_bytes for each in stand_ins):
        message += (
            f"; the peak includes {format_size(hidden)} for the batches that real data prefetches "
            "and the threads that read them"
        )
    return Notice("stand_in_data", message)


def _shadowed_sources(rule: Rule, folder: Path, shadows: dict[Path, Path]) -> Iterator[Edit]:
    """Opening a database locks it. Two layers on one database still clash, as they would."""
    for node in source_fields(rule):
        database = rule.context.data.path(str(rule.layer.read(node)))
        if any(exists(database / mark) for mark in _DATABASE_MARKS):
            database = database.resolve()
            if database not in shadows:
                shadows[database] = folder / f"database{len(shadows)}"
                shadow_database(database, shadows[database])
            yield from rule.layer.replace(node, shadows[database].as_posix())


def _diverted_outputs(rule: Rule, folder: Path) -> Iterator[Edit]:
    for node, is_folder in output_fields(rule):
        output = folder / f"output{node.value_start}"
        if is_folder:
            output.mkdir()
        if rule.layer.read(node):
            yield from rule.layer.replace(node, output.as_posix())
