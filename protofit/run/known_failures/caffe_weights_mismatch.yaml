cause: model
framework: caffe
meaning: The saved weights have a different shape from the layer of the same name in the net.
patterns:
  - 'Cannot copy param \d+ weights'
  - 'Cannot share param'
  - 'Incompatible number of blobs for layer'
  - 'ShapeEquals\(proto\) shape mismatch'
  - 'Check failed: target_blobs\[j\]'
advice:
  - >-
    If you changed the layer's num_output on purpose, rename the layer, so that it starts with new
    weights. If you changed the crop or input size, put it back: it sets the size of the first
    InnerProduct's weights. Otherwise the .caffemodel belongs to another net.
