cause: ambiguous
meaning: >-
  CUDA could not start a kernel of that size. Either a blob is too large for this card or build,
  or it is empty.
patterns:
  - 'invalid configuration argument'
  - 'too many resources requested for launch'
advice:
  - >-
    To find out, try once with a much smaller batch. If that runs, keep it, or build for this card's
    compute capability: a build for 2.x can start only 65,535 blocks. If it fails too, look for a
    blob with a side of 0.
