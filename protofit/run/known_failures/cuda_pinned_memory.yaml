cause: host_memory
evidence: exact
meaning: >-
  CUDA could not allocate pinned host memory. Either there is too little RAM, or the card is so full
  that CUDA could not even start on it.
patterns:
  - 'out of memory at .{0,200}CachingHostAllocator'
  - '(?:cudaMallocHost|cudaHostAlloc).{0,120}?out of memory'
advice:
  - >-
    To tell which, run `protofit gpus` or nvidia-smi. If the GPU is almost full before the program
    starts, stop the program that uses it. If it has room, pin less host memory (pin_memory=False in
    PyTorch).
