cause: ambiguous
evidence: hint
meaning: >-
  CUDA reported an error with several possible causes: too little GPU memory, or a fault in the
  driver, the build or a layer.
patterns:
  - 'error == cudaSuccess'
  - '\) == cudaSuccess \('
  - '(?:Cuda|CUDA) kernel failed'
  - 'CURAND_STATUS_(?:LAUNCH_FAILURE|INITIALIZATION_FAILED)'
  - 'unhandled cuda error'
  - 'CUDA error: (?:unknown error|unspecified launch failure)'
advice:
  - >-
    To tell which, watch `protofit gpus --watch` or nvidia-smi during a run, and try once at batch
    size 1. If the card fills up, or the small batch runs, it is memory or size.
  - >-
    Otherwise run it on the CPU. If it fails there too, it is the model; if not, check that the
    build is for this card, and that the driver is new enough for it.
