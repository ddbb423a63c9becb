"""`fit`, `set` and `estimate`: one search over one predictor, which gives one plan."""

from protofit.plan.estimating import estimate
from protofit.plan.fitting import fit
from protofit.plan.plan import Plan
from protofit.plan.setting import set_values

__all__ = ["Plan", "estimate", "fit", "set_values"]
