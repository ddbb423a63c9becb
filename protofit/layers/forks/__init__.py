"""Rules read from the source of Caffe's forks, like ones in one module."""

from protofit.layers.forks import (
    batch_norm,
    data,
    kernels,
    mobile,
    nvcaffe,
    regions,
    segmentation,
    ssd,
)
from protofit.layers.forks.kernels import CUDNN_3D
