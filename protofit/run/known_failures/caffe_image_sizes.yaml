cause: model
framework: caffe
meaning: >-
  An image does not have the size that its batch needs. It is smaller than the crop or, with no
  crop, it differs from the first image of the batch.
patterns:
  - 'Check failed: (?:height|width) <= (?:img|datum)_(?:height|width)'
  - 'Check failed: (?:img|datum)_(?:height|width) == (?:height|width)\b'
advice:
  - >-
    Give all images one size, with new_height and new_width or when the database is made. Or set a
    crop_size that is no larger than the shortest side of any image.
