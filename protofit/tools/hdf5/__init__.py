"""Cuts HDF5 data into parts, because Caffe's HDF5Data reads each file whole into host memory."""

from protofit.tools.hdf5.parts import Part
from protofit.tools.hdf5.splitting import Split, split_hdf5
