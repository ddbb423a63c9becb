"""Rules read from the source of Caffe's forks, a family to a module."""

from protofit.layers.forks import (  # noqa: F401
    batch_norm,
    deeplab,
    happynear,
    hed,
    intel,
    mobile,
    nvcaffe,
    regions,
    segnet,
    sphereface,
    ssd,
    ssd_data,
    video_data,
    volumes,
    yolo,
)
