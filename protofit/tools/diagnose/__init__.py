"""From an error log to its cause and the remedies."""

from protofit.tools.diagnose.diagnosis import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
