cause: model
framework: caffe
meaning: The net has a type of layer that this Caffe does not have.
patterns:
  - 'Unknown layer type'
advice:
  - >-
    Compare the spelling with the known types in that line. If it is right, build the fork of Caffe
    that the model was written for; for a Python layer, build with WITH_PYTHON_LAYER.
