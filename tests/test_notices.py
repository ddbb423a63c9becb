"""The table of warning codes, the manual and the source agree, and every code can be provoked."""

import ast
import re
import sys
from importlib.util import find_spec
from inspect import signature
from typing import get_args

import numpy as np
import pytest

import protofit
from protofit.notices import Code
from scripts import list_warnings
from tests.nets import (
    BODY,
    classifier,
    conv,
    database,
    dense,
    inputs,
    layer,
    pool,
    shape,
    softmax_loss,
    solver,
    write_hdf5,
)
from tests.support import PROJECT, Result, cli, write

IMAGE = inputs("data", 4, 3, 12, 12)
VOLUME = inputs("data", 4, 3, 6, 6, 6)
FED = IMAGE + inputs("label", 4)
HEAD = dense("score", "x") + softmax_loss()
GROUPED = inputs("data", 4, 96, 4, 4) + conv("x", "data", 96, more="group: 96")
PHOTOS = database("", 64, 256) + BODY
BOXES = (
    inputs("offsets", 4, 8)
    + inputs("scores", 4, 4)
    + layer("Input", "priors", settings=f"input_param {{ {shape(1, 2, 8)} }}")
    + inputs("label", 1, 1, 1, 8)
    + layer(
        "MultiBoxLoss",
        "loss",
        "offsets scores priors label",
        "multibox_loss_param { num_classes: 2 }",
    )
)
STEP = "I0314 09:12:01.100000  4100 solver.cpp:218] Iteration 20, loss = 0.5\n"
DEATH = (
    "F0314 09:12:03.100000  4100 syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)\n"
)


def estimate(source, engine="caffe", **reading):
    return protofit.estimate(protofit.load(source, **reading), engine=engine)


def edit(source, deploy=(), **values):
    return protofit.set(protofit.load(source, deploy=deploy), engine="caffe", **values)


def halve(net):
    return edit(solver(net), batch_size=2)


def through(*middle):
    """A net that trains, in which `middle` makes `x` from `data`."""
    return database("", 4, 12) + "".join(middle) + HEAD


def fit(source, **options):
    options = {"memory": "1GiB", "engine": "caffe", "verify": False, **options}
    return protofit.fit(protofit.load(source), **options)


def fit_just_too_large(net, engine="caffe", **options):
    path = solver(net)
    needs = estimate(path, engine).total_bytes
    return fit(path, memory=needs - 1, headroom=0, engine=engine, **options)


def net_path():
    write("models/net.prototxt", FED + BODY)
    return protofit.load(write("models/solver.prototxt", 'net: "gone/net.prototxt" base_lr: 1'))


def ambiguous_net():
    write("models/net.prototxt", FED + BODY)
    return protofit.load(write("models/solver.prototxt", classifier().read_text()))


def renamed():
    deploy = write("deploy/net.prototxt", IMAGE + conv("conv", "data"))
    return edit(classifier(), [deploy], batch_size=8).write("out")


def deploy_not_given():
    write("deploy.prototxt", IMAGE)
    return edit(classifier(), crop_size=10)


def less_free(machine):
    machine.add_card(512)
    return fit(classifier())


def unknown_gpu(machine):
    machine.add_card()
    return fit(classifier(settings="device_id: 7"))


def shuffle():
    write_hdf5(data=np.zeros((4, 256)))
    return protofit.split_hdf5("list.txt", "parts", max_size="1MiB")


def idle_not_measured(monkeypatch):
    monkeypatch.setenv("PATH", "")
    if find_spec("caffe"):
        pytest.skip("this Python has pycaffe")
    return protofit.check_command([sys.executable, "-Sc", ""], device="cpu", memory="1GiB")


def train_until(is_over, caffe):
    """Ctrl-C comes once Caffe trains and `is_over` says so of the codes heard."""
    heard = []

    def progress(state):
        if state.loss is not None and is_over(heard):
            raise KeyboardInterrupt

    data = f"dummy_data_param {{ {shape(4, 3, 8, 8)} {shape(4)} }}"
    write("net.prototxt", layer("DummyData", "data", settings=data, tops="data label") + BODY)
    model = protofit.load(write("solver.prototxt", 'net: "net.prototxt" max_iter: 10000'))
    return protofit.run_training(
        model, caffe=caffe, progress=progress, notify=lambda notice: heard.append(notice.code)
    )


def headroom_taken(machine, pretend_caffe):
    def is_over(heard):
        machine.hold(13, 2900, "game")
        return "headroom_taken" in heard

    machine.add_card(4000)
    return train_until(is_over, pretend_caffe(1000, 1000, 1000))


def stopping(machine, pretend_caffe):
    machine.add_card()
    return train_until(lambda _heard: True, pretend_caffe(1, 1, 1))


# For each code, a function whose result carries it; its arguments are fixtures. A case that is slow
# or needs much setting up is the name of the test that provokes it.
PROVOCATIONS = {
    "ambiguous_net": ambiguous_net,
    "mended": lambda: protofit.load(write("net.prototxt", IMAGE.encode("utf-8-sig"))),
    "net_path": net_path,
    "renamed": renamed,
    "unknown_layer": lambda: estimate(IMAGE + layer("Novel", "x", "data")),
    "unknown_shape": lambda: estimate(database("", 4)),
    "placeholder": lambda: estimate(IMAGE + dense("x", "data", "${CLASSES}")),
    "batch_elsewhere": lambda: estimate(layer("NovelData", "data"), data_shape="3,8,8"),
    "varying_size": lambda: estimate(layer("NovelData", "data"), data_shape="3,8,8"),
    "cached_data": lambda: estimate(
        solver(through(conv("x", "data")).replace("LMDB", "LMDB cache: true parser_threads: 1"))
    ),
    "assumed_shape": lambda: estimate(classifier()),
    "size_needs_edits": lambda: estimate(
        IMAGE + pool("mean", "data", "pool: AVE kernel_size: 12"), data_shape="3,80,80"
    ),
    "given_shape": lambda: estimate(IMAGE, data_shape="3,8,8"),
    "assumed_bound": lambda: estimate(BOXES),
    "no_solver": lambda: estimate(FED + BODY, mode="train"),
    "foreign_fields": lambda: estimate(IMAGE + layer("ReLU", "x", "data", "novelty: 1")),
    "derived_rule": lambda: estimate(BOXES),
    "fork": lambda: estimate("default_forward_type: FLOAT16\n" + IMAGE),
    "blob_too_large": lambda: estimate(inputs("data", 2**16, 2**16)),
    "host_memory": lambda: estimate(classifier(batch=2**30, crop=512)),
    "cudnn_2d_only": lambda: estimate(VOLUME + conv("x", "data"), "cudnn"),
    "needs_fork": lambda: estimate(VOLUME + pool("x", "data", "kernel_size: 2")),
    "many_handles": lambda: estimate(GROUPED, "cudnn"),
    "less_free": less_free,
    "cannot_train": "test_a_net_that_cannot_train_is_read_for_inference",
    "stages_left_out": "test_other_stages_are_named",
    "misspelt_field": "test_without_caffe_a_near_miss_is_a_warning",
    "another_caffe": "test_a_caffe_that_was_only_found_gives_way_to_a_forks_net",
    "replaced": "test_a_folder_keeps_a_different_file_but_not_the_same_one",
    "takes_free_memory": "test_it_goes_on_until_the_workspace_is_taken",
    "not_real_size": "test_a_run_at_a_size_that_is_never_used_says_so",
    "test_net_not_run": "test_a_test_net_that_never_runs_is_left_idle",
    "no_snapshot_on_stop": "test_where_it_cannot_that_is_said_first_and_none_is_claimed",
    "snapshots_kept": "test_run_again_it_keeps_the_earlier_snapshots_and_latest_follows",
    "log_lost": "test_a_pipe_that_no_one_reads_holds_nothing_up",
    "gpu_order": "test_an_order_that_is_a_guess_says_so",
    "unknown_gpu": unknown_gpu,
    "one_share": "test_it_says_so_when_the_number_of_cards_is_lost",
    "shapes_not_learned": "test_a_failure_is_a_warning_with_caffes_line",
    "learned_shapes": "test_each_net_is_counted_at_the_largest_sides_seen",
    "stand_in_size": "test_a_stand_in_size_is_called_one",
    "empty_input": "test_a_batch_of_zero_is_neither_said_to_fit_nor_not_to",
    "unknown_solver": "test_a_solver_type_that_is_not_known_is_named",
    "tiny_size": "test_a_size_that_may_have_lost_its_unit_is_named",
    "assumed_loss": "test_a_deploy_net_that_trains_is_counted_with_a_loss",
    "idle_test_net": "test_a_test_net_that_never_runs_counts_only_its_set_up",
    "weights_missing": "test_weights_that_caffe_would_pass_over_are_named",
    "frozen": "test_freezing_saves_memory_and_ends_the_batch_norm_warning",
    "folded": "test_a_fine_tuned_net_folds_further_for_inference",
    "not_folded": "test_a_forks_filter_is_left_alone_and_named",
    "blobs_gone": "test_outputs_keep_their_names_and_other_layers_their_bytes",
    "tests_skipped": "test_skipped_tests_are_scored_by_the_printed_command",
    "test_coverage": "test_a_test_that_does_not_score_its_data_once",
    "assumed_profile": lambda no_driver: estimate(IMAGE),
    "calibration_dropped": "test_a_calibration_is_dropped_when_the_machine_changes",
    "not_calibrated": "test_a_build_without_cudnn_takes_two_runs",
    "library_not_read": "test_behind_a_wrapper_the_runs_tell_the_build",
    "several_cards": lambda: estimate(classifier(settings="device_id: [0, 1]")),
    "desktop_not_counted": lambda no_driver: fit(classifier()),
    "advice": lambda: cli("fit", classifier(), "--memory", "1MiB", "--no-verify", "--json"),
    "try_squeeze": lambda: fit_just_too_large(PHOTOS),
    "crop_impossible": lambda: fit(inputs("data", 4, 8) + dense("x", "data"), min_crop=4),
    "squeezed_prefetch": lambda: fit_just_too_large(PHOTOS, squeeze=True),
    "squeezed_engine": lambda: fit_just_too_large(
        GROUPED + inputs("label", 4) + HEAD, "cudnn", squeeze=True
    ),
    "trial_failed": "test_a_python_layer_that_no_rule_knows_is_fitted_within_four_runs",
    "solver_factors": lambda: edit(through(conv("x", "data")), batch_size=2),
    "no_iter_size": "test_a_caffe_without_iter_size_is_offered_another_effective_batch",
    "fed_by_script": lambda: halve(FED + BODY),
    "effective_batch": lambda: edit(classifier(), effective_batch=32),
    "old_dialect": lambda no_caffe_found: halve(
        'input: "data" input_dim: [4, 3, 1, 1]\n'
        'layers { name: "loss" type: EUCLIDEAN_LOSS bottom: "data" bottom: "data" top: "loss" }\n'
    ),
    "recurrent": "test_fit_leaves_a_recurrent_nets_batch_alone",
    "parameter_layer": lambda: halve(
        through(
            layer("Parameter", "bias", settings=f"parameter_param {{ {shape(3)} }}"),
            layer("Bias", "x", "data bias"),
        )
    ),
    "overwritten_gradient": lambda: halve(
        through(layer("BN", "x", "data", "bn_param { bn_mode: INFERENCE }"))
    ),
    "scale_batch_1": lambda: edit(solver(through(layer("Scale", "x", "data"))), batch_size=1),
    "batch_norm": lambda: halve(through(layer("BatchNorm", "x", "data"))),
    "unknown_training": lambda: halve(through(layer("Novel", "x", "data"))),
    "mixes_samples": lambda: halve(
        through(layer("Softmax", "x", "data", "softmax_param { axis: 0 }"))
    ),
    "ignore_label": lambda: halve(
        FED + dense("score", "data") + softmax_loss(settings="loss_param { ignore_label: 0 }")
    ),
    "matched_priors": lambda: halve(BOXES),
    "unscalable_loss": "test_what_no_edit_makes_up_for_is_approximate",
    "counts_passes": lambda: halve(
        FED
        + layer(
            "MarginInnerProduct",
            "score",
            "data label",
            "margin_inner_product_param { num_output: 3 gamma: 0.1 }",
        )
        + softmax_loss()
    ),
    "file_per_batch": lambda: edit(IMAGE + layer("MatWrite", "x", "data", tops=""), batch_size=2),
    "results_depend_on_batch": lambda: edit(
        IMAGE + layer("BatchNorm", "x", "data", "batch_norm_param { use_global_stats: false }"),
        batch_size=2,
    ),
    "loss_weight": lambda: halve(IMAGE + layer("ReLU", "x", "data", "loss_weight: 1")),
    "weights_reshaped": lambda: edit(classifier(), crop_size=10),
    "scales_differ": "test_a_test_net_that_resizes_while_training_cuts_is_named",
    "deploy_not_given": deploy_not_given,
    "crop_cuts": lambda: edit(classifier(), crop_size=10),
    "resized": lambda: edit(IMAGE + conv("x", "data"), crop_size=10),
    "output_size": "test_an_output_that_loses_the_inputs_size_is_named",
    "crop_unchecked": lambda: edit(IMAGE + layer("Novel", "x", "data"), crop_size=10),
    "deploy_kept": "test_a_deploy_net_with_a_size_of_its_own_keeps_it",
    "stopped": "test_a_command_that_is_training_when_the_time_is_up_fits",
    "stand_in_data": "test_absent_data_is_stood_in_for_and_its_prefetch_allowed_for",
    "whole_card_measured": "test_without_figures_by_process_the_card_is_measured",
    "idle_not_measured": idle_not_measured,
    "snapshot_folder_missing": "test_what_one_step_cannot_show",
    "snapshot_folder_read_only": "test_what_one_step_cannot_show",
    "snapshot_skipped": "test_a_snapshot_that_was_cut_short_is_skipped",
    "diverged": "test_the_last_snapshot_from_before_is_named",
    "headroom_taken": headroom_taken,
    "crashed": "test_killed_midway_it_ends_at_max_iter_without_starting_over",
    "refitted": "test_out_of_memory_is_refitted_on_a_copy_and_finishes",
    "started_over": "test_two_deaths_without_progress_end_it",
    "stopping": stopping,
    "resumed": "test_killed_midway_it_ends_at_max_iter_without_starting_over",
    "test_net_missing": "test_a_log_that_ends_before_the_test_net_says_so",
    "no_model": "test_no_settings_are_made_up_from_part_of_the_training_net",
    "later_run": "test_of_several_runs_the_last_to_fail_is_explained",
    "went_on": lambda: protofit.diagnose_log(DEATH + STEP * 20),
    "survived": lambda: protofit.diagnose_log(DEATH + STEP * 20 + "Optimization Done.\n"),
    "shuffle": shuffle,
}
CODES = {code for gravity in get_args(Code) for code in get_args(gravity)}
RUN_HERE = {code: case for code, case in PROVOCATIONS.items() if callable(case)}


def nodes(paths, *kinds):
    trees = (ast.parse(path.read_bytes()) for path in paths)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kinds)]


def test_the_manual_is_made_from_the_table():
    page = list_warnings.PAGE.read_text(encoding="utf-8")
    assert page == list_warnings.page(), "run scripts/list_warnings.py"
    assert set(re.findall(r"^- `(\w+)`: \S", page, re.M)) == CODES


def test_a_notice_has_the_gravity_of_its_code():
    notices = [protofit.Notice(code, "") for code in ("diverged", "my_own", "renamed")]
    assert tuple(notice.gravity for notice in notices) == ("danger", "action", "note")


def test_every_code_has_a_provocation():
    assert set(PROVOCATIONS) == CODES


@pytest.mark.parametrize("code", RUN_HERE)
def test_the_code_is_provoked(code, request):
    case = RUN_HERE[code]
    result = case(*map(request.getfixturevalue, signature(case).parameters))
    if isinstance(result, Result):
        given = {warning["code"] for warning in result.json["warnings"]}
    else:
        given = {notice.code for notice in result.warnings}
    assert code in given
    assert given <= CODES


def test_each_named_test_exists_and_mentions_its_code():
    mentions = {
        (function.name, node.value)
        for function in nodes(PROJECT.glob("tests/**/test_*.py"), ast.FunctionDef)
        if function.name in PROVOCATIONS.values()
        for node in ast.walk(function)
        if isinstance(node, ast.Constant)
    }
    named = {(name, code) for code, name in PROVOCATIONS.items() if code not in RUN_HERE}
    assert not named - mentions
