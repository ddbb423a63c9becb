cause: setup
meaning: A part of cuDNN is missing, or does not match the other parts, CUDA or the driver.
patterns:
  - 'CUDNN_STATUS_SUCCESS \((?:11|14|100[28]|300[5689]) vs'
  - 'CUDNN_STATUS_\w{0,20}(?:VERSION_MISMATCH|SUBLIBRARY_|INCOMPATIBLE_CUDA|PREREQUISITE_MISSING)'
advice:
  - >-
    Install the whole cuDNN that the program was built with, and remove other versions from the
    library path.
