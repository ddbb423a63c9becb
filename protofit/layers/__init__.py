"""One small rule per layer type. Importing a module of rules is what registers them."""

from protofit.layers import (  # noqa: F401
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
    scaling,
    shaping,
    small_nets,
)
from protofit.layers.blob import INT_MAX, Blob, Buffer, Kind, show, touch
from protofit.layers.context import Context, Hint
from protofit.layers.custom import LayerNeeds, register_layer
from protofit.layers.dependence import LIVE_STATISTICS, MIXES_SAMPLES, NO_RULE, Dependence, Training
from protofit.layers.file_fields import missing_data, output_fields, source_fields
from protofit.layers.forks import CUDNN_3D, fork_reading, with_3d_cudnn
from protofit.layers.from_shapes import Kin, Reported, likely_settings, writes_its_shapes
from protofit.layers.frozen import freezing_edits, frozen_at_zero, needs_trained_weights
from protofit.layers.net_inputs import data_layers, staged_deploys
from protofit.layers.routing import implicit_split
from protofit.layers.rule import Convolved, EngineSlot, Flow, Rule, Sizes, Slot
from protofit.layers.sample_axes import Layout, Samples, Total
from protofit.layers.storage import solver_width
from protofit.layers.trial_layers import IDLE_NET, silencer, stand_in_edits
from protofit.layers.unknown import python_rules, rule_for, rules_of
from protofit.layers.whole_source import count_samples, mixes_sizes

__all__ = [
    "CUDNN_3D",
    "IDLE_NET",
    "INT_MAX",
    "LIVE_STATISTICS",
    "MIXES_SAMPLES",
    "NO_RULE",
    "Blob",
    "Buffer",
    "Context",
    "Convolved",
    "Dependence",
    "EngineSlot",
    "Flow",
    "Hint",
    "Kin",
    "Kind",
    "LayerNeeds",
    "Layout",
    "Reported",
    "Rule",
    "Samples",
    "Sizes",
    "Slot",
    "Total",
    "Training",
    "count_samples",
    "data_layers",
    "fork_reading",
    "freezing_edits",
    "frozen_at_zero",
    "implicit_split",
    "likely_settings",
    "missing_data",
    "mixes_sizes",
    "needs_trained_weights",
    "output_fields",
    "python_rules",
    "register_layer",
    "rule_for",
    "rules_of",
    "show",
    "silencer",
    "small_nets",
    "solver_width",
    "source_fields",
    "staged_deploys",
    "stand_in_edits",
    "touch",
    "with_3d_cudnn",
    "writes_its_shapes",
]
