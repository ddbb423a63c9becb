cause: model
meaning: A kernel on the GPU read or wrote outside its data. The cause is a bug or bad data.
patterns:
  - 'an illegal memory access was encountered'
  - 'device-side assert triggered'
advice:
  - >-
    Check that every label is between 0 and the number of classes minus 1. A run on the CPU, or with
    CUDA_LAUNCH_BLOCKING=1, shows the place.
