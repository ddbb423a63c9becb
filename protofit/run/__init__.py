"""Caffe in a child process: test-runs, and what its failures look like."""

from protofit.run.checking import check, check_command
from protofit.run.trial import Trial, run_trial

__all__ = ["Trial", "check", "check_command", "run_trial"]
