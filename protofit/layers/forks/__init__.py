"""Rules read from the source of Caffe's forks, like ones in one module."""

from protofit.layers.forks import (
    batch_norm,
    deeplab,
    faces,
    intel,
    mobile,
    nvcaffe,
    regions,
    segnet,
    ssd,
    ssd_data,
    video_data,
    volumes,
)
from protofit.layers.forks.extended import fork_reading
from protofit.layers.forks.volumes import CUDNN_3D, with_3d_cudnn
