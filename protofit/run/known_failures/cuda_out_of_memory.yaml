cause: gpu_memory
meaning: CUDA had no memory left on the GPU.
patterns:
  - 'thrust::system::detail::bad_alloc'
  - 'kernel failed.{0,12}out of memory'
  - 'Gpu API call.{0,9}out of memory'
  - '(?:CUDA|[Cc]uda) (?:runtime |driver )?[Ee]rror(?: \(2\))? : out of memory'
  - 'cuda runtime error \(2\)'
  - 'error=2 : out of memory'
  - '(?:cuda|hip)ErrorMemoryAllocation'
  - 'CUDA_ERROR_OUT_OF_MEMORY'
  - 'cudaMalloc(?!Host).{0,120}?out of memory'
  - 'Cuda failure.{0,9}out of memory'
  - 'OOM when allocating tensor.{0,200}GPU'
