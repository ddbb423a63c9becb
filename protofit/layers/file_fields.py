"""Where `source_fields` was."""

from protofit.layers.data_rule import source_fields as source_fields
