"""Tells a fork by the fields that only it has, where the fork changes what stock fields mean."""

from __future__ import annotations

from protofit.model.model import Model

INTEL = "Intel Caffe"
NVCAFFE = "NVIDIA/caffe"
TSN = "yjxiong/caffe"

_NVCAFFE_FIELDS = (
    "backward_math",
    "backward_type",
    "default_backward_math",
    "default_backward_type",
    "default_forward_math",
    "default_forward_type",
    "eltwise_mem_sharing",
    "forward_math",
    "forward_type",
    "global_grad_scale",
    "img_rand_resize_lower",
    "larc",
    "parser_threads",
    "precache",
    "scale_bias",
    "solver_data_type",
    "use_gpu_transform",
)
_TSN_FIELDS = ("fix_crop", "mem_param", "more_fix_crop", "richness")
_OWNERS = {**dict.fromkeys(_NVCAFFE_FIELDS, NVCAFFE), **dict.fromkeys(_TSN_FIELDS, TSN)}


def fork_of(model: Model) -> str | None:
    """None for stock Caffe, and for the forks that only add layers and fields to it."""
    if model.fork:
        return model.fork
    for node in (node for section in model.sections for node in section.foreign):
        if node.name in _OWNERS:
            return _OWNERS[node.name]
        if node.name == "engine" and b"MKL" in (node.raw or b""):
            return INTEL
    return None


def is_nvcaffe(model: Model) -> bool:
    return fork_of(model) == NVCAFFE
