cause: ambiguous
framework: caffe
evidence: generic
meaning: >-
  A check failed while Caffe moved a buffer to the GPU, but its line is not in the log. Most often
  the GPU is out of memory. If not, it is an earlier CUDA error.
patterns:
  - 'caffe::SyncedMemory::(?:to_gpu|async_gpu_push)\('
advice:
  - >-
    To tell which, find the line that starts with F, above the stack trace: "(2 vs. 0)" there means
    that the GPU is out of memory, and any other number does not.
