"""Every warning code, and how grave it is.

A new code needs a line here, a row in docs/warnings.md and a case in tests/test_notices.py.
"""

from __future__ import annotations

from typing import Literal, Mapping

# danger: the answer or the run may be wrong or lost unless the user acts.
# action: the user should do or decide something.
# note: a fact or an assumption that asks nothing.
Gravity = Literal["danger", "action", "note"]
GRAVEST_FIRST: tuple[Gravity, ...] = ("danger", "action", "note")

GRAVITIES: Mapping[str, Gravity] = {
    # Reading and writing files
    "ambiguous_net": "danger",
    "sibling_solver": "danger",
    "mended": "action",
    "net_path": "action",
    "replaced": "action",
    "renamed": "note",
    # What the estimate cannot count
    "unknown_layer": "danger",
    "unknown_shape": "danger",
    "placeholder": "danger",
    "batch_elsewhere": "danger",
    "varying_size": "danger",
    "stand_in_size": "danger",
    "empty_input": "danger",
    "unknown_solver": "danger",
    "shapes_not_learned": "action",
    "cached_data": "action",
    # What the estimate assumes
    "assumed_loss": "action",
    "idle_test_net": "action",
    "learned_shapes": "action",
    "assumed_shape": "note",
    "given_shape": "note",
    "assumed_bound": "note",
    "no_solver": "note",
    "foreign_fields": "note",
    "derived_rule": "note",
    "fork": "note",
    # What no batch cures
    "blob_too_large": "danger",
    "host_memory": "danger",
    "cudnn_2d_only": "danger",
    "needs_fork": "action",
    "many_handles": "note",
    # Cards and their memory
    "assumed_profile": "note",
    "calibration_dropped": "action",
    "not_calibrated": "note",
    "library_not_read": "action",
    "less_free": "danger",
    "tiny_size": "action",
    "gpu_order": "action",
    "unknown_gpu": "action",
    "several_cards": "action",
    "desktop_not_counted": "note",
    # What fit chose
    "advice": "action",
    "try_squeeze": "action",
    "crop_impossible": "action",
    "squeezed_prefetch": "action",
    "squeezed_engine": "action",
    "trial_failed": "note",
    "frozen": "action",
    "weights_missing": "danger",
    "tests_skipped": "action",
    "test_coverage": "action",
    # What a new batch needs from you
    "solver_factors": "danger",
    "no_iter_size": "danger",
    "fed_by_script": "danger",
    "effective_batch": "danger",
    "old_dialect": "action",
    # What a new batch does to training
    "recurrent": "danger",
    "parameter_layer": "danger",
    "overwritten_gradient": "danger",
    "scale_batch_1": "danger",
    "small_batch_norm": "danger",
    "batch_norm": "action",
    "unknown_training": "action",
    "mixes_samples": "action",
    "ignore_label": "action",
    "matched_priors": "action",
    "unscalable_loss": "action",
    "counts_passes": "action",
    "file_per_batch": "action",
    "results_depend_on_batch": "action",
    "loss_weight": "note",
    # What a new crop does
    "weights_reshaped": "danger",
    "scales_differ": "danger",
    "deploy_not_given": "danger",
    "crop_cuts": "action",
    "resized": "note",
    "output_size": "action",
    "crop_unchecked": "action",
    "deploy_kept": "action",
    # Test-runs
    "may_have_spilled": "danger",
    "not_real_size": "danger",
    "several_gpus": "action",
    "stopped": "action",
    "stand_in_data": "action",
    "takes_free_memory": "note",
    "test_net_not_run": "note",
    "whole_card_measured": "note",
    "idle_not_measured": "note",
    # Snapshots
    "snapshot_folder_missing": "danger",
    "snapshot_folder_read_only": "danger",
    "snapshots_overwritten": "danger",
    "no_snapshots": "danger",
    "no_snapshot_on_stop": "danger",
    "snapshots_kept": "action",
    "snapshot_skipped": "action",
    # During training
    "diverged": "danger",
    "headroom_taken": "danger",
    "log_lost": "action",
    "crashed": "action",
    "refitted": "action",
    "started_over": "action",
    "stopping": "action",
    "resumed": "note",
    # Reading a log
    "test_net_missing": "danger",
    "solver_cut": "danger",
    "one_share": "danger",
    "guessed_layers": "action",
    "no_model": "action",
    "later_run": "action",
    "went_on": "action",
    "survived": "note",
    "profile_from_log": "note",
    # Splitting HDF5 data
    "shuffle": "action",
}
