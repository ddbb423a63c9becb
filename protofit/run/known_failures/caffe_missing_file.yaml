cause: setup
framework: caffe
meaning: Caffe could not open a file or folder.
patterns:
  - 'mdb_status == 0 \((?:2|13|20) vs'
  - 'Check failed: .{0,80}?File not found'
  - 'Check failed: .{0,80}?(?:Failed to open|Could not load|Could not open)'
  - '\] Failed (?:opening HDF5 file|to open source file)'
  - 'Cannot write to snapshot prefix'
  - 'RuntimeError: Could not open file'
advice:
  - >-
    A relative path starts at the folder where Caffe runs, not at the prototxt's folder. Start it in
    the right folder or write absolute paths, and check the permissions.
