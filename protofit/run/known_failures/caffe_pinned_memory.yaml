cause: host_memory
framework: caffe
evidence: exact
meaning: >-
  Caffe could not allocate pinned host memory. Either there is too little RAM, or the card is so
  full that CUDA could not even start on it.
patterns:
  - 'cudaSuccess \(2 vs(?=[\s\S]{0,900}(?:::|Caffe)MallocHost)'
  - 'cudaMallocHost\(.{0,60}== cudaSuccess \(2 vs'
  - 'syncedmem\.hpp:\d+\] Check failed: error == cudaSuccess \(2(?!\d)'
advice:
  - >-
    This is pinned host memory, or else a card with no room for a CUDA context. To tell which, run
    `protofit gpus` or nvidia-smi. If the GPU is almost full before Caffe starts, stop the program
    that uses it, or choose another card. If it has room, host RAM is what ran out.
