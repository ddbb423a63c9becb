cause: ambiguous
evidence: hint
meaning: >-
  cuDNN cannot run a layer. Either a blob is too large for it, or it does not support the layer's
  settings.
patterns:
  - 'CUDNN_STATUS_NOT_SUPPORTED'
  - 'CUDNN_STATUS_SUCCESS \((?:9|30\d\d) vs'
advice:
  - >-
    To find out, try once at batch size 1. If that fails too, run the layer without cuDNN
    (`engine: CAFFE` in Caffe).
