cause: model
framework: caffe
meaning: >-
  A label does not match the output that it is compared with. The line has the output's size first,
  then the label's.
patterns:
  - 'Check failed: outer_num_ \* inner_num_ == bottom\[1\]'
  - 'Number of labels must match number of predictions'
  - '_loss_layer\.cpp:\d+\] Check failed: bottom\[0\]->\w+\(\d?\) == bottom\[1\]'
  - 'Inputs must have the same dimension'
  - 'CROSS_ENTROPY_LOSS layer inputs must have the same count'
  - 'The data and label should have the same (?:first dimension|number)'
advice:
  - >-
    If you changed the crop or the input's size, the label must follow, to the size of the net's
    output. If the label has a data layer of its own, both layers need the same batch_size.
    `protofit set` with --crop-size or --batch-size changes the linked values together.
  - >-
    If you changed neither, compare the two blobs' "Top shape" lines in the log. A softmax loss takes
    one class number for each sample or pixel, and not one value for each class.
