cause: model
evidence: generic
meaning: The script stopped with an exception that protofit does not know.
patterns:
  - '\bcv2\.error: '
  # A name that is followed by a fraction is a metric, such as MeanSquaredError. The death of a
  # DataLoader's worker is a crash, whatever raises it.
  - '^(?:[^A-Za-z\n]{0,40}|.{0,80}(?:[\]|]:?|\dZ|\d:\d\d[\d.,]{0,9})\x20)(?:\w{1,40}\.){0,9}[A-Z]\w{0,40}Error(?::(?! \d*\.\d| DataLoader worker \(pid)|$)'
  - '^(?:\w{1,40}\.){0,9}\w{0,40}Exception:\x20'
advice:
  - The last frames of the traceback show where it was raised.
