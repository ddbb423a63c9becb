"""The table of what differs from one Caffe to the next, and how each is told from the others.

It is read from the forks' sources. docs/gpu.md says what has been run.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from protofit.model.model import Model

INTEL = "Intel Caffe"
NVCAFFE = "NVIDIA/caffe"
TSN = "yjxiong/caffe"


class Fork(NamedTuple):
    """The defaults are those of BVLC Caffe 1.0. `name` is what `Model.fork` holds."""

    name: str
    family: str | None = None
    """Set where the fork changes what stock fields mean, and does not only add to them."""

    library_marks: tuple[bytes, ...] = ()
    log_mark: str | None = None
    fields: tuple[str, ...] = ()
    """Paths in a solver, a net or a layer that no other fork in the table has."""

    cards: Literal["one", "batch_each", "batch_divided", "process_each"] = "batch_each"
    """How several cards share the work. `process_each` is a batch each too, under MPI."""
    divides_tests: bool = False
    """Whether a test batch is divided too. If not, the first card runs all of it."""
    has_iter_size: bool = True

    line_tag: str = ""
    last_line: str = r"Optimization Done\."
    """Patterns: what stands before the solver's lines in the log, and its last words."""

    tests_first: bool = False
    """Each test net runs once before training, whatever the solver says, and none without it."""
    saves_on: Literal["stop", "hangup", "nothing"] = "stop"
    """The signal that makes the binary take a snapshot."""
    can_step: bool = True
    """Whether many calls of pycaffe's `step` do what one call does."""

    workspace: Literal["pooled", "shared"] | None = None
    workspace_pass: int = 1
    """The training pass in which cuDNN's workspace is taken."""
    takes_what_is_free: bool = False


def _in(block: str, names: str) -> tuple[str, ...]:
    return tuple(f"{block}.{name}".lstrip(".") for name in names.split())


STOCK = Fork("BVLC/caffe")

_NVCAFFE_FIELDS = (
    *_in(
        "",
        """larc larc_eta larc_policy larc_turbo max_momentum max_weight_decay min_lr momentum_policy
        momentum_power per_parameter_reduce rampup_interval rampup_lr solver_data_type
        store_blobs_in_old_format test_and_snapshot_last_epochs weight_decay_policy
        weight_decay_power default_backward_math default_backward_type default_conv_algos_override
        default_cudnn_math_override default_forward_math default_forward_type eltwise_mem_sharing
        global_grad_scale global_grad_scale_adaptive reduce_buckets backward_math backward_type
        cudnn_math_override debug detectnet_augmentation_param detectnet_groundtruth_param
        forward_math forward_type trt_param""",
    ),
    *_in("batch_norm_param", "scale_bias scale_filler"),
    *_in("convolution_param", "conv_algos_override cudnn_convolution_algo_seeker"),
    *_in("data_param", "cache parser_threads precache threads"),
    *_in("dropout_param", "engine random_seed"),
    *_in("elu_param", "lambda"),
    *_in("image_data_param", "cache dataset_share_per_node precache short_side threads"),
    *_in("loss_param", "label_smoothing"),
    *_in("pooling_param", "torch_pooling"),
    *_in(
        "transform_param",
        """allow_upscale display forward_packing horizontal_stretch_lower horizontal_stretch_upper
        img_rand_resize_lower img_rand_resize_upper interpolation_algo_down interpolation_algo_up
        num_labels rand_resize_ratio_lower rand_resize_ratio_upper random_seed use_gpu_transform
        vertical_stretch_lower vertical_stretch_upper""",
    ),
)
_TSN_FIELDS = (
    *_in("", "batch_reduction_param group_id mem_param richness"),
    *_in(
        "transform_param",
        "fix_crop is_flow max_distort more_fix_crop multi_scale original_image scale_ratios",
    ),
)

FORKS = (
    Fork(
        NVCAFFE,  # 0.16 and 0.17.
        family=NVCAFFE,
        library_marks=(b"AllocateFindExWorkspace", b"Initial Test completed"),
        log_mark=r"This is NVCaffe|Solver data type: |Initial Test (?:started|completed)"
        r"|Optimization Done in |pycaffe 0\.1[67]\.",
        fields=_NVCAFFE_FIELDS,
        cards="batch_divided",
        divides_tests=True,
        line_tag=r" *[\[(][\d.]+[\])] *",  # The process and its card, as in `[0.0]`.
        last_line=r"Optimization Done in .*",
        tests_first=True,
        saves_on="hangup",  # Told to stop on one card, 0.17 follows a null pointer.
        can_step=False,
        workspace="shared",
        workspace_pass=3,
        takes_what_is_free=True,
    ),
    Fork(
        "NVIDIA/caffe 0.15",  # And 0.14. The later ones kept every field that these have.
        family=NVCAFFE,
        library_marks=(b"FindExWorkspace", b"divide_batch_size"),
        log_mark=r"\bgpu_memory\.[ch]pp:\d+\]|Batch size must be divisible by|pycaffe 0\.1[45]\.",
        cards="batch_divided",
        workspace="shared",
        workspace_pass=2,
        takes_what_is_free=True,
    ),
    Fork(
        TSN,
        family=TSN,
        library_marks=(b"AdjustWorkSpaces", b"more_fix_crop"),
        log_mark=r"You are running caffe compiled with MPI support|Running parallel training with",
        fields=_TSN_FIELDS,
        cards="process_each",
        saves_on="nothing",
        workspace="pooled",
    ),
    Fork(INTEL, family=INTEL),  # Told by the value of an `engine`.
    Fork(
        "alexgkendall/caffe-segnet",
        library_marks=(b"dense_image_data_param",),
        log_mark=r"\bdense_image_data_layer\.cpp:\d+\]",
        fields=(
            "dense_image_data_param",
            "dropout_param.sample_weights_test",
            *_in("loss_param", "class_weighting weight_by_label_freqs"),
        ),
        cards="one",
        saves_on="nothing",
    ),
    Fork(
        "DeepLab v1",
        library_marks=(b"hole_h",),
        fields=_in("convolution_param", "hole hole_h hole_w"),
        cards="one",
        has_iter_size=False,
        saves_on="nothing",
    ),
)

_BY_NAME = {fork.name: fork for fork in FORKS}
_FIELD_NAMES = {path.rpartition(".")[2] for fork in FORKS for path in fork.fields}


def fork_of(model: Model) -> Fork:
    """The Caffe that will read the model, or else the one that it is written for."""
    if model.fork:
        return _BY_NAME[model.fork]
    suspects, names_mkl = [], False
    for section in model.foreign_sections:
        for node in section.foreign:
            if node.name == "engine" and b"MKL" in (node.raw or b""):
                names_mkl = True
            elif node.name in _FIELD_NAMES:
                suspects.append((section, node.name))
    if names_mkl:
        return _BY_NAME[INTEL]
    for fork in FORKS:
        for section, name in suspects:
            if any(path.endswith(name) and section.find(path) for path in fork.fields):
                return fork
    return STOCK


def fork_in_log(text: str) -> Fork | None:
    """The fork that wrote these lines, which are best the first of a log. None if none shows."""
    return next((it for it in FORKS if it.log_mark and re.search(it.log_mark, text)), None)


def is_nvcaffe(model: Model) -> bool:
    return fork_of(model).family == NVCAFFE
