cause: model
evidence: hint
meaning: OpenCV refused an image. It may be empty, or have the wrong size or number of channels.
patterns:
  # OpenCV prints this line even when the program catches the exception and goes on.
  - 'OpenCV(?:\([\w.-]+\))? Error: Assertion failed(?=[\s\S]{0,800}(?:terminat|Aborted)|.{0,400}\s{0,9}\Z)'
  - '(?:what\(\)|cv::Exception):.{0,300}error: \(-215'
advice:
  - >-
    Check that every image in the list exists and can be read. Then check the data layer's settings
    for colour, size and crop.
