"""The answers that an expert would give: tests that never run, fine-tuning, and every way out."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import protofit
from protofit import EditError, OptionError
from protofit.run.process import environment
from tests import nets
from tests.nets import BODY, changed, classifier, codes, conv, dense, inputs, layer, message
from tests.run import models
from tests.run.test_before_a_run import weights
from tests.support import cli, pycaffe, write

EXACT = {"engine": "caffe", "overhead": 0}
NEVER = "test_initialization: false"
NORMED = (
    conv("a", "data", 8)
    + layer("BatchNorm", "norm", "a", tops="a")
    + layer("Scale", "scale", "a", "param { lr_mult: 2 } scale_param { bias_term: true }", "a")
    + conv("b", "a", 8)
    + dense("score", "b")
    + nets.softmax_loss()
)


def fit(model, memory, **options):
    return protofit.fit(model, memory=memory, headroom=0, verify=False, **{**EXACT, **options})


def need(model, **values):
    return protofit.set(model, **EXACT, **values).after.total_bytes


def test_a_test_net_that_never_runs_counts_only_its_set_up():
    idle = protofit.estimate(classifier(settings=NEVER), **EXACT)
    assert idle.parts["test_nets"] == 4 * 10 * (3 * 12 * 12 + 1) * 4  # What it prefetches.
    assert "--tests run" in message(idle, "idle_test_net")
    running = protofit.estimate(classifier(), **EXACT)
    assert running.total_bytes > idle.total_bytes and "idle_test_net" not in codes(running)
    assert (
        protofit.estimate(classifier(settings=NEVER), tests="run", **EXACT).parts == running.parts
    )


def test_a_script_may_run_the_tests_of_a_model_with_python_layers():
    body = BODY + layer("Python", "py", "data", 'python_param { module: "m" layer: "L" }', "")
    found = protofit.estimate(classifier(body=body, settings=NEVER), **EXACT)
    assert found.parts == protofit.estimate(classifier(body=body), **EXACT).parts
    assert "--tests skip" in message(found, "idle_test_net")


@pytest.mark.parametrize("form", ["one net", "shared data", "two files"])
def test_skipped_tests_are_scored_by_the_printed_command(form, caffe_binary):
    train, test = (
        models.dummy_data(size, phase, "dim: 4") for size, phase in ((8, "TRAIN"), (6, "TEST"))
    )
    fields = {"test_iter": 5, "test_interval": 2, "max_iter": 2, "solver_mode": "CPU"}
    if form == "two files":
        write("test.prototxt", test + models.HEAD)
        fields["test_net"] = '"test.prototxt"'
    data = train.replace("include { phase: TRAIN }", "") if form == "shared data" else train + test
    file = models.solver(data + models.HEAD, **fields)
    if form == "two files":
        write(file, "train_" + file.read_text())
    result = cli("set", file, "--batch-size", 4, "--tests", "skip", "-o", "out")
    assert len(protofit.load("out/solver.prototxt").nets) == 1
    trained = subprocess.run(
        [caffe_binary, "train", "--solver", "out/solver.prototxt"], capture_output=True, text=True
    )
    assert trained.returncode == 0 and "Testing net" not in trained.stderr
    (command,) = (line for line in result.out.splitlines() if "caffe test" in line)
    words = shlex.split(command.replace("SNAPSHOT", "snap_iter_2").replace("--gpu 0", ""))
    scored = subprocess.run([caffe_binary, *words[1:]], capture_output=True, text=True, check=True)
    batch = int(re.search(r"Top shape: (\d+)", scored.stderr)[1])
    assert batch * scored.stderr.count("Batch ") == (40 if form == "shared data" else 30)
    assert "tests_skipped" in codes(protofit.set(file, tests="skip"))


def test_the_command_that_scores_finds_the_python_layers(caffe_binary):
    data = "".join(models.dummy_data(2, phase, "dim: 4") for phase in ("TRAIN", "TEST"))
    hook = models.hook("open('scored', 'w')", "TEST", folder="my nets")
    write("my nets/net.prototxt", data + hook + models.HEAD)
    file = models.solver("", max_iter=1, solver_mode="CPU")
    write(file, file.read_text().replace("net.prototxt", "my nets/net.prototxt"))
    written = protofit.set(file, tests="skip", caffe=caffe_binary).write("out")
    subprocess.run([caffe_binary, "train", "--solver", written.paths[0]], check=True)
    command = message(written, "tests_skipped").split("`")[1]
    assert not Path("scored").exists()
    command = command.replace("SNAPSHOT", "snap_iter_1").replace("--gpu 0", "")
    subprocess.run(command, shell=True, check=True, env=environment(program=Path(caffe_binary)))
    assert Path("scored").exists()


def test_changes_are_told_against_the_files_as_they_were():
    solver = classifier(body=NORMED, settings="iter_size: 2")
    plan = protofit.set(solver, batch_size=8, tests="skip", freeze_to="scale")
    assert {"iter_size", "batch_size", "test_iter", "lr_mult"} < {c.field for c in plan.changes}
    for change in (change for change in plan.changes if change.old is not None):
        assert (
            f"{change.field}: {change.old}"
            in Path(change.file).read_text().split("\n")[change.line - 1]
        )
    assert plan.before.total_bytes == protofit.estimate(solver).total_bytes


def test_freezing_saves_memory_and_ends_the_batch_norm_warning():
    solver = classifier(body=NORMED)
    assert "batch_norm" in codes(protofit.set(solver, batch_size=4))
    plan = protofit.set(solver, batch_size=4, freeze_to="scale", **EXACT)
    assert plan.after.total_bytes < need(solver, batch_size=4)
    assert plan.training == "changed" and "batch_norm" not in codes(plan)
    assert "--weights" in message(plan, "frozen")
    assert protofit.set(plan.model, freeze_to="scale").changes == ()


V1 = """
    layers { type: DUMMY_DATA top: "data" top: "label" dummy_data_param {
             data_filler { type: "gaussian" } data_filler { }
             shape { dim: [4, 5] } shape { dim: 4 } } }
    layers { name: "a" type: INNER_PRODUCT bottom: "data" top: "a" blobs_lr: 1
             inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
    layers { name: "score" type: INNER_PRODUCT bottom: "a" top: "score"
             inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
    layers { type: SOFTMAX_LOSS bottom: "score" bottom: "label" }
"""
NOISE = layer(
    "DummyData",
    "data",
    settings='dummy_data_param { data_filler { type: "gaussian" } data_filler { } '
    f"{nets.shape(4, 3, 9, 9)} {nets.shape(4)} }}",
    tops="data label",
)


def test_real_caffe_trains_only_what_is_not_frozen(caffe_python):
    paths = [
        protofit.set(nets.solver(net, "weight_decay: 0.1"), freeze_to=last).write(last).paths[0]
        for net, last in ((NOISE + NORMED, "scale"), (V1, "a"))
    ]
    script = """
        def learning(path):
            solver = caffe.get_solver(path)
            blobs = solver.net.params
            old = {name: [blob.data.copy() for blob in blobs[name]] for name in blobs}
            solver.step(2)
            return [n for n in blobs if any((b.data != o).any() for b, o in zip(blobs[n], old[n]))]
        print(json.dumps(list(map(learning, sys.argv[1:]))))
    """
    assert pycaffe(caffe_python, script, *paths) == [["b", "score"], ["score"]]


def test_what_cannot_be_frozen():
    with pytest.raises(OptionError, match="did you mean 'scale'"):
        protofit.set(classifier(body=NORMED), freeze_to="scal")
    with pytest.raises(EditError, match="nothing would learn"):
        protofit.set(classifier(body=NORMED), freeze_to="score")
    tied = NORMED.replace("convolution_param", 'param { name: "w" } convolution_param')
    with pytest.raises(EditError, match="shares the weights 'w'"):
        protofit.set(classifier(body=tied.replace("num_output: 8", "num_output: 3")), freeze_to="a")


def test_weights_that_will_not_load_are_named_with_the_renaming_that_cures_it(caffe_python):
    old = write("old.prototxt", NOISE + NORMED)
    pycaffe(caffe_python, "caffe.Net(sys.argv[1], caffe.TRAIN).save('old.caffemodel')", old)
    assert fit(nets.solver(NOISE + NORMED), "1GiB", weights="old.caffemodel").fits
    other = NORMED.replace("num_output: 3", "num_output: 5").replace("bias_term: true", "")
    solver = nets.solver(NOISE + other)
    for call in (protofit.set, lambda *given, **more: fit(*given, "1GiB", **more)):
        with pytest.raises(EditError, match="'score' needs weights of 5×200") as caught:
            call(solver, weights="old.caffemodel")
    renamed = dict(re.findall(r"'(\w+)' needs .* to '(\w+)'", caught.value.message))
    assert renamed.keys() == {"scale", "score"}
    for name, new in renamed.items():
        other = other.replace(f'name: "{name}"', f'name: "{new}"')
    assert fit(nets.solver(NOISE + other), "1GiB", weights="old.caffemodel").fits
    pycaffe(caffe_python, "caffe.Net('net.prototxt', caffe.TRAIN, weights='old.caffemodel')")


def test_weights_that_caffe_would_pass_over_are_named():
    solver = nets.solver(NOISE + dense("a", "data", 4) + dense("score", "a") + nets.softmax_loss())
    plan = fit(solver, "1GiB", weights=weights("other", 3))
    assert "loads nothing" in message(plan, "weights_missing")
    assert "weights_missing" not in codes(fit(solver, "1GiB", weights=weights("score", 3)))
    plan = fit(solver, "1GiB", weights=weights("score", 3), freeze_to="a")
    assert "layer 'a' is frozen" in message(plan, "weights_missing")


def test_the_loss_that_a_deploy_net_is_counted_with_is_not_written():
    deploy = inputs("data", 8, 3, 8, 8) + conv("a", "data") + layer("Softmax", "prob", "a")
    plan = protofit.set(protofit.load(deploy, mode="train"), batch_size=4)
    assert changed(plan) == [("dim", 8, 4)] and "loss_weight" not in codes(plan)


def test_a_net_for_a_fork_without_iter_size_is_warned_of_it(no_caffe_found):
    body = conv("a", "data", more="hole: 2") + dense("score", "a") + nets.softmax_loss()
    said = message(protofit.set(classifier(body=body), batch_size=8), "no_iter_size")
    assert said.startswith("DeepLab v1") and "--effective-batch 8" in said


def test_a_deploy_net_that_trains_is_counted_with_a_loss():
    trunk = inputs("data", 8, 3, 64, 64) + conv("a", "data", 16) + dense("score", "a")
    deploy = protofit.load(trunk + layer("Softmax", "prob", "score", tops="score"), mode="train")
    found = protofit.estimate(deploy, **EXACT)
    real = protofit.estimate(trunk + inputs("label", 8) + nets.softmax_loss(), **EXACT)
    assert found.total_bytes == pytest.approx(real.total_bytes, rel=1e-3)
    assert "assumed_loss" in codes(found) and "assumed_loss" not in codes(real)


def named_options(plan):
    return [re.search(r"--[\w-]+", hint)[0] for hint in plan.hints]


def test_the_best_three_hints_are_given():
    solver = classifier(batch=3, test_batch=1, crop=64, body=NORMED)
    plan = fit(solver, need(solver) - 1)
    assert (plan.fits, named_options(plan)) == (
        False,
        ["--squeeze", "--min-batch", "--freeze-norm"],
    )


def test_a_small_batch_under_batch_norm_gets_hints_too():
    solver = classifier(batch=256, crop=32, body=NORMED)
    plan = fit(solver, need(solver, batch_size=12, effective_batch=252, test_batch_size=2))
    assert plan.settings.batch_size == 8
    assert any("--effective-batch 252 would allow a batch of 12" in hint for hint in plan.hints)


def test_a_floor_is_for_each_card_where_the_cards_divide_the_batch():
    solver = classifier(batch=32, test_batch=4, crop=64, body=NORMED)
    write("net.prototxt", "default_forward_type: FLOAT\n" + Path("net.prototxt").read_text())
    plan = fit(solver, need(solver, batch_size=16, gpu="0,1,2,3"), gpu="0,1,2,3")
    assert plan.fits is False and "--min-batch 16. That can harm" in " ".join(plan.hints)


def test_a_build_that_the_user_may_have_is_named():
    net = write("net.prototxt", inputs("data", 1, 64, 512, 512) + conv("a", "data", 64))
    assert (
        "It would fit with --engine cudnn"
        in cli("fit", net, "--memory=600MiB", "--profile=pascal").text
    )


def test_a_3d_net_is_told_of_the_build_that_it_needs():
    net = inputs("data", 1, 8, 48, 48, 48) + conv("a", "data", 8, 5) + conv("b", "a", 8, 5)
    plan = protofit.fit(net, memory="600MiB", engine="cudnn", verify=False)
    assert plan.fits is False and "works in 3D" in " ".join(plan.advice)
    assert codes(plan).count("cudnn_2d_only") == 1


def images(sizes, batch, phase=None):
    for number, size in enumerate(sizes):
        Image.new("RGB", (size, size)).save(f"{number}.png")
    write("list.txt", "".join(f"{number}.png 0\n" for number in range(len(sizes))))
    settings = f'{nets.only(phase)}image_data_param {{ source: "list.txt" batch_size: {batch} }}'
    return layer("ImageData", "data", settings=settings, tops="data label")


def test_a_batch_does_not_grow_over_images_of_several_sizes():
    body = nets.pool("mean", "data", "global_pooling: true") + nets.softmax_loss("mean")
    assert fit(nets.solver(images([9] * 9, 1) + body, "iter_size: 8"), "1GiB", grow=True).changes
    solver = nets.solver(images([9] * 8 + [10], 1) + body, "iter_size: 8")
    plan = fit(solver, "1GiB", grow=True)
    assert plan.changes == () and "several sizes" in plan.advice[0]
    with pytest.raises(EditError, match=r"several sizes.*--crop-size"):
        protofit.set(solver, batch_size=2)
    assert ("batch_size", 1, 2) in changed(protofit.set(solver, batch_size=2, crop_size=8))


@pytest.mark.parametrize(("test_iter", "said"), [(2, "leaves some out"), (4, None), (9, "several")])
def test_a_test_that_does_not_score_its_data_once(test_iter, said):
    net = nets.database("TRAIN", 4, 9) + images([9] * 10, 3, "TEST") + BODY
    solver = nets.solver(net, test_iter=test_iter)
    for result in (protofit.estimate(solver), fit(solver, "1GiB")):
        assert ("test_coverage" in codes(result)) == bool(said)
        assert not said or re.search(f"{said}.*test_iter: 4", message(result, "test_coverage"))
