cause: ambiguous
evidence: hint
meaning: Memory ran out, but the message does not say whether the GPU's or the host's.
patterns:
  - 'what\(\):.{0,120}?[Oo]ut of memory'
  - '(?:Error|ERROR|Exception|error)\b.{0,80}?:.{0,80}?[Oo]ut of memory'
  - 'Check failed: .{0,120}?[Oo]ut of memory'
  - 'OOM when allocating tensor'
advice:
  - >-
    To tell which, watch `protofit gpus --watch` and the host's RAM during a run. A smaller batch
    helps the GPU; for the host, keep the data on disk and read it by batch.
