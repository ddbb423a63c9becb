cause: ambiguous
evidence: aftermath
meaning: DIGITS saw the process fail, but this log does not say why. It may be a bug, or memory.
patterns:
  - '(?:task failed with|ERROR:) error code -?[1-9]'
advice:
  - >-
    Caffe's own log says more. It is caffe_output.log in the job's folder: `protofit diagnose
    caffe_output.log`
