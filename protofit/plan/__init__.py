"""`fit`, `set` and `estimate`: one search over one predictor, which gives one plan."""

from protofit.plan.choices import Caps
from protofit.plan.estimating import estimate, estimate_on
from protofit.plan.fitting import fit, fit_on
from protofit.plan.plan import Plan
from protofit.plan.setting import set_values
