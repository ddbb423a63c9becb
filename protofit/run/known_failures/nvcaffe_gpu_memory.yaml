cause: gpu_memory
framework: caffe
evidence: exact
meaning: NVCaffe could not allocate a buffer on the GPU.
patterns:
  - 'Out of memory in safe_reserve'
  - 'Check failed: .{0,40}try_(?:reserve|allocate)\('
  - 'CNMEM_STATUS_OUT_OF_MEMORY'
  - 'gpu_memory\.[ch]pp:\d+\].{0,200}?[Ff]ailed to allocate'
  - 'gpu_memory\.[ch]pp:\d+\].{0,200}?[Oo]ut of memory'
  - '[Ff]ailed to allocate \d+ bytes on device \d'
