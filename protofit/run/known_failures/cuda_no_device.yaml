cause: setup
meaning: CUDA cannot use the card that was asked for.
patterns:
  - 'no CUDA-capable device is detected'
  - 'invalid device ordinal'
  - 'No CUDA GPUs are available'
  - 'busy or unavailable'
advice:
  - >-
    Run `protofit gpus` or nvidia-smi, and compare with the card's number and CUDA_VISIBLE_DEVICES.
    A container must be given the card. A card in exclusive mode runs one process at a time.
