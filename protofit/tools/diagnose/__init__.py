"""From an error log to its cause and what to try."""

from protofit.tools.diagnose.diagnosis import Diagnosis, diagnose
