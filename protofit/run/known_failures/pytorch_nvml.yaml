cause: gpu_memory
framework: pytorch
meaning: >-
  PyTorch most likely ran out of GPU memory. It then failed to ask NVML who holds the memory, as it
  does on Jetson and on a MIG slice.
patterns:
  - 'NVML_SUCCESS == .{1,120}ASSERT FAILED at .{0,200}CUDACachingAllocator'
