cause: ambiguous
evidence: aftermath
meaning: >-
  Another program stopped the process. It may be a user, a job's limit on time or memory, or a
  launcher that saw another process fail.
patterns:
  - '\*\*\* SIGTERM\b'
advice:
  - Read the report of the scheduler or launcher, and the logs of the other processes.
