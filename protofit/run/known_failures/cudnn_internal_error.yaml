cause: ambiguous
evidence: hint
meaning: >-
  cuDNN or cuBLAS failed without saying why. Often the GPU is out of memory. If not, the
  installation is broken.
patterns:
  - 'algorithm with memory limit'
  - 'did not return a suitable algorithm'
  - '_STATUS_(?:INTERNAL_ERROR|NOT_INITIALIZED|EXECUTION_FAILED|MAPPING_ERROR)'
  - 'CUDNN_STATUS_SUCCESS \((?:[1478]|1001|[45]00\d) vs'
  - 'Unable to find a valid cuDNN algorithm'
  - 'was unable to find an engine to execute'
advice:
  - >-
    To tell which, watch `protofit gpus --watch` or nvidia-smi during a run, and try once at batch
    size 1. If the card fills up, or the small batch runs, it is memory.
  - >-
    If it also fails on a card with room, it is the installation: check that the versions of the
    driver, CUDA and cuDNN match each other, the build and the card.
