"""What the user should know, and the table of its codes.

scripts/list_warnings.py makes docs/warnings.md from this table, with each comment as the meaning.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Iterable, Literal, Union, get_args

Danger = Literal[
    "ambiguous_net",  # The solver's path leads to two different nets. The first is used
    "batch_elsewhere",  # A data layer's batch is not in the files, so it is counted as 1
    "blob_too_large",  # A blob has more values than Caffe allows, on any card
    "cudnn_2d_only",  # Stock Caffe with cuDNN stops at a convolution that is not 2D
    "deploy_not_given",  # A deploy net beside the solver keeps the old size
    "diverged",  # The loss is NaN, infinite or 87.3365. If it stays so, training stops
    "effective_batch",  # The effective batch changes, and so does training
    "empty_input",  # An input has a dim of 0, so it is counted as empty
    "fed_by_script",  # A script fills an input, or may, and a step now has several passes
    "headroom_taken",  # The card became nearly full during training
    "host_memory",  # Caffe will need more RAM than this machine has
    "less_free",  # Less than `--memory` is free on the card
    "misspelt_field",  # A field is nearly a stock one, and no Caffe is here to ask
    "no_iter_size",  # This Caffe, or the net's fork, will refuse a solver with `iter_size`
    "no_snapshot_on_stop",  # This Caffe cannot take a snapshot on Ctrl-C
    "not_real_size",  # `check` ran the model at a size that it does not have in use
    "one_share",  # NVCaffe's log shows one card's share of the batch, but not the cards
    "overwritten_gradient",  # A fork's layer learns from only the last pass of a step
    "parameter_layer",  # A Parameter layer learns from only the last pass of a step
    "placeholder",  # A template's placeholder stands where a size belongs
    "recurrent",  # Another batch cuts or mixes the sequences of an LSTM or RNN
    "scale_batch_1",  # At a batch of 1, a bug in Caffe's Scale loses gradients
    "scales_differ",  # One net cuts its images and another resizes them
    "snapshot_folder_missing",  # Caffe will abort when it saves
    "snapshot_folder_read_only",  # Caffe will abort when it saves
    "solver_factors",  # No solver was given, so `iter_size` and `test_iter` could not follow
    "stand_in_size",  # The input's size in the file is only a stand-in
    "test_net_missing",  # The log lacks the test net, so it is taken to be like the training net
    "unknown_layer",  # A layer has no rule, so the figures are a guess, or lower bounds
    "unknown_shape",  # A blob's size is not known, so the figures are lower bounds
    "unknown_solver",  # Stock Caffe has no such solver type, so it is counted as Adam
    "varying_size",  # Inputs differ in size, and the figures hold for one size
    "weights_missing",  # `--weights` has none of the net's layers, or lacks a frozen one
    "weights_reshaped",  # Some weights get another shape, so a `.caffemodel` will not load
]
Action = Literal[
    "advice",  # A way to make the model fit, or to use the room that is left
    "another_caffe",  # The Caffe that was found lacks the model's fields, so it is not used
    "assumed_loss",  # A net without a loss is counted as if it had one
    "assumed_profile",  # The card or build is not known, and another would need less
    "assumed_shape",  # The data is not here, so its shape is assumed
    "batch_norm",  # Live BatchNorm takes its statistics from one pass
    "blobs_gone",  # Folding, or a ReLU in place, removed blobs that a script may read
    "cached_data",  # NVCaffe keeps the whole data set in RAM, which is not counted
    "calibration_dropped",  # The driver or Caffe changed after `calibrate`
    "cannot_train",  # A net alone has a leftover loss that cannot run, so it is read for inference
    "counts_passes",  # A layer changes with each pass, and there are now more of them
    "crashed",  # Caffe died, and `train` tries to go on
    "crop_cuts",  # The net now sees another window of each image, at the same scale
    "crop_impossible",  # `--min-crop` or `--max-crop` cannot change the size of an input
    "crop_unchecked",  # The new size could not be followed through every layer
    "deploy_kept",  # A deploy net keeps a size of its own
    "derived_rule",  # Some layers are counted from their source code, and not measured
    "file_per_batch",  # A layer writes one file for each batch, so the files change
    "folded",  # A folded net is right only with its new weights
    "foreign_fields",  # Stock Caffe lacks some fields. They are assumed to take no memory
    "frozen",  # `--freeze-to` or `--freeze-norm` froze some layers, which changes training
    "gpu_order",  # Caffe may number the cards differently
    "idle_not_measured",  # No idle Caffe was measured, so the peak is all the command holds
    "idle_test_net",  # The solver never runs a test net, but a script may
    "ignore_label",  # The loss divides by the labels that count, which differ in each pass
    "later_run",  # A later run in the log shows no failure
    "learned_shapes",  # A Python layer's tops come from a CPU run, and hold for that sample
    "library_not_read",  # `calibrate` cannot read Caffe's library, or notice a change in it
    "log_lost",  # The log can no longer be written. Training goes on
    "matched_priors",  # SSD's loss divides by the matched priors, which differ in each pass
    "mended",  # Caffe would reject a file as it is. The written file is repaired
    "mixes_samples",  # A layer works across the samples of a batch
    "needs_fork",  # The layer, as written, needs a fork or another setting
    "net_path",  # The solver's path leads nowhere, so a net beside the solver is used
    "no_model",  # The log is not enough to work out settings
    "no_solver",  # There is no solver, so the prediction is for Adam
    "not_folded",  # Some layers could not be folded
    "old_dialect",  # The net is in an old format, so its Caffe may lack `iter_size`
    "output_size",  # An output no longer has the input's height and width
    "refitted",  # Memory ran out, so a copy of the files has a smaller batch
    "replaced",  # A different file was there, and is kept as a backup
    "resized",  # The input has another size
    "results_depend_on_batch",  # Scores and outputs change with a test or deploy batch
    "several_cards",  # The figures are for one of several cards
    "shapes_not_learned",  # Caffe could not run a Python layer
    "shuffle",  # `shuffle: true` never mixes the rows of different HDF5 parts
    "size_needs_edits",  # The answer is for the net with the edits that `--data-shape` needs
    "snapshot_skipped",  # A snapshot is damaged, has diverged or is of another net
    "snapshots_kept",  # Another run's snapshots are there, so this one has another prefix
    "squeezed_prefetch",  # `prefetch` was lowered, which needs a Caffe from 2017 or later
    "stages_left_out",  # A net alone has data in stages that only a solver or `--stage` selects
    "stand_in_data",  # The data is not here, so zeros of the same shape stood in
    "started_over",  # There was no snapshot to resume from
    "stopped",  # The command was stopped when the time was up. Later needs were not seen
    "stopping",  # Caffe will stop after this iteration, and save if it can
    "survived",  # Training went on after an error in the log, so that is not counted
    "test_coverage",  # A test scores only a part of its data, or goes round it many times
    "tests_skipped",  # Training no longer runs the tests
    "tiny_size",  # A size is under 50,000 bytes, and may lack its unit
    "try_squeeze",  # `--squeeze` would allow a larger batch or input size
    "unknown_gpu",  # The solver's card is not in this machine
    "unknown_training",  # A layer may depend on the batch in a way that protofit has no rule for
    "unscalable_loss",  # Another layer uses a summed loss, so no `loss_weight` is right
    "went_on",  # Training seems to go on after the failure in the log
    "whole_card_measured",  # The peak is the growth of the whole card, with other programs
]
Note = Literal[
    "assumed_bound",  # A number that depends on the data, such as of boxes, is assumed
    "desktop_not_counted",  # `--memory` does not count what other programs hold
    "fork",  # The model is for a fork that uses memory in its own way
    "given_shape",  # `--data-shape` replaces the shape of an input
    "loss_weight",  # A loss is a sum over the batch, so its `loss_weight` was scaled
    "many_handles",  # cuDNN makes hundreds of handles, and each takes memory
    "not_calibrated",  # `calibrate` took a term from a built-in profile
    "renamed",  # Two files have one name, so one is written under another
    "resumed",  # Training goes on from a snapshot. The data is read from its beginning
    "squeezed_engine",  # Some layers have another engine. They may be faster or slower
    "takes_free_memory",  # NVCaffe takes some of the free memory, more than it needs
    "test_net_not_run",  # The solver never runs a test net, so the test-run only set it up
    "trial_failed",  # The settings of one test-run did not fit
]
Code = Union[Danger, Action, Note]

Gravity = Literal["danger", "action", "note"]
Training = Literal["identical", "approximate", "unknown", "changed"]
"""What an edit does to training, from the best to the worst."""

_NAMES_SHOWN = 6
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


@dataclass(frozen=True)
class Notice:
    """A warning. Scripts may rely on `code`; `message` is for people.

    Where it tells of an edit, `training` is the best that can be said of training in its light.
    `command` is one that the message ends with, in backticks.
    """

    code: Code
    message: str
    training: Training = field(default="identical", repr=False, compare=False)
    command: str = field(default="", repr=False, compare=False)

    @property
    def gravity(self) -> Gravity:
        """A code that a script made up counts as `action`, so that it is never hidden."""
        if self.code in get_args(Danger):
            return "danger"
        return "note" if self.code in get_args(Note) else "action"


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    """Each of them once."""
    return sorted(dict.fromkeys(notices), key=lambda each: get_args(Gravity).index(each.gravity))


def training_after(notices: Iterable[Notice]) -> Training:
    verdicts: list[Training] = ["identical", *(notice.training for notice in notices)]
    return max(verdicts, key=get_args(Training).index)


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count} {thing}s"


def printable(text: str) -> str:
    """`text` with terminal codes spelled out."""
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0])[1:-1], text)
