cause: model
framework: caffe
meaning: The crop is larger than the image. The line has the image's side first, then the crop's.
patterns:
  - 'Check failed: \w*(?:height|width) >= crop_\w+'
advice:
  - >-
    crop_size cuts a window out of the image, and does not resize it. Lower it to the shortest side
    of any image, or store larger images. In a layer that reads a list of images, new_height and
    new_width resize them before the crop.
