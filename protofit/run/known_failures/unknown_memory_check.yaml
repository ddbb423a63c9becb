cause: ambiguous
evidence: place
meaning: >-
  A check failed in code that allocates memory or calls the GPU. protofit does not know this check,
  so the cause may be a lack of memory or something else.
patterns:
  - 'F\d{4}(?:\d{4})? \d\d:\d\d:\d\d\.\d+ \w+ (?:syncedmem|\w*(?:_memory|cudnn|alloc)\w*|gpu_\w+)\.(?:[ch]pp|cuh?):\d+\]'
  - '(?:syncedmem|gpu_memory|cudnn\w*|alloc\w*)\.(?:[ch]pp|cuh?):\d+\] Check failed'
  # DIGITS leaves out the file's name.
  - 'Check failed: .{0,60}?(?:\b(?:[cg]pu_)?ptr_?\b|[Ww]orkspace|alloc|algo_count)'
  - '_STATUS_SUCCESS \([1-9]'
  - '(?:cuDNN|CUDA) error: '
  - 'ASSERT FAILED at .{0,200}Allocator'
  - 'thrust::(?:\w+::){0,3}system_error'
advice:
  - >-
    To find out, watch `protofit gpus --watch` and the host's RAM during a run, and try once at
    batch size 1. If either memory fills up, or the small batch runs, it is memory.
