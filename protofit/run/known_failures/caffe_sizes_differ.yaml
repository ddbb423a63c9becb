cause: model
framework: caffe
meaning: A layer's inputs have sizes that do not go together, or that are too small for it.
patterns:
  - 'Check failed: bottom\[[0i]\]->shape\(\) == bottom\[[0i]\]->shape\(\)'
  - 'All inputs must have the same shape'
  - 'crop_layer\.cpp:\d+\] Check failed: bottom\[0\]->shape\(i\) -'
  - 'the crop for dimension \d+ is out-of-bounds'
  - 'Input size incompatible with inner product'
  - 'Check failed: shape\[i\] >= 0 \(-'
  - 'output count must match input count'
  - 'must be divisible by the product of'
advice:
  - >-
    The last "Creating layer" before the line names the layer. Many nets take only some sizes of
    input, such as multiples of 32, and a Reshape may have the size or the batch written in it. If
    you changed either, go back to the old files and use `protofit set`, which checks the new value.
