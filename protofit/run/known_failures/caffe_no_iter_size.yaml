cause: model
framework: caffe
evidence: exact
meaning: This Caffe has no iter_size, so it cannot add up several small batches for one update.
patterns:
  - 'has no field named .{1,6}iter_size'
advice:
  - >-
    Remove iter_size from the solver. The effective batch is then only batch_size, which changes
    training. To choose it, give `protofit fit` or `protofit set` the option --effective-batch N,
    with a batch N that fits.
  - To keep the effective batch, use a Caffe from mid-2015 or later.
