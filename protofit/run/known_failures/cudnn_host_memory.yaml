cause: host_memory
evidence: exact
meaning: cuDNN could not allocate host memory (RAM).
patterns:
  # Caffe calls this status ALLOC_FAILED, which before cuDNN 9 meant the GPU's memory too.
  - 'CUDNN_STATUS_SUCCESS \(4003 vs'
  - 'CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED'
