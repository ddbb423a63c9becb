cause: gpu_memory
framework: caffe
evidence: exact
meaning: The card was already full when Caffe started on it.
patterns:
  - 'common\.cpp:\d+\] Check failed: error == cudaSuccess \(2 vs'
advice:
  - >-
    Caffe had allocated nothing yet, so another process uses the memory. Find it with `protofit
    gpus` or nvidia-smi and stop it, or choose another card with -gpu.
