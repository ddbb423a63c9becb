"""Runs the real training, and carries it through crashes."""

from protofit.run.log import Score
from protofit.tools.train.progress import Progress
from protofit.tools.train.supervisor import TrainingRun, train
