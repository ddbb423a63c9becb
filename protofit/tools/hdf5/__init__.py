"""Cuts HDF5 data into parts, because Caffe's HDF5Data reads each file whole into host memory."""

from protofit.tools.hdf5.splitting import Part, Split, split_hdf5
