"""Caffe in a child process: test-runs, and what its failures look like."""

from protofit.run.trial import Trial, run_trial
