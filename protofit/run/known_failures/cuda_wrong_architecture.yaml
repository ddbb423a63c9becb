cause: setup
meaning: The build has no code for this card's architecture.
patterns:
  - 'CUDNN_STATUS_SUCCESS \(3007 vs'
  - '_NOT_SUPPORTED_ARCH_MISMATCH'
  - 'invalid device function'
  - 'no kernel image is available'
  - 'CUDA_ERROR_NO_BINARY_FOR_GPU'
  - '_STATUS_ARCH_MISMATCH'
advice:
  - >-
    Install or make a build for this card's compute capability (CUDA_ARCH in Caffe's
    Makefile.config), with a version of CUDA that knows the card.
