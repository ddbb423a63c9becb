"""Every hint and command that `fit` and `set` print is run as printed, and keeps its promise."""

import os
import random
import re
import shlex
from pathlib import Path

import pytest

import protofit
from tests import nets
from tests.nets import conv, layer
from tests.support import cli, write

_OPTIONS = r"((?:--[a-z-]+(?: (?:'[^']*'|[\w:/%+-]+(?:[.,][\w-]+)*))??(?: (?=--))?)+)"
FITS_WITH = re.compile(rf"It would fit with {_OPTIONS}(?:, at a batch of (\d+))?\.(?: |$)")
ALLOWS = re.compile(
    rf"(?:^|, ){_OPTIONS} (?:would allow|would keep|allows) a batch of (\d+)(?:[. ]|$)"
)
ON_SOME_CARDS = re.compile(r"\n  (--.*?) for ")
LEAST = re.compile(r"that is (--memory \d+MiB)")
ROOM = re.compile(r"There is room .*: protofit set (--[\w -]+?)(?:, which|\.$)")

pytestmark = pytest.mark.usefixtures("no_caffe_found", "no_driver")


def promises(answer):
    """The options that it names, each with the batch that it promises, if any."""
    for said in (warning["message"] for warning in answer["warnings"]):
        found = [*FITS_WITH.findall(said), *ALLOWS.findall(said)]
        found += [(words, "") for words in (*ON_SOME_CARDS.findall(said), *LEAST.findall(said))]
        if said.startswith("It would fit with --"):
            assert found, said
        yield from found


def keeps_its_promises(*words):
    """The options that were followed."""
    result, followed = cli("fit", *words, "--no-verify", "--json"), []
    if result.status == 2:
        return followed
    for options, batch in promises(result.json):
        if "--weights FILE" in options:  # No weights are at hand. `estimate` does without.
            saving = shlex.split(options.replace("--weights FILE", ""))
            assert cli("estimate", words[0], *saving).status == 0, (words, options)
            continue
        again = cli("fit", *words, *shlex.split(options), "--no-verify", "--json")
        assert again.status == 0, (words, options, again.text)
        assert not batch or again.json["settings"]["batch_size"] == int(batch), (words, options)
        followed.append(options.split()[0])
    for said in (warning["message"] for warning in result.json["warnings"]):
        for options in ROOM.findall(said):
            assert cli("set", words[0], *options.split()).status == 0, (words, options)
            followed.append("room")
    return followed


def random_model(rng):
    batch, crop = rng.choice([1, 3, 8, 14, 32, 101]), rng.choice([64, 96, 160])
    body, last = "", "data"
    for number in range(rng.randint(1, 4)):
        name = f"c{number}"
        body += conv(name, last, rng.choice([16, 96]), rng.choice([1, 3]))
        for kind in ("BatchNorm", "Scale", "ReLU"):
            if rng.random() < 0.5:
                body += layer(kind, f"{name} {kind}", name, tops=name)
        last = name
    body += nets.pool("mean", last, "pool: AVE global_pooling: true") + nets.dense("score", "mean")
    kind = rng.choice(["tests", "tests", "shared", "script", "deploy"])
    if kind == "deploy":
        return write("net.prototxt", nets.inputs("data", batch, 3, crop, crop) + body)
    body += nets.softmax_loss()
    passes = f"iter_size: {rng.choice([1, 1, 2, 3])}"
    if kind == "tests":
        return nets.classifier(batch, rng.choice([1, 7, 50]), crop, body, passes)
    if kind == "shared":
        return nets.solver(nets.database(None, batch, crop) + body, passes, test_iter=7)
    fed = nets.inputs("data", batch, 3, crop, crop) + nets.inputs("label", batch)
    return nets.solver(fed + body, passes)


def test_the_hints_of_fit_on_random_models():
    rng, followed = random.Random(1), set()
    for _ in range(60):
        file = random_model(rng)
        machine = rng.choice([[], ["--profile=pascal"], ["--overhead=0", "--engine=caffe"]])
        least = cli("fit", file, *machine, "--memory=1MiB", "--headroom=0", "--json").json
        said = " ".join(warning["message"] for warning in least["warnings"])
        mib = int(re.search(r"--memory (\d+)MiB", said)[1])
        memory = f"--memory={max(round(mib * rng.choice([0.6, 0.9, 1.05, 1.3, 3])), 1)}MiB"
        more = rng.choice([[], [], [], ["--no-squeeze"], ["--grow"]])
        followed.update(keeps_its_promises(file, *machine, memory, *more))
    assert followed >= {
        *("--min-batch", "--min-crop", "--effective-batch", "--tests", "--headroom", "--squeeze"),
        *("--profile", "--engine", "--memory", "room"),
    }


def test_the_hints_of_set_on_random_models():
    rng, followed = random.Random(2), 0
    for _ in range(40):
        file, size = random_model(rng), rng.choice([2, 5, 8, 12])
        said = cli("set", file, "--batch-size", size).err
        for options in re.findall(r"; (--.*) allows it", said):
            assert cli("set", file, "--batch-size", size, *options.split()).status == 0, said
            followed += 1
        for nearest in re.findall(r"nearest that do are (\d+)(?: and (\d+))?", said):
            for other in filter(None, nearest):
                assert cli("set", file, "--batch-size", other).status == 0, said
    assert followed > 10


def test_squeeze_is_no_hint_where_grow_contradicts_it():
    solver = nets.classifier(batch=1, test_batch=1, crop=64)
    how = ["--overhead=0", "--engine=caffe", "--headroom=0"]
    how.append(f"--memory={cli('estimate', solver, *how, '--json').json['total_bytes'] - 1}")
    assert "--squeeze" in keeps_its_promises(solver, *how)
    assert "--squeeze" not in cli("fit", solver, *how, "--grow").out


def test_a_batch_that_a_shared_test_net_refuses_too():
    solver = nets.solver(nets.database(None, 101, 16) + nets.BODY, test_iter=7)
    assert (
        "--effective-batch 104 --tests skip allows it" in cli("set", solver, "--batch-size", 8).err
    )


def test_the_printed_command_checks_what_was_written(caffe_binary):
    data = f"dummy_data_param {{ {nets.shape(64, 3, 64, 64)} {nets.shape(64)} }}"
    solver = nets.solver(layer("DummyData", "d", "", data, "data label") + nets.BODY)
    how = ["--device=cpu", "--memory=300MiB", "--caffe", caffe_binary]
    lines = cli("fit", solver, *how, "--no-verify", "-o", "my folder").out.splitlines()
    (command,) = (line for line in lines if "protofit check" in line)
    assert cli(*shlex.split(command)[1:]).status == 0


def test_no_hint_freezes_nearly_the_whole_net():
    body = "".join(conv(f"c{n}", f"c{n - 1}" if n else "data", 32, 3) for n in range(9))
    head = nets.pool("score", "c8", "global_pooling: true") + nets.softmax_loss()
    solver = nets.solver(nets.database(None, 1, 64) + body + head)
    how = ["--overhead=0", "--engine=caffe", "--headroom=0"]
    need = cli("estimate", solver, *how, "--json").json["total_bytes"]
    frozen = set()
    for less in range(100_000, 5_000_000, 200_000):
        frozen.update(
            re.findall(
                r"--freeze-to c(\d)", cli("fit", solver, *how, f"--memory={need - less}").out
            )
        )
    assert len(frozen) > 2 and max(frozen) == "5"


def test_the_hints_of_fit_on_public_models(public, monkeypatch):
    """A sample of them, or all with PROTOFIT_ALL_HINTS=1."""
    files = sorted(public.rglob("*.prototxt"))
    if not os.environ.get("PROTOFIT_ALL_HINTS"):
        files = [file for file in files if Path(file).stat().st_size < 9000][::9]
    followed = set()
    for file in files:
        monkeypatch.chdir(file.parent)
        followed.update(keeps_its_promises(file.name, "--memory=1200MiB"))
    assert len(followed) >= 3


def test_freezing_is_offered_for_a_larger_batch_where_it_saves_memory():
    """A fork's BN keeps one copy less when it is frozen."""
    shapes = f"dummy_data_param {{ {nets.shape(32, 8, 64, 64)} {nets.shape(32)} }}"
    norms = "".join(layer("BN", f"n{n + 1}", f"n{n}") for n in range(9))
    net = layer("DummyData", "d", "", shapes, "n0 label") + norms
    net += layer("InnerProduct", "y", "n9", "inner_product_param { num_output: 2 }")
    solver = nets.solver(net + layer("SoftmaxWithLoss", "loss", "y label"))
    exact = {"engine": "caffe", "overhead": 0}
    need = protofit.set(solver, batch_size=15, effective_batch=15, **exact).after.total_bytes
    plan = protofit.fit(solver, memory=need, headroom=0, verify=False, **exact)
    assert plan.settings.batch_size == 8
    assert plan.hints[0].startswith("--freeze-norm --weights FILE would allow a batch of 16")
