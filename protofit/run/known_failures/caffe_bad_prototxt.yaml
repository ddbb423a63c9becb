cause: model
framework: caffe
meaning: Caffe could not parse a prototxt file.
patterns:
  - 'Error parsing text-format caffe\.'
advice:
  - >-
    The two numbers in that message are the line and column to correct. If Caffe does not know a
    field, the model was written for a fork, or for a newer Caffe.
