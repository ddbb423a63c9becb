"""Runs the real training, and carries it through crashes."""

from protofit.run.log import Score
from protofit.tools.train.results import Progress, TrainingRun
from protofit.tools.train.supervisor import train

__all__ = ["Progress", "Score", "TrainingRun", "train"]
