cause: model
meaning: cuDNN refused a layer's shapes or settings.
patterns:
  - 'CUDNN_STATUS_BAD_PARAM(?!_NULL_POINTER|_SIZE_INSUFFICIENT)'  # A failed allocation gives those.
  - 'CUDNN_STATUS_SUCCESS \(20(?!02|06)\d\d vs'
  - 'CuDNN\w+ input must have 2 spatial axes'
advice:
  - >-
    Look for a blob with a side of 0. An input that is too small gives one. A run without cuDNN
    (`engine: CAFFE` in Caffe) usually gives a clearer message.
