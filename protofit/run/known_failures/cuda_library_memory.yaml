cause: gpu_memory
meaning: One of CUDA's libraries could not allocate its own memory on the GPU.
patterns:
  - '_STATUS_ALLOC(?:ATION)?_FAILED'
  - 'CUDNN_STATUS_SUCCESS \(4004 vs'
  - 'CUFFT_ALLOC_FAILED'
  - 'CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED'
