"""One small rule per layer type. Importing a module of rules is what registers them.

The modules that only a test-run needs are left for it to import.
"""

from protofit.layers import (
    convolution,
    data,
    dense,
    forks,
    inputs,
    losses,
    neurons,
    normalization,
    pooling,
    recurrent,
    routing,
    savings,
    scaling,
    shaping,
    unknown,
)
from protofit.layers.blob import INT_MAX, TYPE_FIELDS, Blob, Buffer, Kind, show, solver_width, touch
from protofit.layers.choosing import data_rules_of, python_rules, rule_for, rules_of
from protofit.layers.custom import LayerNeeds, register_layer
from protofit.layers.data_rule import DataRule, source_fields
from protofit.layers.dependence import (
    LIVE_STATISTICS,
    MIXES_SAMPLES,
    NO_RULE,
    Dependence,
    Layout,
    Samples,
    Total,
)
from protofit.layers.forks import CUDNN_3D
from protofit.layers.inputs import staged_deploys, writes_its_shapes
from protofit.layers.rule import Context, Convolved, Flow, Guess, LayerNotice, Rule, ShapeClue, Slot
from protofit.layers.savings import frozen_at_zero, needs_trained_weights
