cause: host_memory
evidence: hint
meaning: >-
  A thread could not be started. There was no memory for its stack, or the limit on processes
  (ulimit -u) is reached.
patterns:
  - 'what\(\): Resource temporarily unavailable'
  - 'thread_resource_error: Resource temporarily unavailable'
