cause: model
evidence: generic
meaning: The program stopped at one of its own checks, which protofit does not know.
patterns:
  - '\[ERROR\] Train Caffe Model: (?=[\s\S]{0,600}failed with error code)'
  - 'Check failed: '
  - 'F\d{4}(?:\d{4})? \d\d:\d\d:\d\d\.\d+ \w+ [\w.]+:\d+\]'
advice:
  - >-
    The line names the condition that failed. While Caffe sets up, the last "Creating layer" before
    it names the layer to look at.
