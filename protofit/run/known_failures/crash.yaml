cause: ambiguous
evidence: aftermath
meaning: The process crashed, and the log does not say why. It may be a bug, or memory.
patterns:
  - 'interrupted by signal \d+: SIG(?:SEGV|ABRT|BUS|ILL|FPE)'
  - '^Aborted$'
  - '^Bus error$'
  - '^Floating point exception$'
  - '^Illegal instruction$'
  - 'terminate called (?:without an active exception|recursively)'
  - 'DataLoader worker \(pid.{0,80}exited unexpectedly'
  - 'Segmentation fault'
  - '\*\*\* SIG(?:SEGV|ABRT|BUS|ILL|FPE)\b'
  - '\(core dumped\)'
  - '\*\*\* Check failure stack trace'
advice:
  - >-
    Run it again and keep standard error too (2>&1), from the first line to the last: the reason is
    usually just above this line.
  - >-
    To find out whether it is memory, watch the RAM and the GPU during that run, and try once at
    batch size 1.
