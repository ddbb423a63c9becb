cause: model
framework: caffe
meaning: The mean file has another size than the image. The line has the image's side first.
patterns:
  - 'Check failed: \w+_(?:height|width) == data_mean_\.'
advice:
  - >-
    The mean is taken off before the crop, so it must have the size of the whole image. Make it
    again with compute_image_mean, or use mean_value, which suits any size.
